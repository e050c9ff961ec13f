//! Clients work through two proxies while ranges move and processes fail, and every answer is checked.
//!
//! `SHARDGATE_FAULT_SECONDS` sets how long each test runs, and `SHARDGATE_TEST_SEED` repeats its faults.

mod clients;
mod config_store;
mod history;
mod nemesis;
mod throng;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use bson::{Document, doc};
use futures::TryStreamExt;
use futures::future::join_all;
use mongodb::Client;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use shardgate_testkit::{
    Cluster, ClusterBuilder, PATIENCE, cluster, eventually, eventually_ok, seed, size_from_env,
};
use tokio::task::JoinSet;

use crate::clients::{KEYS, Layout, Workload};

const LEAST_MOVES: u64 = 8;
const COPIES_GONE_WITHIN: Duration = Duration::from_secs(30);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_request_fails_while_ranges_move_constantly() {
    run(&builder().separate(1, 2, 1).start().await, false).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn standalones_lose_nothing() {
    // The second shard is adopted, so that its clean-up goes by receipts.
    let cluster = builder().shards(1).spares(1).separate(3, 2, 2).relayed().start().await;
    cluster.shards[1].client().await.database("legacy").collection("c").insert_one(doc! {}).await.unwrap();
    cluster.add_shard(1).await;
    run(&cluster, true).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn replica_sets_lose_nothing() {
    let members = size_from_env("SHARDGATE_FAULT_MEMBERS", 1) as usize;
    let cluster = builder().replica_sets(members).separate(3, 2, 2).relayed().auth().tls().start().await;
    if !is_timed() {
        return run(&cluster, true).await;
    }
    throng::load(&cluster).await;
    let stop = AtomicBool::new(false);
    let others = async {
        run(&cluster, true).await;
        stop.store(true, SeqCst);
    };
    tokio::join!(others, throng::run(&cluster, &stop));
}

/// `SHARDGATE_FAULT_BINARY` names a build that a long run keeps to while the tree changes.
fn builder() -> ClusterBuilder {
    std::env::var("SHARDGATE_FAULT_BINARY").map_or_else(|_| cluster!(), ClusterBuilder::new)
}

/// A short run shares its machine with other tests, so only a long one is held to time limits.
fn is_timed() -> bool {
    std::env::var("SHARDGATE_FAULT_SECONDS").is_ok()
}

async fn run(cluster: &Cluster, faults: bool) {
    let mut rng = StdRng::seed_from_u64(seed());
    let workloads = [
        Workload::load(cluster, Layout::Ranged).await,
        Workload::load(cluster, Layout::Hashed).await,
        Workload::load(cluster, Layout::Whole).await,
    ];
    let mut clients = JoinSet::new();
    for workload in &workloads {
        workload.start(cluster, &mut clients, &mut rng).await;
    }

    let until = Instant::now() + Duration::from_secs(size_from_env("SHARDGATE_FAULT_SECONDS", 6));
    let is_sound = || workloads.iter().all(|workload| workload.history.violations().is_empty());
    // Without faults there is time to make sure that ranges have moved, however busy the machine is.
    let has_moved = || faults || workloads.iter().all(|workload| workload.moves.load(SeqCst) >= LEAST_MOVES);
    while (Instant::now() < until || (!has_moved() && until.elapsed() < PATIENCE)) && is_sound() {
        if faults {
            nemesis::strike(cluster, &mut rng, &workloads.each_ref().map(|it| &it.history)).await;
        }
        tokio::time::sleep(Duration::from_millis(rng.random_range(300..2500))).await;
    }
    let healed = Instant::now();
    for (workload, moves) in workloads.each_ref().map(|workload| (workload, workload.moves.load(SeqCst))) {
        eventually("ranges move after the last fault", || async { workload.moves.load(SeqCst) > moves })
            .await;
        workload.stop.store(true, SeqCst);
    }
    clients.join_all().await;
    for workload in &workloads {
        println!("{}: {} moves, {}", workload.name, workload.moves.load(SeqCst), workload.history.summary());
        assert_eq!(workload.history.violations(), [""; 0]);
        assert!(faults || workload.moves.load(SeqCst) >= LEAST_MOVES);
        assert!(faults || workload.history.errors().is_empty(), "{:#?}", workload.history.errors());
    }
    let shared = cluster.proxies.iter().map(|it| it.metric("shardgate_coalesced_requests_total", &[]));
    assert!(faults || join_all(shared).await.iter().sum::<f64>() > 0.0, "no request shared a command");
    let (proxy, shards) =
        (cluster.client().await, join_all(cluster.shards.iter().map(|it| it.client())).await);
    let contents = join_all(workloads.iter().map(|workload| at_rest(&proxy, &shards, workload))).await;
    let took = healed.elapsed();
    println!("no copy was left {took:?} after the last fault");
    for (workload, documents) in workloads.iter().zip(contents) {
        check_end_state(&proxy, workload, &documents).await;
    }
    assert!(!is_timed() || took < COPIES_GONE_WITHIN);
}

/// Waits until the shards hold exactly what the proxy shows, and returns that.
async fn at_rest(proxy: &Client, shards: &[Client], workload: &Workload) -> Vec<Document> {
    let read = async |client: &Client| -> mongodb::error::Result<Vec<Document>> {
        workload.collection(client).find(doc! {}).projection(doc! { "pad": 0 }).await?.try_collect().await
    };
    let ids = |documents: &[Document]| {
        let mut ids =
            Vec::from_iter(documents.iter().map(|document| document.get_str("_id").unwrap().to_owned()));
        ids.sort();
        ids
    };
    eventually_ok("no stray copy is left", || async {
        let (shown, mut stored) = (read(proxy).await?, Vec::new());
        for shard in shards {
            stored.extend(read(shard).await?);
        }
        let counts = format!("{} shown and {} stored", shown.len(), stored.len());
        if ids(&shown) == ids(&stored) { Ok(shown) } else { Err(Box::<dyn std::error::Error>::from(counts)) }
    })
    .await
}

/// The documents agree with the history, and each is where its key leads.
async fn check_end_state(proxy: &Client, workload: &Workload, documents: &[Document]) {
    workload.history.check_end(documents);
    assert_eq!(workload.history.violations(), [""; 0]);

    let collection = workload.collection(proxy);
    let mut targeted = 0;
    for key in 0..KEYS {
        targeted +=
            eventually_ok("a count by key", || collection.count_documents(doc! { "k": key }).into_future())
                .await;
    }
    assert_eq!(targeted as usize, documents.len(), "some document is not on the shard that owns its key");
}
