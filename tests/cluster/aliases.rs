//! The all-lower-case names that `mongos` accepts for some commands.

use bson::doc;
use shardgate_testkit::{cluster, unique_name};

use crate::kit::{Subject, contents, number, numbered};

#[tokio::test]
async fn a_cluster_can_be_run_by_lower_case_names() {
    let cluster = cluster!().shards(1).spares(1).start().await;
    let it = Subject::new(&cluster, "aliases").await;
    let added = it.admin(doc! { "addshard": cluster.shards[1].uri(), "name": "s1" }).await;
    assert_eq!(added.get_str("shardAdded").unwrap(), "s1");
    assert_eq!(it.admin(doc! { "listshards": 1 }).await.get_array("shards").unwrap().len(), 2);

    it.admin(doc! { "shardcollection": &it.ns, "key": { "k": 1 } }).await;
    it.c.insert_many(numbered(0..10)).await.unwrap();
    it.admin(doc! { "movechunk": &it.ns, "find": { "k": 1 }, "to": "s1" }).await;
    it.admin(doc! { "flushrouterconfig": 1 }).await;
    assert_eq!(it.layout().await, "MinKey:s1");
    assert_eq!(contents(&it.c).await, numbered(0..10));

    let other = unique_name("other");
    let primary = async || {
        let listed = it.config("databases").find_one(doc! { "_id": &other }).await.unwrap().unwrap();
        listed.get_str("primary").unwrap().to_owned()
    };
    it.admin(doc! { "enablesharding": &other, "primaryShard": "s1" }).await;
    assert_eq!(primary().await, "s1");
    it.admin(doc! { "moveprimary": &other, "to": "s0" }).await;
    assert_eq!(primary().await, "s0");

    assert_eq!(it.run(doc! { "dbstats": 1 }).await.get_str("db").unwrap(), it.db.name());
    assert_eq!(number(&it.run(doc! { "collstats": "c" }).await["count"]), 10);
    assert!(it.admin(doc! { "buildinfo": 1 }).await.contains_key("version"));

    assert_eq!(it.admin(doc! { "removeshard": "s1" }).await.get_str("state").unwrap(), "started");
}

#[tokio::test]
async fn an_alias_is_checked_like_its_command_and_no_other_spelling_is_one() {
    let it = Subject::new(crate::kit::cluster().await, "spelling").await;
    assert_eq!(crate::kit::code(it.db.run_command(doc! { "listshards": 1 }).await), 13);
    let twice = doc! { "shardcollection": &it.ns, "shardCollection": "other.c", "key": { "k": 1 } };
    assert_eq!(it.refusal(twice).await, 40413);
    for name in ["LISTSHARDS", "Listshards", "balancerstatus"] {
        assert_eq!(it.refusal(doc! { name: 1 }).await, 59, "{name}");
    }
}
