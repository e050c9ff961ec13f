use std::time::Instant;

use bson::{DateTime, Document, doc};
use mongodb::{Collection, IndexModel};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use shardgate_testkit::programs::{mongosh, output_of};
use shardgate_testkit::{Cluster, seed, size_from_env, unique_name};

use crate::support::{assert_refused, halved, healthy, shardgate};

/// `at` grows, `paid` has two values, most orders come from one `country`, and `user` is sound.
async fn orders(cluster: &Cluster, count: i64) -> Collection<Document> {
    let collection = cluster.client().await.database(&unique_name("advice")).collection("orders");
    let mut random = StdRng::seed_from_u64(seed());
    for first in (0..count).step_by(20_000) {
        let order = |n| {
            doc! {
                "at": DateTime::from_millis(1_700_000_000_000 + n),
                "paid": random.random_bool(0.5),
                "country": if random.random_bool(0.6) { 0 } else { random.random_range(1..200) },
                "user": random.random_range(0..count / 2),
                "tags": ["a", "b"],
            }
        };
        collection.insert_many(Vec::from_iter((first..count.min(first + 20_000)).map(order))).await.unwrap();
    }
    collection
}

async fn advise(cluster: &Cluster, collection: &Collection<Document>, keys: &[&str]) -> Value {
    let (namespace, uri) = (collection.namespace().to_string(), cluster.uri());
    let mut args = vec!["advise", &namespace, "--json", "--uri", &uri];
    args.extend(keys.iter().flat_map(|key| ["--key", key]));
    shardgate(&args).await.exits(0).json()
}

