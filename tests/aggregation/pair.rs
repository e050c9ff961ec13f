//! One database on the cluster, and its twin on a plain `mongod`.

use bson::{Bson, bson};
use shardgate_protocol::{Document, Error, doc};
use shardgate_testkit::{Cluster, RawClient, batch, cluster, oracle, shared, unique_name};

use crate::compare::{Order, difference};

pub const SHARDS: usize = 3;

pub async fn cluster() -> &'static Cluster {
    shared!(Cluster, cluster!().shards(SHARDS).start())
}

pub fn raw(object: &Bson) -> Document {
    Document::from_bson(object.as_document().expect("an object")).expect("a document")
}

pub fn set(object: &mut Bson, name: impl Into<String>, value: Bson) {
    object.as_document_mut().expect("an object").insert(name, value);
}

pub fn items(array: Bson) -> Vec<Bson> {
    array.as_array().expect("an array").clone()
}

pub fn aggregate(collection: &str, pipeline: Bson) -> Bson {
    bson!({"aggregate": &collection, "pipeline": &pipeline, "cursor": {}})
}

/// Every document of a cursor, or else the reply alone.
pub async fn read(client: &mut RawClient, db: &str, command: &Bson) -> Result<Vec<Document>, Error> {
    let command = raw(command);
    let mut reply = client.run(db, command.clone()).await;
    let mut all = Vec::new();
    loop {
        Error::check_write(reply.doc())?;
        let Some(cursor) = reply.get_doc("cursor") else { return Ok(vec![reply.without(&["ok"]).finish()]) };
        all.extend(batch(&reply));
        let (_, collection) = cursor.get_str("ns").and_then(|ns| ns.split_once('.')).expect("a namespace");
        match cursor.get_i64("id").expect("an id") {
            0 => return Ok(all),
            id => {
                let more = doc! { "getMore" => id, "collection" => collection };
                let api = command.iter().filter(|option| option.key().starts_with("api"));
                reply = client.run(db, more.without(&[]).extend(api).finish()).await;
            }
        }
    }
}

/// Shards an empty collection, with a chunk from each bound on. Shards take the chunks in turn.
pub async fn shard(client: &mut RawClient, namespace: &str, key: &Bson, bounds: &[Bson], shards: usize) {
    let command = bson!({"shardCollection": &namespace, "key": &key, "collation": {"locale": "simple"}});
    client.ok("admin", raw(&command)).await;
    for bound in bounds {
        client.ok("admin", raw(&bson!({"split": &namespace, "middle": &bound}))).await;
    }
    for (index, bound) in bounds.iter().enumerate() {
        let to = format!("s{}", (index + 1) % shards);
        let command = bson!({"moveRange": &namespace, "min": &bound, "max": upper(key, bounds, index), "toShard": &to, "waitForDelete": true});
        client.ok("admin", raw(&command)).await;
    }
}

/// Where the chunk that starts at `bounds[index]` ends.
pub fn upper(key: &Bson, bounds: &[Bson], index: usize) -> Bson {
    let fields = key.as_document().expect("a key").keys();
    bounds
        .get(index + 1)
        .cloned()
        .unwrap_or_else(|| Bson::Document(fields.map(|name| (name.clone(), Bson::MaxKey)).collect()))
}

pub struct Pair {
    pub proxy: RawClient,
    pub oracle: RawClient,
    pub db: String,
}

impl Pair {
    /// A new database, whose primary shard is `s0`.
    pub async fn new(name: &str) -> Pair {
        let mut pair = Pair::open(&unique_name(name)).await;
        pair.proxy.ok("admin", doc! { "enableSharding" => pair.db, "primaryShard" => "s0" }).await;
        pair
    }

    pub async fn open(db: &str) -> Pair {
        let (cluster, oracle) = tokio::join!(cluster(), oracle());
        Pair { proxy: cluster.raw().await, oracle: oracle.servers[0].raw().await, db: db.into() }
    }

    pub async fn shard(&mut self, collection: &str, key: Bson, bounds: &[Bson]) {
        shard(&mut self.proxy, &format!("{}.{collection}", self.db), &key, bounds, SHARDS).await;
    }

    /// Shards by `_id`: below 100 on `s0`, below 200 on `s1`, and the rest on `s2`.
    pub async fn spread(&mut self, collection: &str, documents: impl IntoIterator<Item = Bson>) {
        self.shard(collection, bson!({"_id": 1}), &[bson!({"_id": 100}), bson!({"_id": 200})]).await;
        self.insert(collection, documents).await;
    }

    /// Shards by the hash of `_id`.
    pub async fn scatter(&mut self, collection: &str, documents: impl IntoIterator<Item = Bson>) {
        self.shard(collection, bson!({"_id": "hashed"}), &[]).await;
        self.insert(collection, documents).await;
    }

    pub async fn insert(&mut self, collection: &str, documents: impl IntoIterator<Item = Bson>) {
        let documents: Vec<Bson> = documents.into_iter().collect();
        if !documents.is_empty() {
            self.both(bson!({"insert": &collection, "documents": &documents})).await;
        }
    }

    pub async fn both(&mut self, command: Bson) {
        tokio::join!(self.proxy.ok(&self.db, raw(&command)), self.oracle.ok(&self.db, raw(&command)));
    }

    /// What the proxy alone gives.
    pub async fn read(&mut self, command: Bson) -> Vec<Document> {
        read(&mut self.proxy, &self.db, &command).await.unwrap_or_else(|error| panic!("{command}: {error:?}"))
    }

    /// The error that the proxy alone gives.
    pub async fn refusal(&mut self, command: Bson) -> Error {
        read(&mut self.proxy, &self.db, &command).await.expect_err(&command.to_string())
    }

    /// The common answer or error, or how the two differ.
    pub async fn compare(
        &mut self,
        command: &Bson,
        order: Order,
    ) -> Result<Result<Vec<Document>, Error>, String> {
        let answers =
            tokio::join!(read(&mut self.proxy, &self.db, command), read(&mut self.oracle, &self.db, command));
        let problem = match answers {
            (Ok(ours), Ok(theirs)) => match difference(&ours, &theirs, order) {
                None => return Ok(Ok(ours)),
                Some(difference) => difference,
            },
            (Err(ours), Err(theirs)) if ours.code == theirs.code => return Ok(Err(ours)),
            (ours, theirs) => {
                format!("proxy: {:?}\nmongod: {:?}", ours.map(|all| all.len()), theirs.map(|all| all.len()))
            }
        };
        Err(format!("{command}\n{problem}"))
    }

    pub async fn same(&mut self, command: Bson, order: Order) -> Vec<Document> {
        let outcome = self.compare(&command, order).await.unwrap_or_else(|difference| panic!("{difference}"));
        outcome.unwrap_or_else(|error| panic!("{command} failed on both: {error}"))
    }

    pub async fn same_error(&mut self, command: Bson) -> Error {
        let outcome =
            self.compare(&command, Order::Any).await.unwrap_or_else(|difference| panic!("{difference}"));
        outcome.expect_err(&command.to_string())
    }

    /// The two collections of this name hold the same documents.
    pub async fn same_contents(&mut self, collection: &str) -> usize {
        self.same(bson!({"find": &collection}), Order::Any).await.len()
    }
}
