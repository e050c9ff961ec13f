use std::path::Path;

use bson::{Document, doc};
use mongodb::Collection;
use serde_json::Value;
pub use shardgate_testkit::contents;
use shardgate_testkit::{Cluster, cluster, command, shared, unique_name};

pub fn binary() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_shardgate"))
}

/// Two shards that no test damages.
pub async fn healthy() -> &'static Cluster {
    shared!(Cluster, cluster!().replica_sets(1).start())
}

pub struct Outcome {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

pub async fn shardgate(args: &[&str]) -> Outcome {
    let output = tokio::process::Command::from(command(binary())).args(args).output().await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Outcome { code: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
}

impl Outcome {
    #[track_caller]
    pub fn exits(self, code: i32) -> Outcome {
        assert_eq!(self.code, Some(code), "{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Outcome {
        assert!(
            self.out.contains(text) || self.err.contains(text),
            "no {text:?} in:\n{}{}",
            self.out,
            self.err
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}:\n{}{}", self.out, self.err))
    }
}

/// A collection with `{_id: n, k: n}` for n in 0..100, of which those from 50 up are on `s1`.
pub async fn halved(cluster: &Cluster, name: &str) -> Collection<Document> {
    let db = unique_name(name);
    cluster.admin(doc! { "enableSharding": &db, "primaryShard": "s0" }).await;
    let (namespace, collection) = (format!("{db}.c"), cluster.client().await.database(&db).collection("c"));
    cluster.shard_collection(&namespace, doc! { "k": 1 }).await;
    collection.insert_many((0..100).map(|n| doc! { "_id": n, "k": n })).await.unwrap();
    cluster.split(&namespace, doc! { "k": 50 }).await;
    cluster.move_chunk(&namespace, doc! { "k": 50 }, "s1").await;
    collection
}

/// The same collection on one shard's server.
pub async fn direct(
    cluster: &Cluster,
    shard: usize,
    collection: &Collection<Document>,
) -> Collection<Document> {
    cluster.shards[shard].client().await.database(&collection.namespace().db).collection(collection.name())
}

#[track_caller]
pub fn assert_refused<T>(result: mongodb::error::Result<T>, reason: &str) {
    let error = result.err().expect("it was not refused").to_string();
    assert!(error.contains(reason), "refused with: {error}");
}