#[track_caller]
fn remarks<'a>(advice: &'a Value, key: Value, list: &str) -> Vec<&'a str> {
    let found = advice["candidates"].as_array().unwrap().iter().find(|it| it["key"] == key);
    let remarks = found.unwrap_or_else(|| panic!("no {key} in {advice}"))[list].as_array().unwrap();
    remarks.iter().map(|remark| remark["type"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn bad_keys_are_warned_of_and_the_printed_commands_shard_by_a_good_one() {
    let cluster = healthy().await;
    let collection = orders(cluster, size_from_env("SHARDGATE_TEST_ADVISE_DOCUMENTS", 3000) as i64).await;
    let began = Instant::now();
    let advice = advise(cluster, &collection, &[]).await;
    println!("advise took {:?} on {} documents", began.elapsed(), advice["documents"]);
    assert_eq!(remarks(&advice, json!({ "at": 1 }), "warnings"), ["monotonic"]);
    assert_eq!(remarks(&advice, json!({ "at": "hashed" }), "warnings"), [""; 0]);
    assert_eq!(remarks(&advice, json!({ "paid": 1 }), "warnings"), ["fewValues"]);
    assert_eq!(remarks(&advice, json!({ "country": 1 }), "warnings"), ["skewed"]);
    assert_eq!(remarks(&advice, json!({ "user": 1 }), "obstacles"), ["missingIndex"]);
    let compound = advise(cluster, &collection, &["country", "country,_id"]).await;
    assert_eq!(compound["candidates"][0]["key"], json!({ "country": 1, "_id": "hashed" }));
    assert_eq!(remarks(&compound, json!({ "country": 1, "_id": 1 }), "warnings"), ["monotonic"]);
    assert_eq!(collection.list_index_names().await.unwrap(), ["_id_"]);

    collection.create_index(IndexModel::builder().keys(doc! { "at": 1 }).build()).await.unwrap();
    let (namespace, uri) = (collection.namespace().to_string(), cluster.uri());
    let text = shardgate(&["advise", &namespace, "--key", "at", "--uri", &uri]).await.exits(0);
    let text = text.says(r#"Best: {"at": "hashed"}"#).says("Hashed suits it").says("█").out;
    output_of(mongosh(&uri, text.split_once("run in mongosh:").unwrap().1)).await;
    assert_eq!(advise(cluster, &collection, &["user"]).await["shardedBy"], json!({ "at": "hashed" }));
}

#[tokio::test]
async fn the_traffic_seen_decides_between_sound_keys() {
    let cluster = healthy().await;
    let collection = orders(cluster, 2000).await;
    let mut advice = Value::Null;
    // Traffic is sampled, and other tests share the sample.
    while advice["queries"].as_u64().is_none_or(|queries| queries < 30) {
        for user in 0..40 {
            collection.find_one(doc! { "user": user, "paid": true }).await.unwrap();
            collection.update_one(doc! { "user": user }, doc! { "$set": { "paid": true } }).await.unwrap();
        }
        let before = advice["queries"].as_u64().unwrap_or(0);
        advice = advise(cluster, &collection, &[]).await;
        assert!(advice["queries"].as_u64().unwrap() > before, "no query was sampled");
    }
    let best = &advice["candidates"][0];
    assert_eq!((&best["key"], &best["strategy"]), (&json!({ "user": 1 }), &json!("range")));
    assert_eq!(best["queries"]["one"], 1.0);
    assert_eq!(remarks(&advice, json!({ "_id": "hashed" }), "warnings"), ["broadcast"]);

    let reply = cluster
        .admin(doc! { "analyzeShardKey": collection.namespace().to_string(), "key": { "at": 1 } })
        .await;
    let reads = reply.get_document("readDistribution").unwrap();
    assert_eq!(reads.get_f64("percentageOfScatterGatherReads").unwrap(), 100.0);
}

#[tokio::test]
async fn what_stands_in_the_way_is_named_and_streams_and_transactions_need_force() {
    let cluster = healthy().await;
    let (watched, transacted) = (orders(cluster, 100).await, orders(cluster, 100).await);
    let unique = mongodb::options::IndexOptions::builder().unique(true).build();
    watched.create_index(IndexModel::builder().keys(doc! { "at": 1 }).options(unique).build()).await.unwrap();
    let advice = advise(cluster, &watched, &["tags", "at"]).await;
    assert_eq!(
        remarks(&advice, json!({ "tags": 1 }), "obstacles"),
        ["arrays", "uniqueIndex", "missingIndex"]
    );
    assert_eq!(remarks(&advice, json!({ "at": 1 }), "obstacles"), [""; 0]);
    watched.drop_indexes().await.unwrap();

    drop(watched.watch().await.unwrap());
    let mut session = transacted.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    transacted.insert_one(doc! {}).session(&mut session).await.unwrap();
    session.commit_transaction().await.unwrap();
    for (collection, kind, reason) in
        [(watched, "changeStreams", "change stream"), (transacted, "transactions", "transactions")]
    {
        assert_eq!(
            remarks(&advise(cluster, &collection, &["_id"]).await, json!({ "_id": 1 }), "obstacles"),
            [kind]
        );
        let mut shard = doc! { "shardCollection": collection.namespace().to_string(), "key": { "_id": 1 } };
        assert_refused(cluster.try_admin(shard.clone()).await, reason);
        shard.insert("force", true);
        cluster.admin(shard).await;
    }
}

#[tokio::test]
async fn analyze_shard_key_reads_every_shard_and_refuses_bad_input() {
    let cluster = healthy().await;
    let collection = halved(cluster, "analyze").await;
    collection.update_many(doc! { "k": { "$gte": 30 } }, doc! { "$set": { "x": "most" } }).await.unwrap();
    let analyze = |more: Document| {
        let mut command = doc! { "analyzeShardKey": collection.namespace().to_string(), "key": { "x": 1 } };
        command.extend(more);
        cluster.try_admin(command)
    };
    let reply = analyze(doc! {}).await.unwrap();
    let found = reply.get_document("keyCharacteristics").unwrap();
    let counts =
        ["numDocsTotal", "numDocsSampled", "numDistinctValues"].map(|name| found.get_i64(name).unwrap());
    assert_eq!(counts, [100, 100, 2]);
    assert_eq!(
        found.get_array("mostCommonValues").unwrap()[0],
        doc! { "value": { "x": "most" }, "frequency": 70i64 }.into()
    );

    assert_refused(analyze(doc! { "key": { "$x": 1 } }).await, "invalid shard key");
    assert_refused(analyze(doc! { "sampleRate": 2 }).await, "sampleRate");
    assert_refused(analyze(doc! { "analyzeShardKey": "nowhere.c" }).await, "there is no collection");
    assert_refused(analyze(doc! { "analyzeShardKey": "shardgate.receipts" }).await, "reserved");
}
