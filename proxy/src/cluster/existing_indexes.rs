//! Answers a `createIndexes` that asks only for what a sharded collection already has.
//!
//! Many applications declare their indexes at every start. They shouldn't wait for a move, or fail
//! because the migrator is down.

use shardgate_protocol::{Doc, Document, Namespace, doc, order};

use super::current;
use crate::{Request, index};

/// Fields that say nothing about what an index is.
const IGNORED: [&str; 3] = ["v", "background", "ns"];

/// `None` unless it is certain that there is nothing to do.
pub(super) async fn reply(request: &Request, namespace: &Namespace) -> Option<Document> {
    let catalog = request.proxy.gate.catalog();
    let collection = catalog.collections.get(namespace)?;
    if request.transaction.is_some() || request.body().has("collectionUUID") {
        return None;
    }
    let primary = request.proxy.shard(&catalog, catalog.primary(namespace.db()).ok()?).ok()?;
    let list = doc! { "listIndexes" => namespace.collection(), "$db" => namespace.db() };
    let listed = primary.read_all(list).await.ok()?;
    let present = Vec::from_iter(listed.into_iter().map(|spec| index::present(collection, spec)));
    let wanted = request.command.documents("indexes").ok().filter(|wanted| !wanted.is_empty())?;
    // An index that names no collation would take the collection's.
    let exists = |spec: &Document| {
        collection.collation.is_none() && present.iter().any(|it| is_same(spec.doc(), it.doc()))
    };
    // The primary lists an index that other shards are still building, or have already dropped.
    let is_changing = [catalog.clone(), current(&request.proxy).await].iter().any(|catalog| {
        let subject =
            |command: Doc<'_>| command.first().is_some_and(|first| first.value == request.argument());
        catalog.unfinished().any(|operation| subject(operation.command.doc()))
    });
    (!is_changing && wanted.iter().all(exists)).then(|| {
        doc! {
            "numIndexesBefore" => present.len(),
            "numIndexesAfter" => present.len(),
            "note" => "all indexes already exist",
            "ok" => 1.0,
        }
    })
}

fn is_same(a: Doc<'_>, b: Doc<'_>) -> bool {
    let fields = |spec: Doc<'_>| {
        let telling = spec
            .iter()
            .filter(|field| !IGNORED.contains(&field.key()) && field.value.as_bool() != Some(false));
        let mut fields =
            Vec::from_iter(telling.map(|field| (field.name.to_vec(), order::encoded(field.value))));
        fields.sort();
        fields
    };
    fields(a) == fields(b)
}
