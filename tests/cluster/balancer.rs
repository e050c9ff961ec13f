//! Automatic splits, merges and moves, and what turns them off.

use std::time::{Duration, SystemTime};

use bson::{Bson, doc};
use shardgate_testkit::{Cluster, cluster, eventually, shared};
use tokio::sync::RwLock;

use crate::kit::{Subject, bulky, contents, create_index, number, numbered};

/// Taken for writing by a test that changes the whole cluster's settings.
static SETTINGS: RwLock<()> = RwLock::const_new(());

async fn cluster() -> &'static Cluster {
    shared!(Cluster, cluster!().balancer().start())
}

/// Sharded by `k` in chunks of 1 MB, which is 100 [`bulky`] documents.
async fn subject(name: &str, balanced: bool) -> Subject<'static> {
    let it = Subject::new(cluster().await, name).await;
    it.shard(doc! { "k": 1 }).await;
    it.admin(doc! { "configureCollectionBalancing": &it.ns, "chunkSize": 1, "enableBalancing": balanced })
        .await;
    it
}

/// Waits until the balancer has looked at everything, from start to end.
async fn a_round_passes(it: &Subject<'_>) {
    let rounds = || async { number(&it.admin(doc! { "balancerStatus": 1 }).await["numBalancerRounds"]) };
    let before = rounds().await;
    eventually("a round passes", || async { rounds().await >= before + 2 }).await;
}

#[tokio::test]
async fn chunks_split_as_they_grow_or_the_size_falls_and_merge_as_they_shrink() {
    let _settings = SETTINGS.read().await;
    let it = subject("sizes", false).await;
    it.admin(doc! { "configureCollectionBalancing": &it.ns, "chunkSize": 4 }).await;
    it.c.insert_many(bulky(0..500)).await.unwrap();
    eventually("it splits", || async { it.chunks().await.len() > 1 }).await;
    it.admin(doc! { "configureCollectionBalancing": &it.ns, "chunkSize": 1 }).await;
    eventually("it splits further", || async { it.chunks().await.len() >= 8 }).await;
    assert_eq!(it.counts("c").await, [500, 0]);
    it.c.delete_many(doc! { "k": { "$gte": 5 } }).await.unwrap();
    eventually("it merges", || async { it.chunks().await.len() == 1 }).await;
    assert_eq!(contents(&it.c).await, bulky(0..5));
}

#[tokio::test]
async fn a_chunk_of_one_key_value_is_marked_jumbo_and_still_moves() {
    let _settings = SETTINGS.read().await;
    let it = subject("jumbo", false).await;
    let mut documents = bulky(0..300);
    documents.iter_mut().zip(0..).for_each(|(document, n)| drop(document.insert("k", n / 150)));
    it.c.insert_many(&documents).await.unwrap();
    let jumbo =
        || async { it.config("chunks").count_documents(doc! { "ns": &it.ns, "jumbo": true }).await.unwrap() };
    eventually("both values are jumbo", || async { jumbo().await == 2 }).await;
    it.config("collections")
        .update_one(doc! { "_id": &it.ns }, doc! { "$set": { "noBalance": false } })
        .await
        .unwrap();
    eventually("one moves", || async { it.counts("c").await == [150, 150] && it.is_balanced().await }).await;
    assert_eq!(contents(&it.c).await, documents);
}

#[tokio::test]
async fn bytes_even_out_where_sizes_are_far_from_the_average() {
    let _settings = SETTINGS.read().await;
    let it = subject("skewed", false).await;
    let documents = [bulky(0..400), numbered(400..4000)].concat();
    it.c.insert_many(&documents).await.unwrap();
    it.admin(doc! { "configureCollectionBalancing": &it.ns, "enableBalancing": true }).await;
    eventually("it evens out", || it.is_balanced()).await;
    let bytes = it.bytes().await;
    assert!(bytes["s0"].abs_diff(bytes["s1"]) <= 1 << 18, "{bytes:?}");
    let back = doc! { "ns": &it.ns, "what": "moveChunk.from", "details.from": "s1" };
    assert_eq!(it.config("changelog").count_documents(back).await.unwrap(), 0);
    assert_eq!(contents(&it.c).await, documents);
}

