//! What clients and other members ask about global indexes.

use std::sync::Arc;

use shardgate_config_store::catalog::Collection;
use shardgate_protocol::{Command, Doc, Document, Error, Id, Namespace, Result, doc};

use crate::commands::{Needs, Spec, ok};
use crate::{Proxy, Request, auth, cluster};

pub(crate) const COMMANDS: &[Spec] = &[
    Spec::new("globalIndexStatus", Needs::Cluster("listShards"), |request| Box::pin(status(request)))
        .admin_only(),
    Spec::new("checkGlobalIndexes", Needs::Namespace("validate"), |request| Box::pin(check(request)))
        .admin_only(),
];

/// An index as a shard lists it, as the user made it.
pub(crate) fn present(collection: &Collection, listed: Document) -> Document {
    let global = listed.get_str("name").and_then(|name| collection.index_named(name));
    let Some(global) = global.filter(|index| !index.spec.is_id()) else { return listed };
    let mut shown = listed.without(&["unique"]);
    shown.put("unique", global.spec.unique.then_some(true));
    shown.put("global", global.declared_global.then_some(true)).finish()
}

/// `command` for an unsharded collection, where an ordinary index already covers every document.
pub(crate) fn on_one_shard(command: &Command) -> Command {
    let is_global = |specs: &Vec<Document>| specs.iter().any(|spec| spec.has("global"));
    let Some(specs) = command.documents("indexes").ok().filter(is_global) else { return command.clone() };
    let local = specs.iter().map(|spec| spec.without(&["global"]).finish());
    command.inlined().with("indexes", Vec::from_iter(local)).into()
}

/// Answers `{indexLease: number}` and `{drainIndex: id}`.
pub(crate) async fn answer(proxy: &Proxy, question: Doc<'_>) -> Result<Document> {
    let leases = &proxy.indexes.leases;
    if let Some(number) = question.get_i64("indexLease") {
        return Ok(doc! { "ended" => !leases.is_running(number), "ok" => 1.0 });
    }
    let index = question.get("drainIndex").and_then(Id::from_value);
    leases.drain(index.ok_or_else(|| Error::bad_value("drainIndex needs an index's id"))?).await;
    Ok(ok())
}

async fn status(request: Arc<Request>) -> Result<Document> {
    let (catalog, mut indexes) = (request.proxy.gate.catalog(), Vec::new());
    for collection in catalog.collections.values() {
        indexes.extend(collection.indexes.iter().map(|index| {
            let progress = Some(&index.progress).filter(|_| !index.ready);
            doc! {
                "ns" => collection.namespace,
                "name" => index.spec.name,
                "key" => index.spec.key,
                "unique" => index.spec.unique,
                "ready" => index.ready,
                "scanned" => progress.map(|progress| progress.scanned),
                "total" => progress.map(|progress| progress.total),
                "entries" => index.entries,
                "chunks" => catalog.collections.get(&index.entries).map(|entries| entries.chunks.count()),
            }
        }));
    }
    Ok(doc! { "indexes" => indexes, "ok" => 1.0 })
}

async fn check(request: Arc<Request>) -> Result<Document> {
    let named = request.argument().as_str();
    let namespace =
        Namespace::parse(named.ok_or_else(|| Error::bad_value("name a collection as \"db.name\""))?)?;
    let repair = request.body().flag("repair");
    if repair {
        auth::require(&request, Needs::Namespace("createIndex")).await?;
    }
    cluster::ask_any_migrator(&request.proxy, doc! { "checkGlobalIndexes" => namespace, "repair" => repair })
        .await
}
