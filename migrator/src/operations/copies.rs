//! The copies of a collection that the shards have, and running DDL on them.
//!
//! A database's primary has a copy of each of its collections, even one of which it owns nothing, so
//! that it can list them all. A shard that has given away its last chunk keeps its empty copy.

use std::sync::Arc;

use futures::future::join_all;
use shardgate_backend::{Login, Pin, ReadPreference, records};
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Builder, Code, Doc, Document, Error, Id, Namespace, Result, Value, cursor, doc};
use tokio_util::task::TaskTracker;

use crate::context::Context;
use crate::fence::{is_dead, living};
use crate::listing;
use crate::mover::is_transient;

/// One shard's collection or view, as `listCollections` gave it.
#[derive(Clone)]
pub(super) struct Copy {
    pub shard: ShardName,
    pub namespace: Namespace,
    info: Document,
}

impl Copy {
    pub async fn find(cx: &Context, shard: &ShardName, namespace: &Namespace) -> Result<Option<Copy>> {
        Ok(Copy::list(cx, shard, namespace.db(), doc! { "name" => namespace.collection() }).await?.pop())
    }

    pub async fn require(cx: &Context, shard: &ShardName, namespace: &Namespace) -> Result<Copy> {
        Copy::find(cx, shard, namespace).await?.ok_or_else(|| not_found(namespace))
    }

    pub async fn list(cx: &Context, shard: &ShardName, db: &str, filter: Document) -> Result<Vec<Copy>> {
        let command = doc! { "listCollections" => 1, "filter" => filter, "$db" => db };
        let copy = |info: Document| {
            let namespace = Namespace::new(db, info.get_str("name").unwrap_or_default());
            Copy { shard: shard.clone(), namespace, info }
        };
        Ok(cx.shard(shard)?.read_all(command).await?.into_iter().map(copy).collect())
    }

    pub fn options(&self) -> Doc<'_> {
        self.info.get_doc("options").unwrap_or_default()
    }

    pub fn uuid(&self) -> Option<Id> {
        self.info.get_path("info.uuid").and_then(Id::from_value)
    }

    pub fn is_view(&self) -> bool {
        self.info.get_str("type") == Some("view")
    }

    /// The default collation, unless it is the simple one.
    pub fn collation(&self) -> Option<Document> {
        self.options().get_doc("collation").filter(|_| is_collated(self.options())).map(Doc::to_document)
    }

    /// What it is, if it is something whose documents can't be carried to another shard.
    pub fn immovable_kind(&self) -> Option<&'static str> {
        let name = self.namespace.collection();
        if self.is_view() {
            Some("a view")
        } else if self.options().has("timeseries") || name.starts_with("system.buckets.") {
            Some("a time-series collection")
        } else if self.options().has("encryptedFields") || name.starts_with("enxcol_.") {
            Some("a collection with queryable encryption")
        } else {
            (name.starts_with("system.") && name != "system.js").then_some("a system collection")
        }
    }

    /// The start of a command that fails if this copy has been replaced.
    pub fn command(&self, name: &str) -> Builder {
        let mut command = Builder::new();
        command.put(name, self.namespace.collection()).put("collectionUUID", self.uuid());
        command.put("$db", self.namespace.db());
        command
    }

    pub async fn indexes(&self, cx: &Context) -> Result<Vec<Document>> {
        listing::indexes(&*cx.shard(&self.shard)?, &self.namespace).await
    }

    pub async fn is_empty(&self, cx: &Context) -> Result<bool> {
        let mut find = self.command("find");
        find.put("projection", doc! { "_id" => 1 }).put("limit", 1).put("singleBatch", true);
        find.put("readConcern", doc! { "level" => "local" });
        Ok(cursor::first(&cx.shard(&self.shard)?.run(find.finish()).await?).is_none())
    }

    /// Does nothing if the copy has a document, or is gone.
    pub async fn drop_if_empty(&self, cx: &Context) -> Result<()> {
        let dropped = async {
            if self.is_empty(cx).await? {
                apply(cx, &self.shard, self.command("drop").finish()).await?;
            }
            Ok(())
        };
        except(dropped.await, &[Code::NAMESPACE_NOT_FOUND, Code::COLLECTION_UUID_MISMATCH])
    }
}

