//! A cluster that the tests share, and collections that are the same on it and on the oracle.

use shardgate_protocol::{Document, Error, doc};
use shardgate_testkit::{Cluster, RawClient, cluster, oracle, shared, unique_name};
pub use shardgate_testkit::{batch, cursor_id, json};

/// Two one-member replica sets behind two proxies.
pub async fn cluster() -> &'static Cluster {
    shared!(Cluster, cluster!().shards(2).replica_sets(1).separate(1, 2, 1).start())
}

pub fn code(reply: &Document) -> i64 {
    reply.get_i64("code").unwrap_or_else(|| panic!("expected an error: {reply}"))
}

/// Every document of the cursor in `reply`, a reply on collection `c`.
pub async fn drain(client: &mut RawClient, db: &str, mut reply: Document) -> Vec<Document> {
    let mut all = batch(&reply);
    while cursor_id(&reply) != 0 {
        reply = client
            .ok(db, doc! { "getMore" => cursor_id(&reply), "collection" => "c", "batchSize" => 37 })
            .await;
        all.extend(batch(&reply));
    }
    all
}

/// Collection `c` of a new database, sharded by `k` with `k < 50` on `s0` and the rest on `s1`.
pub struct Pair {
    pub db: String,
    pub proxy: RawClient,
    pub oracle: RawClient,
}

impl Pair {
    pub async fn new(documents: Vec<Document>) -> Pair {
        Pair::keyed("k", doc! {}, documents).await
    }

    /// With another key field, and options for `create`.
    pub async fn keyed(field: &str, options: Document, documents: Vec<Document>) -> Pair {
        let cluster = cluster().await;
        let mut pair = Pair {
            db: unique_name("db"),
            proxy: cluster.raw().await,
            oracle: oracle().await.servers[0].raw().await,
        };
        let namespace = pair.namespace();
        cluster.admin(bson::doc! { "enableSharding": &pair.db, "primaryShard": "s0" }).await;
        pair.on_both(doc! { "create" => "c" }.without(&[]).extend(options.iter()).finish()).await;
        cluster.admin(bson::doc! { "shardCollection": &namespace, "key": { field: 1 }, "collation": { "locale": "simple" } }).await;
        cluster.split(&namespace, bson::doc! { field: 50 }).await;
        cluster.move_chunk(&namespace, bson::doc! { field: 50 }, "s1").await;
        if !documents.is_empty() {
            pair.on_both(doc! { "insert" => "c", "documents" => documents }).await;
        }
        pair
    }

    pub fn namespace(&self) -> String {
        format!("{}.c", self.db)
    }

    pub async fn on_both(&mut self, command: Document) {
        self.proxy.ok(&self.db, command.clone()).await;
        self.oracle.ok(&self.db, command).await;
    }

    /// Requires the same documents in the same order, the same count or values, or the same error code.
    pub async fn same(&mut self, command: &str) {
        let actual = answer(&mut self.proxy, &self.db, json(command)).await;
        assert_eq!(actual, answer(&mut self.oracle, &self.db, json(command)).await, "{command}");
    }
}

async fn answer(client: &mut RawClient, db: &str, command: Document) -> Result<Vec<Document>, i32> {
    let reply = client.run(db, command).await;
    Error::check(reply.doc()).map_err(|error| error.code.0)?;
    Ok(match reply.has("cursor") {
        true => drain(client, db, reply).await,
        false => vec![doc! { "n" => reply.get("n"), "values" => reply.get("values") }],
    })
}

/// `count` documents that alternate between the shards.
pub fn numbered(count: i32) -> Vec<Document> {
    (0..count).map(|n| doc! { "_id" => n, "k" => n * 37 % 100 }).collect()
}
