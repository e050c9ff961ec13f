//! Measuring what each shard has of each of a collection's zones.

use std::collections::BTreeMap;

use shardgate_config_store::catalog::{Catalog, Collection, ShardName};
use shardgate_protocol::{KeyRange, Result};

use super::gauge::Gauge;
use super::policy::Holding;
use crate::context::Context;

pub(super) struct Zone {
    pub ranges: Vec<KeyRange>,
    /// One for each shard of the cluster.
    pub holdings: Vec<Holding>,
}

/// The named zones, and last what lies in none.
pub(super) async fn measure(cx: &Context, catalog: &Catalog, collection: &Collection) -> Result<Vec<Zone>> {
    let mut named: BTreeMap<&str, Vec<KeyRange>> = BTreeMap::new();
    let mut rest = Vec::new();
    for (range, zone) in catalog.segments(collection) {
        zone.map_or(&mut rest, |zone| named.entry(zone).or_default()).push(range);
    }
    let mut unzoned = owned_bytes(cx, collection).await?;
    let mut zones = Vec::new();
    for (name, ranges) in named {
        let mut bytes: BTreeMap<ShardName, u64> = BTreeMap::new();
        for (run, owner) in Vec::from_iter(ranges.iter().flat_map(|range| collection.chunks.runs(range))) {
            let size = Gauge::if_up(cx, collection, owner)?.estimate(&run).await?;
            *bytes.entry(owner.clone()).or_default() += size;
            unzoned.entry(owner.clone()).and_modify(|left| *left = left.saturating_sub(size));
        }
        zones.push(Zone { ranges, holdings: holdings(catalog, Some(name), &bytes) });
    }
    if !zones.is_empty() {
        let owners =
            Vec::from_iter(rest.iter().flat_map(|range| collection.chunks.runs(range)).map(|run| run.1));
        unzoned.retain(|shard, _| owners.contains(&shard));
    }
    zones.push(Zone { ranges: rest, holdings: holdings(catalog, None, &unzoned) });
    Ok(zones)
}

/// The bytes of each shard that owns a chunk.
pub(super) async fn owned_bytes(cx: &Context, collection: &Collection) -> Result<BTreeMap<ShardName, u64>> {
    let mut owned = BTreeMap::new();
    for shard in Vec::from_iter(collection.chunks.owners().map(|(shard, _)| shard)) {
        let gauge = Gauge::if_up(cx, collection, shard)?;
        let mut bytes = gauge.total().await?;
        for hidden in &collection.hidden {
            if hidden.shard == *shard && hidden.document.is_none() && !collection.unsplittable {
                bytes = bytes.saturating_sub(gauge.estimate(&hidden.range).await?);
            }
        }
        owned.insert(shard.clone(), bytes);
    }
    Ok(owned)
}

fn holdings(catalog: &Catalog, zone: Option<&str>, owned: &BTreeMap<ShardName, u64>) -> Vec<Holding> {
    let allowed = catalog.shards_for(zone);
    let holding = |shard: &ShardName| Holding {
        shard: shard.clone(),
        bytes: owned.get(shard).copied().unwrap_or(0),
        owns: owned.contains_key(shard),
        allowed: allowed.contains(shard),
        can_give: true,
        can_take: true,
    };
    catalog.shards.keys().map(holding).collect()
}
