//! Shardgate as its users meet it: through the official shell, drivers and tools, and its own command line.

mod command_line;
mod dev;
mod gui;
mod mongosh;
mod node;
mod pymongo;
mod secured;
mod serve;
mod tools;

use std::process::Command;

use bson::{Document, doc};
use mongodb::Database;
use shardgate_testkit::programs::output_of;
use shardgate_testkit::{Cluster, cluster, command, contents, oracle, shared, unique_name};

async fn cluster() -> &'static Cluster {
    shared!(Cluster, cluster!().start())
}

fn shardgate(args: &[&str]) -> Command {
    let mut shardgate = command(env!("CARGO_BIN_EXE_shardgate"));
    shardgate.args(args);
    shardgate
}

/// A new database in which each of `collections` is spread over both shards by a hashed field.
async fn sharded_database(prefix: &str, collections: &[(&str, &str)]) -> Database {
    let (cluster, name) = (cluster().await, unique_name(prefix));
    for (collection, field) in collections {
        cluster.shard_collection(&format!("{name}.{collection}"), doc! { *field: "hashed" }).await;
    }
    cluster.client().await.database(&name)
}

/// Runs a program against `db` and against one plain mongod, and returns what both printed.
async fn same_as_one_mongod(db: &Database, program: impl Fn(&str) -> Command) -> String {
    let run = |uri: String| output_of(program(&format!("{uri}{}", db.name())));
    let (sharded, plain) = tokio::join!(run(cluster().await.uri()), run(oracle().await.uri()));
    for (sharded, plain) in sharded.lines().zip(plain.lines()) {
        assert_eq!(sharded, plain, "Shardgate (left) differs from one mongod (right)");
    }
    assert_eq!(sharded, plain);
    sharded
}

async fn assert_on_every_shard(db: &Database, collection: &str) {
    for shard in &cluster().await.shards {
        let there = shard.client().await.database(db.name()).collection::<Document>(collection);
        assert_ne!(there.count_documents(doc! {}).await.unwrap(), 0, "{} has none", shard.address());
    }
}

#[track_caller]
fn assert_mentions(output: &str, parts: &[&str]) {
    for part in parts {
        assert!(output.contains(part), "{part:?} is missing from:\n{output}");
    }
}
