//! Asking a shard how large a range is, and where to cut it.

use std::sync::Arc;

use shardgate_backend::{ReadPreference, Shard};
use shardgate_config_store::catalog::{Collection, MEGABYTE, ShardName};
use shardgate_protocol::{Builder, Code, Document, Error, Key, KeyRange, Result, Value};

use crate::context::Context;

/// The most split points that one command finds. A chunk that needs more is split again.
const MAX_POINTS: usize = 4096;

pub(crate) struct Gauge<'a> {
    shard: Arc<Shard>,
    collection: &'a Collection,
}

impl<'a> Gauge<'a> {
    pub fn new(cx: &Context, collection: &'a Collection, shard: &ShardName) -> Result<Gauge<'a>> {
        Ok(Gauge { shard: cx.shard(shard)?, collection })
    }

    /// Like [`Gauge::new`], but fails at once where that would wait for an election.
    pub(super) fn if_up(cx: &Context, collection: &'a Collection, shard: &ShardName) -> Result<Gauge<'a>> {
        if !is_up(cx, shard) {
            return Err(Error::new(Code::HOST_UNREACHABLE, format!("shard {shard} has no primary")));
        }
        Gauge::new(cx, collection, shard)
    }

    /// The bytes of the shard's whole copy, hidden documents included. Costs nothing.
    pub(super) async fn total(&self) -> Result<u64> {
        self.whole().await.map(|reply| count(&reply, "size"))
    }

    /// Reads the index, and takes each document to be of average size.
    pub(super) async fn estimate(&self, range: &KeyRange) -> Result<u64> {
        let reply = self.shard.run(self.over("dataSize", range).put("estimate", true).finish()).await?;
        Ok(count(&reply, "size"))
    }

    /// Reads the documents, but no further than it takes to pass `enough` bytes.
    pub(super) async fn weigh(&self, range: &KeyRange, enough: u64) -> Result<u64> {
        let reply = self.shard.run(self.over("dataSize", range).put("maxSize", enough).finish()).await?;
        Ok(count(&reply, "size"))
    }

    /// Cuts `range` into halves of `chunk_bytes`. There is no point in a range with one key value.
    pub(super) async fn split_points(&self, range: &KeyRange, chunk_bytes: u64) -> Result<Vec<Key>> {
        let mut command = self.over("splitVector", range);
        self.points(range, command.put("maxChunkSizeBytes", chunk_bytes).put("maxSplitPoints", MAX_POINTS))
            .await
    }

    /// The key about `bytes` into `range`, if there is more than that.
    pub(super) async fn point_after(&self, range: &KeyRange, bytes: u64) -> Result<Option<Key>> {
        let whole = self.whole().await?;
        let average = count(&whole, "size").checked_div(count(&whole, "numObjects")).unwrap_or(1).max(1);
        // The server cuts at half of the size, takes none under a megabyte, and finds no point in a
        // collection that is smaller than the size.
        let size = (2 * bytes).min(count(&whole, "size")).clamp(MEGABYTE, 1024 * MEGABYTE);
        let mut command = self.over("splitVector", range);
        command.put("maxChunkSizeBytes", size).put("maxChunkObjects", (bytes / average).max(1));
        Ok(self.points(range, command.put("maxSplitPoints", 1)).await?.into_iter().next())
    }

    pub async fn median(&self, range: &KeyRange) -> Result<Option<Key>> {
        Ok(self.points(range, self.over("splitVector", range).put("force", true)).await?.into_iter().next())
    }

    async fn points(&self, range: &KeyRange, command: &mut Builder) -> Result<Vec<Key>> {
        let reply = self.shard.run(command.finish()).await?;
        let found = reply.get_array("splitKeys").unwrap_or_default().docs();
        let keys = found.map(|values| self.collection.key.pad(values, Value::MIN_KEY));
        Ok(keys.filter(|key| range.min < *key && *key < range.max).collect())
    }

    async fn whole(&self) -> Result<Document> {
        self.shard.run(self.command("dataSize").put("estimate", true).finish()).await
    }

    fn command(&self, name: &str) -> Builder {
        let (namespace, mut command) = (&self.collection.namespace, Builder::new());
        command.put(name, namespace).put("$db", namespace.db());
        command
    }

    fn over(&self, name: &str, range: &KeyRange) -> Builder {
        let mut command = self.command(name);
        command
            .put("keyPattern", self.collection.key.ascending())
            .put("min", &range.min)
            .put("max", &range.max);
        command
    }
}

pub(crate) fn is_up(cx: &Context, shard: &ShardName) -> bool {
    cx.shard(shard).is_ok_and(|shard| shard.selected(&ReadPreference::PRIMARY).is_some())
}

/// A server's counts can be below zero after an unclean shutdown.
fn count(reply: &Document, field: &str) -> u64 {
    reply.get_i64(field).unwrap_or(0).max(0) as u64
}
