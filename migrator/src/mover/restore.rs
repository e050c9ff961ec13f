//! Brings a catalog that was restored from an old backup up to date with the shards.
//!
//! Each commit record says what changed owner, and how many holds the catalog had placed by then.
//! A record with a higher count than the catalog's own describes a commit that it has missed.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use shardgate_backend::records::decision;
use shardgate_config_store::catalog::{
    Catalog, Change, Collection, CollectionChange, Hidden, Hold, HoldChange, MoveChange, Shard, ShardName,
    TopologyChange,
};
use shardgate_protocol::{Builder, Doc, Document, Error, Id, Key, KeyPattern, KeyRange, Namespace, Result};
use tracing::warn;

use super::side::{Requests, Side};
use crate::context::Context;
use crate::fence::living;

/// The `details` of the hold's decision record.
pub(super) fn describe(catalog: &Catalog, hold: &Hold) -> Document {
    let mut details = Builder::new();
    details.put("cluster", catalog.cluster).put("sequence", catalog.marks.holds_placed);
    describe_change(catalog, &hold.on_commit, &mut details);
    details.finish()
}

fn describe_change(catalog: &Catalog, change: &Change, details: &mut Builder) {
    let mut name_owner = |to: &ShardName| {
        details.put("to", to).put("host", catalog.shards.get(to).map(|shard| &shard.host));
    };
    match change {
        Change::All(changes) => changes.iter().for_each(|change| describe_change(catalog, change, details)),
        Change::Topology(TopologyChange::SetPrimary { name, primary }) => {
            name_owner(primary);
            details.put("database", name);
        }
        Change::Move(MoveChange::Commit { namespace, id, slice, .. }) => {
            let Ok(collection) = catalog.collection(namespace) else { return };
            let Some(plan) = collection.moves.iter().find(|plan| plan.id == *id) else { return };
            name_owner(&plan.to);
            details
                .put("from", &plan.from)
                .put("ns", namespace)
                .put("min", &slice.min)
                .put("max", &slice.max);
            details.nest("collection", |it| {
                it.put("id", collection.id)
                    .put("key", collection.key.declared())
                    .put("unique", collection.unique);
                it.put("collation", &collection.collation).put("unsplittable", collection.unsplittable);
            });
        }
        _ => {}
    }
}

/// Does nothing to a catalog that has missed nothing.
pub(super) async fn bring_forward(cx: &Context) -> Result<()> {
    while let (catalog, missed) = missed_commits(cx).await?
        && let Some(latest) = missed.last().and_then(|details| details.get_i64("sequence"))
    {
        // A shard that is added back may have records of its own, so look again afterwards.
        if let Some(shard) = missed.iter().find_map(|details| unknown_shard(&catalog, details.doc())) {
            cx.propose(TopologyChange::AddShard(shard?)).await?;
            continue;
        }
        let mut replay = Replay { catalog, changes: Vec::new(), touched: BTreeSet::new() };
        for details in &missed {
            replay.commit(cx, details.doc()).await?;
        }
        for namespace in std::mem::take(&mut replay.touched) {
            replay.hide_strays(cx, &namespace).await?;
        }
        replay.apply(HoldChange::CaughtUp(latest as u64))?;
        cx.propose(replay.changes).await?;
        warn!(commits = missed.len(), "the catalog was older than the shards, and has been brought forward");
    }
    Ok(())
}

/// The details of each, oldest first.
async fn missed_commits(cx: &Context) -> Result<(Catalog, Vec<Document>)> {
    let catalog = cx.catalog();
    let found = try_join_all(living(&catalog).map(|shard| async {
        decision::commits_after(&*cx.shard(shard)?, catalog.cluster, catalog.marks.holds_placed).await
    }));
    let mut missed = Vec::from_iter(found.await?.into_iter().flatten().map(|record| record.details));
    missed.sort_by_key(|details| details.get_i64("sequence"));
    Ok((Catalog::clone(&catalog), missed))
}

fn unknown_shard(catalog: &Catalog, details: Doc<'_>) -> Option<Result<Shard>> {
    let (name, host) = (ShardName::from(details.get_str("to")?), details.get_str("host")?);
    let added = || Ok(Shard::new(name.clone(), shardgate_backend::normalise(host)?, host.into()));
    (!catalog.shards.contains_key(&name)).then(added)
}