#[tokio::test]
async fn a_full_collection_spreads_by_its_hashes() {
    let _settings = SETTINGS.read().await;
    let it = Subject::new(cluster().await, "hashes").await;
    it.c.insert_many(bulky(0..300)).await.unwrap();
    it.run(create_index(doc! { "_id": "hashed" }, "hash", doc! {})).await;
    it.shard(doc! { "_id": "hashed" }).await;
    it.admin(doc! { "configureCollectionBalancing": &it.ns, "chunkSize": 1 }).await;
    eventually("it evens out", || it.is_balanced()).await;
    assert!(it.counts("c").await.iter().all(|count| count.abs_diff(150) <= 13));
    assert_eq!(contents(&it.c).await, bulky(0..300));
}

#[tokio::test]
async fn a_move_that_fails_is_logged_and_tried_again() {
    let _settings = SETTINGS.read().await;
    let it = subject("blocked", true).await;
    let stranger = it.on(1).await.collection("c");
    stranger.insert_one(doc! { "k": 1 }).await.unwrap();
    it.c.insert_many(bulky(0..200)).await.unwrap();
    let aborted = doc! { "ns": &it.ns, "details.note": "aborted", "details.errmsg": "NamespaceExists" };
    eventually("it fails", || async {
        it.config("changelog").find_one(aborted.clone()).await.unwrap().is_some()
    })
    .await;
    assert!(!it.is_balanced().await);
    assert_eq!(stranger.delete_many(doc! {}).await.unwrap().deleted_count, 1);
    eventually("it evens out", || it.is_balanced()).await;
    assert!(it.counts("c").await.iter().all(|count| count.abs_diff(100) <= 13));
}

#[tokio::test]
async fn a_zone_draws_its_range_however_small() {
    let _settings = SETTINGS.read().await;
    let it = subject("zones", false).await;
    it.c.insert_many(numbered(0..100)).await.unwrap();
    it.admin(doc! { "addShardToZone": "s1", "zone": "top" }).await;
    it.admin(doc! { "updateZoneKeyRange": &it.ns, "min": { "k": 70 }, "max": { "k": Bson::MaxKey }, "zone": "top" }).await;
    let status = it.admin(doc! { "balancerCollectionStatus": &it.ns }).await;
    assert_eq!(status.get_str("firstComplianceViolation").unwrap(), "zoneViolation");
    a_round_passes(&it).await;
    assert_eq!(it.counts("c").await, [100, 0]);
    it.admin(doc! { "configureCollectionBalancing": &it.ns, "enableBalancing": true }).await;
    eventually("the zone is kept", || it.is_balanced()).await;
    assert_eq!(it.counts("c").await, [70, 30]);
    assert_eq!(it.layout().await, "MinKey:s0 70:s1");
}

#[tokio::test]
async fn nothing_happens_while_stopped_and_nothing_moves_outside_the_window() {
    let _settings = SETTINGS.write().await;
    let it = subject("stopped", true).await;
    it.admin(doc! { "balancerStop": 1 }).await;
    it.c.insert_many(bulky(0..400)).await.unwrap();
    // A running balancer looks every second.
    tokio::time::sleep(Duration::from_millis(2500)).await;
    assert_eq!(it.layout().await, "MinKey:s0");
    assert_eq!(it.admin(doc! { "balancerStatus": 1 }).await.get_str("mode").unwrap(), "off");

    let hour = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() / 3600;
    let set_window = async |start: u64, stop: u64| {
        let [start, stop] = [start, stop].map(|hours| format!("{:02}:00", (hour + hours) % 24));
        let window = doc! { "$set": { "activeWindow": { "start": start, "stop": stop } } };
        it.config("settings").update_one(doc! { "_id": "balancer" }, window).await.unwrap();
    };
    set_window(3, 4).await;
    it.admin(doc! { "balancerStart": 1 }).await;
    eventually("it splits", || async { it.chunks().await.len() > 4 }).await;
    a_round_passes(&it).await;
    assert_eq!(it.counts("c").await, [400, 0]);

    set_window(23, 3).await;
    eventually("it evens out", || it.is_balanced()).await;
    let counts = it.counts("c").await;
    assert!(counts[0].abs_diff(counts[1]) <= 26, "{counts:?}");
    a_round_passes(&it).await;
    assert_eq!(it.counts("c").await, counts);
}
