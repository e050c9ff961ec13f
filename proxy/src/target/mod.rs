//! Where a request must go, as pure functions of one catalog snapshot.

mod filter;
mod list;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use shardgate_config_store::catalog::{Catalog, Collection, ShardName};
use shardgate_protocol::{Code, Doc, Document, Error, KeySet, Namespace, Result, predicate};

use crate::gate::Touch;

/// One shard of a [`Route`].
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Target {
    pub shard: ShardName,
    /// Excludes the documents that the shard holds but doesn't own, if the request could reach any.
    pub hidden: Option<Document>,
}

impl Target {
    /// `filter`, less the hidden documents.
    pub fn filter(&self, filter: Doc<'_>) -> Document {
        predicate::and(filter, self.hidden.as_ref().map_or(Doc::EMPTY, Document::doc))
    }
}

/// The shards that hold every document that a filter can match. There is always at least one.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub targets: Vec<Target>,
    /// Absent if the collection lives whole on its database's primary.
    pub collection: Option<Arc<Collection>>,
}

impl Route {
    /// The one shard that can take the command as it came.
    pub fn plain(&self) -> Option<&ShardName> {
        match &self.targets[..] {
            [Target { shard, hidden: None }] => Some(shard),
            _ => None,
        }
    }
}

/// Routes a filter on a collection. `collation` is the command's own, if it has one.
pub(crate) fn route(
    catalog: &Catalog,
    namespace: &Namespace,
    filter: Doc<'_>,
    collation: Option<Doc<'_>>,
) -> Result<(Route, Touch)> {
    let Some(collection) = catalog.collections.get(namespace) else {
        let target = Target { shard: primary(catalog, namespace.db())?.clone(), hidden: None };
        return Ok((Route { targets: vec![target], collection: None }, Touch::whole(namespace)));
    };
    let mut keys = keys(collection, filter, collation);
    if keys.is_empty() {
        // Nothing can match, but a shard still has to check the command and shape the reply.
        keys = KeySet::point(collection.key.whole_range().min.order().into());
    }
    let collated = is_collated(collection, collation);
    let targets = (collection.chunks.owners_of(&keys).into_iter())
        .map(|shard| Target { hidden: collection.hidden_filter(&shard, &keys, collated), shard })
        .collect();
    Ok((Route { targets, collection: Some(collection.clone()) }, Touch::keys(namespace, keys)))
}

/// The shard that holds a database's unsharded collections. For a database that exists nowhere,
/// any shard gives the right, empty answer; [`crate::Request::admit`] places it before a write.
pub(crate) fn primary<'a>(catalog: &'a Catalog, db: &str) -> Result<&'a ShardName> {
    catalog.databases.get(db).map(|database| &database.primary).map_or_else(|| any_shard(catalog), Ok)
}

pub(crate) fn any_shard(catalog: &Catalog) -> Result<&ShardName> {
    let none =
        || Error::new(Code::SHARD_NOT_FOUND, "the cluster has no shards yet: add one with sh.addShard()");
    // An adopted server may have collections in `admin`.
    catalog.shards.values().min_by_key(|shard| !shard.adopted).map(|shard| &shard.name).ok_or_else(none)
}

/// A set that holds the key of every document that `filter` can match.
pub(crate) fn keys(collection: &Collection, filter: Doc<'_>, collation: Option<Doc<'_>>) -> KeySet {
    filter::keys(&collection.key, filter, is_collated(collection, collation))
}

/// Whether a command with this `collation` option compares strings by anything but their bytes.
pub(crate) fn is_collated(collection: &Collection, collation: Option<Doc<'_>>) -> bool {
    match collation.filter(|collation| !collation.is_empty()) {
        Some(collation) => collation.get_str("locale") != Some("simple"),
        None => collection.collation.is_some(),
    }
}
