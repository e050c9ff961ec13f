//! The documents of each `config` collection, as `mongos` has them.

use std::sync::Arc;
use std::time::SystemTime;

use bson::oid::ObjectId;
use bson::{DateTime, Timestamp};
use sha2::{Digest, Sha256};
use shardgate_config_store::catalog::{Catalog, Chunk, Collection, MEGABYTE, Version};
use shardgate_protocol::{Doc, Document, INTERNAL_DB, Id, doc};

use crate::front;

pub(super) const NAMES: [&str; 9] =
    ["changelog", "chunks", "collections", "databases", "mongos", "settings", "shards", "tags", "version"];

/// The chunks that a filter's equalities ask for. Making the others would take far longer than the query.
#[derive(Default)]
pub(super) struct Chunks<'a> {
    pub uuid: Option<Id>,
    pub namespace: Option<&'a str>,
    pub shard: Option<&'a str>,
}

impl<'a> Chunks<'a> {
    /// Also returns what is left of the filter.
    pub fn of(filter: Doc<'a>) -> (Chunks<'a>, Document) {
        let uuid = filter.get("uuid").and_then(Id::from_value);
        let chunks = Chunks { uuid, namespace: filter.get_str("ns"), shard: filter.get_str("shard") };
        let used = [uuid.map(|_| "uuid"), chunks.namespace.map(|_| "ns"), chunks.shard.map(|_| "shard")];
        (chunks, filter.without(&Vec::from_iter(used.into_iter().flatten())).finish())
    }

    /// By collection, and in key order.
    pub fn documents(&self, catalog: &Catalog, at_most: usize) -> Vec<Document> {
        let wanted = visible(catalog).filter(|collection| {
            self.uuid.is_none_or(|uuid| uuid == collection.id)
                && self.namespace.is_none_or(|namespace| namespace == collection.namespace.as_str())
        });
        let chunks =
            wanted.flat_map(|collection| collection.chunks.iter().map(move |chunk| (collection, chunk)));
        let chunks = chunks.filter(|(_, chunk)| self.shard.is_none_or(|shard| shard == chunk.owner.as_str()));
        chunks.take(at_most).map(|(collection, chunk)| describe_chunk(collection, chunk)).collect()
    }
}

/// Any collection but `chunks` and `mongos`. One that `mongos` has and Shardgate doesn't is empty.
pub(super) fn of(catalog: &Catalog, name: &str) -> Vec<Document> {
    match name {
        "changelog" => {
            let is_ours = |entry: &Document| {
                entry.get_str("ns").and_then(|ns| ns.split('.').next()) == Some(INTERNAL_DB)
            };
            catalog.changelog.iter().filter(|entry| !is_ours(entry)).cloned().collect()
        }
        "collections" => visible(catalog).map(|collection| describe_collection(collection)).collect(),
        "databases" => catalog
            .databases
            .iter()
            .map(|(name, it)| doc! { "_id" => name, "primary" => it.primary })
            .collect(),
        "settings" => catalog.settings.documents.values().cloned().collect(),
        "shards" => shards(catalog),
        "tags" => tags(catalog),
        "version" => vec![doc! { "_id" => 1, "clusterId" => object_id(catalog.cluster.as_bytes()) }],
        _ => Vec::new(),
    }
}

pub(in crate::cluster) fn shards(catalog: &Catalog) -> Vec<Document> {
    let describe = catalog.shards.values().map(|shard| {
        doc! {
            "_id" => shard.name,
            "host" => shard.host,
            "state" => 1,
            "draining" => shard.draining.then_some(true),
            "tags" => Some(&shard.zones).filter(|zones| !zones.is_empty()),
        }
    });
    describe.collect()
}

/// A proxy that the config store doesn't hear shows its start as its last ping.
pub(super) fn proxies(catalog: &Catalog, heard: &[Id], now: SystemTime) -> Vec<Document> {
    let ([major, minor, patch], _) = front::oldest_shard(catalog);
    let now = DateTime::from_system_time(now);
    let describe = catalog.proxies().map(|member| {
        let created = DateTime::from_millis(member.started);
        let ping = if heard.contains(&member.id) { now } else { created };
        doc! {
            "_id" => member.address,
            "created" => created,
            "mongoVersion" => format!("{major}.{minor}.{patch}"),
            "ping" => ping,
            "up" => (ping.timestamp_millis() - member.started).max(0) / 1000,
            "waiting" => true,
        }
    });
    describe.collect()
}

/// The listed collections that are a client's own.
pub(super) fn visible(catalog: &Catalog) -> impl Iterator<Item = &Arc<Collection>> {
    catalog.collections.values().filter(|collection| collection.namespace.db() != INTERNAL_DB)
}

pub(super) fn describe_collection(collection: &Collection) -> Document {
    let balancing = collection.balancing;
    doc! {
        "_id" => collection.namespace,
        "lastmodEpoch" => object_id(collection.id.as_bytes()),
        "timestamp" => timestamp(collection.placed_at),
        "uuid" => collection.id,
        "key" => collection.key.declared(),
        "unique" => collection.unique,
        "defaultCollation" => collection.collation,
        "unsplittable" => collection.unsplittable.then_some(true),
        "noBalance" => balancing.off,
        "permitMigrations" => balancing.frozen.then_some(false),
        "enableAutoMerge" => balancing.auto_merge_off.then_some(false),
        "maxChunkSizeBytes" => balancing.chunk_megabytes.map(|megabytes| u64::from(megabytes) * MEGABYTE),
    }
}

fn describe_chunk(collection: &Collection, chunk: &Chunk) -> Document {
    let name = Sha256::new().chain_update(collection.id.as_bytes()).chain_update(chunk.range.min.order());
    doc! {
        "_id" => object_id(&name.finalize()),
        "uuid" => collection.id,
        "ns" => collection.namespace,
        "min" => chunk.range.min,
        "max" => chunk.range.max,
        "shard" => chunk.owner,
        "lastmod" => timestamp(chunk.version),
        "jumbo" => chunk.jumbo.then_some(true),
    }
}

fn tags(catalog: &Catalog) -> Vec<Document> {
    let zones =
        catalog.zones.iter().flat_map(|(namespace, zones)| zones.iter().map(move |zone| (namespace, zone)));
    let describe = zones.map(|(namespace, zone)| {
        doc! {
            "_id" => doc! { "ns" => namespace, "min" => zone.range.min },
            "ns" => namespace,
            "min" => zone.range.min,
            "max" => zone.range.max,
            "tag" => zone.name,
        }
    });
    describe.collect()
}

/// A server would replace a timestamp of zero with the time.
fn timestamp(version: Version) -> Timestamp {
    Timestamp { time: (version >> 32) as u32 + 1, increment: version as u32 }
}

fn object_id(bytes: &[u8]) -> ObjectId {
    ObjectId::from_bytes(bytes.first_chunk().copied().unwrap_or_default())
}
