//! Collections that are placed by chunks.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardgate_protocol::{Code, Document, Error, Id, Key, KeyPattern, KeyRange, Namespace, Result};

use super::{Catalog, Chunk, ChunkMap, Hidden, Move, Version};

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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CollectionChange {
    Create(Box<Collection>),
    Drop(Namespace),
    Split { namespace: Namespace, at: Vec<Key> },
    Merge { namespace: Namespace, range: KeyRange },
}

impl Catalog {
    pub fn collection(&self, namespace: &Namespace) -> Result<&Arc<Collection>> {
        self.collections.get(namespace).ok_or_else(|| not_sharded(namespace))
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
            }
            CollectionChange::Split { namespace, at } => {
                let chunks = &mut catalog.collection_mut(namespace)?.chunks;
                at.iter().for_each(|key| chunks.split(key, version));
            }
            CollectionChange::Merge { namespace, range } => {
                let chunks = &mut catalog.collection_mut(namespace)?.chunks;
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
        }
        Ok(())
    }
}
