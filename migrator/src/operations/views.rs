//! Views. They live on their database's primary, and the catalog has their definitions too: a proxy
//! that didn't know one would answer from the primary's share of a sharded source.

use std::collections::BTreeMap;

use shardgate_backend::Shard;
use shardgate_config_store::catalog::{Change, TopologyChange, View, in_database};
use shardgate_config_store::question::WaitsFor;
use shardgate_protocol::{Doc, Document, Namespace, Result, doc};

use super::copies::{apply, is_collated};
use super::{Job, Outcome, scope_of};
use crate::context::Context;

/// The collection in which a server keeps a database's views.
pub(super) const DEFINITIONS: &str = "system.views";

/// Runs a `create`, `collMod` or `drop` that concerns a view.
pub(super) async fn alter(job: &Job) -> Result<Outcome> {
    let (cx, namespace) = (&job.cx, job.namespace()?);
    let primary = cx.catalog().primary(namespace.db())?.clone();
    if !job.is_holding() {
        // Nobody should wait for a shard that is down.
        refresh(cx, namespace.db()).await?;
    }
    // A read that has been planned by a definition is none the worse for its being dropped.
    let waits_for = if job.operation.name() == "drop" { WaitsFor::Writes } else { WaitsFor::Queries };
    job.hold(&scope_of(&namespace), waits_for).await?;
    let verdict = apply(cx, &primary, job.operation.command.clone()).await;
    // A refusal may be of the repetition of a command that has worked.
    let changes =
        cx.persist(&format!("list the views of {}", namespace.db()), || refresh(cx, namespace.db())).await;
    let is_ours = |change: &Change| match change {
        Change::Topology(TopologyChange::SetView { namespace: view, .. }) => *view == namespace,
        _ => false,
    };
    // Other views may be changing too, under locks of their own.
    let changes =
        changes.into_iter().filter(|change| namespace.collection() == DEFINITIONS || is_ours(change));
    Ok(verdict.map_or_else(|error| Outcome::failed(&error), Outcome::ok).and(Vec::from_iter(changes)))
}

/// The changes that list the views which were made on the primary past Shardgate.
pub(super) async fn discover(cx: &Context, db: &str) -> Result<Vec<Change>> {
    let mut changes = refresh(cx, db).await?;
    let catalog = cx.catalog();
    changes.retain(|change| match change {
        // One that is held is being changed by another operation.
        Change::Topology(TopologyChange::SetView { namespace, .. }) => {
            !catalog.holds.values().any(|hold| hold.scopes == scope_of(namespace))
        }
        _ => false,
    });
    Ok(changes)
}

/// The changes that make the catalog's views of `db` those of its primary.
async fn refresh(cx: &Context, db: &str) -> Result<Vec<Change>> {
    let catalog = cx.catalog();
    let actual = views_on(&*cx.shard(catalog.primary(db)?)?, db).await?;
    let set =
        |namespace: &Namespace, view| TopologyChange::SetView { namespace: namespace.clone(), view }.into();
    let gone = in_database(&catalog.views, db).filter(|(namespace, _)| !actual.contains_key(namespace));
    let changed =
        actual.iter().filter(|(namespace, view)| catalog.views.get(*namespace).map(|it| &**it) != Some(view));
    let changed = changed.map(|(namespace, view)| set(namespace, Some(view.clone())));
    Ok(gone.map(|(namespace, _)| set(namespace, None)).chain(changed).collect())
}

pub(super) async fn views_on(shard: &Shard, db: &str) -> Result<BTreeMap<Namespace, View>> {
    let list = doc! { "listCollections" => 1, "filter" => doc! { "type" => "view" }, "$db" => db };
    let read = |info: &Document| {
        let options = info.get_doc("options")?;
        let view = View {
            source: Namespace::new(db, options.get_str("viewOn")?),
            pipeline: options
                .get_array("pipeline")
                .unwrap_or_default()
                .docs()
                .map(Doc::to_document)
                .collect(),
            collation: options.get_doc("collation").filter(|_| is_collated(options)).map(Doc::to_document),
        };
        Some((Namespace::new(db, info.get_str("name")?), view))
    };
    Ok(shard.read_all(list).await?.iter().filter_map(read).collect())
}
