//! Collections that are placed by chunks.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardgate_protocol::{Code, Document, Error, Id, Key, KeyPattern, KeyRange, Namespace, Result, Value};

use super::{Catalog, Chunk, ChunkMap, GlobalIndex, Hidden, Move, ShardName, UniqueId, Version};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collection {
    pub namespace: Namespace,
    /// Tells this collection from an earlier one of the same name. Each shard's copy has a UUID of its own.
    pub id: Id,
    pub key: KeyPattern,
    pub unique: bool,
    /// The default collation, unless it is the simple one.
    pub collation: Option<Document>,
    /// An unsharded collection that was placed by hand: one chunk, keyed by `_id`.
    pub unsplittable: bool,
    pub chunks: ChunkMap,
    pub hidden: Vec<Hidden>,
    pub moves: Vec<Move>,
    /// When an owner or a hidden range last changed.
    pub placed_at: Version,
    pub balancing: Balancing,
    /// Only the global ones. Each shard knows its own.
    pub indexes: Vec<GlobalIndex>,
    pub unique_id: UniqueId,
}

/// What the balancer may do with a collection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Balancing {
    /// `noBalance`: no automatic moves.
    pub off: bool,
    /// `setAllowMigrations: false`: no moves at all.
    pub frozen: bool,
    pub auto_merge_off: bool,
    /// In place of the cluster's chunk size.
    pub chunk_megabytes: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum BalancingChange {
    Off(bool),
    Frozen(bool),
    AutoMergeOff(bool),
    ChunkMegabytes(Option<u32>),
}

impl Collection {
    /// A sharded collection with one chunk.
    pub fn new(namespace: Namespace, id: Id, key: KeyPattern, owner: ShardName) -> Collection {
        Collection {
            namespace,
            id,
            chunks: ChunkMap::new(key.whole_range(), owner, 0),
            key,
            unique: false,
            collation: None,
            unsplittable: false,
            hidden: Vec::new(),
            moves: Vec::new(),
            placed_at: 0,
            balancing: Balancing::default(),
            indexes: Vec::new(),
            unique_id: UniqueId::default(),
        }
    }

    /// An [unsplittable](Collection::unsplittable) collection, all of it on `owner`.
    pub fn unsharded(
        namespace: Namespace,
        id: Id,
        owner: ShardName,
        collation: Option<Document>,
    ) -> Collection {
        Collection {
            unsplittable: true,
            collation,
            ..Collection::new(namespace, id, KeyPattern::by_id(), owner)
        }
    }

    /// The default collation as any shard takes it: without its ICU version, which differs between builds.
    pub fn portable_collation(&self) -> Option<Document> {
        self.collation.as_ref().map(|collation| collation.without(&["version"]).finish())
    }

    /// Whether the shard owns a chunk or may hold a hidden copy.
    pub fn involves(&self, shard: &ShardName) -> bool {
        self.chunks.owners().any(|(owner, _)| owner == shard)
            || self.hidden.iter().any(|hidden| hidden.shard == *shard)
    }

    /// The shard that owns every chunk, if one does.
    pub fn sole_owner(&self) -> Option<&ShardName> {
        let mut owners = self.chunks.owners();
        if owners.len() == 1 { owners.next().map(|(owner, _)| owner) } else { None }
    }

