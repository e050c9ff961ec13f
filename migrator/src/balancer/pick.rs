//! Finding a range that has as many bytes as the policy wants moved.

use rand::seq::SliceRandom;
use shardgate_config_store::catalog::{Chunk, Collection, Scope, ShardName};
use shardgate_protocol::{Code, Error, KeyRange, Result};

use super::gauge::Gauge;
use super::policy::Transfer;
use crate::context::Context;

/// How many stretches one round looks at. The next round draws others.
const CANDIDATES: usize = 64;

/// A range of the donor's within `zone`, or `None` if none is small enough.
pub(super) async fn pick(
    cx: &Context,
    collection: &Collection,
    zone: &[KeyRange],
    transfer: &Transfer,
) -> Result<Option<KeyRange>> {
    // Evening out bytes must not undo a move that spread load.
    let is_pinned = |range: &KeyRange| transfer.limit.is_some() && cx.load.is_pinned(collection, range);
    let mut stretches = stretches(collection, zone, &transfer.from, is_pinned);
    let count = stretches.len();
    stretches.retain(|range| {
        let is_stranded =
            collection.hidden.iter().any(|it| it.shard == transfer.to && it.range.overlaps(range));
        !is_stranded && !cx.is_locked(&Scope::Ranges(collection.namespace.clone(), vec![range.clone()]))
    });
    let all_free = stretches.len() == count;
    // A range that can't be moved must not stand in the way of the others for ever.
    stretches.shuffle(&mut rand::rng());
    let gauge = Gauge::new(cx, collection, &transfer.from)?;
    for stretch in stretches.into_iter().take(CANDIDATES) {
        if let Some(range) = cut(&gauge, stretch, transfer).await? {
            return Ok(Some(range));
        }
    }
    if all_free { Ok(None) } else { Err(Error::new(Code::LOCK_BUSY, "other work holds the ranges")) }
}

/// The owner's unbroken stretches. A jumbo chunk is one by itself.
fn stretches(
    collection: &Collection,
    zone: &[KeyRange],
    owner: &ShardName,
    is_pinned: impl Fn(&KeyRange) -> bool,
) -> Vec<KeyRange> {
    let mut found = Vec::new();
    for range in zone {
        let chunks: Vec<&Chunk> =
            collection.chunks.overlapping(range).filter(|it| !is_pinned(&it.range)).collect();
        let runs =
            chunks.chunk_by(|a, b| a.owner == b.owner && a.range.max == b.range.min && !a.jumbo && !b.jumbo);
        found.extend(runs.filter(|run| run[0].owner == *owner).filter_map(|run| {
            KeyRange { min: run[0].range.min.clone(), max: run[run.len() - 1].range.max.clone() }
                .intersection(range)
        }));
    }
    found
}

/// The start of `range`. Its true size is checked, as an estimate could make the shards swap for ever.
async fn cut(gauge: &Gauge<'_>, mut range: KeyRange, transfer: &Transfer) -> Result<Option<KeyRange>> {
    if let Some(point) = gauge.point_after(&range, transfer.aim).await? {
        range.max = point;
    }
    let Some(limit) = transfer.limit else { return Ok(Some(range)) };
    let good = limit.min(transfer.aim + transfer.aim / 4);
    loop {
        match gauge.weigh(&range, good).await? {
            0 => return Ok(None),
            bytes if bytes <= good => return Ok(Some(range)),
            _ => match gauge.median(&range).await? {
                Some(median) => range.max = median,
                None => return Ok((gauge.weigh(&range, limit).await? <= limit).then_some(range)),
            },
        }
    }
}
