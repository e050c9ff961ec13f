//! Two shared clusters, and a collection that exists both in one of them and on the oracle.

use bson::{Bson, Document, doc};
use shardgate_config_store::catalog::{Hidden, MoveChange};
use shardgate_config_store::{Client, Security};
use shardgate_protocol::{Id, KeyRange, Namespace};
use shardgate_testkit::{Cluster, RawClient, cluster, eventually, oracle, shared, unique_name};

/// Three shards and two proxies.
pub async fn standalones() -> &'static Cluster {
    shared!(Cluster, cluster!().shards(3).separate(1, 2, 1).start())
}

/// Two shards and two proxies.
pub async fn replica_sets() -> &'static Cluster {
    shared!(Cluster, cluster!().replica_sets(1).separate(1, 2, 1).start())
}

pub async fn both() -> [&'static Cluster; 2] {
    tokio::join!(standalones(), replica_sets()).into()
}

/// A connection to one database, that sends exactly what it is given.
pub struct Connection {
    raw: RawClient,
    db: String,
}

impl Connection {
    pub fn new(raw: RawClient, db: &str) -> Connection {
        Connection { raw, db: db.into() }
    }

    pub async fn run(&mut self, command: &Document) -> Document {
        let db = if command.contains_key("bulkWrite") { "admin" } else { &self.db };
        self.raw.run(db, raw(command)).await.to_bson().unwrap()
    }

    pub async fn ok(&mut self, command: &Document) -> Document {
        let reply = self.run(command).await;
        assert_eq!(codes(&reply), [0; 0], "{command} failed: {reply}");
        reply
    }

    /// The documents of `c` that match, by `_id`.
    pub async fn find(&mut self, filter: Document) -> Vec<Document> {
        let find = doc! { "find": "c", "filter": filter, "sort": { "_id": 1 }, "batchSize": 100_000 };
        let reply = self.ok(&find).await;
        let batch = reply.get_document("cursor").unwrap().get_array("firstBatch").unwrap();
        batch.iter().map(|found| found.as_document().unwrap().clone()).collect()
    }
}

/// Numbers writes as a driver does.
pub struct Session {
    lsid: Document,
    txn: i64,
}

impl Session {
    pub fn new() -> Session {
        Session { lsid: doc! { "id": bson::Uuid::new() }, txn: 0 }
    }

    /// `command` as the session's next retryable write.
    pub fn retryable(&mut self, mut command: Document) -> Document {
        self.txn += 1;
        command.extend(doc! { "lsid": &self.lsid, "txnNumber": self.txn });
        command
    }

    /// Goes past any numbers that a proxy has reserved.
    pub fn skip_ahead(&mut self) {
        self.txn += 10_000;
    }

    /// `command` in the transaction that it `starts`, or else in the latest one.
    pub fn transactional(&mut self, mut command: Document, starts: bool) -> Document {
        self.txn += i64::from(starts);
        command.extend(doc! { "lsid": &self.lsid, "txnNumber": self.txn, "autocommit": false });
        command.extend(starts.then(|| ("startTransaction".to_owned(), true.into())));
        command
    }
}

/// The collection `c` of a new database.
pub struct Table<'a> {
    pub cluster: &'a Cluster,
    pub db: String,
    pub namespace: String,
    /// Leaves the global index of `_id` on. Without it, writes take their shortest way.
    pub unique_ids: bool,
}

