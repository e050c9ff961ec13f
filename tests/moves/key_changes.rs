//! A new shard key takes its document to another shard.

use std::time::Duration;

use bson::{Document, doc};
use futures::TryStreamExt;
use futures::future::join_all;
use shardgate_testkit::eventually;

use crate::cluster;
use crate::fixture::{Fixture, all, cap_moves, sorted};

/// Keys from 100 up are on `s1`. `{_id: 1, k: 1}` is on `s0`.
async fn fixture(options: Document) -> Fixture<'static> {
    let fixture = Fixture::sharded(cluster().await, options).await;
    fixture.cluster.split(&fixture.namespace, doc! { "k": 100 }).await;
    fixture.try_move(100, "s1").await.unwrap();
    fixture.proxied.insert_one(doc! { "_id": 1, "k": 1 }).await.unwrap();
    fixture
}

#[tokio::test]
async fn the_document_moves_and_its_neighbours_stay() {
    let fixture = fixture(doc! {}).await;
    let (old, new) = (doc! { "_id": 2, "k": 1 }, doc! { "_id": 3, "k": 200 });
    fixture.proxied.insert_many([&old, &new]).await.unwrap();
    fixture.proxied.update_one(doc! { "_id": 1, "k": 1 }, doc! { "$set": { "k": 200 } }).await.unwrap();
    assert_eq!(all(&fixture.direct(0).await).await, [old]);
    assert_eq!(all(&fixture.direct(1).await).await, [doc! { "_id": 1, "k": 200 }, new]);
}

#[tokio::test]
async fn of_racing_changes_exactly_one_wins() {
    let fixture = fixture(doc! {}).await;
    let change = |key: i32| {
        fixture.proxied.update_one(doc! { "_id": 1, "k": 1 }, doc! { "$set": { "k": key } }).into_future()
    };
    let results = join_all((200..205).map(change)).await;
    assert_eq!(results.into_iter().map(|result| result.unwrap().modified_count).sum::<u64>(), 1);
    fixture.assert_all_on(1, 1).await;
}

#[tokio::test]
async fn a_refused_change_leaves_everything_as_it_was() {
    let fixture = fixture(doc! { "validator": { "k": { "$lt": 1000 } } }).await;
    let change =
        |key: i32| fixture.proxied.update_one(doc! { "_id": 1, "k": 1 }, doc! { "$set": { "k": key } });
    assert!(change(5000).await.unwrap_err().to_string().contains("validation"));
    let twin = doc! { "_id": 1, "k": 200 };
    fixture.direct(1).await.insert_one(&twin).await.unwrap();
    assert!(change(200).await.unwrap_err().to_string().contains("E11000"));
    assert_eq!(all(&fixture.direct(0).await).await, [doc! { "_id": 1, "k": 1 }]);
    assert_eq!(all(&fixture.direct(1).await).await, [twin]);
}

#[tokio::test]
async fn a_cursor_from_before_a_commit_meets_a_document_that_leaves_the_range_once() {
    let cluster = shardgate_testkit::cluster!().start().await;
    let fixture = Fixture::sharded(&cluster, doc! {}).await;
    cluster.split(&fixture.namespace, doc! { "k": 200 }).await;
    fixture.try_move(200, "s1").await.unwrap();
    fixture.fill(400, 10_000).await;
    cap_moves(&cluster, 1).await;
    let open = async {
        eventually("the copy has begun", || async { fixture.count_on(1).await > 200 }).await;
        fixture.proxied.find(doc! {}).projection(doc! { "pad": 0 }).batch_size(2).await.unwrap()
    };
    let move_chunk = doc! { "moveChunk": &fixture.namespace, "find": { "k": 0 }, "to": "s1" };
    let (cursor, _) = tokio::join!(open, cluster.admin(move_chunk));

    let change = fixture.proxied.update_one(doc! { "_id": 7, "k": 7 }, doc! { "$set": { "k": 300 } });
    let read = async {
        // Time for the change to go ahead, if it were let.
        tokio::time::sleep(Duration::from_millis(500)).await;
        cursor.map_ok(|document| document.get_i32("_id").unwrap()).try_collect().await.unwrap()
    };
    let (changed, ids) = tokio::join!(change.into_future(), read);
    assert_eq!(changed.unwrap().modified_count, 1);
    assert_eq!(sorted(ids), Vec::from_iter(0..400));
}

#[tokio::test]
async fn a_moves_copy_of_the_document_under_an_earlier_key_is_no_duplicate() {
    let cluster = shardgate_testkit::cluster!().start().await;
    let fixture = Fixture::sharded(&cluster, doc! {}).await;
    for k in [1000, 2000] {
        cluster.split(&fixture.namespace, doc! { "k": k }).await;
    }
    fixture.try_move(2000, "s1").await.unwrap();
    fixture.fill(200, 10_000).await;
    cap_moves(&cluster, 1).await;
    let change = async {
        fixture.until_copying().await;
        // Out of the moving range on s0, and then to s1, where its copy still has `k: 0`.
        for (from, to) in [(0, 1500), (1500, 2500)] {
            let change =
                fixture.proxied.update_one(doc! { "_id": 0, "k": from }, doc! { "$set": { "k": to } });
            assert_eq!(change.await.unwrap().modified_count, 1);
        }
    };
    tokio::join!(change, fixture.try_move(0, "s1")).1.unwrap();
    fixture.assert_all_on(1, 200).await;
    assert_eq!(all(&fixture.proxied).await[0], doc! { "_id": 0, "k": 2500 });
}

#[tokio::test]
async fn a_session_that_has_not_written_since_is_carried_once() {
    let cluster = shardgate_testkit::cluster!().start().await;
    let fixture = Fixture::sharded(&cluster, doc! {}).await;
    cluster.split(&fixture.namespace, doc! { "k": 1000 }).await;
    fixture.try_move(1000, "s1").await.unwrap();
    let mut sessions = Vec::new();
    for id in 0..200 {
        let mut session = fixture.client.start_session().await.unwrap();
        fixture.proxied.insert_one(doc! { "_id": id, "k": id }).session(&mut session).await.unwrap();
        sessions.push(session);
    }
    let recipient = cluster.shards[1].client().await.database("admin");
    let mut updates = Vec::new();
    for id in 0..3 {
        let status = recipient.run_command(doc! { "serverStatus": 1 }).await.unwrap();
        updates.push(status.get_document("opcounters").unwrap().get_i64("update").unwrap());
        fixture
            .proxied
            .update_one(doc! { "_id": id, "k": id }, doc! { "$set": { "k": 2000 } })
            .await
            .unwrap();
    }
    assert!(updates[1] - updates[0] >= 200 && updates[2] - updates[1] < 20, "{updates:?}");
}
