//! Unique values that are claimed, changed and freed while data and entries move and processes die.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bson::{Document, doc};
use futures::future::join_all;
use mongodb::Collection;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use shardgate_testkit::{Cluster, cluster, eventually, eventually_ok, seed, size_from_env};

use crate::fixture::{DUPLICATE_KEY, Spread, all, code, counts};

const VALUES: i32 = 24;
/// Documents with the values from here on are never changed.
const STEADY: i32 = 1000;

#[tokio::test]
async fn a_batch_by_id_claims_once_what_a_proxy_that_has_stopped_wrote() {
    let cluster = cluster!().separate(1, 2, 1).start().await;
    let spread = Spread::new(&cluster, "reloaded").await;
    let document = |id: i32| doc! { "_id": id, "k": id * 4 };
    let loader = spread.through(1).await;
    for id in 0..50 {
        loader.insert_one(document(id)).await.unwrap();
    }
    cluster.proxies[1].terminate().await;
    let replace = |id: i32| doc! { "q": { "_id": id }, "u": document(id), "upsert": true };
    let batch = doc! { "update": "c", "updates": Vec::from_iter((0..50).map(replace)) };
    assert_eq!(spread.db.run_command(batch).await.unwrap().get_i32("n").unwrap(), 50);
    assert_eq!(cluster.proxies[0].metric("shardgate_index_claims_total", &[]).await, 50.0);
}

#[tokio::test]
async fn a_value_that_one_proxy_freed_is_free_through_another_without_the_config_store() {
    let cluster = cluster!().separate(1, 2, 1).start().await;
    let spread = Spread::new(&cluster, "freed").await;
    spread.index("email", "unique").await;
    let other = spread.through(1).await;
    other.insert_one(doc! { "k": 1, "email": "first" }).await.unwrap();
    cluster.config_nodes[0].kill();
    for (round, c) in [&spread.c, &other, &spread.c].into_iter().enumerate() {
        let people = (0..50).map(|n| doc! { "_id": n, "k": (n + round as i32) % 2 * 100, "email": n });
        c.insert_many(people).await.unwrap();
        assert_eq!(code(&c.insert_one(doc! { "k": 1, "email": 7 }).await), DUPLICATE_KEY);
        assert_eq!(c.delete_many(doc! { "email": { "$gte": 0 } }).await.unwrap().deleted_count, 50);
    }
}

#[tokio::test]
async fn indexes_survive_moves_and_crashes() {
    let cluster = cluster!().shards(4).separate(1, 2, 1).start().await;
    values_stay_unique_findable_and_free(&cluster).await;
    a_build_resumes_after_its_migrator_dies(&cluster).await;
}

async fn values_stay_unique_findable_and_free(cluster: &Cluster) {
    let mut spread = Spread::new(cluster, "faults").await;
    spread.index("email", "unique").await;
    spread.index("alias", "global").await;
    spread.c = cluster.client().await.database(spread.db.name()).collection("c");
    let steady = (0..20).map(|n| doc! { "k": n * 20, "email": STEADY + n, "alias": STEADY + n });
    spread.c.insert_many(steady).await.unwrap();

    let (seed, stop, applied) = (seed(), AtomicBool::new(false), AtomicUsize::new(0));
    let clients = join_all((0..5).map(|client| churn(&spread.c, seed ^ client, &stop, &applied)));
    let disturb = async {
        let rng = &mut StdRng::seed_from_u64(seed);
        for round in 0..size_from_env("SHARDGATE_TEST_FAULTS", 4) {
            let goal = applied.load(Relaxed) + 15;
            eventually("writes go on", || async { applied.load(Relaxed) >= goal }).await;
            let (find, to) = (doc! { "k": rng.random_range(0..400) }, format!("s{}", rng.random_range(0..4)));
            let moving = cluster.try_admin(doc! { "moveChunk": &spread.namespace, "find": find, "to": to });
            let fault = async {
                tokio::time::sleep(Duration::from_millis(rng.random_range(0..200))).await;
                match round % 4 {
                    1 => cluster.migrators[0].restart().await,
                    3 => cluster.shards[rng.random_range(0..4)].servers[0].restart().await,
                    _ => cluster.proxies[rng.random_range(0..2)].restart().await,
                }
            };
            // The move's reply may be lost with its proxy.
            drop(tokio::join!(moving, fault));
        }
        drain(&spread, "s3").await;
        stop.store(true, Relaxed);
    };
    tokio::join!(clients, disturb);

    let stored = all(&spread.c, doc! {}).await;
    let mut held = HashSet::new();
    for document in &stored {
        assert!(held.insert(document.get_i32("email").unwrap()), "a duplicate in {stored:?}");
        for field in ["email", "alias", "_id"] {
            assert!(
                all(&spread.c, doc! { field: document.get(field) }).await.contains(document),
                "{document}"
            );
        }
    }
    for value in 0..VALUES {
        let taken = code(&spread.c.insert_one(doc! { "k": 1, "email": value }).await);
        assert_eq!(taken, if held.contains(&value) { DUPLICATE_KEY } else { 0 }, "value {value}");
    }
    for name in ["email", "alias", "_id_"] {
        assert_eq!(counts(&spread.check(name, true).await, ["missing", "duplicates"]), [0, 0], "{name}");
    }
    spread.db.drop().await.unwrap();
}

