//! Global indexes. Each one's entries are a collection of their own, keyed by `_id`.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use shardgate_protocol::index::{Holder, IndexSpec, Term};
use shardgate_protocol::{
    Code, Document, Error, INTERNAL_DB, Id, Key, KeyPattern, KeyRange, KeySet, Namespace, Result, doc,
};

use super::{Catalog, Chunk, Collection, ShardName};

const ENTRIES_PREFIX: &str = "index.";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GlobalIndex {
    pub id: Id,
    pub spec: IndexSpec,
    /// It was created with `global: true`.
    pub declared_global: bool,
    /// Every document has its entries. Until then writes keep the index, but reads don't use it,
    /// and the collection's chunks stay where they are.
    pub ready: bool,
    pub entries: Namespace,
    pub progress: Progress,
}

/// How far a build has come. It reads the shards by name, and each one's documents by `_id`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The shard and the `{_id: value}` to go on from.
    pub next: Option<(ShardName, Document)>,
    pub scanned: u64,
    /// An estimate.
    pub total: u64,
}

/// Which `_id`s are kept unique across shards, where the shard key doesn't see to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum UniqueId {
    None,
    #[default]
    ExceptObjectIds,
    All,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum IndexChange {
    /// Lists an index that is not ready, and spreads its entries over the shards.
    Add {
        namespace: Namespace,
        id: Id,
        spec: IndexSpec,
        declared_global: bool,
    },
    Progress {
        namespace: Namespace,
        id: Id,
        progress: Progress,
    },
    Ready {
        namespace: Namespace,
        id: Id,
    },
    /// Its entries stay listed until no request can be using them. Never fails.
    Remove {
        namespace: Namespace,
        id: Id,
    },
    SetUniqueId {
        namespace: Namespace,
        rule: UniqueId,
    },
}

impl GlobalIndex {
    /// The least `_id` that an entry with a term of this prefix can have, as a key.
    fn bound(&self, prefix: &[u8]) -> Key {
        let mut id = prefix.to_vec();
        id.resize(if self.spec.unique { Term::BYTES } else { 2 * Term::BYTES }, 0);
        Key::from(doc! { "_id" => bytes::Bytes::from(id) })
    }
}

/// Whether a collection of this name holds a global index's entries.
pub fn is_entries(namespace: &Namespace) -> bool {
    namespace.db() == INTERNAL_DB && namespace.collection().starts_with(ENTRIES_PREFIX)
}

impl Collection {
    /// Whether this holds a global index's entries.
    pub fn is_entries(&self) -> bool {
        is_entries(&self.namespace)
    }

    pub fn index_named(&self, name: &str) -> Option<&GlobalIndex> {
        self.indexes.iter().find(|index| index.spec.name == name)
    }

    pub fn is_building_index(&self) -> bool {
        self.indexes.iter().any(|index| !index.ready)
    }

    /// The holders whose documents each shard may own.
    pub fn by_shard(&self, holders: impl IntoIterator<Item = Holder>) -> BTreeMap<ShardName, Vec<Holder>> {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for holder in holders {
            for shard in self.chunks.owners_of(&KeySet::point(holder.key.order().into())) {
                groups.entry(shard).or_default().push(holder.clone());
            }
        }
        groups
    }

    /// Whether a document that was found on `shard` counts, rather than being a hidden copy.
    pub fn shows(&self, shard: &ShardName, found: &Holder) -> bool {
        let hides = |hidden: &super::Hidden| {
            hidden.shard == *shard
                && hidden.range.contains(found.key.order())
                && hidden.document.as_ref().is_none_or(|id| Key::from(id.clone()) == found.id)
        };
        self.chunks.find(found.key.order()).owner == *shard && !self.hidden.iter().any(hides)
    }
}

impl Catalog {
    /// Collections of entries whose index is gone.
    pub fn abandoned_entries(&self) -> Vec<Namespace> {
        let indexes = self.collections.values().flat_map(|collection| &collection.indexes);
        let used: HashSet<_> = indexes.map(|index| &index.entries).collect();
        let all = self.collections.values().filter(|collection| collection.is_entries());
        all.map(|collection| collection.namespace.clone()).filter(|name| !used.contains(name)).collect()
    }
}

impl IndexChange {
    pub(super) fn edit(&self, catalog: &mut Catalog) -> Result<()> {
        match self {
            IndexChange::Add { namespace, id, spec, declared_global } => {
                if catalog.sharded(namespace)?.index_named(&spec.name).is_some() {
                    let message = format!("{namespace} already has a global index named {}", spec.name);
                    return Err(Error::new(Code::INDEX_ALREADY_EXISTS, message));
                }
                let index = GlobalIndex {
                    id: *id,
                    spec: spec.clone(),
                    declared_global: *declared_global,
                    ready: false,
                    progress: Progress::default(),
                    entries: Namespace::new(INTERNAL_DB, &format!("{ENTRIES_PREFIX}{id}")),
                };
                let entries = spread(catalog, &index)?;
                catalog.collections.insert(index.entries.clone(), entries.into());
                catalog.collection_mut(namespace)?.indexes.push(index);
            }
            IndexChange::Progress { namespace, id, progress } => {
                index_mut(catalog, namespace, *id)?.progress = progress.clone();
            }
            IndexChange::Ready { namespace, id } => {
                let index = index_mut(catalog, namespace, *id)?;
                (index.ready, index.progress) = (true, Progress::default());
            }
            IndexChange::Remove { namespace, id } => {
                if let Ok(collection) = catalog.collection_mut(namespace) {
                    collection.indexes.retain(|index| index.id != *id);
                }
            }
            IndexChange::SetUniqueId { namespace, rule } => {
                catalog.collection_mut(namespace)?.unique_id = *rule
            }
        }
        Ok(())
    }
}

fn index_mut<'a>(catalog: &'a mut Catalog, namespace: &Namespace, id: Id) -> Result<&'a mut GlobalIndex> {
    let index = catalog.collection_mut(namespace)?.indexes.iter_mut().find(|index| index.id == id);
    index.ok_or_else(|| Error::new(Code::INDEX_NOT_FOUND, "the index was dropped"))
}

/// An equal share of the terms for each shard that takes data.
fn spread(catalog: &Catalog, index: &GlobalIndex) -> Result<Collection> {
    let shards: Vec<_> = catalog.shards.values().filter(|shard| !shard.draining).collect();
    let first = shards.first().ok_or_else(|| Error::new(Code::SHARD_NOT_FOUND, "no shard takes data"))?;
    let key = KeyPattern::by_id();
    let KeyRange { max, .. } = key.whole_range();
    let mut entries = Collection::new(index.entries.clone(), index.id, key, first.name.clone());
    entries.placed_at = catalog.version;
    for (place, shard) in shards.iter().enumerate().skip(1) {
        let start = u64::MAX / shards.len() as u64 * place as u64;
        let range = KeyRange { min: index.bound(&start.to_be_bytes()), max: max.clone() };
        entries.chunks.put(Chunk {
            range,
            owner: shard.name.clone(),
            jumbo: false,
            version: catalog.version,
        });
    }
    Ok(entries)
}
