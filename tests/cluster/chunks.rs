//! Splitting, merging and moving by hand.

use bson::{Bson, doc};

use crate::kit::{Subject, cluster, contents, numbered};

#[tokio::test]
async fn chunks_split_and_merge_in_the_catalog() {
    let it = Subject::spread(cluster().await, "split").await;
    it.admin(doc! { "split": &it.ns, "middle": { "k": 10 } }).await;
    it.admin(doc! { "split": &it.ns, "middle": [{ "k": 20 }, { "k": 30 }] }).await;
    it.admin(doc! { "split": &it.ns, "bounds": [{ "k": 50 }, { "k": Bson::MaxKey }] }).await;
    assert_eq!(it.layout().await, "MinKey:s0 10:s0 20:s0 30:s0 50:s1 75:s1");
    let merge = |min: i32, max: i32| doc! { "mergeChunks": &it.ns, "bounds": [{ "k": min }, { "k": max }] };
    assert_eq!(it.refusal(merge(30, 75)).await, 20);
    assert_eq!(it.refusal(merge(10, 25)).await, 20);
    it.admin(merge(10, 30)).await;
    it.admin(doc! { "mergeAllChunksOnShard": &it.ns, "shard": "s1" }).await;
    assert_eq!(it.layout().await, "MinKey:s0 10:s0 30:s0 50:s1");
    assert_eq!(contents(&it.c).await, numbered(0..100));
}

#[tokio::test]
async fn bad_arguments_change_nothing() {
    let it = Subject::new(cluster().await, "bad").await;
    assert_eq!(it.refusal(doc! { "split": &it.ns, "middle": { "k": 1 } }).await, 118);
    assert_eq!(it.refusal(doc! { "moveChunk": &it.ns, "find": { "k": 1 }, "to": "s1" }).await, 118);
    assert_eq!(it.refusal(doc! { "balancerCollectionStatus": &it.ns }).await, 118);
    it.shard(doc! { "k": 1 }).await;
    let refusals = [
        (doc! { "split": &it.ns, "find": { "k": 1 } }, 72),
        (doc! { "split": &it.ns, "middle": { "j": 1 } }, 2),
        (doc! { "split": &it.ns, "middle": { "k": Bson::MinKey } }, 2),
        (doc! { "split": &it.ns, "middle": 5 }, 14),
        (doc! { "split": &it.ns }, 2),
        (doc! { "split": 7 }, 14),
        (doc! { "moveChunk": &it.ns, "find": { "k": 1 }, "to": "s9" }, 70),
        (doc! { "moveChunk": &it.ns, "find": { "k": { "$gt": 1 } }, "to": "s1" }, 61),
        (doc! { "moveChunk": &it.ns, "bounds": [{ "k": 1 }, { "k": 2 }], "to": "s1" }, 2),
        (doc! { "moveRange": &it.ns, "min": { "k": 2 }, "max": { "k": 1 }, "toShard": "s1" }, 2),
        (doc! { "moveRange": &it.ns, "min": { "k": 2 } }, 40414),
        (doc! { "configureCollectionBalancing": &it.ns, "chunkSize": 2000 }, 72),
    ];
    for (command, refusal) in refusals {
        assert_eq!(it.refusal(command.clone()).await, refusal, "{command}");
    }
    assert_eq!(it.layout().await, "MinKey:s0");
}

#[tokio::test]
async fn a_range_moves_with_its_own_bounds_and_is_logged() {
    let it = Subject::spread(cluster().await, "range").await;
    let range = doc! { "moveRange": &it.ns, "min": { "k": 40 }, "max": { "k": 60 }, "toShard": "s2", "waitForDelete": true };
    it.admin(range.clone()).await;
    it.admin(range).await;
    assert_eq!(it.layout().await, "MinKey:s0 40:s2 50:s2 60:s1");
    assert_eq!(it.counts("c").await, [40, 40, 20]);
    let moved =
        doc! { "what": "moveChunk.from", "ns": &it.ns, "details.note": "success", "details.to": "s2" };
    assert_eq!(it.config("changelog").count_documents(moved).await.unwrap(), 1);

    it.admin(doc! { "setAllowMigrations": &it.ns, "allowMigrations": false }).await;
    let back = doc! { "moveChunk": &it.ns, "bounds": [{ "k": 40 }, { "k": 50 }], "to": "s0" };
    assert_eq!(it.refusal(back.clone()).await, 117);
    it.admin(doc! { "setAllowMigrations": &it.ns, "allowMigrations": true }).await;
    assert!(it.admin(back).await.contains_key("millis"));
    assert_eq!(contents(&it.c).await, numbered(0..100));
}

#[tokio::test]
async fn a_shard_with_documents_of_its_own_receives_nothing() {
    let it = Subject::spread(cluster().await, "stranger").await;
    it.on(2).await.collection("c").insert_one(doc! { "k": 5 }).await.unwrap();
    assert_eq!(it.refusal(doc! { "moveChunk": &it.ns, "find": { "k": 60 }, "to": "s2" }).await, 48);
    assert_eq!(it.counts("c").await, [50, 50, 1]);
    assert_eq!(contents(&it.c).await, numbered(0..100));
}
