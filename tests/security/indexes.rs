//! What global indexes and load sampling show of a collection, and to whom.

use shardgate_protocol::{Code, doc};
use shardgate_testkit::{eventually_ok, unique_name};

use crate::fixture::{assert_refused, json, new_user, protected, spread_database};

#[tokio::test]
async fn only_a_user_who_may_write_learns_that_a_value_is_taken() {
    let cluster = protected().await;
    let db = spread_database(cluster, "taken").await;
    let mut writer = new_user(cluster, &db, "writer", &["readWrite"]).await;
    let index = r#"{"createIndexes": "c", "indexes": [{"key": {"e": 1}, "name": "e", "unique": true, "sparse": true}]}"#;
    writer.ok(&db, json(index)).await;
    let insert = |id: i32| doc! { "insert" => "c", "documents" => [doc! { "_id" => id, "e" => "x" }] };
    let update = json(r#"{"update": "c", "updates": [{"q": {"_id": 1}, "u": {"$set": {"e": "x"}}}]}"#);
    writer.ok(&db, insert(20)).await;

    let mut reader = new_user(cluster, &db, "reader", &["read"]).await;
    for write in [insert(-20), update] {
        let refused = writer.run(&db, write.clone()).await;
        let error = refused.get_array("writeErrors").and_then(|errors| errors.docs().next());
        assert_eq!(error.and_then(|error| error.get_i64("code")), Some(11000), "{refused}");
        assert_refused(&reader.run(&db, write).await, Code::UNAUTHORIZED, "not authorized");
    }
}

#[tokio::test]
async fn a_busy_ranges_bounds_are_shown_only_to_a_user_who_may_read_it() {
    let cluster = protected().await;
    let (db, name) = (spread_database(cluster, "busy").await, unique_name("monitor"));
    let namespace = format!("{db}.c");
    let monitor = new_user(cluster, "admin", &name, &["clusterMonitor"]).await;
    for (client, sees_keys) in [(cluster.raw().await, true), (monitor, false)] {
        let client = tokio::sync::Mutex::new(client);
        let range = eventually_ok("the range is listed", || async {
            let mut root = cluster.raw().await;
            for _ in 0..20 {
                root.ok(&db, crate::fixture::find_id(7)).await;
            }
            let status = client.lock().await.ok("admin", doc! { "loadStatus" => 1 }).await;
            let mut ranges = status.get_array("ranges").unwrap_or_default().docs();
            ranges
                .find(|range| range.get_str("ns") == Some(&namespace))
                .map(|it| it.to_document())
                .ok_or("absent")
        })
        .await;
        assert_eq!((range.has("min"), range.has("max")), (sees_keys, sees_keys), "{range}");
    }
}
