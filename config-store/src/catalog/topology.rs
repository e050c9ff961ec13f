//! Shards, databases and views.

use std::fmt;
use std::sync::Arc;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};
use shardgate_protocol::{Code, Document, Error, Kind, Namespace, Put, Result};

use super::{Catalog, Version};
use crate::errors::illegal;

/// Cloning is cheap.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ShardName(Arc<str>);

/// A replica set's `electionId`, which grows with each election.
pub type Election = [u8; 12];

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
    /// The latest election whose primary a move has used. The primary of an earlier one may not know that
    /// it is deposed, and lacks what has arrived since or still has what has left.
    #[serde(default)]
    pub election: Option<Election>,
    /// It held users' data when it was added, so applications may still write to it directly.
    pub adopted: bool,
    /// It is adopted, and nobody has yet made sure that its applications use a proxy.
    pub may_have_direct_clients: bool,
    /// `removeShard` has started: it receives nothing.
    pub draining: bool,
    pub zones: Vec<String>,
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
    /// Lists a database that a new shard brings. Refused if the name is taken.
    AdoptDatabase {
        name: String,
        primary: ShardName,
    },
    /// With its collections, views and zones.
    DropDatabase(String),
    SetPrimary {
        name: String,
        primary: ShardName,
    },
    /// `None` removes it.
    SetView {
        namespace: Namespace,
        view: Option<View>,
    },
    SetServerVersion {
        shard: ShardName,
        server_version: [u32; 3],
        max_wire_version: i32,
    },
    /// Raises [`Shard::election`].
    Elected {
        shard: ShardName,
        election: Election,
    },
    /// The replica set was made anew, as after a restore, and counts its elections from the start.
    ForgetElection(ShardName),
    /// Changes how a shard is reached.
    SetAddress {
        shard: ShardName,
        uri: String,
        host: String,
    },
    /// Data may now leave this adopted shard.
    DirectClientsGone(ShardName),
    SetDraining {
        shard: ShardName,
        draining: bool,
    },
    /// Refused while anything is placed on it.
    RemoveShard(ShardName),
}

impl Shard {
    /// A shard that was empty when it was added, running the oldest version that Shardgate supports.
    pub fn new(name: ShardName, uri: String, host: String) -> Shard {
        Shard {
            name,
            uri,
            host,
            server_version: [6, 0, 0],
            max_wire_version: 17,
            received_at: 0,
            election: None,
            adopted: false,
            may_have_direct_clients: false,
            draining: false,
            zones: Vec::new(),
        }
    }
}

impl Catalog {
    pub fn shard(&self, name: &ShardName) -> Result<&Arc<Shard>> {
        self.shards.get(name).ok_or_else(|| no_shard(name))
    }

    pub(super) fn shard_mut(&mut self, name: &ShardName) -> Result<&mut Shard> {
        self.shards.get_mut(name).map(Arc::make_mut).ok_or_else(|| no_shard(name))
    }

    /// The shard that a command means by its name or its `host`.
    pub fn shard_called(&self, text: &str) -> Result<&Arc<Shard>> {
        let by_host = || self.shards.values().find(|shard| shard.host == text);
        self.shards.get(&ShardName::from(text)).or_else(by_host).ok_or_else(|| no_shard(&text.into()))
    }

    /// Like [`Catalog::shard_called`], for a shard that is to receive data.
    pub fn recipient(&self, text: &str) -> Result<&Arc<Shard>> {
        let shard = self.shard_called(text)?;
        if shard.draining {
            return Err(Error::new(Code::SHARD_NOT_FOUND, format!("shard {} is draining", shard.name)));
        }
        Ok(shard)
    }

    pub fn primary(&self, database: &str) -> Result<&ShardName> {
        let missing = || Error::new(Code::NAMESPACE_NOT_FOUND, format!("database {database} not found"));
        self.databases.get(database).map(|database| &database.primary).ok_or_else(missing)
    }

    /// Whether the shard is a primary, owns a chunk, or has a move or its clean-up to finish.
    pub fn is_in_use(&self, shard: &ShardName) -> bool {
        self.databases.values().any(|database| database.primary == *shard)
            || self.holds.values().any(|hold| hold.arbiter.as_ref() == Some(shard))
            || self.collections.values().any(|collection| collection.involves(shard))
    }
}