/// Every copy of a collection, the primary's first. A shard that can't be reached is left out only if
/// it holds none of the data: a move there brings its copy up to date.
pub(super) async fn survey(cx: &Context, namespace: &Namespace) -> Result<Vec<Copy>> {
    let catalog = cx.catalog();
    let Ok(primary) = catalog.primary(namespace.db()) else { return Ok(Vec::new()) };
    let collection = catalog.collections.get(namespace);
    let others = living(&catalog).filter(|shard| *shard != primary && collection.is_some());
    let shards: Vec<&ShardName> = [primary].into_iter().chain(others).collect();
    let finding: Vec<_> = shards.iter().map(|shard| Copy::find(cx, shard, namespace)).collect();
    let mut copies = Vec::new();
    for (shard, found) in shards.iter().zip(join_all(finding).await) {
        match found {
            Ok(copy) => copies.extend(copy),
            Err(error) if *shard == primary || collection.is_some_and(|it| it.involves(shard)) => {
                return Err(error);
            }
            Err(_) => {}
        }
    }
    Ok(copies)
}

/// Holds a client's `collectionUUID` against the copy that `listCollections` shows it.
pub(super) fn check_uuid(expected: Option<Value<'_>>, namespace: &Namespace, copies: &[Copy]) -> Result<()> {
    let Some(expected) = expected else { return Ok(()) };
    if Id::from_value(expected).is_some_and(|id| Some(id) == copies.first().and_then(Copy::uuid)) {
        return Ok(());
    }
    let extra = doc! {
        "db" => namespace.db(),
        "collectionUUID" => expected,
        "expectedCollection" => namespace.collection(),
        "actualCollection" => Value::NULL,
    };
    Err(Error {
        extra,
        ..Error::new(Code::COLLECTION_UUID_MISMATCH, "Collection UUID does not match that specified")
    })
}

/// Runs a DDL command durably, again and again until the shard has either done it or refused it.
pub(super) async fn apply(cx: &Context, shard: &ShardName, command: Document) -> Result<Document> {
    let what = format!("run {} on shard {shard}", command.doc().first().map_or("", |name| name.key()));
    let passes = |error: &Error| is_transient(error) && !is_dead(&cx.catalog(), shard);
    cx.outlast(&what, passes, || apply_once(cx, shard, &command)).await
}

/// Returns only once the command has ended on the server, so that it can't strike after its operation.
pub(super) async fn apply_once(cx: &Context, shard: &ShardName, command: &Document) -> Result<Document> {
    let (shard, running) = (cx.shard(shard)?, TaskTracker::new());
    let command = command.with("writeConcern", records::durable()).into();
    let pin: Pin = Arc::new(running.token());
    let sent = shard.send(&ReadPreference::PRIMARY, &Login::own(), &command, Some(&pin)).await;
    drop(pin);
    running.close();
    running.wait().await;
    let (_, reply) = sent?;
    Error::check_write(reply.doc()).map(|()| reply)
}

/// Keeps change streams from resuming across moves. It must precede the change after which `name`,
/// a collection or a database, lives unlisted on `shard`.
pub(super) async fn restart_history(cx: &Context, shard: &ShardName, name: &str) {
    let restart = || async { records::history::restart(&*cx.shard(shard)?, name).await };
    insist(cx, shard, &format!("mark the history of {name}"), restart).await;
}

/// For a step after which there is no way back: tries until it works, or the shard is removed or dead.
pub(super) async fn insist<F>(cx: &Context, shard: &ShardName, what: &str, attempt: impl Fn() -> F)
where
    F: Future<Output = Result<()>>,
{
    let unless_gone = || async {
        let (outcome, catalog) = (attempt().await, cx.catalog());
        if catalog.shard(shard).is_err() || is_dead(&catalog, shard) { Ok(()) } else { outcome }
    };
    cx.persist(&format!("{what} on shard {shard}"), unless_gone).await;
}

/// Takes the errors with these codes for success.
pub(super) fn except<T>(result: Result<T>, harmless: &[Code]) -> Result<()> {
    result.map(drop).or_else(|error| if harmless.contains(&error.code) { Ok(()) } else { Err(error) })
}

/// Whether an index's specification or a collection's options name a collation other than the simple one.
pub(super) fn is_collated(spec: Doc<'_>) -> bool {
    spec.get_path("collation.locale").and_then(Value::as_str).is_some_and(|locale| locale != "simple")
}

pub(super) fn not_found(namespace: &Namespace) -> Error {
    Error::new(Code::NAMESPACE_NOT_FOUND, format!("ns does not exist: {namespace}"))
}
