//! `enableSharding`, `shardCollection` and changes of key.

use bson::{Bson, doc};

use crate::kit::{Subject, cluster, code, contents, create_index, numbered};

#[tokio::test]
async fn a_database_keeps_the_primary_it_was_given() {
    let it = Subject::new(cluster().await, "primary").await;
    it.admin(doc! { "enableSharding": it.db.name() }).await;
    assert_eq!(it.refusal(doc! { "enableSharding": it.db.name(), "primaryShard": "s1" }).await, 48);
    assert_eq!(it.refusal(doc! { "enableSharding": "nowhere", "primaryShard": "s9" }).await, 70);
    assert_eq!(it.refusal(doc! { "enableSharding": "admin" }).await, 20);
    assert_eq!(it.refusal(doc! { "enableSharding": "shardgate" }).await, 73);
    it.c.insert_many(numbered(0..3)).await.unwrap();
    assert_eq!(it.counts("c").await, [3, 0, 0]);
}

#[tokio::test]
async fn an_empty_hashed_collection_starts_with_a_chunk_on_each_shard() {
    let it = Subject::new(cluster().await, "hashed").await;
    it.shard(doc! { "k": "hashed" }).await;
    assert_eq!(it.layout().await, "MinKey:s0 -3074457345618258603:s1 3074457345618258602:s2");
    it.c.insert_many(numbered(0..300)).await.unwrap();
    assert!(it.counts("c").await.iter().all(|count| (60..140).contains(count)));
    assert_eq!(contents(&it.c).await, numbered(0..300));
}

#[tokio::test]
async fn every_kind_of_key_shards_a_full_collection_that_then_halves_and_moves() {
    let documents = Vec::from_iter(
        (0..60).map(|n| doc! { "_id": n, "k": n, "a": { "b": -n }, "s": format!("{}", n % 3) }),
    );
    let keys = [
        doc! { "_id": 1 },
        doc! { "k": -1 },
        doc! { "a.b": 1, "k": 1 },
        doc! { "a.b": "hashed" },
        doc! { "s": 1, "k": "hashed" },
        doc! { "missing": 1, "k": 1 },
    ];
    for key in keys {
        let it = Subject::new(cluster().await, "kinds").await;
        it.c.insert_many(&documents).await.unwrap();
        if !key.contains_key("_id") {
            it.run(create_index(key.clone(), "key", doc! {})).await;
        }
        it.shard(key.clone()).await;
        assert_eq!(it.layout().await, "MinKey:s0", "{key}");
        let find = doc! { "_id": 7, "k": 7, "a.b": -7, "s": "1", "missing": Bson::Null };
        it.admin(doc! { "split": &it.ns, "find": &find }).await;
        it.admin(doc! { "moveChunk": &it.ns, "find": find, "to": "s2", "_waitForDelete": true }).await;
        assert_eq!(it.counts("c").await, [30, 0, 30], "{key}");
        assert!(
            it.on(2)
                .await
                .collection::<bson::Document>("c")
                .find_one(doc! { "_id": 7 })
                .await
                .unwrap()
                .is_some()
        );
        assert_eq!(contents(&it.c).await, documents, "{key}");
    }
}

#[tokio::test]
async fn a_clustered_collection_is_sharded_by_its_id() {
    let it = Subject::new(cluster().await, "clustered").await;
    it.run(doc! { "create": "c", "clusteredIndex": { "key": { "_id": 1 }, "unique": true } }).await;
    it.c.insert_many(numbered(0..100)).await.unwrap();
    it.shard(doc! { "_id": 1 }).await;
    it.admin(doc! { "split": &it.ns, "find": { "_id": 1 } }).await;
    it.admin(doc! { "moveChunk": &it.ns, "find": { "_id": 99 }, "to": "s1", "_waitForDelete": true }).await;
    assert_eq!(it.counts("c").await, [50, 50, 0]);
    assert!(it.options_on(1, "c").await.contains_key("clusteredIndex"));
    assert_eq!(contents(&it.c).await, numbered(0..100));
}

#[tokio::test]
async fn sharding_again_is_harmless_with_the_same_key_and_refused_with_another() {
    let it = Subject::spread(cluster().await, "again").await;
    let reply = it.admin(doc! { "shardCollection": &it.ns, "key": { "k": 1.0 } }).await;
    assert_eq!(reply.get_str("collectionsharded").unwrap(), it.ns);
    assert_eq!(it.refusal(doc! { "shardCollection": &it.ns, "key": { "j": 1 } }).await, 23);
    it.admin(doc! { "reshardCollection": &it.ns, "key": { "k": 1 } }).await;
    assert_eq!(it.refusal(doc! { "reshardCollection": &it.ns, "key": { "j": 1 } }).await, 115);
    assert_eq!(it.layout().await, "MinKey:s0 50:s1");
}

