//! Making, adopting and dropping global indexes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bson::doc;
use shardgate_testkit::{Cluster, eventually};

use crate::fixture::{DUPLICATE_KEY, Spread, code, counts, listed, standalones};

/// Waits until no shard has the collection of entries with this namespace.
async fn await_dropped(cluster: &Cluster, entries: &str) {
    for shard in &cluster.shards {
        let db = shard.client().await.database("shardgate");
        let is_gone =
            || async { !db.list_collection_names().await.unwrap().iter().any(|it| entries.ends_with(it)) };
        eventually("the entries are dropped", is_gone).await;
    }
}

#[tokio::test]
async fn a_build_that_finds_duplicates_gives_an_example_and_leaves_nothing() {
    let spread = Spread::new(standalones().await, "duplicates").await;
    spread.c.insert_many((0..400).map(|k| doc! { "k": k, "n": if k == 390 { 7 } else { k } })).await.unwrap();
    let failed = spread.try_index(doc! { "key": { "n": 1 }, "name": "n", "unique": true }).await;
    assert_eq!(code(&failed), DUPLICATE_KEY);
    assert!(failed.unwrap_err().to_string().contains("dup key: { n: 7 }"));
    assert_eq!((spread.listed("n").await, spread.status("n").await), (None, None));
    spread.c.insert_one(doc! { "k": 1, "n": 7 }).await.unwrap();

    spread.c.delete_many(doc! { "n": 7 }).await.unwrap();
    spread.index("n", "unique").await;
    let entries = spread.status("n").await.unwrap().get_str("entries").unwrap().to_owned();
    spread.c.drop_index("n").await.unwrap();
    spread.through(1).await.insert_one(doc! { "k": 301, "n": 1 }).await.unwrap();
    await_dropped(spread.cluster, &entries).await;
}

#[tokio::test]
async fn a_build_takes_in_the_writes_that_run_beside_it() {
    let spread = Spread::new(standalones().await, "online").await;
    spread.c.insert_many((0..2500).map(|n| doc! { "k": n % 400, "n": n })).await.unwrap();
    let built = AtomicBool::new(false);
    let writing = async {
        let c = spread.through(1).await;
        for n in (0..2500).take_while(|_| !built.load(Relaxed)) {
            c.update_one(doc! { "k": n % 400, "n": n }, doc! { "$set": { "n": -1 - n } }).await.unwrap();
            c.insert_one(doc! { "k": (n + 200) % 400, "n": n }).await.unwrap();
        }
    };
    tokio::join!(writing, async {
        spread.index("n", "unique").await;
        built.store(true, Relaxed);
    });
    assert_eq!(counts(&spread.check("n", false).await, ["missing", "duplicates"]), [0, 0]);
}

#[tokio::test]
async fn sharding_keeps_a_unique_index_and_unsharding_gives_it_back() {
    let spread = Spread::unsharded(standalones().await, "adopt").await;
    spread.index("email", "unique").await;
    spread.index("k", "global").await;
    spread.c.insert_many((0..4).map(|n| doc! { "_id": n, "k": n * 100, "email": n })).await.unwrap();
    let made = spread.listed("email").await;
    let refused = async || {
        let by_email = spread.c.insert_one(doc! { "k": 301, "email": 0 }).await;
        let by_id = spread.c.insert_one(doc! { "_id": 0, "k": 301, "email": 9 }).await;
        assert_eq!([code(&by_email), code(&by_id)], [DUPLICATE_KEY; 2]);
        assert_eq!(spread.listed("email").await, made);
    };
    spread.shard(doc! {}).await;
    refused().await;

    let entries = spread.status("email").await.unwrap().get_str("entries").unwrap().to_owned();
    spread.cluster.admin(doc! { "unshardCollection": &spread.namespace, "toShard": "s2" }).await;
    refused().await;
    let shard = spread.cluster.shards[2].client().await.database(spread.db.name());
    assert_eq!(listed(&shard, "email").await, made);
    await_dropped(spread.cluster, &entries).await;
}

#[tokio::test]
async fn indexes_outlive_a_refined_key_and_a_rename() {
    let spread = Spread::new(standalones().await, "refine").await;
    spread.index("city", "global").await;
    spread.try_index(doc! { "key": { "k": 1, "n": 1 }, "name": "local", "unique": true }).await.unwrap();
    spread.try_index(doc! { "key": { "k": 1, "j": 1 }, "name": "key" }).await.unwrap();
    spread.c.insert_one(doc! { "k": 5, "j": 9, "n": 1, "city": "x" }).await.unwrap();
    let admin = async |command| spread.cluster.admin(command).await;
    admin(doc! { "refineCollectionShardKey": &spread.namespace, "key": { "k": 1, "j": 1 } }).await;
    let (min, max) = (doc! { "k": 5, "j": 5 }, doc! { "k": 6, "j": 0 });
    admin(doc! { "moveRange": &spread.namespace, "min": min, "max": max, "toShard": "s3" }).await;
    assert_eq!(counts(&spread.check("city", true).await, ["missing", "stale"]), [0, 0]);
    admin(doc! { "renameCollection": &spread.namespace, "to": format!("{}.d", spread.db.name()) }).await;
    let renamed = spread.db.collection("d");
    assert_eq!(code(&renamed.insert_one(doc! { "k": 5, "j": 1, "n": 1 }).await), DUPLICATE_KEY);
    assert_eq!(renamed.count_documents(doc! { "city": "x" }).await.unwrap(), 1);
}

#[tokio::test]
async fn what_cannot_be_global_is_refused_by_name() {
    let spread = Spread::new(standalones().await, "refused").await;
    for (spec, named) in [
        (doc! { "key": { "a": "text" }, "name": "a", "unique": true }, "ascending or descending"),
        (doc! { "key": { "a.$**": 1 }, "name": "a", "global": true }, "ascending or descending"),
        (doc! { "key": { "a": 1 }, "name": "a", "prepareUnique": true }, "prepareUnique"),
        (doc! { "key": { "a": 1 }, "name": "a", "global": "yes" }, "must be a boolean"),
    ] {
        assert!(spread.try_index(spec).await.unwrap_err().to_string().contains(named));
        assert_eq!(spread.listed("a").await, None);
    }
    spread.index("a", "unique").await;
    let stamped = spread.c.insert_one(doc! { "k": 1, "a": bson::Timestamp { time: 0, increment: 0 } }).await;
    assert!(stamped.unwrap_err().to_string().contains("Timestamp(0, 0)"));
}
