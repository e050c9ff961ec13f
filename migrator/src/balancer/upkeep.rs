//! What the active migrator keeps current whether or not the balancer runs: the format in use, the shards'
//! versions, members and elections in the catalog, and the gauges of how data is spread.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use shardgate_backend::records::decision;
use shardgate_config_store::catalog::{Catalog, FORMAT, MemberChange, Scope, Shard, TopologyChange};
use shardgate_protocol::Result;
use tracing::debug;

use super::gauge::is_up;
use super::holdings::owned_bytes;
use super::metrics::Metrics;
use super::rounds::REST_FACTOR;
use crate::context::Context;
use crate::mover::follow_election;
use crate::operations::{host_of, version_of};

const EVERY: Duration = Duration::from_secs(5);

pub(super) async fn run(cx: Context) {
    let _shown = Shown(&cx.balancer.metrics);
    let mut prepared = HashSet::new();
    loop {
        let (catalog, started) = (cx.catalog(), Instant::now());
        if catalog.marks.format < FORMAT && catalog.all_members_know(FORMAT) {
            // It is refused if a member of an earlier release has just joined.
            drop(cx.propose(MemberChange::UseFormat(FORMAT)).await);
        }
        for shard in Vec::from_iter(catalog.shards.values().filter(|shard| is_up(&cx, &shard.name))) {
            if let Err(error) = follow(&cx, shard).await {
                debug!(shard = %shard.name, code = error.code.0, "could not read a shard's version");
            }
            let prepare = async { decision::prepare(&*cx.shard(&shard.name)?).await };
            if !prepared.contains(&shard.name) && prepare.await.is_ok() {
                prepared.insert(shard.name.clone());
            }
        }
        update_gauges(&cx, &catalog).await;
        let pause = EVERY.max(started.elapsed() * REST_FACTOR);
        let has_other_shards = cx.catalog_where(|now| !now.shards.keys().eq(catalog.shards.keys()));
        drop(tokio::time::timeout(pause, has_other_shards).await);
    }
}

async fn follow(cx: &Context, shard: &Shard) -> Result<()> {
    let server = cx.shard(&shard.name)?.primary().await?;
    follow_election(cx, &server).await?;
    let (server_version, max_wire_version) = version_of(&server).await?;
    let host = host_of(&server);
    if host != shard.host && host.contains('/') {
        // `addShard` may be changing the URI.
        let _lock = cx.lock(Scope::Database("admin".into())).await;
        let uri = cx.catalog().shard(&shard.name)?.uri.clone();
        cx.propose(TopologyChange::SetAddress { shard: shard.name.clone(), uri, host }).await?;
    }
    if (server_version, max_wire_version) != (shard.server_version, shard.max_wire_version) {
        cx.propose(TopologyChange::SetServerVersion {
            shard: shard.name.clone(),
            server_version,
            max_wire_version,
        })
        .await?;
    }
    Ok(())
}

async fn update_gauges(cx: &Context, catalog: &Catalog) {
    let metrics = &cx.balancer.metrics;
    let (mut bytes, mut complete) = (BTreeMap::<_, u64>::new(), true);
    for collection in Vec::from_iter(catalog.collections.values()) {
        match owned_bytes(cx, collection).await {
            Ok(owned) => {
                owned.into_iter().for_each(|(shard, owned)| *bytes.entry(shard).or_default() += owned)
            }
            Err(_) => complete = false,
        }
    }
    let owners = || catalog.collections.values().flat_map(|collection| collection.chunks.owners());
    metrics.chunks.reset();
    if complete {
        metrics.bytes.reset();
    }
    for shard in catalog.shards.keys() {
        let chunks: usize = owners().filter(|(owner, _)| *owner == shard).map(|(_, count)| count).sum();
        metrics.chunks.with_label_values(&[shard.as_str()]).set(chunks as i64);
        if complete {
            metrics
                .bytes
                .with_label_values(&[shard.as_str()])
                .set(bytes.get(shard).map_or(0, |bytes| *bytes as i64));
        }
    }
    if catalog.shards.is_empty() {
        metrics.clear();
    }
    let chunks = catalog.collections.values().flat_map(|collection| collection.chunks.iter());
    metrics.jumbo.set(chunks.filter(|chunk| chunk.jumbo).count() as i64);
    metrics.enabled.set(i64::from(!catalog.settings.balancer_stopped));
    metrics.operations.set(catalog.unfinished().count() as i64);
}

/// A migrator that is no longer the active one must not go on showing old figures.
struct Shown<'a>(&'a Metrics);

impl Drop for Shown<'_> {
    fn drop(&mut self) {
        self.0.clear();
    }
}
