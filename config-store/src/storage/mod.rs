//! A node's directory: its identity, vote and log in redb, and its latest snapshot beside them.

mod disk;
pub(crate) mod file;
mod log;
mod machine;
#[cfg(test)]
mod tests;

use std::path::Path;

use openraft::EntryPayload;
use prometheus::Histogram;
use shardgate_protocol::Result;

pub(crate) use disk::Identity;
pub(crate) use log::Log;
pub(crate) use machine::Machine;

use crate::errors::at_path;
use crate::raft::Roster;
use crate::state::State;
use disk::{Contents, Disk, Edit};

const DATABASE: &str = "log.redb";
const SNAPSHOT: &str = "snapshot";
/// A backup that waits for the group to form.
pub(crate) const SEED: &str = "restored";

pub(crate) struct Storage {
    pub identity: Identity,
    /// The latest that this node has heard of. Empty until it is part of a group.
    pub roster: Roster,
    pub log: Log,
    pub machine: Machine,
}

/// Opens or creates the directory, and locks it until [`Log::close`].
pub(crate) fn open(dir: &Path, flushes: Histogram) -> Result<Storage> {
    file::create_private_dir(dir).map_err(|error| at_path(dir, error))?;
    let (disk, identity, contents, machine) = load(dir)?;
    disk.write([Edit::Format].iter()).map_err(|error| at_path(dir, error))?;
    let snapshot = machine.state();
    let mut later = contents.entries.values().rev().take_while(|entry| Some(entry.log_id) > snapshot.applied);
    let logged = later.find_map(|entry| match &entry.payload {
        EntryPayload::Membership(roster) => Some(Roster::new(Some(entry.log_id), roster.clone())),
        _ => None,
    });
    let log = Log::start(disk, contents, flushes).map_err(|error| at_path(dir, error))?;
    Ok(Storage { identity, roster: logged.unwrap_or(snapshot.roster), log, machine })
}

/// Applies a stopped node's whole log, committed or not, to its snapshot.
pub(crate) fn replay(dir: &Path) -> Result<State> {
    if !dir.join(DATABASE).exists() {
        return Err(at_path(dir, "not the directory of a config node"));
    }
    let (_locked, _, contents, machine) = load(dir)?;
    let mut state = machine.state();
    let snapshot = state.applied;
    for entry in contents.entries.into_values().filter(|entry| Some(entry.log_id) > snapshot) {
        state.apply(entry).map_err(|error| at_path(dir, error))?;
    }
    Ok(state)
}

fn load(dir: &Path) -> Result<(Disk, Identity, Contents, Machine)> {
    if dir.join(SNAPSHOT).exists() && !dir.join(DATABASE).exists() {
        return Err(at_path(dir, format!("has a snapshot, but {DATABASE} is missing")));
    }
    let (disk, identity, contents) = Disk::open(&dir.join(DATABASE))?;
    let machine = Machine::open(dir.join(SNAPSHOT))?;
    if machine.state().applied < contents.purged {
        return Err(at_path(dir, "the snapshot is missing, or older than the log needs"));
    }
    Ok((disk, identity, contents, machine))
}
