//! Shards, databases and views.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardgate_protocol::{Code, Document, Error, Kind, Namespace, Put, Result};

use super::{Catalog, Version};

/// Cloning is cheap.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ShardName(Arc<str>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Shard {
    pub name: ShardName,
    /// How to connect. It may hold a password: show `host` instead.
    pub uri: String,
    /// As `listShards` gives it: `host:port` or `set/host:port,...`.
    pub host: String,
    /// The server's version when last seen, such as `[8, 0, 23]`.
    pub server_version: [u32; 3],
    pub max_wire_version: i32,
    /// When a move last gave it a range, or 0. Its carried sessions change only then.
    pub received_at: Version,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Database {
    /// Holds its views and every collection that isn't placed by chunks.
    pub primary: ShardName,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct View {
    /// A collection or another view.
    pub source: Namespace,
    pub pipeline: Vec<Document>,
    pub collation: Option<Document>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TopologyChange {
    AddShard(Shard),
    /// Does nothing if the database is already listed.
    CreateDatabase {
        name: String,
        primary: ShardName,
    },
}

impl Catalog {
    pub fn shard(&self, name: &ShardName) -> Result<&Arc<Shard>> {
        self.shards
            .get(name)
            .ok_or_else(|| Error::new(Code::SHARD_NOT_FOUND, format!("shard {name} not found")))
    }
}

impl TopologyChange {
    pub(super) fn edit(&self, catalog: &mut Catalog) -> Result<()> {
        match self {
            TopologyChange::AddShard(shard) => {
                catalog.shards.insert(shard.name.clone(), shard.clone().into());
            }
            TopologyChange::CreateDatabase { name, primary } => {
                catalog.shard(primary)?;
                catalog.databases.entry(name.clone()).or_insert(Database { primary: primary.clone() });
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shard").field("name", &self.name).field("host", &self.host).finish_non_exhaustive()
    }
}

impl ShardName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for ShardName {
    fn from(name: &str) -> ShardName {
        ShardName(name.into())
    }
}

impl fmt::Display for ShardName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for ShardName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Put for ShardName {
    fn write(&self, out: &mut Vec<u8>) -> Option<Kind> {
        self.as_str().write(out)
    }
}