#[tokio::test]
async fn a_collection_that_the_key_does_not_suit_is_left_unsharded() {
    let it = Subject::new(cluster().await, "unsuited").await;
    it.c.insert_one(doc! { "k": 1, "tags": [1, 2], "u": 1, "sparse": 1 }).await.unwrap();
    it.run(create_index(doc! { "tags": 1 }, "tags", doc! {})).await;
    it.run(create_index(doc! { "sparse": 1 }, "sparse", doc! { "sparse": true })).await;
    let shard =
        |key, unique: bool| it.refusal(doc! { "shardCollection": &it.ns, "key": key, "unique": unique });
    for key in [doc! { "k": 1 }, doc! { "tags": 1 }, doc! { "sparse": 1 }] {
        assert_eq!(shard(key, false).await, 72);
    }
    assert_eq!(shard(doc! { "k": "text" }, false).await, 2);
    assert_eq!(shard(doc! { "_id": "hashed" }, true).await, 72);
    it.run(create_index(doc! { "k": 1 }, "k", doc! {})).await;
    assert_eq!(shard(doc! { "k": 1 }, true).await, 72);
    assert_eq!(it.listing().await, None);

    it.run(doc! { "create": "capped", "capped": true, "size": 4096 }).await;
    it.run(doc! { "create": "series", "timeseries": { "timeField": "t" } }).await;
    it.run(doc! { "create": "view", "viewOn": "c" }).await;
    for (name, refusal) in [("capped", 72), ("series", 72), ("view", 166)] {
        let command = doc! { "shardCollection": format!("{}.{name}", it.db.name()), "key": { "k": 1 } };
        assert_eq!(it.refusal(command).await, refusal, "{name}");
    }
    assert_eq!(it.refusal(doc! { "shardCollection": "config.chunks", "key": { "k": 1 } }).await, 20);
    assert_eq!(code(it.db.run_command(doc! { "shardCollection": &it.ns, "key": { "u": 1 } }).await), 13);
}

#[tokio::test]
async fn a_unique_key_under_a_default_collation_gets_a_simple_index_on_every_shard() {
    let it = Subject::new(cluster().await, "collated").await;
    it.run(doc! { "create": "c", "collation": { "locale": "en", "strength": 2 } }).await;
    assert_eq!(it.refusal(doc! { "shardCollection": &it.ns, "key": { "_id": 1 } }).await, 72);
    it.admin(doc! { "shardCollection": &it.ns, "key": { "k": 1 }, "unique": true }).await;
    it.c.insert_many([doc! { "k": "B" }, doc! { "k": "b" }]).await.unwrap();
    it.admin(doc! { "moveRange": &it.ns, "min": { "k": "a" }, "toShard": "s1", "waitForDelete": true }).await;
    assert_eq!(it.counts("c").await, [1, 1, 0]);
    assert_eq!(it.c.count_documents(doc! { "k": "b" }).await.unwrap(), 2);
    assert_eq!(code(it.c.insert_one(doc! { "k": "b" }).await), 11000);
    let collated = create_index(doc! { "k": 1, "j": 1 }, "kj", doc! { "unique": true });
    assert_eq!(code(it.db.run_command(collated).await), 11000);
}

#[tokio::test]
async fn an_empty_collection_starts_in_its_zones() {
    let it = Subject::new(cluster().await, "zoned").await;
    let range = |min: i32, max: i32, zone: &str| doc! { "updateZoneKeyRange": &it.ns, "min": { "k": min }, "max": { "k": max }, "zone": zone };
    assert_eq!(it.refusal(range(10, 20, "east")).await, 177);
    it.admin(doc! { "addShardToZone": "s2", "zone": "east" }).await;
    it.admin(range(10, 20, "east")).await;
    assert_eq!(it.refusal(range(15, 30, "east")).await, 178);
    assert_eq!(it.refusal(doc! { "removeShardFromZone": "s2", "zone": "east" }).await, 163);
    assert_eq!(it.refusal(doc! { "shardCollection": &it.ns, "key": { "j": 1 } }).await, 61);
    it.shard(doc! { "k": 1, "j": 1 }).await;
    assert_eq!(it.layout().await, "MinKey:s0 10:s2 20:s0");
    it.c.drop().await.unwrap();
    it.admin(doc! { "removeShardFromZone": "s2", "zone": "east" }).await;
}

#[tokio::test]
async fn a_refined_key_splits_what_the_old_one_could_not() {
    let it = Subject::spread(cluster().await, "refined").await;
    it.c.insert_many((0..10).map(|j| doc! { "_id": 100 + j, "k": 70, "j": j })).await.unwrap();
    let before = contents(&it.c).await;
    let refine = |key| doc! { "refineCollectionShardKey": &it.ns, "key": key };
    assert_eq!(it.refusal(refine(doc! { "k": 1, "j": 1 })).await, 72);
    it.run(create_index(doc! { "k": 1, "j": 1 }, "kj", doc! {})).await;
    assert_eq!(it.refusal(refine(doc! { "j": 1, "k": 1 })).await, 72);
    it.admin(refine(doc! { "k": 1, "j": 1 })).await;
    assert_eq!(it.counts("c").await, [50, 60, 0]);
    assert_eq!(it.chunks().await[1].get_document("min").unwrap(), &doc! { "k": 50, "j": Bson::MinKey });
    it.admin(
        doc! { "moveRange": &it.ns, "min": { "k": 70, "j": 5 }, "toShard": "s2", "waitForDelete": true },
    )
    .await;
    assert_eq!(it.counts("c").await, [50, 26, 34]);
    assert_eq!(contents(&it.c).await, before);
}
