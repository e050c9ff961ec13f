//! What an earlier release stored opens whole.
//!
//! `formats/N` holds one cluster as the release with catalog format N left it: a config node's log, a backup
//! of the same catalog, and the commands that rebuild each shard. The files never change.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use bson::{Document, doc};
use flate2::read::GzDecoder;
use futures::future::join_all;
use shardgate_config_store::backup;
use shardgate_config_store::catalog::{Catalog, FORMAT, TopologyChange};
use shardgate_testkit::{Deployment, Member, MongodOptions, free_address, scratch_dir};

use crate::support::{assert_refused, binary, contents, shardgate};

fn sample(format: u32, file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/operations/formats/{format}/{file}"))
}

async fn rebuilt(format: u32, shard: &str) -> Deployment {
    // The claims are long past their time.
    let args = vec!["--setParameter".into(), "ttlMonitorEnabled=false".into()];
    let deployment = Deployment::start(MongodOptions { args, ..MongodOptions::default() }).await;
    let client = deployment.client().await;
    for line in fs::read_to_string(sample(format, &format!("{shard}.jsonl"))).unwrap().lines() {
        let mut command: Document = serde_json::from_str(line).unwrap();
        let db = command.remove("$db").unwrap();
        client.database(db.as_str().unwrap()).run_command(command).await.unwrap();
    }
    deployment
}

fn replayed_log(format: u32) -> Catalog {
    let dir = scratch_dir("node");
    let mut log = GzDecoder::new(File::open(sample(format, "log.redb.gz")).unwrap());
    std::io::copy(&mut log, &mut File::create(dir.join("log.redb")).unwrap()).unwrap();
    backup::salvage(&dir).unwrap()
}

#[tokio::test]
async fn a_cluster_in_each_earlier_format_serves_and_moves_its_data() {
    for format in 1..FORMAT {
        serves_and_moves(format).await;
    }
}

async fn serves_and_moves(format: u32) {
    let mut catalog = replayed_log(format);
    assert_eq!(catalog, backup::read(&sample(format, "backup")).unwrap());
    let shards = join_all(["s0", "s1"].map(|shard| rebuilt(format, shard))).await;
    for (name, shard) in ["s0", "s1"].into_iter().zip(&shards) {
        let change =
            TopologyChange::SetAddress { shard: name.into(), uri: shard.uri(), host: shard.address() };
        catalog = catalog.apply(&change.into()).unwrap();
    }
    let dir = scratch_dir("state");
    backup::restore(&catalog, &dir.join("config")).unwrap();
    let server =
        Member::spawn(binary(), "serve", free_address(), &["--dir".into(), dir.display().to_string()]);
    server.ready().await;

    let client = server.client().await;
    let (db, config) = (client.database("app"), client.database("config"));
    for (name, count) in [("users", 20), ("events", 20), ("plain", 1), ("elsewhere", 1), ("early", 15)] {
        assert_eq!(contents(&db.collection(name)).await.len(), count, "{name}");
    }
    assert_eq!(contents(&config.collection("tags")).await[0].get_str("tag").unwrap(), "east");
    let users = db.collection::<Document>("users");
    assert_eq!(users.count_documents(doc! { "phone": 3 }).await.unwrap(), 4);
    assert_refused(users.insert_one(doc! { "k": 0, "email": "u19@example.com" }).await, "E11000");
    assert_refused(users.insert_one(doc! { "_id": 19, "k": 0, "email": "new@example.com" }).await, "E11000");

    // This write ran on s0, before its document moved to s1.
    let resend = doc! {
        "update": "users",
        "updates": [{ "q": { "k": 12 }, "u": { "$inc": { "n": 1 } } }],
        "lsid": { "id": bson::Uuid::from_bytes([1; 16]) },
        "txnNumber": 7i64,
    };
    let reply =
        server.raw().await.run("app", shardgate_protocol::Document::from_bson(&resend).unwrap()).await;
    assert_eq!(reply.get_i64("code"), Some(217), "{reply}");

    let move_back =
        doc! { "moveChunk": "app.users", "find": { "k": 10 }, "to": "s0", "_waitForDelete": true };
    client.database("admin").run_command(move_back).await.unwrap();
    assert_eq!(users.count_documents(doc! { "n": 1 }).await.unwrap(), 1);
    shardgate(&["check", "--uri", &server.uri()]).await.exits(0);
}
