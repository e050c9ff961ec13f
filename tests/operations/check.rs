use std::cell::Cell;

use bson::{Document, doc};
use mongodb::Collection;
use serde_json::Value;
use shardgate_testkit::{Cluster, Deployment, cluster, shared};

use crate::support::{contents, direct, halved, healthy, shardgate};

/// A repair covers the whole cluster, so its tests take turns.
async fn damaged() -> (&'static Cluster, tokio::sync::MutexGuard<'static, ()>) {
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    (shared!(Cluster, cluster!().start()), TURN.lock().await)
}

/// The sorted types of the findings about the collection's database.
async fn findings(cluster: &Cluster, collection: &Collection<Document>) -> Vec<String> {
    let report = shardgate(&["check", "--json", "--uri", &cluster.uri()]).await.json();
    let db = format!("{}.", collection.namespace().db);
    let ours = |it: &&Value| it["details"]["namespace"].as_str().is_some_and(|name| name.starts_with(&db));
    let findings = report["findings"].as_array().unwrap().iter().filter(ours);
    let mut types: Vec<String> = findings.map(|finding| finding["type"].as_str().unwrap().into()).collect();
    types.sort();
    types
}

fn beside(collection: &Collection<Document>, name: &str) -> Collection<Document> {
    collection.client().database(&collection.namespace().db).collection(name)
}

#[tokio::test]
async fn moves_and_index_builds_are_no_findings() {
    let cluster = healthy().await;
    let (collection, done) = (halved(cluster, "moving").await, Cell::new(false));
    let (namespace, db) =
        (collection.namespace().to_string(), collection.client().database(&collection.namespace().db));
    let churn = async {
        for round in (0..).take_while(|_| !done.get()) {
            cluster
                .admin(doc! { "moveChunk": &namespace, "find": { "k": 50 }, "to": format!("s{}", round % 2) })
                .await;
            db.run_command(doc! { "createIndexes": "c", "indexes": [{ "key": { "x": 1 }, "name": "x" }] })
                .await
                .unwrap();
            db.run_command(doc! { "dropIndexes": "c", "index": "x" }).await.unwrap();
        }
    };
    tokio::join!(churn, async {
        for _ in 0..8 {
            shardgate(&["check", "--uri", &cluster.uri()]).await.exits(0).says("all is well");
        }
        done.set(true);
    });
}

#[tokio::test]
async fn strays_go_to_their_owner_and_conflicts_are_set_aside() {
    let (cluster, _turn) = damaged().await;
    let (collection, uri) = (halved(cluster, "strays").await, cluster.uri());
    let (mut expected, donor) = (contents(&collection).await, direct(cluster, 0, &collection).await);
    let new = [doc! { "_id": 200, "k": 70 }, doc! { "_id": 201, "k": bson::Bson::MaxKey }];
    let (copy, conflict) = (doc! { "_id": 60, "k": 60 }, doc! { "_id": 61, "k": 61, "edited": 1 });
    donor.insert_many(new.iter().chain([&copy, &conflict])).await.unwrap();
    beside(&direct(cluster, 1, &collection).await, "plain").insert_one(doc! { "_id": 1 }).await.unwrap();

    let named = format!("{}: shard s0 has 4 documents that it does not own", collection.namespace());
    shardgate(&["check", "--uri", &uri]).await.exits(1).says(&named).says("--repair");
    assert_eq!(findings(cluster, &collection).await, ["MisplacedDocuments"; 2]);
    assert_eq!(donor.count_documents(doc! {}).await.unwrap(), 54);

    shardgate(&["check", "--repair", "--uri", &uri])
        .await
        .exits(1)
        .says("3 taken to the owner, 1 in conflict");
    expected.extend(new);
    assert_eq!(contents(&collection).await, expected);
    assert!(collection.find_one(doc! { "_id": 200 }).await.unwrap().is_some(), "it has no index entry");
    assert_eq!(contents(&beside(&collection, "plain")).await, [doc! { "_id": 1 }]);
    assert_eq!(findings(cluster, &collection).await, [""; 0]);

    let again = doc! { "_id": 61, "k": 61, "edited": 2 };
    donor.insert_one(&again).await.unwrap();
    shardgate(&["check", "--repair", "--uri", &uri]).await.exits(1);
    assert_eq!(contents(&beside(&collection, "c.shardgate_conflicts")).await, [conflict]);
    assert_eq!(contents(&beside(&collection, "c.shardgate_conflicts2")).await, [again]);
    assert_eq!(contents(&collection).await, expected);
}

#[tokio::test]
async fn a_repair_fills_in_global_indexes_and_never_breaks_a_unique_one() {
    let (cluster, _turn) = damaged().await;
    let (collection, uri) = (halved(cluster, "entries").await, cluster.uri());
    let index = doc! { "key": { "email": 1 }, "name": "email", "unique": true, "sparse": true };
    let db = collection.client().database(&collection.namespace().db);
    db.run_command(doc! { "createIndexes": "c", "indexes": [index] }).await.unwrap();
    collection.insert_one(doc! { "_id": 200, "k": 1, "email": "a" }).await.unwrap();
    let (owned, stray) =
        (doc! { "_id": 201, "k": 2, "email": "b" }, doc! { "_id": 202, "k": 70, "email": "a" });
    direct(cluster, 0, &collection).await.insert_many([&owned, &stray]).await.unwrap();

    assert!(findings(cluster, &collection).await.contains(&"MissingIndexEntries".into()));
    shardgate(&["check", "--repair", "--uri", &uri])
        .await
        .exits(1)
        .says("entries added to the global index email: 1");
    assert_eq!(collection.find_one(doc! { "email": "b" }).await.unwrap(), Some(owned));
    assert_eq!(contents(&beside(&collection, "c.shardgate_conflicts")).await, [stray]);
    assert_eq!(findings(cluster, &collection).await, [""; 0]);
}

