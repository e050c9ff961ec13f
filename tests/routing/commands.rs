//! Listings, statistics and refusals.

use shardgate_protocol::doc;

use crate::fixture::{Pair, batch, cluster, code, json, numbered};

#[tokio::test]
async fn statistics_add_up_over_the_shards() {
    let mut pair = Pair::new(numbered(100)).await;
    for (command, fields) in [
        (doc! { "dbStats" => 1 }, &["collections", "objects", "dataSize", "avgObjSize"][..]),
        (doc! { "collStats" => "c" }, &["count", "size", "avgObjSize"]),
        (doc! { "dataSize" => pair.namespace() }, &["numObjects", "size"]),
        (doc! { "validate" => "c" }, &["nrecords", "valid"]),
    ] {
        let actual = pair.proxy.ok(&pair.db, command.clone()).await;
        let expected = pair.oracle.ok(&pair.db, command.clone()).await;
        for field in fields {
            assert_eq!(actual.get(field), Some(expected.get(field).unwrap()), "{field} of {command}");
        }
    }
}

#[tokio::test]
async fn listings_show_each_name_once_and_nothing_of_ours() {
    let mut pair = Pair::new(numbered(100)).await;
    let named = doc! { "name" => doc! { "$in" => [&pair.db, "shardgate", "local"] } };
    let listed = pair.proxy.ok("admin", doc! { "listDatabases" => 1, "filter" => named }).await;
    let [database] = listed.get_array("databases").unwrap().docs().collect::<Vec<_>>()[..] else {
        panic!("{listed}")
    };
    assert_eq!(database.get_str("name"), Some(&pair.db[..]));
    assert_eq!(database.get_doc("shards").unwrap().iter().count(), 2);

    cluster().await.move_chunk(&pair.namespace(), bson::doc! { "k": 0 }, "s1").await;
    let collections = pair.proxy.ok(&pair.db, json("{'listCollections': 1, 'nameOnly': true}")).await;
    assert_eq!(batch(&collections), [json("{'name': 'c', 'type': 'collection'}")]);
    let indexes = batch(&pair.proxy.ok(&pair.db, doc! { "listIndexes" => "c" }).await);
    assert_eq!(indexes.iter().filter_map(|index| index.get_str("name")).collect::<Vec<_>>(), ["_id_", "k_1"]);
}

#[tokio::test]
async fn our_own_database_cannot_be_named() {
    let mut client = cluster().await.raw().await;
    for (db, command) in [
        ("shardgate", "{'find': 'decisions'}"),
        ("Shardgate", "{'dropDatabase': 1}"),
        ("app", "{'dataSize': 'shardgate.decisions'}"),
        ("app", "{'explain': {'find': 'decisions', '$db': 'shardgate'}}"),
    ] {
        assert_eq!(code(&client.run(db, json(command)).await), 73, "{command}");
    }
}

#[tokio::test]
async fn a_read_of_a_database_that_does_not_exist_creates_nothing() {
    let mut client = cluster().await.raw().await;
    assert_eq!(batch(&client.ok("nowhere", doc! { "find" => "c" }).await), []);
    assert_eq!(
        batch(&client.ok("config", json("{'find': 'databases', 'filter': {'_id': 'nowhere'}}")).await),
        []
    );
}

#[tokio::test]
async fn refusals_name_the_command() {
    let mut client = cluster().await.raw().await;
    for (command, expected) in [("applyOps", 115), ("replSetGetStatus", 115), ("noSuchThing", 59)] {
        let reply = client.run("admin", doc! { command => 1 }).await;
        assert_eq!(code(&reply), expected);
        assert!(reply.get_str("errmsg").unwrap().contains(command), "{reply}");
    }
    assert_eq!(code(&client.run("app", doc! { "listDatabases" => 1 }).await), 13);
}
