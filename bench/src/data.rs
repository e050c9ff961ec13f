//! The collections. A document follows from its `_id`, so that any reply can be checked.

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use rand::distr::{Alphanumeric, SampleString};
use shardgate_protocol::{Builder, Document, MAX_DOCUMENT_BYTES, doc};

use crate::servers::{Side, Target};
use crate::session::{DB, Session};

pub const GROUPS: i64 = 100;

/// Inserted documents have an `_id` below this.
const INSERT_SPAN: i64 = 1 << 32;

/// What a document takes beside its padding.
const FIXED_BYTES: usize = 96;

#[derive(Clone, Copy)]
pub struct Data {
    /// Their `_id`s count from 0.
    pub documents: i64,
    pub bytes: usize,
    pub key: Key,
    pub index: Index,
    /// Chunks beyond one for each shard.
    pub chunks: usize,
}

/// The shard key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    Id,
    HashedId,
    HashedEmail,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Index {
    None,
    /// On `email` and on `score`.
    Local,
    /// The same, but that Shardgate's index on `email` is global.
    Global,
}

impl Data {
    pub fn resized(self, percent: u32, bytes: Option<usize>) -> Data {
        // No workload can do with fewer than one document for each group.
        let documents = (self.documents * i64::from(percent) / 100).max(self.documents.min(GROUPS));
        let chunks = self.chunks * percent as usize / 100;
        Data { documents, chunks, bytes: bytes.unwrap_or(self.bytes), ..self }
    }

    /// The same for all workloads that can share the collection.
    pub fn name(&self) -> String {
        let Data { documents, bytes, key, index, chunks } = self;
        format!("{documents}x{bytes}_{key:?}_{index:?}_{chunks}")
    }

    pub fn document(&self, id: i64) -> Document {
        // Random, so that a server can't compress it to nothing.
        static TEXT: LazyLock<String> =
            LazyLock::new(|| Alphanumeric.sample_string(&mut rand::rng(), MAX_DOCUMENT_BYTES));
        let padding = self.bytes - FIXED_BYTES;
        let start = id as usize * 1009 % (TEXT.len() - padding);
        let mut document = Builder::with_capacity(self.bytes);
        document.put("_id", id).put("email", email(id)).put("score", self.score(id));
        document
            .put("group", (id % GROUPS) as i32)
            .put("n", 0)
            .put("pad", &TEXT[start..start + padding])
            .finish()
    }

    /// Takes each value below `documents` once, in an order unlike the `_id`s'. The factor is prime.
    pub fn score(&self, id: i64) -> i64 {
        id * 1_000_003 % self.documents.max(1)
    }

    /// Creates the collection `name` and spreads it evenly over the first `shards` shards.
    pub async fn load(&self, name: &str, shards: usize, target: &Target) -> Result<()> {
        let mut session = Session::open(target, true).await?;
        if target.side != Side::Direct {
            self.shard(&format!("{DB}.{name}"), shards, &mut session).await?;
        }
        if self.index != Index::None {
            let global = (self.index == Index::Global && target.side == Side::Shardgate).then_some(true);
            for (field, global) in [("email", global), ("score", None)] {
                let index = doc! { "key" => doc! { field => 1 }, "name" => field, "global" => global };
                session.run(doc! { "createIndexes" => name, "indexes" => [index] }).await?;
            }
        }
        let ids: Vec<i64> = (0..self.documents).collect();
        for batch in ids.chunks((4_000_000 / self.bytes).clamp(1, 10_000)) {
            let documents = batch.iter().map(|&id| self.document(id)).collect();
            let inserted =
                session.write(doc! { "insert" => name, "ordered" => false }, "documents", documents).await?;
            ensure!(inserted == batch.len() as i64, "{inserted} of {} were inserted", batch.len());
        }
        if self.chunks > 0 {
            let step = self.documents as f64 / self.chunks as f64;
            let points: Vec<_> =
                (1..self.chunks).map(|at| doc! { "_id" => (at as f64 + 0.25) * step }).collect();
            session.admin(doc! { "split" => format!("{DB}.{name}"), "middle" => points }).await?;
        }
        Ok(())
    }

    async fn shard(&self, namespace: &str, shards: usize, session: &mut Session) -> Result<()> {
        session.admin(doc! { "enableSharding" => DB, "primaryShard" => "s0" }).await?;
        let key = match self.key {
            Key::Id => doc! { "_id" => 1 },
            Key::HashedId => doc! { "_id" => "hashed" },
            Key::HashedEmail => doc! { "email" => "hashed" },
        };
        session.admin(doc! { "shardCollection" => namespace, "key" => key }).await?;
        // mongos refuses to move a chunk that is much larger than this many megabytes.
        session.admin(doc! { "configureCollectionBalancing" => namespace, "chunkSize" => 1024 }).await?;
        let span = if self.documents == 0 { INSERT_SPAN } else { self.documents };
        for shard in (1..shards as i64).filter(|_| self.key == Key::Id) {
            let from = doc! { "_id" => span * shard / shards as i64 };
            session.admin(doc! { "split" => namespace, "middle" => from }).await?;
            session.admin(move_chunk(namespace, &from, shard)).await?;
        }
        Ok(())
    }
}

pub fn email(id: i64) -> String {
    format!("u{id:010}@example.com")
}

/// The `_id` of the `count`th inserted document: all different, and in no order.
pub fn inserted_id(count: i64) -> i64 {
    count * 2_654_435_761 % INSERT_SPAN
}

pub fn move_chunk(namespace: &str, find: &Document, shard: i64) -> Document {
    doc! { "moveChunk" => namespace, "find" => find, "to" => format!("s{shard}"), "_waitForDelete" => true }
}

#[cfg(test)]
mod tests {
    use crate::workloads::WORKLOADS;

    #[test]
    fn documents_have_the_stated_size_and_each_score_once() {
        for data in WORKLOADS.iter().map(|workload| workload.data.resized(3, None)) {
            assert_eq!(data.document(super::inserted_id(7)).as_bytes().len(), data.bytes);
            let mut scores: Vec<i64> = (0..data.documents).map(|id| data.score(id)).collect();
            scores.sort();
            assert!(scores.into_iter().eq(0..data.documents));
        }
    }
}
