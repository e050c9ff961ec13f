//! One collection, seen through the proxy and on each shard.

use bson::{Document, RawDocumentBuf, doc};
use futures::TryStreamExt;
use mongodb::{Client, Collection, Database};
use shardgate_testkit::{Cluster, eventually, unique_name};

pub struct Fixture<'a> {
    pub cluster: &'a Cluster,
    pub client: Client,
    pub db: Database,
    pub proxied: Collection<Document>,
    pub namespace: String,
}

impl<'a> Fixture<'a> {
    /// An unsharded collection on `s0`, created with `options`.
    pub async fn plain(cluster: &'a Cluster, options: Document) -> Fixture<'a> {
        let (client, name) = (cluster.client().await, unique_name("moves"));
        cluster.admin(doc! { "enableSharding": &name, "primaryShard": "s0" }).await;
        let (db, mut create) = (client.database(&name), doc! { "create": "c" });
        create.extend(options);
        db.run_command(create).await.unwrap();
        Fixture { cluster, proxied: db.collection("c"), namespace: format!("{name}.c"), client, db }
    }

    /// Sharded by `k`, with its one chunk on `s0`.
    pub async fn sharded(cluster: &'a Cluster, options: Document) -> Fixture<'a> {
        let fixture = Fixture::plain(cluster, options).await;
        fixture.shard(doc! { "k": 1 }).await;
        fixture
    }

    /// With no global index on `_id`, since tests write past the proxy.
    pub async fn shard(&self, key: Document) {
        let simple = doc! { "locale": "simple" };
        let shard =
            doc! { "shardCollection": &self.namespace, "key": key, "collation": simple, "uniqueId": false };
        self.cluster.admin(shard).await;
    }

    /// Inserts `{_id: n, k: n}` for each `n` below `count`, padded to about `bytes`.
    pub async fn fill(&self, count: i32, bytes: usize) {
        let documents = (0..count).map(|n| doc! { "_id": n, "k": n, "pad": "x".repeat(bytes) });
        self.proxied.insert_many(documents).await.unwrap();
    }

    pub async fn direct(&self, shard: usize) -> Collection<Document> {
        self.cluster.shards[shard].client().await.database(self.db.name()).collection("c")
    }

    pub async fn count_on(&self, shard: usize) -> u64 {
        self.direct(shard).await.count_documents(doc! {}).await.unwrap()
    }

    /// The shard's documents as it stores them, in natural order.
    pub async fn stored(&self, shard: usize) -> Vec<Vec<u8>> {
        bytes_of(&self.direct(shard).await).await
    }

    /// Moves the chunk that holds `{k: key}`, and waits for its clean-up.
    pub async fn try_move(&self, key: i32, to: &str) -> mongodb::error::Result<Document> {
        let command = doc! { "moveChunk": &self.namespace, "find": { "k": key }, "to": to, "_waitForDelete": true, "force": true };
        self.client.database("admin").run_command(command).await
    }

    pub async fn until_copying(&self) {
        eventually("the copy has begun", || async { self.count_on(1).await > 0 }).await;
    }

    /// Waits for `s0` to be running an operation of this kind on the collection.
    pub async fn until_running(&self, kind: &str) {
        let admin = self.cluster.shards[0].client().await.database("admin");
        eventually("the operation is running", || async {
            let listed = admin.run_command(doc! { "currentOp": 1, "op": kind, "ns": &self.namespace }).await;
            !listed.unwrap().get_array("inprog").unwrap().is_empty()
        })
        .await;
    }

    /// Waits for `words` to be among what holds up moves.
    pub async fn until_status(&self, words: &str) {
        eventually(&format!("the status has '{words}'"), || async {
            let status =
                self.client.database("admin").run_command(doc! { "shardgateStatus": 1 }).await.unwrap();
            status.get_array("blockers").unwrap().iter().any(|blocker| blocker.to_string().contains(words))
        })
        .await;
    }

    /// Each document is on `shard` alone, and the proxy shows it once.
    pub async fn assert_all_on(&self, shard: usize, count: u64) {
        assert_eq!([self.count_on(shard).await, self.count_on(1 - shard).await], [count, 0]);
        assert_eq!(self.proxied.count_documents(doc! {}).await.unwrap(), count);
    }
}

pub async fn bytes_of(collection: &Collection<Document>) -> Vec<Vec<u8>> {
    let raw = collection.clone_with_type::<RawDocumentBuf>();
    let mut cursor = raw.find(doc! {}).await.unwrap();
    let mut all = Vec::new();
    while cursor.advance().await.unwrap() {
        all.push(cursor.current().as_bytes().to_vec());
    }
    all
}

pub async fn all(collection: &Collection<Document>) -> Vec<Document> {
    let find = collection.find(doc! {}).projection(doc! { "pad": 0 }).sort(doc! { "_id": 1 });
    find.await.unwrap().try_collect().await.unwrap()
}

pub fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

/// Slows moves down, so that a test can act in the middle of one.
pub async fn cap_moves(cluster: &Cluster, megabytes_per_second: i32) {
    let settings = cluster.client().await.database("config").collection::<Document>("settings");
    let cap = doc! { "$set": { "maxMBPerSecond": megabytes_per_second } };
    settings.update_one(doc! { "_id": "balancer" }, cap).upsert(true).await.unwrap();
}
