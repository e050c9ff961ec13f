//! Where an empty collection's ranges go when it is sharded: to their zones, and hashes evenly to all.

use futures::future::join_all;
use shardgate_config_store::catalog::{Catalog, Collection, CollectionChange, ShardName};
use shardgate_protocol::{Key, KeyPattern, KeyRange, Result, Value, doc};
use tracing::warn;

use super::mirror_collection;
use crate::check::direct;
use crate::context::Context;
use crate::mover::MoveOptions;

/// Uses ordinary moves, since clients may already be inserting. A range that can't move stays with `owner`.
pub(super) async fn spread(cx: &Context, collection: &Collection, owner: &ShardName) -> Result<()> {
    let namespace = &collection.namespace;
    let ranges = plan(&cx.catalog(), collection, owner);
    if ranges.len() > 1 {
        let at = ranges.iter().map(|(range, _)| range.min.clone()).collect();
        cx.propose(CollectionChange::Split { namespace: namespace.clone(), at }).await?;
    }
    let mut moves = Vec::new();
    for (range, to) in ranges.iter().filter(|(_, to)| to != owner) {
        moves.push(async move {
            let moving = async {
                direct::ensure_gone(cx, owner, false).await?;
                // This finds a shard that is down at once, where a move would keep trying.
                mirror_collection(cx, namespace, owner, to).await?;
                cx.move_range(namespace, range, to, MoveOptions { locked: true, ..MoveOptions::default() })
                    .await
            };
            if let Err(error) = moving.await {
                warn!(%namespace, shard = %to, code = error.code.0, "could not give a shard its first chunk");
            }
        });
    }
    join_all(moves).await;
    Ok(())
}

fn plan(catalog: &Catalog, collection: &Collection, owner: &ShardName) -> Vec<(KeyRange, ShardName)> {
    let mut ranges = Vec::new();
    for (turn, (range, zone)) in catalog.segments(collection).into_iter().enumerate() {
        let shards = catalog.shards_for(zone);
        match hashes(&collection.key, &range) {
            Some((low, high)) if !shards.is_empty() => {
                let count = shards.len() as i128;
                let cut = |nth| at_hash(&collection.key, (low + (high - low) * nth / count) as i64);
                let bounds = Vec::from_iter(
                    [range.min.clone()].into_iter().chain((1..count).map(cut)).chain([range.max.clone()]),
                );
                let parts =
                    bounds.windows(2).map(|pair| KeyRange { min: pair[0].clone(), max: pair[1].clone() });
                ranges
                    .extend(parts.zip(shards).filter(|(part, _)| part.min < part.max && range.covers(part)));
            }
            _ if shards.is_empty() || (zone.is_none() && shards.contains(owner)) => {
                ranges.push((range, owner.clone()))
            }
            _ => ranges.push((range, shards[turn % shards.len()].clone())),
        }
    }
    ranges
}

/// The hashes that `range` spans, if the key starts with one.
fn hashes(key: &KeyPattern, range: &KeyRange) -> Option<(i128, i128)> {
    let hash = |bound: &Key| bound.doc().values().next().and_then(Value::as_i64).map(i128::from);
    key.fields()[0]
        .hashed
        .then(|| (hash(&range.min).unwrap_or(-1 << 63), hash(&range.max).unwrap_or(1 << 63)))
}

fn at_hash(key: &KeyPattern, hash: i64) -> Key {
    key.pad(doc! { "" => hash }.doc(), Value::MIN_KEY)
}
