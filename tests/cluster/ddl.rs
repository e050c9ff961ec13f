//! Index, collection and database commands.

use bson::{Document, doc};

use crate::kit::{Subject, cluster, code, contents, create_index, numbered};

#[tokio::test]
async fn indexes_are_built_and_dropped_on_every_shard() {
    let it = Subject::spread(cluster().await, "indexes").await;
    let reply = it.run(create_index(doc! { "a": 1 }, "a", doc! {})).await;
    assert_eq!(reply.get_document("raw").unwrap().len(), 2);
    it.run(create_index(doc! { "b": "text" }, "b", doc! {})).await;
    it.run(create_index(doc! { "k": 1, "u": 1 }, "ku", doc! { "unique": true })).await;
    // Every document lacks the field, which is a duplicate.
    let off_the_key = create_index(doc! { "u": 1 }, "u", doc! { "unique": true });
    assert_eq!(code(it.db.run_command(off_the_key).await), 11000);
    it.move_from(80, "s2").await;
    for shard in 0..3 {
        assert_eq!(it.indexes_on(shard).await, ["_id_", "a", "b", "k_1", "ku"]);
    }

    let drop =
        |index: bson::Bson| it.db.run_command(doc! { "dropIndexes": "c", "index": index }).into_future();
    assert_eq!(code(drop("none".into()).await), 27);
    assert_eq!(code(drop("_id_".into()).await), 72);
    assert_eq!(code(drop(vec!["k_1", "ku"].into()).await), 370);
    assert_eq!(drop(doc! { "a": 1.0 }.into()).await.unwrap().get_i32("nIndexesWas").unwrap(), 5);
    assert_eq!(it.indexes_on(2).await, ["_id_", "b", "k_1", "ku"]);
    drop("*".into()).await.unwrap();
    for shard in 0..3 {
        assert_eq!(it.indexes_on(shard).await, ["_id_", "k_1"]);
    }
}

#[tokio::test]
async fn an_index_that_fails_on_one_shard_is_left_on_none() {
    let it = Subject::spread(cluster().await, "undone").await;
    it.c.insert_one(doc! { "k": 70 }).await.unwrap();
    let unique = create_index(doc! { "k": 1, "u": 1 }, "ku", doc! { "unique": true });
    assert_eq!(code(it.db.run_command(unique).await), 11000);
    assert_eq!(it.indexes_on(0).await, ["_id_", "k_1"]);
    assert_eq!(it.indexes_on(1).await, ["_id_", "k_1"]);
}

#[tokio::test]
async fn options_change_on_every_shard_and_follow_a_move() {
    let it = Subject::spread(cluster().await, "options").await;
    it.run(doc! { "collMod": "c", "validator": { "bad": { "$exists": false } } }).await;
    it.run(create_index(doc! { "place": "2dsphere" }, "place", doc! {})).await;
    it.move_from(80, "s2").await;
    assert_eq!(it.indexes_on(2).await, ["_id_", "k_1", "place"]);
    for k in [0, 60, 90] {
        assert_eq!(code(it.c.insert_one(doc! { "k": k, "bad": 1 }).await), 121);
    }
    it.run(create_index(doc! { "u": 1 }, "u", doc! {})).await;
    for index in
        [doc! { "name": "k_1", "hidden": true }, doc! { "keyPattern": { "u": 1 }, "prepareUnique": true }]
    {
        assert_eq!(code(it.db.run_command(doc! { "collMod": "c", "index": index }).await), 72);
    }
    assert_eq!(code(it.db.run_command(doc! { "create": "c", "capped": true, "size": 4096 }).await), 48);
}

#[tokio::test]
async fn an_empty_copy_that_missed_changes_is_brought_up_to_date() {
    let it = Subject::spread(cluster().await, "stale").await;
    let stale = it.on(2).await;
    stale.run_command(doc! { "create": "c", "validator": { "old": 1 } }).await.unwrap();
    stale.run_command(create_index(doc! { "old": 1 }, "old", doc! { "unique": true })).await.unwrap();
    it.move_from(80, "s2").await;
    assert_eq!(it.indexes_on(2).await, ["_id_", "k_1"]);
    it.c.insert_many(numbered(100..102)).await.unwrap();
    assert_eq!(it.counts("c").await, [50, 30, 22]);
}

#[tokio::test]
async fn a_dropped_collection_is_gone_everywhere_and_comes_back_unsharded() {
    let it = Subject::spread(cluster().await, "dropped").await;
    it.move_from(50, "s2").await;
    it.c.drop().await.unwrap();
    it.c.drop().await.unwrap();
    for shard in 0..3 {
        assert_eq!(it.names_on(shard).await, [""; 0]);
    }
    assert_eq!(it.listing().await, None);
    it.c.insert_many(numbered(0..100)).await.unwrap();
    assert_eq!(it.counts("c").await, [100, 0, 0]);
}

#[tokio::test]
async fn a_dropped_database_takes_its_collections_and_views() {
    let it = Subject::spread(cluster().await, "gone").await;
    it.run(doc! { "create": "v", "viewOn": "c" }).await;
    it.db.drop().await.unwrap();
    it.db.drop().await.unwrap();
    it.c.drop().await.unwrap();
    assert_eq!(it.counts("c").await, [0, 0, 0]);
    assert_eq!(it.config("databases").find_one(doc! { "_id": it.db.name() }).await.unwrap(), None);
    assert_eq!(it.listing().await, None);
    it.db.collection("v").insert_many(numbered(0..2)).await.unwrap();
    assert_eq!(contents(&it.db.collection("v")).await, numbered(0..2));
    assert_eq!(code(it.client.database("admin").drop().await), 20);
}