fn no_shard(name: &ShardName) -> Error {
    Error::new(Code::SHARD_NOT_FOUND, format!("shard {name} not found"))
}

impl TopologyChange {
    pub(super) fn edit(&self, catalog: &mut Catalog) -> Result<()> {
        match self {
            TopologyChange::AddShard(shard) => {
                if catalog.shards.insert(shard.name.clone(), shard.clone().into()).is_some() {
                    return Err(illegal(format!("a shard named {} already exists", shard.name)));
                }
            }
            TopologyChange::CreateDatabase { name, primary } => {
                catalog.shard(primary)?;
                catalog.databases.entry(name.clone()).or_insert(Database { primary: primary.clone() });
            }
            TopologyChange::AdoptDatabase { name, primary } => {
                if catalog.databases.insert(name.clone(), Database { primary: primary.clone() }).is_some() {
                    let message = format!("database {name} has just been created in the cluster too");
                    return Err(Error::new(Code::OPERATION_FAILED, message));
                }
            }
            TopologyChange::DropDatabase(name) => {
                catalog.databases.remove(name);
                remove_database(&mut catalog.collections, name);
                remove_database(&mut catalog.views, name);
                remove_database(&mut catalog.zones, name);
            }
            TopologyChange::SetPrimary { name, primary } => {
                let version = catalog.version;
                catalog.shard_mut(primary)?.received_at = version;
                catalog.databases.insert(name.clone(), Database { primary: primary.clone() });
            }
            TopologyChange::SetView { namespace, view } => {
                match view {
                    Some(view) => catalog.views.insert(namespace.clone(), view.clone().into()),
                    None => catalog.views.remove(namespace),
                };
            }
            TopologyChange::SetServerVersion { shard, server_version, max_wire_version } => {
                let shard = catalog.shard_mut(shard)?;
                (shard.server_version, shard.max_wire_version) = (*server_version, *max_wire_version);
            }
            TopologyChange::Elected { shard, election } => {
                let shard = catalog.shard_mut(shard)?;
                shard.election = shard.election.max(Some(*election));
            }
            TopologyChange::ForgetElection(shard) => catalog.shard_mut(shard)?.election = None,
            TopologyChange::SetAddress { shard, uri, host } => {
                let shard = catalog.shard_mut(shard)?;
                (shard.uri, shard.host) = (uri.clone(), host.clone());
            }
            TopologyChange::DirectClientsGone(shard) => {
                catalog.shard_mut(shard)?.may_have_direct_clients = false
            }
            TopologyChange::SetDraining { shard, draining } => {
                if *draining {
                    check_replaceable(catalog, shard)?;
                }
                catalog.shard_mut(shard)?.draining = *draining;
            }
            TopologyChange::RemoveShard(shard) => {
                if catalog.is_in_use(shard) {
                    let message = format!("shard {shard} still holds data");
                    return Err(Error::new(Code::CONFLICTING_OPERATION_IN_PROGRESS, message));
                }
                catalog.shards.remove(shard);
            }
        }
        Ok(())
    }
}

/// Checks that other shards can take over all that `name` holds.
fn check_replaceable(catalog: &Catalog, name: &ShardName) -> Result<()> {
    let shard = catalog.shard(name)?;
    if catalog.shards.values().all(|other| other.draining || other.name == *name) {
        return Err(illegal("Operation not allowed because it would remove the last shard"));
    }
    shard.zones.iter().try_for_each(|zone| catalog.check_zone_survives(zone, name))
}

fn remove_database<V: Clone>(map: &mut OrdMap<Namespace, V>, database: &str) {
    let names: Vec<Namespace> = in_database(map, database).map(|(name, _)| name.clone()).collect();
    for name in names {
        map.remove(&name);
    }
}

/// The entries of one database.
pub fn in_database<'a, V>(
    map: &'a OrdMap<Namespace, V>,
    database: &'a str,
) -> impl Iterator<Item = (&'a Namespace, &'a V)> {
    map.range(Namespace::new(database, "")..).take_while(move |(name, _)| name.db() == database)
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
