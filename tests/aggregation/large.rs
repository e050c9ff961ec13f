//! Results far larger than the proxy's memory, and the temporary collections that they need.

use bson::{Bson, bson};
use shardgate_protocol::{Document, doc};
use shardgate_testkit::{Cluster, RawClient, batch, cluster, cursor_id, eventually, size_from_env};

use crate::pair::{aggregate, raw, read, shard};

const DB: &str = "large";
const PROXY_MEGABYTES: u64 = 200;

/// Each document is a kilobyte and a group of its own, so 1,000,000 is the full size.
#[tokio::test]
async fn large_merges_spill_in_flat_memory_and_leave_nothing_behind() {
    let count = size_from_env("SHARDGATE_TEST_LARGE_DOCUMENTS", 30_000) as i64;
    let cluster = cluster!().start().await;
    let mut client = cluster.raw().await;
    shard(&mut client, "large.c", &bson!({"_id": "hashed"}), &[], 2).await;
    let pad = "x".repeat(1030);
    for start in (0..count).step_by(2000) {
        // 7919 is a prime that divides no round count, so each rank is taken once.
        let document =
            |id: i64| doc! { "_id" => id, "o" => doc! { "rank" => id * 7919 % count }, "pad" => pad };
        let documents: Vec<Document> = (start..count.min(start + 2000)).map(document).collect();
        client.ok(DB, doc! { "insert" => "c", "documents" => documents }).await;
    }

    let sort = bson!({"$sort": {"o.rank": 1}});
    let group = bson!({"$group": {"_id": "$o.rank", "n": {"$sum": 1}, "pad": {"$max": {"$substrBytes": ["$pad", 0, 300]}}}});
    // The shards sort the first. The second's keys can't be merged by the proxy, so one mongod sorts it all.
    let spilled_sort = bson!([{"$set": {"seen": true}}, &sort]);
    for (pipeline, path) in [
        (bson!([&sort]), "o.rank"),
        (spilled_sort.clone(), "o.rank"),
        (bson!([&group, {"$sort": {"_id": 1}}]), "_id"),
    ] {
        assert_eq!(count_in_order(&mut client, pipeline, path).await, count);
    }
    read(&mut client, DB, &aggregate("c", bson!([&group, {"$out": "groups"}]))).await.unwrap();
    assert_eq!(client.ok(DB, doc! { "count" => "groups" }).await.get_i64("n"), Some(count));
    let peak = peak_megabytes(cluster.proxies[0].pid());
    println!("the proxy's peak memory was {peak} MB for {count} documents");
    assert!(peak < PROXY_MEGABYTES, "{peak} MB");
    eventually("the merges' collections are dropped", || async { temporaries(&cluster).await == 0 }).await;

    let open = raw(&aggregate("c", spilled_sort));
    let id = cursor_id(&client.ok(DB, open.clone()).await);
    assert_eq!(temporaries(&cluster).await, 1);
    client.ok(DB, doc! { "killCursors" => "c", "cursors" => [id] }).await;
    eventually("a killed cursor's collection is dropped", || async { temporaries(&cluster).await == 0 })
        .await;

    client.ok(DB, open).await;
    cluster.proxies[0].kill();
    assert_eq!(temporaries(&cluster).await, 1);
    cluster.proxies[0].restart().await;
    eventually("a crashed proxy's collection is dropped", || async { temporaries(&cluster).await == 0 })
        .await;
}

/// Reads a result whose `path` must count up from 0, without keeping it.
async fn count_in_order(client: &mut RawClient, pipeline: Bson, path: &str) -> i64 {
    let mut reply = client.ok(DB, raw(&aggregate("c", pipeline))).await;
    let mut next = 0;
    loop {
        for document in batch(&reply) {
            assert_eq!(document.get_path(path).and_then(|value| value.as_i64()), Some(next));
            next += 1;
        }
        match cursor_id(&reply) {
            0 => return next,
            id => reply = client.ok(DB, doc! { "getMore" => id, "collection" => "c" }).await,
        }
    }
}

async fn temporaries(cluster: &Cluster) -> usize {
    let list = bson!({"listCollections": 1, "nameOnly": true, "filter": {"name": {"$regex": "^merge"}}});
    let mut count = 0;
    for shard in &cluster.shards {
        count += read(&mut shard.servers[0].raw().await, "shardgate", &list).await.unwrap().len();
    }
    count
}

/// The most that the process has had resident, or where the system doesn't say, what it has now.
fn peak_megabytes(pid: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_else(|_| {
        let ps = std::process::Command::new("ps")
            .args(["-o", "rss=", "-p", &pid.to_string()])
            .output()
            .expect("ps runs");
        format!("VmHWM: {}", String::from_utf8_lossy(&ps.stdout))
    });
    let kilobytes =
        status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next()?.parse::<u64>().ok());
    kilobytes.expect("a size") / 1024
}