#[tokio::test]
async fn a_view_sees_every_shard_and_can_be_redefined() {
    let it = Subject::spread(cluster().await, "views").await;
    let view = it.db.collection::<Document>("v");
    it.run(doc! { "create": "v", "viewOn": "c", "pipeline": [{ "$match": { "k": { "$gte": 40 } } }] }).await;
    assert_eq!(contents(&view).await, numbered(40..100));
    assert_eq!(code(it.db.run_command(doc! { "create": "c", "viewOn": "other" }).await), 48);
    assert_eq!(code(it.db.run_command(doc! { "collMod": "v", "viewOn": "v", "pipeline": [] }).await), 5);
    it.run(doc! { "collMod": "v", "viewOn": "c", "pipeline": [{ "$match": { "k": { "$lt": 60 } } }] }).await;
    assert_eq!(contents(&view).await, numbered(0..60));
    view.drop().await.unwrap();
    assert_eq!(contents(&view).await, []);
    assert_eq!(contents(&it.c).await, numbered(0..100));
}

#[tokio::test]
async fn a_rename_keeps_the_chunks_and_replaces_its_target_only_if_asked() {
    let it = Subject::spread(cluster().await, "renamed").await;
    let name = |collection: &str| format!("{}.{collection}", it.db.name());
    it.admin(doc! { "shardCollection": name("d"), "key": { "_id": "hashed" } }).await;
    it.db.collection("d").insert_many(numbered(200..260)).await.unwrap();
    assert_eq!(it.refusal(doc! { "renameCollection": &it.ns, "to": name("d") }).await, 48);
    assert_eq!(
        it.refusal(doc! { "renameCollection": name("none"), "to": name("d"), "dropTarget": true }).await,
        26
    );
    assert_eq!(it.refusal(doc! { "renameCollection": &it.ns, "to": "shardgate.x" }).await, 73);
    it.admin(doc! { "renameCollection": &it.ns, "to": name("d"), "dropTarget": true }).await;
    assert_eq!((it.counts("c").await, it.counts("d").await), (vec![0, 0, 0], vec![50, 50, 0]));
    assert_eq!(contents(&it.db.collection("d")).await, numbered(0..100));
    assert_eq!(it.listing().await, None);

    it.c.insert_many(numbered(0..3)).await.unwrap();
    it.admin(doc! { "renameCollection": &it.ns, "to": name("e") }).await;
    it.admin(doc! { "renameCollection": name("e"), "to": name("d"), "dropTarget": true }).await;
    assert_eq!(it.counts("d").await, [3, 0, 0]);
    assert_eq!(contents(&it.db.collection("d")).await, numbered(0..3));
}

#[tokio::test]
async fn a_rename_crosses_databases_with_different_primaries() {
    let it = Subject::spread(cluster().await, "across").await;
    let other = it.client.database(&format!("{}_other", it.db.name()));
    it.admin(doc! { "enableSharding": other.name(), "primaryShard": "s2" }).await;
    it.db.collection("plain").insert_many(numbered(0..5)).await.unwrap();
    for (name, count) in [("c", 100), ("plain", 5)] {
        let [from, to] = [&it.db, &other].map(|db| format!("{}.{name}", db.name()));
        it.admin(doc! { "renameCollection": from, "to": to }).await;
        assert_eq!(contents(&other.collection(name)).await, numbered(0..count));
    }
    assert_eq!(other.list_collection_names().await.unwrap().len(), 2);
    assert_eq!(it.db.list_collection_names().await.unwrap(), [""; 0]);
}

#[tokio::test]
async fn ddl_that_races_moves_reaches_every_shard() {
    let it = Subject::spread(cluster().await, "racing").await;
    let renamed = format!("{}.d", it.db.name());
    let keep_moving = async {
        let admin = it.client.database("admin");
        for to in ["s2", "s0", "s1"].into_iter().cycle() {
            let moved = admin.run_command(doc! { "moveChunk": &it.ns, "find": { "k": 50 }, "to": to }).await;
            if moved.is_err() {
                return assert_eq!(code(moved), 118);
            }
        }
    };
    let change = async {
        for name in ["a", "b", "x"] {
            it.run(create_index(doc! { name: 1 }, name, doc! {})).await;
        }
        it.run(doc! { "dropIndexes": "c", "index": "x" }).await;
        it.run(doc! { "collMod": "c", "validator": { "k": { "$gte": 0 } } }).await;
        it.admin(doc! { "renameCollection": &it.ns, "to": &renamed }).await;
    };
    tokio::join!(keep_moving, change);
    it.admin(doc! { "renameCollection": renamed, "to": &it.ns }).await;
    assert_eq!(contents(&it.c).await, numbered(0..100));
    assert_eq!(it.counts("c").await.iter().sum::<u64>(), 100);
    for shard in 0..3 {
        assert_eq!(it.indexes_on(shard).await, ["_id_", "a", "b", "k_1"]);
        assert!(it.options_on(shard, "c").await.contains_key("validator"));
    }

    let admin = it.client.database("admin");
    let moving = admin.run_command(doc! { "moveChunk": &it.ns, "find": { "k": 0 }, "to": "s2" });
    let (_, dropped) = tokio::join!(moving.into_future(), it.c.drop().into_future());
    dropped.unwrap();
    for shard in 0..3 {
        assert_eq!(it.names_on(shard).await, [""; 0]);
    }
}