    /// No move is under way and no copy is hidden.
    pub fn is_at_rest(&self) -> bool {
        self.moves.is_empty() && self.hidden.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CollectionChange {
    Create(Box<Collection>),
    Drop(Namespace),
    /// Leaves a collection that is all on its primary to its database again. Its zones stay.
    Unlist(Namespace),
    Split {
        namespace: Namespace,
        at: Vec<Key>,
    },
    Merge {
        namespace: Namespace,
        range: KeyRange,
    },
    /// Marks the chunk with exactly this range, if there still is one.
    SetJumbo {
        namespace: Namespace,
        range: KeyRange,
        jumbo: bool,
    },
    SetBalancing {
        namespace: Namespace,
        change: BalancingChange,
    },
    /// Replaces whatever `to` was. `from` need not be listed.
    Rename {
        from: Namespace,
        to: Namespace,
    },
    /// Adds fields to the key. No document changes its chunk.
    Refine {
        namespace: Namespace,
        key: KeyPattern,
    },
    /// Gives a collection that is all on one shard another key, and one chunk.
    Rekey {
        namespace: Namespace,
        key: KeyPattern,
        unique: bool,
        unsplittable: bool,
    },
}

impl Catalog {
    pub fn collection(&self, namespace: &Namespace) -> Result<&Arc<Collection>> {
        self.collections.get(namespace).ok_or_else(|| not_sharded(namespace))
    }

    /// Like [`Catalog::collection`], but refuses one that was only placed by hand.
    pub fn sharded(&self, namespace: &Namespace) -> Result<&Arc<Collection>> {
        let found = self.collections.get(namespace).filter(|collection| !collection.unsplittable);
        found.ok_or_else(|| not_sharded(namespace))
    }

    pub(super) fn collection_mut(&mut self, namespace: &Namespace) -> Result<&mut Collection> {
        self.collections.get_mut(namespace).map(Arc::make_mut).ok_or_else(|| not_sharded(namespace))
    }
}

fn not_sharded(namespace: &Namespace) -> Error {
    Error::new(Code::NAMESPACE_NOT_SHARDED, format!("collection {namespace} is not sharded"))
}

impl CollectionChange {
    pub(super) fn edit(&self, catalog: &mut Catalog) -> Result<()> {
        let version = catalog.version;
        match self {
            CollectionChange::Create(collection) => {
                let collection = Collection { placed_at: version, ..(**collection).clone() };
                catalog.collections.insert(collection.namespace.clone(), collection.into());
            }
            CollectionChange::Drop(namespace) => {
                catalog.collections.remove(namespace);
                catalog.zones.remove(namespace);
            }
            CollectionChange::Unlist(namespace) => {
                catalog.collections.remove(namespace);
            }
            CollectionChange::Split { namespace, at } => {
                catalog.sharded(namespace)?;
                let collection = catalog.collection_mut(namespace)?;
                for key in at {
                    // The key may have been refined since the proposer looked.
                    collection.chunks.split(&collection.key.bound(key.doc())?, version);
                }
            }
            CollectionChange::Merge { namespace, range } => {
                let Collection { chunks, key, .. } = catalog.collection_mut(namespace)?;
                key.bound(range.min.doc())?;
                let owner = chunks.find(range.min.order()).owner.clone();
                if chunks.overlapping(range).any(|chunk| chunk.owner != owner || !range.covers(&chunk.range))
                {
                    return Err(Error::new(
                        Code::ILLEGAL_OPERATION,
                        "only whole chunks on one shard can be merged",
                    ));
                }
                chunks.put(Chunk { range: range.clone(), owner, jumbo: false, version });
            }
            CollectionChange::SetJumbo { namespace, range, jumbo } => {
                let chunks = &mut catalog.collection_mut(namespace)?.chunks;
                let chunk = chunks.find(range.min.order());
                if chunk.range == *range {
                    chunks.put(Chunk { jumbo: *jumbo, ..chunk.clone() });
                }
            }
            CollectionChange::SetBalancing { namespace, change } => {
                let balancing = &mut catalog.collection_mut(namespace)?.balancing;
                match *change {
                    BalancingChange::Off(off) => balancing.off = off,
                    BalancingChange::Frozen(frozen) => balancing.frozen = frozen,
                    BalancingChange::AutoMergeOff(off) => balancing.auto_merge_off = off,
                    BalancingChange::ChunkMegabytes(size) => balancing.chunk_megabytes = size,
                }
            }
            CollectionChange::Rename { from, to } => {
                catalog.collections.remove(to);
                catalog.zones.remove(to);
                if let Some(old) = catalog.collections.remove(from) {
                    let renamed = Collection { namespace: to.clone(), placed_at: version, ..(*old).clone() };
                    catalog.collections.insert(to.clone(), renamed.into());
                }
                if let Some(zones) = catalog.zones.remove(from) {
                    catalog.zones.insert(to.clone(), zones);
                }
            }
            CollectionChange::Refine { namespace, key } => {
                let collection = at_rest(catalog, namespace)?;
                let refined = |chunk: &Chunk| Chunk {
                    range: extended(&chunk.range, key),
                    owner: chunk.owner.clone(),
                    jumbo: false,
                    version,
                };
                collection.chunks = collection.chunks.iter().map(refined).collect::<Vec<_>>().into();
                (collection.key, collection.placed_at) = (key.clone(), version);
                for zone in catalog.zones.get_mut(namespace).into_iter().flat_map(Arc::make_mut) {
                    zone.range = extended(&zone.range, key);
                }
            }
            CollectionChange::Rekey { namespace, key, unique, unsplittable } => {
                let collection = at_rest(catalog, namespace)?;
                let owner = collection.sole_owner().ok_or_else(|| moving(namespace))?.clone();
                collection.chunks = ChunkMap::new(key.whole_range(), owner, version);
                (collection.key, collection.placed_at) = (key.clone(), version);
                (collection.unique, collection.unsplittable) = (*unique, *unsplittable);
                // Their entries name documents by the old key.
                collection.indexes.clear();
            }
        }
        Ok(())
    }
}

fn at_rest<'a>(catalog: &'a mut Catalog, namespace: &Namespace) -> Result<&'a mut Collection> {
    Some(catalog.collection_mut(namespace)?).filter(|it| it.is_at_rest()).ok_or_else(|| moving(namespace))
}

fn moving(namespace: &Namespace) -> Error {
    Error::new(Code::CONFLICTING_OPERATION_IN_PROGRESS, format!("collection {namespace} is being moved"))
}

/// The range that holds the same documents under `key`, which starts with the fields of `range`.
pub(super) fn extended(range: &KeyRange, key: &KeyPattern) -> KeyRange {
    let top = if range.max.is_max() { Value::MAX_KEY } else { Value::MIN_KEY };
    KeyRange { min: key.pad(range.min.doc(), Value::MIN_KEY), max: key.pad(range.max.doc(), top) }
}
