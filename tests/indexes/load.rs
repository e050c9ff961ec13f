//! Balancing by load.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bson::{Document, doc};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use shardgate_testkit::{Cluster, cluster, eventually, eventually_ok, seed, size_from_env};
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::fixture::{Spread, all, documents, heed_light_load, standalones};

/// Makes up to `per_second` requests a second, one at a time, until `watch` ends.
async fn under_load<T>(per_second: u32, mut request: impl AsyncFnMut(), watch: impl Future<Output = T>) -> T {
    let stop = AtomicBool::new(false);
    let load = async {
        let mut ticks = interval(Duration::from_secs(1) / per_second);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !stop.load(Relaxed) {
            ticks.tick().await;
            request().await;
        }
    };
    let watch = async { (watch.await, stop.store(true, Relaxed)).0 };
    tokio::join!(load, watch).1
}

/// The finds on the collection that each shard has served, by its own count.
async fn served(spread: &Spread<'_>) -> Vec<i64> {
    let mut served = Vec::new();
    for shard in &spread.cluster.shards {
        let top = shard.client().await.database("admin").run_command(doc! { "top": 1 }).await.unwrap();
        let totals = top.get_document("totals").unwrap().get_document(&spread.namespace).unwrap();
        let count = totals.get_document("queries").unwrap().get("count").unwrap();
        served.push(count.as_i64().or(count.as_i32().map(i64::from)).unwrap());
    }
    served
}

/// The reasons for the moves that were made for load.
async fn load_moves(spread: &Spread<'_>) -> Vec<String> {
    let log = spread.db.client().database("config").collection("changelog");
    let moves = all(&log, doc! { "ns": &spread.namespace, "details.reason": { "$regex": "^load" } }).await;
    moves.iter().map(|it| it.get_document("details").unwrap().get_str("reason").unwrap().into()).collect()
}

async fn status(cluster: &Cluster, list: &str) -> Vec<Document> {
    documents(&cluster.admin(doc! { "loadStatus": 1 }).await, list)
}

#[tokio::test]
async fn a_hot_range_is_spread_over_four_shards_and_moves_then_stop() {
    let cluster = cluster!().shards(4).balancer().start().await;
    heed_light_load(&cluster).await;
    let spread = Spread::new(&cluster, "skew").await;
    spread.c.insert_many((0..400).map(|k| doc! { "k": k })).await.unwrap();
    spread.balance(true).await;

    let (rng, began) = (&mut StdRng::seed_from_u64(seed()), Instant::now());
    let request = async || {
        let k = if rng.random_bool(0.9) { rng.random_range(140..160) } else { rng.random_range(0..400) };
        assert!(spread.c.find_one(doc! { "k": k }).await.unwrap().is_some());
    };
    under_load(200, request, async {
        let is_hottest = |range: &Document| {
            range.get_str("shard").unwrap() == "s1" && range.get_f64("share").unwrap() > 0.8
        };
        eventually("the hot range is named", || async {
            status(&cluster, "ranges").await.iter().any(is_hottest)
        })
        .await;
        let quiet = Duration::from_secs(size_from_env("SHARDGATE_TEST_QUIET_SECONDS", 8) as u64);
        let (busiest, moves) = loop {
            let (moves, before) = (load_moves(&spread).await, served(&spread).await);
            sleep(if moves.len() < 2 { Duration::from_secs(1) } else { quiet }).await;
            let counts =
                Vec::from_iter(served(&spread).await.iter().zip(before).map(|(now, then)| now - then));
            let busiest = *counts.iter().max().unwrap() as f64 / counts.iter().sum::<i64>() as f64;
            if busiest < 0.45 && load_moves(&spread).await == moves {
                break (busiest, moves);
            }
            assert!(began.elapsed() < Duration::from_secs(120) + quiet, "{counts:?} after {moves:?}");
        };
        println!("the busiest shard serves {busiest:.2} after {:?}: {moves:#?}", began.elapsed() - quiet);
        assert!(moves.len() <= 6 && moves[0].starts_with("load: shard s1 serves"), "{moves:?}");
    })
    .await;
}

#[tokio::test]
async fn the_remedy_for_a_hot_key_spreads_its_writes_and_its_reads_stay_right() {
    let cluster = standalones().await;
    let (spread, written) = (Spread::new(cluster, "suffix").await, AtomicU64::new(0));
    let request = async || {
        spread.c.insert_one(doc! { "k": 7 }).await.unwrap();
        if written.fetch_add(1, Relaxed) % 50 == 0 {
            assert_eq!(spread.c.count_documents(doc! { "k": 7 }).await.unwrap(), written.load(Relaxed));
        }
    };
    under_load(150, request, async {
        let finding = eventually_ok("the key is named", || async {
            let mut findings = status(cluster, "findings").await.into_iter();
            findings.find(|it| it.get_str("ns").unwrap() == spread.namespace).ok_or("no finding")
        })
        .await;
        assert_eq!(finding.get_document("key").unwrap(), &doc! { "k": 7 });
        assert!(finding.get_str("remedy").unwrap().contains(r#"{ "k": 1, "_id": "hashed" }"#), "{finding}");

        let key = doc! { "k": 1, "_id": "hashed" };
        spread.try_index(doc! { "key": &key, "name": "suffixed" }).await.unwrap();
        cluster.admin(doc! { "refineCollectionShardKey": &spread.namespace, "key": key }).await;
        spread.balance(true).await;
        eventually("the key is divided", || async { !load_moves(&spread).await.is_empty() }).await;
        let since = doc! { "_id": { "$gt": bson::oid::ObjectId::new() } };
        eventually("new writes reach several shards", || async {
            let mut reached = 0;
            for shard in 0..4 {
                reached += usize::from(!all(&spread.on_shard(shard).await, since.clone()).await.is_empty());
            }
            reached > 1
        })
        .await;
    })
    .await;
    assert_eq!(all(&spread.c, doc! { "k": 7 }).await.len() as u64, written.load(Relaxed));
}
