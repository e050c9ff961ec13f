//! The clusters that the tests share, and a collection spread over one.

use bson::{Bson, Document, doc};
use futures::TryStreamExt;
use mongodb::error::{Error, ErrorKind, WriteFailure};
use mongodb::{Collection, Database};
use shardgate_testkit::{Cluster, cluster, shared, unique_name};

pub const DUPLICATE_KEY: i32 = 11000;

/// Four standalones behind two proxies. The balancer runs, but leaves a [`Spread`] alone.
pub async fn standalones() -> &'static Cluster {
    shared!(Cluster, async {
        let cluster = cluster!().shards(4).separate(1, 2, 1).balancer().start().await;
        heed_light_load(&cluster).await;
        cluster
    })
}

pub async fn replica_sets() -> &'static Cluster {
    shared!(Cluster, cluster!().shards(2).replica_sets(1).start())
}

/// A debug build on a busy machine serves few requests.
pub async fn heed_light_load(cluster: &Cluster) {
    let settings = cluster.client().await.database("config").collection::<Document>("settings");
    let least = doc! { "$set": { "minRequestsPerSecond": 5 } };
    settings.update_one(doc! { "_id": "balancer" }, least).upsert(true).await.unwrap();
}

/// A collection sharded by `k`, where shard `n` has the keys from `100 * n` on.
pub struct Spread<'a> {
    pub cluster: &'a Cluster,
    pub db: Database,
    pub c: Collection<Document>,
    pub namespace: String,
}

impl<'a> Spread<'a> {
    pub async fn new(cluster: &'a Cluster, name: &str) -> Spread<'a> {
        let spread = Spread::unsharded(cluster, name).await;
        spread.shard(doc! {}).await;
        spread
    }

    pub async fn unsharded(cluster: &'a Cluster, name: &str) -> Spread<'a> {
        let db = cluster.proxies[0].client().await.database(&unique_name(name));
        Spread { cluster, c: db.collection("c"), namespace: format!("{}.c", db.name()), db }
    }

    pub async fn shard(&self, options: Document) {
        let mut command = doc! { "shardCollection": &self.namespace, "key": { "k": 1 } };
        command.extend(options);
        self.cluster.admin(command).await;
        self.balance(false).await;
        for number in 0..self.cluster.shards.len() as i32 {
            let (min, max) = (doc! { "k": 100 * number }, doc! { "k": 100 * (number + 1) });
            let to = format!("s{number}");
            let range = doc! { "moveRange": &self.namespace, "min": min, "max": max, "toShard": to, "waitForDelete": true };
            self.cluster.admin(range).await;
        }
    }

    pub async fn balance(&self, on: bool) {
        let listed = self.db.client().database("config").collection::<Document>("collections");
        listed
            .update_one(doc! { "_id": &self.namespace }, doc! { "$set": { "noBalance": !on } })
            .await
            .unwrap();
    }

    /// The same collection through another proxy.
    pub async fn through(&self, proxy: usize) -> Collection<Document> {
        self.cluster.proxies[proxy].client().await.database(self.db.name()).collection("c")
    }

    /// The same collection on one shard, past the proxies.
    pub async fn on_shard(&self, shard: usize) -> Collection<Document> {
        self.cluster.shards[shard].client().await.database(self.db.name()).collection("c")
    }

    pub async fn try_index(&self, spec: Document) -> mongodb::error::Result<Document> {
        self.db.run_command(doc! { "createIndexes": "c", "indexes": [spec] }).await
    }

    /// An index on one field, named after it, with `unique` or `global`.
    pub async fn index(&self, field: &str, option: &str) {
        self.try_index(doc! { "key": { field: 1 }, "name": field, option: true }).await.unwrap();
    }

    pub async fn listed(&self, name: &str) -> Option<Document> {
        listed(&self.db, name).await
    }

    /// `checkGlobalIndexes`' report on one index.
    pub async fn check(&self, name: &str, repair: bool) -> Document {
        let reply =
            self.cluster.admin(doc! { "checkGlobalIndexes": &self.namespace, "repair": repair }).await;
        documents(&reply, "indexes").into_iter().find(|index| index.get_str("name").unwrap() == name).unwrap()
    }

    /// `globalIndexStatus`' report on one index.
    pub async fn status(&self, name: &str) -> Option<Document> {
        let all = documents(&self.cluster.admin(doc! { "globalIndexStatus": 1 }).await, "indexes");
        all.into_iter()
            .find(|it| it.get_str("ns").unwrap() == self.namespace && it.get_str("name").unwrap() == name)
    }
}

pub async fn listed(db: &Database, name: &str) -> Option<Document> {
    let reply = db.run_command(doc! { "listIndexes": "c" }).await.unwrap();
    let all = documents(reply.get_document("cursor").unwrap(), "firstBatch");
    all.into_iter().find(|index| index.get_str("name").unwrap() == name)
}

pub async fn all(collection: &Collection<Document>, filter: Document) -> Vec<Document> {
    collection.find(filter).sort(doc! { "_id": 1 }).await.unwrap().try_collect().await.unwrap()
}

pub fn documents(reply: &Document, list: &str) -> Vec<Document> {
    reply.get_array(list).into_iter().flatten().filter_map(Bson::as_document).cloned().collect()
}

pub fn counts<const N: usize>(report: &Document, names: [&str; N]) -> [i64; N] {
    names.map(|name| report.get_i64(name).unwrap())
}

/// The server's code, or 0 for success and -1 where no server answered.
pub fn code<T>(result: &Result<T, Error>) -> i32 {
    match result.as_ref().map_err(|error| &*error.kind) {
        Ok(_) => 0,
        Err(ErrorKind::Command(error)) => error.code,
        Err(ErrorKind::Write(WriteFailure::WriteError(error))) => error.code,
        Err(_) => -1,
    }
}
