//! The cluster's metadata, as a pure state machine.
//!
//! A [`Catalog`] is an immutable snapshot that shares structure with its neighbours, so cloning one
//! is cheap. Config nodes and members apply the same [`Change`]s in the same order, so applying one
//! may use no clock, randomness or I/O. Every type here is part of the stored format.

mod chunk_map;
mod collection;
mod hold;
mod index;
mod member;
mod moves;
mod operation;
mod settings;
mod topology;
mod zones;

use std::sync::Arc;
use std::time::SystemTime;

use imbl::{OrdMap, Vector};
use serde::{Deserialize, Serialize};
use shardgate_protocol::{Builder, Document, Id, Namespace, Result, doc};

pub use chunk_map::*;
pub use collection::*;
pub use hold::*;
pub use index::*;
pub use member::*;
pub use moves::*;
pub use operation::*;
pub use settings::*;
pub use topology::*;
pub use zones::*;

/// Counts the changes applied so far.
pub type Version = u64;

/// The version of everything stored: the log, snapshots, backups and the catalog's own types.
///
/// Format 2 added [`Marks::format`], [`Member::format`] and [`Shard::election`], which format 1 reads as their defaults.
/// Each [`Feature`] names the format that brought it.
pub const FORMAT: u32 = 3;

/// The most entries that `config.changelog` keeps.
const CHANGELOG_LENGTH: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    pub version: Version,
    /// Chosen when the config store first forms, and recorded on every shard.
    pub cluster: Id,
    pub settings: Settings,
    pub shards: OrdMap<ShardName, Arc<Shard>>,
    pub databases: OrdMap<String, Database>,
    /// Collections that are placed by chunks. Any other lives on its database's primary.
    pub collections: OrdMap<Namespace, Arc<Collection>>,
    pub views: OrdMap<Namespace, Arc<View>>,
    /// Each collection's zone ranges, in order. They may be set before it is sharded.
    pub zones: OrdMap<Namespace, Arc<Vec<Zone>>>,
    pub members: OrdMap<Id, Arc<Member>>,
    /// The one migrator that may touch data.
    pub migrator: Option<Id>,
    pub marks: Marks,
    /// By attempt id.
    pub holds: OrdMap<Id, Arc<Hold>>,
    pub operations: OrdMap<Id, Arc<Operation>>,
    /// The documents of `config.changelog`, oldest first.
    pub changelog: Vector<Document>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// Names the cluster. Only the first one counts.
    Initialise(Id),
    Member(MemberChange),
    Topology(TopologyChange),
    Settings(SettingsChange),
    Collection(CollectionChange),
    Index(IndexChange),
    Zone(ZoneChange),
    Move(MoveChange),
    Hold(HoldChange),
    Operation(OperationChange),
    Log(Document),
    /// All of these, as one version, or none.
    All(Vec<Change>),
}

impl Change {
    /// An entry for `config.changelog`.
    pub fn log(what: &str, subject: &str, details: Document, time: SystemTime) -> Change {
        Change::Log(doc! { "time" => time, "what" => what, "ns" => subject, "details" => details })
    }
}

impl Catalog {
    /// The next version, or why the change is refused.
    pub fn apply(&self, change: &Change) -> Result<Catalog> {
        let mut next = self.clone();
        next.version += 1;
        next.edit(change)?;
        Ok(next)
    }

    /// `self.version` is already the new one. A failed edit is thrown away, so it may stop halfway.
    fn edit(&mut self, change: &Change) -> Result<()> {
        match change {
            Change::Initialise(cluster) => {
                if self.cluster == Id::default() {
                    self.cluster = *cluster;
                }
                Ok(())
            }
            Change::Member(change) => change.edit(self),
            Change::Topology(change) => change.edit(self),
            Change::Settings(change) => change.edit(self),
            Change::Collection(change) => change.edit(self),
            Change::Index(change) => change.edit(self),
            Change::Zone(change) => change.edit(self),
            Change::Move(change) => change.edit(self),
            Change::Hold(change) => change.edit(self),
            Change::Operation(change) => change.edit(self),
            Change::Log(entry) => {
                let last = self.changelog.back().and_then(|last| last.get_i64("_id"));
                let mut numbered = Builder::new();
                numbered.put("_id", last.unwrap_or(0) + 1).extend(entry.iter().filter(|e| e.key() != "_id"));
                self.changelog.push_back(numbered.finish());
                if self.changelog.len() > CHANGELOG_LENGTH {
                    self.changelog.pop_front();
                }
                Ok(())
            }
            Change::All(changes) => changes.iter().try_for_each(|change| self.edit(change)),
        }
    }
}

macro_rules! wraps {
    ($($variant:ident($change:ty)),+) => { $(
        impl From<$change> for Change {
            fn from(change: $change) -> Change {
                Change::$variant(change)
            }
        }
    )+ };
}
wraps!(
    Member(MemberChange),
    Topology(TopologyChange),
    Settings(SettingsChange),
    Collection(CollectionChange),
    Index(IndexChange),
    Zone(ZoneChange),
    Move(MoveChange),
    Hold(HoldChange),
    Operation(OperationChange),
    All(Vec<Change>)
);