#[tokio::test]
async fn what_was_changed_on_one_shard_alone_is_named() {
    let (cluster, _turn) = damaged().await;
    let collection = halved(cluster, "differs").await;
    let (name, uri) = (collection.namespace().db, cluster.uri());
    let (first, second) =
        (cluster.shards[0].client().await.database(&name), cluster.shards[1].client().await.database(&name));
    first.collection("c").insert_one(doc! { "_id": 200, "k": [1, 2] }).await.unwrap();
    first.run_command(doc! { "create": "view", "viewOn": "c" }).await.unwrap();
    second.run_command(doc! { "dropIndexes": "c", "index": "k_1" }).await.unwrap();
    second.run_command(doc! { "collMod": "c", "validator": { "k": { "$exists": true } } }).await.unwrap();
    second.run_command(doc! { "createUser": "local", "pwd": "secret", "roles": [] }).await.unwrap();

    let metadata = ["CollectionOptionsMismatch", "InconsistentIndex", "MissingShardKeyIndex", "UnlistedView"];
    // Without the key's index, neither the documents nor the global index on `_id` can be checked.
    let mut all = [&metadata[..], &["ArrayShardKey", "NotChecked", "NotChecked"]].concat();
    all.sort();
    assert_eq!(findings(cluster, &collection).await, all);
    shardgate(&["check", "--uri", &uri])
        .await
        .exits(1)
        .says(&format!("user {name}.local is on shard s1 but not on s0"));

    let db = collection.client().database(&name);
    for (subject, expected) in
        [(bson::Bson::from(1), &metadata[..]), ("c".into(), &metadata[..3]), ("other".into(), &[])]
    {
        let reply = db.run_command(doc! { "checkMetadataConsistency": subject }).await.unwrap();
        let batch = reply.get_document("cursor").unwrap().get_array("firstBatch").unwrap();
        let mut types =
            Vec::from_iter(batch.iter().map(|it| it.as_document().unwrap().get_str("type").unwrap()));
        types.sort();
        assert_eq!(types, expected);
    }
}

#[tokio::test]
async fn writes_past_the_proxy_before_during_and_after_a_move_all_survive() {
    let (old, new) = tokio::join!(Deployment::standalone(), Deployment::standalone());
    let past = old.client().await.database("app").collection::<Document>("c");
    past.insert_many((0..400).map(|n| doc! { "_id": n, "k": n, "pad": "x".repeat(10_000) })).await.unwrap();
    past.client()
        .database("app")
        .run_command(doc! { "createIndexes": "c", "indexes": [{ "key": { "k": 1 }, "name": "k" }] })
        .await
        .unwrap();
    let cluster = cluster!().start_on(vec![old, new]).await;
    cluster.shard_collection("app.c", doc! { "k": 1 }).await;
    cluster.split("app.c", doc! { "k": 100 }).await;

    // Each write leaves a mark of its own, in a new document or in one that is moving.
    let mut marks = Vec::new();
    let mut write = async |n: i32| {
        past.insert_one(doc! { "_id": 1000 + n, "k": n * 37 % 400, "marks": [2 * n] }).await.unwrap();
        marks.push(2 * n);
        let update = past.update_one(doc! { "_id": n * 41 % 400 }, doc! { "$push": { "marks": 2 * n + 1 } });
        marks.extend((update.await.unwrap().matched_count == 1).then_some(2 * n + 1));
    };
    let (moved, mut numbers) = (Cell::new(false), 0..);
    for n in numbers.by_ref().take(20) {
        write(n).await;
    }
    let writing = async {
        for n in numbers.by_ref().take_while(|_| !moved.get()) {
            write(n).await;
        }
    };
    tokio::join!(writing, async {
        let command = doc! { "moveChunk": "app.c", "find": { "k": 100 }, "to": "s1", "force": true, "_waitForDelete": true };
        cluster.admin(command).await;
        moved.set(true);
    });
    for n in numbers.take(20) {
        write(n).await;
    }

    let (uri, collection) = (cluster.uri(), cluster.client().await.database("app").collection("c"));
    shardgate(&["check", "--uri", &uri]).await.exits(1).says("app.c: shard s0 has");
    shardgate(&["check", "--repair", "--uri", &uri]).await.says("taken to the owner");
    shardgate(&["check", "--uri", &uri]).await.exits(0);
    let (kept, aside) =
        (contents(&collection).await, contents(&beside(&collection, "c.shardgate_conflicts")).await);
    let found = kept.iter().chain(&aside).flat_map(|it| it.get_array("marks").cloned().unwrap_or_default());
    let found: std::collections::BTreeSet<i32> = found.map(|mark| mark.as_i32().unwrap()).collect();
    assert_eq!(Vec::from_iter(found), marks);
    assert_eq!(kept.len(), 400 + marks.iter().filter(|mark| *mark % 2 == 0).count());
    // Nothing is left hidden, so the range can return.
    cluster.move_chunk("app.c", doc! { "k": 100 }, "s0").await;
    assert_eq!(contents(&past).await, kept);
}