/// Errors are expected: what counts is what the reads see.
async fn churn(c: &Collection<Document>, seed: u64, stop: &AtomicBool, applied: &AtomicUsize) {
    let rng = &mut StdRng::seed_from_u64(seed);
    while !stop.load(Relaxed) {
        let (id, k, value) =
            (rng.random_range(0..VALUES), rng.random_range(0..400), rng.random_range(0..VALUES));
        let set = |fields| c.update_one(doc! { "_id": id }, doc! { "$set": fields }).into_future();
        let outcome = match rng.random_range(0..10) {
            0..=2 => code(&c.insert_one(doc! { "_id": id, "k": k, "email": value, "alias": value }).await),
            3 | 4 => code(&set(doc! { "email": value, "alias": value }).await),
            5 => code(&set(doc! { "k": k, "email": value, "alias": value }).await),
            6 => code(&c.delete_one(doc! { "email": value }).await),
            _ => {
                let field = if rng.random() { "email" } else { "alias" };
                let found = c.count_documents(doc! { field: STEADY + value % 20 }).await;
                assert!(matches!(found, Ok(1) | Err(_)), "a lookup by {field} found {found:?}");
                continue;
            }
        };
        applied.fetch_add(usize::from(outcome == 0), Relaxed);
    }
}

/// Takes a shard away, and with it a part of every index's entries.
async fn drain(spread: &Spread<'_>, shard: &str) {
    let cluster = spread.cluster;
    let relocate = doc! { "movePrimary": spread.db.name(), "to": "s0" };
    eventually_ok("the primary is elsewhere", || cluster.try_admin(relocate.clone())).await;
    spread.balance(true).await;
    cluster.admin(doc! { "balancerStart": 1 }).await;
    eventually_ok("the shard is drained", || async {
        let reply = cluster.admin(doc! { "removeShard": shard }).await;
        if reply.get_str("state").unwrap() == "completed" { Ok(()) } else { Err(reply) }
    })
    .await;
    cluster.admin(doc! { "balancerStop": 1 }).await;
}

async fn a_build_resumes_after_its_migrator_dies(cluster: &Cluster) {
    let spread = Spread::unsharded(cluster, "resume").await;
    cluster.shard_collection(&spread.namespace, doc! { "k": "hashed" }).await;
    spread.c.insert_many((0..6000).map(|n| doc! { "k": n, "n": n })).ordered(false).await.unwrap();
    let migrator = &cluster.migrators[0];
    let read = || migrator.metric("shardgate_index_built_documents_total", &[]);
    let before = read().await;
    let crash = async {
        eventually("the build is under way", || async { read().await > before }).await;
        migrator.restart().await;
    };
    tokio::join!(spread.index("n", "unique"), crash);
    assert_eq!(counts(&spread.check("n", false).await, ["documents", "entries", "missing"]), [6000, 6000, 0]);
    assert_eq!(code(&spread.c.insert_one(doc! { "k": -1, "n": 5999 }).await), DUPLICATE_KEY);
}
