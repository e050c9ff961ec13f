//! `removeShard`, which is polled. The balancer does the draining.

use std::time::SystemTime;

use shardgate_backend::records::identity::{self, Identity};
use shardgate_config_store::catalog::{Catalog, Change, ShardName, TopologyChange};
use shardgate_config_store::question::WaitsFor;
use shardgate_protocol::{Builder, Document, Result, doc};
use tracing::warn;

use super::copies::Copy;
use super::{Job, Outcome};
use crate::context::Context;

pub(super) async fn run(job: &Job) -> Result<Outcome> {
    if let Some((name, uri)) =
        job.inherited().and_then(|state| state.get_str("shard").zip(state.get_str("uri")))
    {
        return release(job, &name.into(), uri).await;
    }
    let catalog = job.cx.catalog();
    let shard = catalog.shard_called(job.subject()?)?;
    let name = &shard.name;
    if !shard.draining {
        let mut reply = Builder::new();
        reply.put("msg", "draining started successfully").put("state", "started").put("shard", name);
        return Ok(Outcome::ok(reply.extend(left_to_do(&catalog, name).iter()).finish())
            .and(TopologyChange::SetDraining { shard: name.clone(), draining: true })
            .logged("removeShard.start", "", doc! { "shard" => name }));
    }
    if catalog.is_in_use(name) {
        return Ok(Outcome::ok(progress(&catalog, name)));
    }
    if let Err(error) = drop_empty_copies(&job.cx, &catalog, name).await {
        warn!(shard = %name, code = error.code.0, "could not drop a removed shard's empty collections");
    }
    let log = Change::log("removeShard", "", doc! { "shard" => name }, SystemTime::now());
    let removal = vec![TopologyChange::RemoveShard(name.clone()).into(), log];
    job.record(doc! { "shard" => name, "uri" => shard.uri }, removal).await?;
    release(job, name, &shard.uri).await
}

/// Frees the server to join any cluster. One that is down stays marked as this cluster's.
async fn release(job: &Job, name: &ShardName, uri: &str) -> Result<Outcome> {
    let cx = &job.cx;
    job.outwait(&[], WaitsFor::Nothing).await?;
    cx.backends.retain(|other| other != name.as_str());
    let identity = Identity { cluster: cx.catalog().cluster, shard: name.to_string() };
    if let Err(error) = identity::release(&cx.backends.probe(uri), &identity).await {
        warn!(shard = %name, code = error.code.0, "could not clear a removed shard's identity");
    }
    Ok(Outcome::ok(
        doc! { "msg" => "removeshard completed successfully", "state" => "completed", "shard" => name },
    ))
}

/// They would keep the server from being added again.
async fn drop_empty_copies(cx: &Context, catalog: &Catalog, shard: &ShardName) -> Result<()> {
    for db in catalog.databases.keys() {
        for copy in Copy::list(cx, shard, db, doc! { "type" => "collection" }).await? {
            copy.drop_if_empty(cx).await?;
        }
    }
    Ok(())
}

fn progress(catalog: &Catalog, shard: &ShardName) -> Document {
    let sharded = catalog.collections.values().filter(|collection| !collection.unsplittable);
    let chunks =
        sharded.flat_map(|collection| collection.chunks.iter()).filter(|chunk| chunk.owner == *shard);
    let (all, jumbo) =
        chunks.fold((0u64, 0u64), |(all, jumbo), chunk| (all + 1, jumbo + u64::from(chunk.jumbo)));
    let left = left_to_do(catalog, shard);
    let count = |list| left.get_array(list).unwrap_or_default().iter().count() as u64;
    let remaining = doc! {
        "chunks" => all,
        "collectionsToMove" => count("collectionsToMove"),
        "dbs" => count("dbsToMove"),
        "jumboChunks" => jumbo,
    };
    let mut reply = Builder::new();
    reply.put("msg", "draining ongoing").put("state", "ongoing").put("remaining", remaining);
    reply.extend(left.iter()).finish()
}

/// What the balancer won't take off the shard by itself.
fn left_to_do(catalog: &Catalog, shard: &ShardName) -> Document {
    let databases = catalog.databases.iter().filter(|(_, database)| database.primary == *shard);
    let held = || catalog.collections.values().filter(|collection| collection.involves(shard));
    let unsharded =
        held().filter(|collection| collection.unsplittable).map(|collection| &collection.namespace);
    let mut note = String::from(
        "you need to call moveCollection for collectionsToMove and afterwards movePrimary for the dbsToMove",
    );
    if catalog.settings.balancer_stopped && held().any(|collection| !collection.unsplittable) {
        note += "; the balancer is stopped, so no chunk leaves";
    }
    for collection in held() {
        if collection.balancing.off || collection.balancing.frozen {
            note += &format!("; balancing is off for {}", collection.namespace);
        }
        if collection.hidden.iter().any(|hidden| hidden.stranded && hidden.shard == *shard) {
            note += &format!(
                "; {} has stray documents there: run `shardgate check --repair`",
                collection.namespace
            );
        }
    }
    doc! {
        "note" => note,
        "dbsToMove" => Vec::from_iter(databases.map(|(name, _)| name)),
        "collectionsToMove" => Vec::from_iter(unsharded),
    }
}
