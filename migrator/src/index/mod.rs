//! Building, checking and sweeping global indexes.
//!
//! Beside a global index each shard has an ordinary one with the same name, which serves queries
//! and is not unique: a hidden copy that a move has left behind must not block a value.

mod build;
mod check;
mod collect;
mod scan;
mod specs;
mod sweep;

use std::sync::Arc;

use prometheus::{IntCounter, IntGauge, Registry};
use shardgate_backend::terms::Terms;
use shardgate_config_store::catalog::{Catalog, Collection, GlobalIndex};
use shardgate_protocol::{Code, Error, Id, Namespace, Result};

pub(crate) use build::{adopt, complete, localise};
pub(crate) use check::check;
pub(crate) use specs::{Requested, parse_global, removal, unique_id};

use crate::context::Context;
use crate::metrics::add;

pub(crate) struct Metrics {
    building: IntGauge,
    backfilled: IntCounter,
    swept: IntCounter,
}

impl Metrics {
    pub fn new(registry: &Registry) -> prometheus::Result<Metrics> {
        let counter = |name, help| add(registry, IntCounter::new(name, help)?);
        Ok(Metrics {
            building: add(registry, IntGauge::new("shardgate_index_builds", "Global indexes being built.")?)?,
            backfilled: counter("shardgate_index_built_documents_total", "Documents that builds have read.")?,
            swept: counter("shardgate_index_swept_entries_total", "Stale index entries removed.")?,
        })
    }
}

/// The active migrator's upkeep of every global index.
pub(crate) async fn run(cx: Context) {
    cx.until_verified().await;
    tokio::join!(collect::run(&cx), sweep::run(&cx));
}

/// One global index, as one catalog has it.
struct Subject<'a> {
    cx: &'a Context,
    catalog: Arc<Catalog>,
    collection: Arc<Collection>,
    index: GlobalIndex,
}

impl<'a> Subject<'a> {
    fn now(cx: &'a Context, namespace: &Namespace, id: Id) -> Result<Subject<'a>> {
        let catalog = cx.catalog();
        let collection = catalog.collection(namespace)?.clone();
        let index = collection.indexes.iter().find(|index| index.id == id).cloned();
        let index = index.ok_or_else(|| Error::new(Code::INDEX_NOT_FOUND, "the index was dropped"))?;
        Ok(Subject { cx, catalog, collection, index })
    }

    fn again(&self) -> Result<Subject<'a>> {
        Subject::now(self.cx, &self.collection.namespace, self.index.id)
    }

    fn entries(&self) -> Result<&Collection> {
        self.catalog.collection(&self.index.entries).map(|entries| &**entries)
    }

    fn terms(&self) -> Result<Terms<'_>> {
        let evaluators = self.catalog.shards.keys().map(|name| self.cx.shard(name)).collect::<Result<_>>()?;
        Ok(Terms { spec: &self.index.spec, evaluators })
    }
}
