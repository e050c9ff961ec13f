//! What these tests share.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use bson::{Bson, Document, doc};
use futures::TryStreamExt;
use mongodb::error::{ErrorKind, WriteFailure};
use mongodb::{Client, Collection, Database};
pub use shardgate_testkit::contents;
use shardgate_testkit::{Cluster, cluster, shared, unique_name};

/// Three shards, with the balancer stopped.
pub async fn cluster() -> &'static Cluster {
    shared!(Cluster, cluster!().shards(3).start())
}

/// The collection `c` of a new database whose primary is `s0`.
pub struct Subject<'a> {
    pub cluster: &'a Cluster,
    pub client: Client,
    pub db: Database,
    pub c: Collection<Document>,
    pub ns: String,
}

impl<'a> Subject<'a> {
    pub async fn new(cluster: &'a Cluster, name: &str) -> Subject<'a> {
        let client = cluster.client().await;
        let db = client.database(&unique_name(name));
        let subject = Subject { cluster, client, c: db.collection("c"), ns: format!("{}.c", db.name()), db };
        subject.admin(doc! { "enableSharding": subject.db.name(), "primaryShard": "s0" }).await;
        subject
    }

    /// [`numbered`] documents 0 to 99 by `k`: the lower half on `s0` and the upper on `s1`.
    pub async fn spread(cluster: &'a Cluster, name: &str) -> Subject<'a> {
        let subject = Subject::new(cluster, name).await;
        subject.shard(doc! { "k": 1 }).await;
        subject.c.insert_many(numbered(0..100)).await.unwrap();
        subject.move_from(50, "s1").await;
        subject
    }

    pub async fn shard(&self, key: Document) {
        self.admin(doc! { "shardCollection": &self.ns, "key": key }).await;
    }

    /// Moves the keys from `k` to the end of its chunk.
    pub async fn move_from(&self, k: i32, to: &str) {
        self.admin(doc! { "moveRange": &self.ns, "min": { "k": k }, "toShard": to, "waitForDelete": true })
            .await;
    }

    pub async fn admin(&self, command: Document) -> Document {
        let reply = self.client.database("admin").run_command(command.clone()).await;
        reply.unwrap_or_else(|error| panic!("{command} failed: {error}"))
    }

    /// The code with which a command on `admin` fails.
    pub async fn refusal(&self, command: Document) -> i32 {
        code(self.client.database("admin").run_command(command).await)
    }

    pub async fn run(&self, command: Document) -> Document {
        self.db.run_command(command.clone()).await.unwrap_or_else(|error| panic!("{command} failed: {error}"))
    }

    pub fn config(&self, name: &str) -> Collection<Document> {
        self.client.database("config").collection(name)
    }

    /// Its entry in `config.collections`.
    pub async fn listing(&self) -> Option<Document> {
        self.config("collections").find_one(doc! { "_id": &self.ns }).await.unwrap()
    }

    pub async fn chunks(&self) -> Vec<Document> {
        let found = self.config("chunks").find(doc! { "ns": &self.ns }).sort(doc! { "min": 1 }).await;
        found.unwrap().try_collect().await.unwrap()
    }

    /// Each chunk's first value and its owner, such as `MinKey:s0 50:s1`.
    pub async fn layout(&self) -> String {
        let describe = |chunk: &Document| {
            let first = chunk.get_document("min").unwrap().values().next().unwrap();
            format!("{first}:{}", chunk.get_str("shard").unwrap())
        };
        Vec::from_iter(self.chunks().await.iter().map(describe)).join(" ")
    }

    /// The database as one shard has it.
    pub async fn on(&self, shard: usize) -> Database {
        self.cluster.shards[shard].client().await.database(self.db.name())
    }

    /// How many documents of a collection each shard holds.
    pub async fn counts(&self, collection: &str) -> Vec<u64> {
        let mut counts = Vec::new();
        for shard in 0..self.cluster.shards.len() {
            let copy = self.on(shard).await.collection::<Document>(collection);
            counts.push(copy.count_documents(doc! {}).await.unwrap());
        }
        counts
    }

    pub async fn names_on(&self, shard: usize) -> Vec<String> {
        let mut names = self.on(shard).await.list_collection_names().await.unwrap();
        names.retain(|name| name != "system.views");
        names.sort();
        names
    }

    pub async fn indexes_on(&self, shard: usize) -> Vec<String> {
        let mut names = self.on(shard).await.collection::<Document>("c").list_index_names().await.unwrap();
        names.sort();
        names
    }

    pub async fn options_on(&self, shard: usize, collection: &str) -> Document {
        let listed = self
            .on(shard)
            .await
            .run_command(doc! { "listCollections": 1, "filter": { "name": collection } })
            .await;
        let listed = listed.unwrap();
        let first = listed.get_document("cursor").unwrap().get_array("firstBatch").unwrap()[0].as_document();
        first.unwrap().get_document("options").unwrap().clone()
    }

    /// The bytes that each shard owns.
    pub async fn bytes(&self) -> BTreeMap<String, i64> {
        let pipeline = [doc! { "$shardedDataDistribution": {} }, doc! { "$match": { "ns": &self.ns } }];
        let report = self
            .client
            .database("admin")
            .aggregate(pipeline)
            .await
            .unwrap()
            .try_next()
            .await
            .unwrap()
            .unwrap();
        let shards = report.get_array("shards").unwrap().iter().filter_map(Bson::as_document);
        shards.map(|it| (it.get_str("shardName").unwrap().into(), number(&it["ownedSizeBytes"]))).collect()
    }

    pub async fn is_balanced(&self) -> bool {
        self.admin(doc! { "balancerCollectionStatus": &self.ns }).await.get_bool("balancerCompliant").unwrap()
    }
}

pub fn numbered(range: Range<i32>) -> Vec<Document> {
    range.map(|n| doc! { "_id": n, "k": n }).collect()
}

/// Documents of about 10 KB.
pub fn bulky(range: Range<i32>) -> Vec<Document> {
    range.map(|n| doc! { "_id": n, "k": n, "n": 0, "text": format!("{n:010}").repeat(1020) }).collect()
}

pub fn create_index(key: Document, name: &str, options: Document) -> Document {
    let mut index = doc! { "key": key, "name": name };
    index.extend(options);
    doc! { "createIndexes": "c", "indexes": [index] }
}

/// Inserts [`numbered`] documents from `first` on for as long as `work` runs. Returns where it stopped.
pub async fn while_inserting(collection: &Collection<Document>, first: i32, work: impl Future) -> i32 {
    let done = AtomicBool::new(false);
    let insert = async {
        let mut next = first;
        while !done.load(Ordering::Relaxed) {
            collection.insert_many(numbered(next..next + 1)).await.expect("no write fails");
            next += 1;
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
        next
    };
    let work = async {
        work.await;
        done.store(true, Ordering::Relaxed);
    };
    tokio::join!(insert, work).0
}

#[track_caller]
pub fn code<T: Debug>(result: mongodb::error::Result<T>) -> i32 {
    match *result.expect_err("it should have been refused").kind {
        ErrorKind::Command(error) => error.code,
        ErrorKind::Write(WriteFailure::WriteError(error)) => error.code,
        other => panic!("not a refusal: {other:?}"),
    }
}

pub fn number(value: &Bson) -> i64 {
    value.as_i64().or(value.as_i32().map(i64::from)).expect("a whole number")
}