/// Changes that are proposed together, and the catalog that they will make.
struct Replay {
    catalog: Catalog,
    changes: Vec<Change>,
    touched: BTreeSet<Namespace>,
}

impl Replay {
    fn apply(&mut self, change: impl Into<Change>) -> Result<()> {
        let change = change.into();
        self.catalog = self.catalog.apply(&change)?;
        self.changes.push(change);
        Ok(())
    }

    async fn commit(&mut self, cx: &Context, details: Doc<'_>) -> Result<()> {
        // A key change names no owner.
        let Some(owner) = details.get_str("to").map(ShardName::from) else { return Ok(()) };
        if let Some(name) = details.get_str("database") {
            self.apply(TopologyChange::CreateDatabase { name: name.into(), primary: owner.clone() })?;
            return self.apply(TopologyChange::SetPrimary { name: name.into(), primary: owner });
        }
        let (then, range) =
            read_move(details).ok_or_else(|| Error::internal("a commit record lacks a field"))?;
        let namespace = then.namespace.clone();
        match self.catalog.collections.get(&namespace) {
            Some(known) if known.id == then.id && known.key == then.key => {}
            // It has been dropped since.
            _ if Side::open(cx, &owner, &then, &Requests::new()).await?.is_none() => return Ok(()),
            Some(known) if known.id == then.id && !known.unsplittable && !then.unsplittable => {
                self.forget_moves(&namespace)?;
                self.apply(CollectionChange::Refine { namespace: namespace.clone(), key: then.key })?;
            }
            _ => {
                let (name, primary) = (namespace.db().into(), then.chunks.find(&[]).owner.clone());
                self.apply(TopologyChange::CreateDatabase { name, primary })?;
                self.apply(CollectionChange::Create(Box::new(then)))?;
            }
        }
        self.touched.insert(namespace.clone());
        self.apply(MoveChange::Assign { namespace, range, owner })
    }

    /// What the backup lists as hidden may since have become the only copy.
    fn forget_moves(&mut self, namespace: &Namespace) -> Result<()> {
        let collection = self.catalog.collection(namespace)?.clone();
        for plan in &collection.moves {
            self.apply(MoveChange::End { namespace: namespace.clone(), id: plan.id })?;
        }
        let unhide =
            |hidden: &Hidden| MoveChange::Unhide { namespace: namespace.clone(), hidden: hidden.clone() };
        collection.hidden.iter().try_for_each(|hidden| self.apply(unhide(hidden)))
    }

    /// Nothing proves that a document on the wrong shard is a copy, so it is hidden but not deleted.
    async fn hide_strays(&mut self, cx: &Context, namespace: &Namespace) -> Result<()> {
        self.forget_moves(namespace)?;
        let (catalog, requests) = (self.catalog.clone(), Requests::new());
        let collection = catalog.collection(namespace)?;
        let chunks = Vec::from_iter(collection.chunks.iter());
        for shard in living(&catalog) {
            let Some(side) = Side::open(cx, shard, collection, &requests).await? else { continue };
            for run in chunks.split(|chunk| chunk.owner == *shard) {
                let (Some(first), Some(last)) = (run.first(), run.last()) else { continue };
                let range = KeyRange { min: first.range.min.clone(), max: last.range.max.clone() };
                if !side.is_empty_in(&range).await? {
                    let hidden = Hidden { stranded: true, ..Hidden::new(shard.clone(), range, Id::random()) };
                    self.apply(MoveChange::Hide { namespace: namespace.clone(), hidden })?;
                }
            }
        }
        Ok(())
    }
}

/// The collection, as if all on the donor, and the range that left it.
fn read_move(details: Doc<'_>) -> Option<(Collection, KeyRange)> {
    let bound = |name| details.get_doc(name).map(|values| Key::from(values.to_document()));
    let (namespace, about) = (Namespace::parse(details.get_str("ns")?).ok()?, details.get_doc("collection")?);
    let (id, key) = (Id::from_value(about.get("id")?)?, KeyPattern::parse(about.get_doc("key")?).ok()?);
    let collection = Collection {
        unique: about.flag("unique"),
        collation: about.get_doc("collation").map(Doc::to_document),
        unsplittable: about.flag("unsplittable"),
        ..Collection::new(namespace, id, key, details.get_str("from")?.into())
    };
    Some((collection, KeyRange { min: bound("min")?, max: bound("max")? }))
}