impl<'a> Table<'a> {
    pub fn unsharded(cluster: &'a Cluster) -> Table<'a> {
        let db = unique_name("writes");
        Table { cluster, namespace: format!("{db}.c"), db, unique_ids: false }
    }

    /// Sharded by `k`: below 100 on `s0`, and the rest on `s1`.
    pub async fn by_k(cluster: &'a Cluster) -> Table<'a> {
        let table = Table::unsharded(cluster);
        table.shard(doc! { "k": 1 }, &[doc! { "k": 100 }]).await;
        table
    }

    /// Splits at each of `bounds`, which must ascend, and deals the chunks to the shards in turn.
    pub async fn shard(&self, key: Document, bounds: &[Document]) {
        let Table { cluster, db, namespace, unique_ids } = self;
        cluster.admin(doc! { "enableSharding": db, "primaryShard": "s0" }).await;
        let mut command =
            doc! { "shardCollection": namespace, "key": key, "collation": { "locale": "simple" } };
        command.extend((!unique_ids).then(|| ("uniqueId".to_owned(), false.into())));
        cluster.admin(command).await;
        for bound in bounds {
            cluster.split(namespace, bound.clone()).await;
        }
        for (number, bound) in
            bounds.iter().enumerate().filter(|(number, _)| (number + 1) % cluster.shards.len() > 0)
        {
            self.move_from(bound.clone(), &format!("s{}", (number + 1) % cluster.shards.len())).await;
        }
    }

    /// Moves the chunk that holds `find`.
    pub async fn move_from(&self, find: Document, to: &str) {
        self.cluster.move_chunk(&self.namespace, find, to).await;
    }

    pub async fn proxy(&self, number: usize) -> Connection {
        self.cluster.members().for_each(|member| member.show_log_on_failure());
        Connection::new(self.cluster.proxies[number].raw().await, &self.db)
    }

    /// Past the proxy.
    pub async fn on_shard(&self, number: usize) -> Connection {
        Connection::new(self.cluster.shards[number].primary().await.raw().await, &self.db)
    }

    pub async fn pair(&self) -> Pair {
        let oracle = Connection::new(oracle().await.servers[0].raw().await, &self.db);
        Pair { proxy: self.proxy(0).await, oracle, session: Session::new() }
    }

    pub fn store(&self) -> Client {
        Client::new(vec![self.cluster.config_nodes[0].address.clone()], Security::default())
    }

    /// Lists `range` as hidden on `shard`, as a move would. A `stranded` one stays while it holds a document.
    pub async fn hide(&self, shard: &str, range: KeyRange, stranded: bool) -> Hidden {
        let hidden = Hidden { stranded, ..Hidden::new(shard.into(), range, Id::random()) };
        self.propose(MoveChange::Hide { namespace: self.name(), hidden: hidden.clone() }).await;
        hidden
    }

    pub async fn unhide(&self, hidden: Hidden) {
        self.propose(MoveChange::Unhide { namespace: self.name(), hidden }).await;
    }

    pub fn name(&self) -> Namespace {
        Namespace::parse(&self.namespace).unwrap()
    }

    async fn propose(&self, change: MoveChange) {
        let store = self.store();
        let version = store.propose(change).await.unwrap();
        eventually("every member has the change", || async {
            store.connected().await.unwrap().iter().all(|(_, has)| *has >= version)
        })
        .await;
    }
}

/// The same collection through a proxy and on one plain `mongod`.
pub struct Pair {
    pub proxy: Connection,
    pub oracle: Connection,
    session: Session,
}

impl Pair {
    /// Runs `command` on both, retryably where a driver would, and requires one answer. Returns the proxy's.
    pub async fn same(&mut self, command: Document) -> Document {
        let sent =
            if is_retryable(&command) { self.session.retryable(command.clone()) } else { command.clone() };
        let (got, expected) = tokio::join!(self.proxy.run(&sent), self.oracle.run(&command));
        let same = raw(&essence(&got)) == raw(&essence(&expected));
        assert!(same, "for {command}\nthe proxy said {got}\nand mongod said {expected}");
        got
    }

    /// Returns the documents.
    pub async fn assert_same_contents(&mut self, after: impl std::fmt::Display) -> Vec<Document> {
        let (got, expected) = tokio::join!(self.proxy.find(doc! {}), self.oracle.find(doc! {}));
        let lacking = |these: &[Document], those: &[Document]| -> Vec<String> {
            let those: std::collections::HashSet<_> = those.iter().map(|that| raw(&by_name(that))).collect();
            these
                .iter()
                .filter(|this| !those.contains(&raw(&by_name(this))))
                .map(|this| format!("{this:?}"))
                .collect()
        };
        let (extra, missing) = (lacking(&got, &expected), lacking(&expected, &got));
        let same = extra.is_empty() && missing.is_empty() && got.len() == expected.len();
        assert!(same, "after {after}\nthe proxy alone has {extra:?}\nand mongod alone has {missing:?}");
        expected
    }
}

fn is_retryable(command: &Document) -> bool {
    let lists = ["updates", "deletes", "ops"].into_iter().filter_map(|list| command.get_array(list).ok());
    let is_multi =
        |it: &Document| it.get_bool("multi").unwrap_or(false) || it.get_i32("limit").is_ok_and(|n| n == 0);
    let writes = ["insert", "update", "delete", "findAndModify", "bulkWrite"]
        .contains(&&**command.keys().next().unwrap());
    writes && !lists.flatten().filter_map(Bson::as_document).any(is_multi)
}

/// What a client acts on in a reply, in a fixed order.
pub fn essence(reply: &Document) -> Document {
    let counts = [
        "ok",
        "idx",
        "index",
        "code",
        "n",
        "nModified",
        "nErrors",
        "nInserted",
        "nMatched",
        "nUpserted",
        "nDeleted",
    ];
    let mut kept = Document::new();
    for name in counts {
        kept.extend(reply.get(name).map(|_| (name.to_owned(), number(reply, name).into())));
    }
    for name in ["upserted", "lastErrorObject", "values", "keyValue"] {
        kept.extend(reply.get(name).map(|value| (name.to_owned(), value.clone())));
    }
    if reply.contains_key("hexEncoded") {
        // It is a collation key, whose bytes depend on the server's build.
        kept.remove("keyValue");
    }
    let tidy = |value: &Bson| value.as_document().map_or_else(|| value.clone(), |it| by_name(it).into());
    kept.extend(reply.get("value").map(|value| ("value".to_owned(), tidy(value))));
    let each =
        |all: &[Bson]| all.iter().map(|entry| essence(entry.as_document().unwrap())).collect::<Vec<_>>();
    if let Ok(errors) = reply.get_array("writeErrors") {
        kept.insert("writeErrors", each(errors));
    }
    if let Ok(batch) = reply.get_document("cursor").and_then(|cursor| cursor.get_array("firstBatch")) {
        if reply.contains_key("nErrors") {
            let mut results = each(batch);
            // `mongod` gives a failed update a count, and a failed insert none.
            results
                .iter_mut()
                .filter(|result| result.contains_key("code"))
                .for_each(|result| _ = result.remove("nModified"));
            kept.insert("results", results);
        } else {
            kept.insert("batch", batch.iter().map(tidy).collect::<Vec<_>>());
        }
    }
    kept
}

/// Each `mongod` process has its own order for the fields that an upsert takes from its filter.
fn by_name(document: &Document) -> Document {
    let mut fields: Vec<_> = document.clone().into_iter().collect();
    fields.sort_by(|a, b| a.0.cmp(&b.0));
    fields.into_iter().collect()
}

/// The code of the command's error, or those of its write errors and write concern error.
pub fn codes(reply: &Document) -> Vec<i64> {
    let errors = reply.get_array("writeErrors").into_iter().flatten().filter_map(Bson::as_document);
    let all = errors.chain(reply.get_document("writeConcernError")).chain([reply]);
    all.filter(|error| error.contains_key("code")).map(|error| number(error, "code")).collect()
}

pub fn number(document: &Document, name: &str) -> i64 {
    raw(&doc! { "n": document.get(name) }).get_i64("n").unwrap_or_else(|| panic!("{document} has no {name}"))
}

pub fn raw(document: &Document) -> shardgate_protocol::Document {
    shardgate_protocol::Document::from_bson(document).unwrap()
}

pub fn insert(documents: impl IntoIterator<Item = Document>) -> Document {
    doc! { "insert": "c", "documents": documents.into_iter().collect::<Vec<_>>() }
}

pub fn update(statement: Document) -> Document {
    doc! { "update": "c", "updates": [statement] }
}

pub fn delete(filter: Document, limit: i32) -> Document {
    doc! { "delete": "c", "deletes": [{ "q": filter, "limit": limit }] }
}

pub fn with(mut command: Document, options: Document) -> Document {
    command.extend(options);
    command
}
