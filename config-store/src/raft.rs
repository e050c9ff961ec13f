//! The types that openraft is instantiated with.

use std::fmt;

use bytes::Bytes;
use openraft::type_config::alias;
use serde::{Deserialize, Serialize};

use crate::state::{Command, Outcome};

openraft::declare_raft_types!(pub(crate) Types: D = Command, R = Outcome, Node = Seat);

/// Chosen at random when a directory is first used. A node that has lost its directory, and with
/// it its votes and its log, is therefore a stranger to the group and can't be counted in a quorum.
pub(crate) type NodeId = u64;
pub(crate) type Entry = alias::EntryOf<Types>;
pub(crate) type LogId = alias::LogIdOf<Types>;
pub(crate) type Vote = alias::VoteOf<Types>;
/// Raft's membership. A "member" is a proxy or a migrator everywhere else.
pub(crate) type Roster = alias::StoredMembershipOf<Types>;
pub(crate) type SnapshotMeta = alias::SnapshotMetaOf<Types>;
pub(crate) type Snapshot = alias::SnapshotOf<Types, Bytes>;

/// A node, as the roster lists it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub address: String,
    /// It brought a backup when the group formed, so the first catalog must come from it.
    pub restores: bool,
}

impl Seat {
    pub fn at(address: &str) -> Seat {
        Seat { address: address.into(), restores: false }
    }
}

impl fmt::Display for Seat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.address)
    }
}

/// Sorted, each once.
pub(crate) fn addresses(roster: &Roster) -> Vec<String> {
    let mut addresses: Vec<String> = roster.nodes().map(|(_, seat)| seat.address.clone()).collect();
    addresses.sort();
    addresses.dedup();
    addresses
}

/// How many bytes of catalog or change an entry carries.
pub(crate) fn weight(entry: &Entry) -> usize {
    match &entry.payload {
        openraft::EntryPayload::Normal(command) => command.weight(),
        _ => 0,
    }
}
