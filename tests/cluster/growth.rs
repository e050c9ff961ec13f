//! One shard's data spreads over four and drains from one, unaided and under traffic.
//!
//! `SHARDGATE_TEST_BALANCE_MB=1024` runs it at full size, with chunks of the default 64 MB.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bson::doc;
use futures::TryStreamExt;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use shardgate_testkit::{PATIENCE, cluster, seed, size_from_env};

use crate::kit::{Subject, bulky};

#[tokio::test]
async fn data_spreads_over_new_shards_and_drains_from_one() {
    let megabytes = size_from_env("SHARDGATE_TEST_BALANCE_MB", 16) as i32;
    let cluster = cluster!().shards(1).spares(3).balancer().start().await;
    let it = Subject::new(&cluster, "growth").await;
    it.config("settings")
        .insert_one(doc! { "_id": "chunksize", "value": (megabytes / 16).clamp(1, 64) })
        .await
        .unwrap();
    it.shard(doc! { "k": 1 }).await;
    let count = megabytes * 102;
    for first in (0..count).step_by(204) {
        it.c.insert_many(bulky(first..count.min(first + 204))).await.unwrap();
    }

    let done = AtomicBool::new(false);
    let traffic = async {
        let (mut random, mut counters) = (StdRng::seed_from_u64(seed()), BTreeMap::<i32, i32>::new());
        while !done.load(Ordering::Relaxed) {
            let k = random.random_range(0..count);
            let before =
                it.c.find_one_and_update(doc! { "k": k }, doc! { "$inc": { "n": 1 } }).await.unwrap();
            let counter = counters.entry(k).or_default();
            assert_eq!(before.expect("no document is missed").get_i32("n").unwrap(), *counter);
            *counter += 1;
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        counters
    };
    let reshape = async {
        for shard in 1..4 {
            cluster.add_shard(shard).await;
        }
        settle(&it, megabytes, 4).await;
        it.admin(doc! { "removeShard": "s2" }).await;
        settle(&it, megabytes, 3).await;
        assert_eq!(it.admin(doc! { "removeShard": "s2" }).await.get_str("state").unwrap(), "completed");
        done.store(true, Ordering::Relaxed);
    };
    let (counters, ()) = tokio::join!(traffic, reshape);
    println!("{} updates ran meanwhile", counters.values().sum::<i32>());

    let counts = it.counts("c").await;
    assert_eq!((counts.iter().sum::<u64>(), counts[2]), (count as u64, 0));
    let mut found = it.c.find(doc! {}).sort(doc! { "k": 1 }).await.unwrap();
    for k in 0..count {
        let mut expected = bulky(k..k + 1).remove(0);
        expected.insert("n", counters.get(&k).copied().unwrap_or(0));
        assert!(found.try_next().await.unwrap() == Some(expected), "document {k} differs");
    }
    assert_eq!(found.try_next().await.unwrap(), None);
}

/// Waits until the balancer is content, and checks that it has reason to be.
async fn settle(it: &Subject<'_>, megabytes: i32, shards: usize) {
    let started = Instant::now();
    while !it.is_balanced().await {
        assert!(
            started.elapsed() < PATIENCE + Duration::from_secs(megabytes as u64),
            "{:?}",
            it.bytes().await
        );
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let bytes = it.bytes().await;
    println!("even after {:.1?}: {bytes:?}", started.elapsed());
    let (least, most) = (bytes.values().min().unwrap(), bytes.values().max().unwrap());
    assert!(bytes.len() == shards && most - least <= least / 10, "{bytes:?}");
}
