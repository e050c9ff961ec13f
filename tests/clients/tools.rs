//! The database tools.

use std::collections::BTreeSet;
use std::fs;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use bson::{Document, doc};
use futures::TryStreamExt;
use mongodb::{Collection, IndexModel};
use shardgate_testkit::programs::{database_tool, output_of};
use shardgate_testkit::{Deployment, eventually, oracle, scratch_dir};

use crate::{assert_mentions, assert_on_every_shard, cluster, contents, sharded_database};

async fn tool(name: &str, uri: &str, args: &[&str]) -> String {
    let mut tool = database_tool(name, uri);
    tool.args(args);
    output_of(tool).await
}

fn scratch_file(name: &str) -> String {
    scratch_dir("tools").join(name).display().to_string()
}

async fn indexes(collection: &Collection<Document>) -> BTreeSet<String> {
    let listed: Vec<IndexModel> = collection.list_indexes().await.unwrap().try_collect().await.unwrap();
    listed.iter().map(|index| format!("{index:?}")).collect()
}

#[tokio::test]
async fn imports_upserts_and_exports() {
    let db = sharded_database("import", &[("c", "k")]).await;
    let uri = format!("{}{}", cluster().await.uri(), db.name());
    let line = |id: i32, v: &str| format!("{{\"_id\":{id},\"k\":{},\"v\":\"{v}\"}}\n", id % 50);
    let (first, second, exported) =
        (scratch_file("1.json"), scratch_file("2.json"), scratch_file("out.json"));
    fs::write(&first, (0..2500).map(|id| line(id, "old")).collect::<String>()).unwrap();
    fs::write(&second, (2480..2520).map(|id| line(id, "new")).collect::<String>()).unwrap();

    assert_mentions(&tool("mongoimport", &uri, &["-c", "c", &first]).await, &["2500 document(s) imported"]);
    let upserted = tool("mongoimport", &uri, &["-c", "c", "--mode", "upsert", &second]).await;
    assert_mentions(&upserted, &["40 document(s) imported"]);
    tool("mongoexport", &uri, &["-c", "c", "--sort", r#"{"_id":1}"#, "--out", &exported]).await;

    let expected: String = (0..2520).map(|id| line(id, if id < 2480 { "old" } else { "new" })).collect();
    assert!(fs::read_to_string(exported).unwrap() == expected, "the export differs from the import");
    assert_on_every_shard(&db, "c").await;
}

#[tokio::test]
async fn a_dump_taken_during_moves_restores_into_one_mongod() {
    let (cluster, plain) = tokio::join!(cluster!().start(), Deployment::standalone());
    let db = cluster.client().await.database("shop");
    let orders = db.collection::<Document>("orders");
    orders
        .insert_many((0..4000).map(|id| doc! { "_id": id, "k": id, "pad": "x".repeat(200) }))
        .await
        .unwrap();
    for keys in [doc! { "k": 1 }, doc! { "pad": 1, "k": -1 }] {
        orders.create_index(IndexModel::builder().keys(keys).build()).await.unwrap();
    }
    db.collection("notes").insert_one(doc! { "_id": "unsharded" }).await.unwrap();
    db.run_command(doc! { "create": "first", "viewOn": "orders", "pipeline": [{ "$match": { "k": 0 } }] })
        .await
        .unwrap();
    cluster.shard_collection("shop.orders", doc! { "k": 1 }).await;
    for k in [1000, 2000, 3000] {
        cluster.split("shop.orders", doc! { "k": k }).await;
    }

    let (moves, dumped, dump) = (AtomicU32::new(0), AtomicBool::new(false), scratch_file("dump"));
    let moving = async {
        for round in (0..).take_while(|_| !dumped.load(Ordering::Relaxed)) {
            let (k, to) = (round % 4 * 1000, format!("s{}", (round / 4 + round) % 2));
            cluster.admin(doc! { "moveChunk": "shop.orders", "find": { "k": k }, "to": to }).await;
            moves.fetch_add(1, Ordering::Relaxed);
        }
    };
    let dumping = async {
        eventually("ranges are moving", || async { moves.load(Ordering::Relaxed) >= 4 }).await;
        tool("mongodump", &cluster.uri(), &["--out", &dump]).await;
        dumped.store(true, Ordering::Relaxed);
    };
    tokio::join!(moving, dumping);
    tool("mongorestore", &plain.uri(), &[&dump]).await;

    let restored = plain.client().await;
    let names = restored.list_database_names().await.unwrap();
    assert_eq!(names, ["admin", "config", "local", "shop"]);
    let records = restored.database("config").list_collection_names().await.unwrap();
    assert!(records.iter().all(|name| name.starts_with("system.")), "the dump held {records:?}");
    for name in ["orders", "notes", "first"] {
        let copy = contents(&restored.database("shop").collection(name)).await;
        assert!(!copy.is_empty() && copy == contents(&db.collection(name)).await, "{name} differs");
    }
    assert_eq!(indexes(&restored.database("shop").collection("orders")).await, indexes(&orders).await);
}

#[tokio::test]
async fn restores_into_a_sharded_collection() {
    let db = sharded_database("restore", &[("c", "_id")]).await;
    let original = oracle().await.client().await.database(db.name()).collection("c");
    original.insert_many((0..1500).map(|id| doc! { "_id": id, "n": id % 9 })).await.unwrap();
    original.create_index(IndexModel::builder().keys(doc! { "n": 1 }).build()).await.unwrap();
    let archive = format!("--archive={}", scratch_file("archive"));
    tool("mongodump", &oracle().await.uri(), &["--db", db.name(), "--gzip", &archive]).await;

    for options in [&[][..], &["--drop"]] {
        tool("mongorestore", &cluster().await.uri(), &[&["--gzip", &archive], options].concat()).await;
        assert!(contents(&db.collection("c")).await == contents(&original).await, "{options:?}");
        assert!(indexes(&db.collection("c")).await.is_superset(&indexes(&original).await));
        if options.is_empty() {
            assert_on_every_shard(&db, "c").await;
        }
    }
}

#[tokio::test]
async fn stores_a_file_in_sharded_gridfs() {
    let (cluster, db) = (cluster().await, sharded_database("files", &[]).await);
    let (chunks, middle) = (format!("{}.fs.chunks", db.name()), doc! { "files_id": "first", "n": 10 });
    cluster.admin(doc! { "enableSharding": db.name(), "primaryShard": "s0" }).await;
    cluster.shard_collection(&chunks, doc! { "files_id": 1, "n": 1 }).await;
    cluster.split(&chunks, middle.clone()).await;
    cluster.move_chunk(&chunks, middle, "s1").await;
    // It ignores a database in the URI.
    let files = async |args: &[&str]| {
        tool("mongofiles", &cluster.uri(), &[&["--db", db.name()], args].concat()).await
    };
    let (sent, received) = (scratch_file("sent"), scratch_file("received"));
    let data: Vec<u8> = (0..8_000_000u32).map(|at| (at % 251) as u8).collect();
    fs::write(&sent, &data).unwrap();

    files(&["put_id", "blob", "first", "--local", &sent]).await;
    assert_on_every_shard(&db, "fs.chunks").await;
    assert_mentions(&files(&["list"]).await, &["blob\t8000000"]);
    files(&["get", "blob", "--local", &received]).await;
    assert!(fs::read(received).unwrap() == data, "the file came back changed");
    files(&["delete", "blob"]).await;
    assert_eq!(contents(&db.collection("fs.chunks")).await.len(), 0);
}

#[tokio::test]
async fn mongostat_sees_a_router() {
    let output = tool("mongostat", &cluster().await.uri(), &["--rowcount", "1", "-O", "repl"]).await;
    assert_mentions(&output, &["insert", "net_in", "conn", "RTR"]);
}
