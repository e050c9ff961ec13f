//! A collection's chunks. They always cover the key space exactly once.

use std::ops::Bound::{Excluded, Included};

use imbl::OrdMap;
use serde::{Deserialize, Serialize};
use shardgate_protocol::{Interval, Key, KeyRange, KeySet};

use super::{ShardName, Version};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub range: KeyRange,
    pub owner: ShardName,
    /// It is too large and holds one key value, so it can't be split.
    pub jumbo: bool,
    /// When its bounds or owner last changed.
    pub version: Version,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<Chunk>", into = "Vec<Chunk>")]
pub struct ChunkMap {
    by_min: OrdMap<Key, Chunk>,
    counts: OrdMap<ShardName, usize>,
}

impl ChunkMap {
    pub fn new(whole: KeyRange, owner: ShardName, version: Version) -> ChunkMap {
        ChunkMap::from(vec![Chunk { range: whole, owner, jumbo: false, version }])
    }

    /// The chunk that holds the key with this [`Key::order`].
    pub fn find(&self, order: &[u8]) -> &Chunk {
        // A key's leading values alone sort below every whole key that starts with them.
        let chunk =
            self.by_min.get_prev(order).or_else(|| self.by_min.get_min().map(|(key, chunk)| (key, chunk)));
        chunk.expect("a chunk map is never empty").1
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Chunk> {
        self.by_min.values()
    }

    pub fn count(&self) -> usize {
        self.by_min.len()
    }

    /// The shards that own a chunk, by name, with how many.
    pub fn owners(&self) -> impl ExactSizeIterator<Item = (&ShardName, usize)> {
        self.counts.iter().map(|(shard, count)| (shard, *count))
    }

    /// The chunks that share a key with `range`, in order.
    pub fn overlapping(&self, range: &KeyRange) -> impl Iterator<Item = &Chunk> + use<'_> {
        self.within(&Interval::from(range))
    }

    /// `range`, cut wherever its owner changes.
    pub fn runs(&self, range: &KeyRange) -> Vec<(KeyRange, &ShardName)> {
        let chunks = Vec::from_iter(self.overlapping(range));
        let runs = chunks.chunk_by(|a, b| a.owner == b.owner).filter_map(|run| {
            let (first, last) = (run[0], run[run.len() - 1]);
            let run = KeyRange { min: first.range.min.clone(), max: last.range.max.clone() };
            Some((run.intersection(range)?, &first.owner))
        });
        runs.collect()
    }

    /// The shards that own any of `keys`, by name.
    pub fn owners_of(&self, keys: &KeySet) -> Vec<ShardName> {
        if keys.is_all() {
            return self.counts.keys().cloned().collect();
        }
        let mut owners = Vec::new();
        for chunk in keys.intervals().iter().flat_map(|interval| self.within(interval)) {
            if let Err(place) = owners.binary_search(&chunk.owner) {
                owners.insert(place, chunk.owner.clone());
                if owners.len() == self.counts.len() {
                    break;
                }
            }
        }
        owners
    }

    fn within(&self, interval: &Interval) -> impl Iterator<Item = &Chunk> + use<'_> {
        let first = self.find(&interval.low);
        let rest = (first.range.max.order() < &interval.high[..] && !first.range.max.is_max()).then(|| {
            self.by_min.range::<_, [u8]>((Included(first.range.max.order()), Excluded(&interval.high[..])))
        });
        std::iter::once(first).chain(rest.into_iter().flatten().map(|(_, chunk)| chunk))
    }

    /// Makes `at` a bound, if it isn't one.
    pub fn split(&mut self, at: &Key, version: Version) {
        let chunk = self.find(at.order()).clone();
        if chunk.range.min < *at && *at < chunk.range.max {
            let half = |min: &Key, max: &Key| Chunk {
                range: KeyRange { min: min.clone(), max: max.clone() },
                jumbo: false,
                version,
                owner: chunk.owner.clone(),
            };
            self.insert(half(&chunk.range.min, at));
            self.insert(half(at, &chunk.range.max));
        }
    }

    /// Makes `chunk` one chunk of the map, cutting or replacing those that it overlaps.
    pub fn put(&mut self, chunk: Chunk) {
        self.split(&chunk.range.min, chunk.version);
        self.split(&chunk.range.max, chunk.version);
        let replaced: Vec<Key> = self.overlapping(&chunk.range).map(|old| old.range.min.clone()).collect();
        for min in replaced {
            let old = self.by_min.remove(&min);
            self.uncount(old);
        }
        self.insert(chunk);
    }

    fn insert(&mut self, chunk: Chunk) {
        *self.counts.entry(chunk.owner.clone()).or_default() += 1;
        let old = self.by_min.insert(chunk.range.min.clone(), chunk);
        self.uncount(old);
    }

    fn uncount(&mut self, chunk: Option<Chunk>) {
        let Some(Chunk { owner, .. }) = chunk else { return };
        match self.counts[&owner] {
            1 => self.counts.remove(&owner),
            count => self.counts.insert(owner, count - 1),
        };
    }
}

/// The chunks must cover the key space exactly once.
impl From<Vec<Chunk>> for ChunkMap {
    fn from(chunks: Vec<Chunk>) -> ChunkMap {
        let mut map = ChunkMap { by_min: OrdMap::new(), counts: OrdMap::new() };
        chunks.into_iter().for_each(|chunk| map.insert(chunk));
        map
    }
}

impl From<ChunkMap> for Vec<Chunk> {
    fn from(map: ChunkMap) -> Vec<Chunk> {
        map.iter().cloned().collect()
    }
}
