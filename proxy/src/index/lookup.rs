//! Sending a request only to the shards that a global index says may hold a match.
//!
//! Entries are hints: the shards apply the filter again. Only shards are dropped from the route,
//! so the ticket and the hidden ranges stay those of the broadcast.

use std::collections::BTreeSet;

use shardgate_backend::records::entries::EntryId;
use shardgate_config_store::catalog::{Collection, GlobalIndex};
use shardgate_protocol::{Doc, Document, Result};

use super::store::{self, Store};
use crate::Request;
use crate::auth::{self, Resource};
use crate::gate::{Access, Ticket};
use crate::target::Target;

/// With more matches than this for each shard, nearly every shard has one.
const ENTRIES_PER_SHARD: usize = 4;

/// Drops the shards that hold no match from `targets`, and returns the name of the index that told.
/// If the entries can't be read, the request goes to every shard as it would without them.
pub(crate) async fn narrow<'c>(
    request: &Request,
    ticket: &Ticket,
    collection: &'c Collection,
    targets: &mut Vec<Target>,
    filter: Doc<'_>,
    collation: Option<Doc<'_>>,
) -> Option<&'c str> {
    let (index, keys) = choose(collection, filter, collation, targets.len())?;
    // Entries tell the present. A transaction or a secondary may see terms that are gone.
    if request.transaction.is_some()
        || (ticket.access() == Access::Read && !request.read_preference.is_primary())
    {
        return None;
    }
    let used = Box::pin(look_up(request, ticket, targets, collection, index, &keys)).await.unwrap_or(false);
    let metrics = &request.proxy.metrics.indexes;
    (if used { &metrics.narrowed } else { &metrics.broadcast }).inc();
    used.then_some(&index.spec.name)
}

/// Whether [`narrow`] would ask an index.
pub(crate) fn may_narrow(
    collection: &Collection,
    filter: Doc<'_>,
    collation: Option<Doc<'_>>,
    shards: usize,
) -> bool {
    choose(collection, filter, collation, shards).is_some()
}

/// A reply to `explain` that names the index which chose its shards, if one did.
pub(crate) fn explained(reply: Document, index: Option<&str>) -> Document {
    let planner = reply.get_doc("queryPlanner");
    match (index, planner, planner.and_then(|planner| planner.get_doc("winningPlan"))) {
        (None, ..) => reply,
        (_, Some(planner), Some(plan)) => {
            reply.with("queryPlanner", planner.with("winningPlan", plan.with("globalIndex", index)))
        }
        _ => reply.with("globalIndex", index),
    }
}

/// The index with the fewest keys to look up, if that takes fewer commands than asking `shards` shards.
fn choose<'a>(
    collection: &'a Collection,
    filter: Doc<'_>,
    collation: Option<Doc<'_>>,
    shards: usize,
) -> Option<(&'a GlobalIndex, Vec<Document>)> {
    let own = collection.collation.as_ref().map(Document::doc);
    let collation = collation.filter(|given| !given.is_empty()).or(own);
    // Keys reach a random set of shards for their entries, and another for their documents. Together
    // those are fewer than all if each leaves out more than half.
    let pays = |keys: usize| (1.0 - 1.0 / shards as f64).powi(keys as i32) > 0.5;
    let usable = collection.indexes.iter().filter(|index| index.ready && shards > 2);
    let sought = usable.filter_map(|index| Some((index, index.spec.sought(filter, collation)?)));
    sought.filter(|(_, keys)| pays(keys.len())).min_by_key(|(index, keys)| (keys.len(), !index.spec.unique))
}

async fn look_up(
    request: &Request,
    ticket: &Ticket,
    targets: &mut Vec<Target>,
    collection: &Collection,
    index: &GlobalIndex,
    keys: &[Document],
) -> Result<bool> {
    let (proxy, namespace) = (&request.proxy, &collection.namespace);
    // Which shards a request reaches shows in its reply, so entries are read only for a user who may.
    auth::require_on(request, Resource::of(namespace), "find").await?;
    // Someone has to check the command and shape the reply, even if nothing matches.
    let any = targets[rand::random_range(0..targets.len())].shard.clone();
    let terms = store::terms(proxy, ticket.catalog(), &index.spec, &any)?.of_keys(keys).await?;
    let spans: Vec<_> = terms.into_iter().map(|term| EntryId::span(&index.spec, term)).collect();
    let limit = ENTRIES_PER_SHARD * targets.len();
    let found = Store { proxy, within: ticket, entries: &index.entries }.find(&spans, limit).await?;
    if found.len() >= limit {
        return Ok(false);
    }
    let holders = found.into_iter().flat_map(|entry| entry.holders);
    let mut shards: BTreeSet<_> = collection.by_shard(holders).into_keys().collect();
    if !targets.iter().any(|target| shards.contains(&target.shard)) {
        shards.insert(any);
    }
    targets.retain(|target| shards.contains(&target.shard));
    Ok(true)
}

#[cfg(test)]
mod tests {
    use shardgate_protocol::index::IndexSpec;
    use shardgate_protocol::{Id, KeyPattern, Namespace, doc};

    use super::*;

    #[test]
    fn an_index_is_used_only_when_ready_and_cheaper_than_a_broadcast() {
        let (namespace, key) =
            (Namespace::new("db", "c"), KeyPattern::parse(doc! { "k" => 1 }.doc()).unwrap());
        let mut collection = Collection::new(namespace.clone(), Id::random(), key, "s".into());
        let spec = IndexSpec::parse(doc! { "name" => "a_1", "key" => doc! { "a" => 1 } }.doc()).unwrap();
        let index = GlobalIndex {
            id: Id::random(),
            spec,
            declared_global: true,
            ready: true,
            entries: namespace,
            progress: Default::default(),
        };
        collection.indexes.push(index);
        let (one, two) = (doc! { "a" => 1 }, doc! { "a" => doc! { "$in" => [1, 2] } });
        let used = |filter: &Document, shards| choose(&collection, filter.doc(), None, shards).is_some();
        assert_eq!([used(&one, 2), used(&one, 3), used(&two, 3), used(&two, 4)], [false, true, false, true]);
        collection.indexes[0].ready = false;
        assert!(choose(&collection, one.doc(), None, 8).is_none());
    }
}
