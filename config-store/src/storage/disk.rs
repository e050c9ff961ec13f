//! The redb file. Every call blocks, and every write is durable when it returns.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use redb::backends::FileBackend;
use redb::{Database, DatabaseError, ReadableTable, TableDefinition};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use shardgate_protocol::Result;

use super::file;
use crate::catalog::FORMAT;
use crate::encoding::{decode, encode};
use crate::errors::{at_path, illegal};
use crate::raft::{Entry, LogId, NodeId, Vote};

pub(super) const FACTS: TableDefinition<&str, &[u8]> = TableDefinition::new("facts");
const ENTRIES: TableDefinition<u64, &[u8]> = TableDefinition::new("entries");
/// The log is read from memory, so the cache serves only the path to the pages being written.
const CACHE_BYTES: usize = 256 * 1024;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub id: NodeId,
    /// Every `--peers` that has been right for this node.
    pub peer_lists: Vec<Vec<String>>,
}

#[derive(Default)]
pub(super) struct Contents {
    pub vote: Option<Vote>,
    pub purged: Option<LogId>,
    pub entries: BTreeMap<u64, Entry>,
}

pub(super) enum Edit {
    /// From now on the log may gain entries that an earlier release can't read.
    Format,
    Identity(Identity),
    Vote(Vote),
    Append(Vec<Entry>),
    /// Removes this index and all later ones.
    Truncate(u64),
    /// Removes this entry and all earlier ones.
    Purge(LogId),
}

pub(super) struct Disk(Database);

type Failure = Box<dyn std::error::Error + Send + Sync>;

impl Disk {
    pub fn open(path: &Path) -> Result<(Disk, Identity, Contents)> {
        let file = file::private().create(true).truncate(false).open(path);
        let backend = FileBackend::new(file.map_err(|error| at_path(path, error))?);
        let database = match Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(backend) {
            Err(DatabaseError::DatabaseAlreadyOpen) => {
                return Err(illegal(format!("{} is in use by another running process", path.display())));
            }
            opened => opened.map_err(|error| at_path(path, error))?,
        };
        file::sync_parent(path).map_err(|error| at_path(path, error))?;
        let disk = Disk(database);
        let (identity, contents) = disk.load().map_err(|error| at_path(path, error))?;
        Ok((disk, identity, contents))
    }

    fn load(&self) -> Result<(Identity, Contents), Failure> {
        let transaction = self.0.begin_write()?;
        let mut facts = transaction.open_table(FACTS)?;
        match fact(&facts, "format")? {
            Some(format) => file::check_format(format)?,
            None => {
                let identity = Identity { id: rand::random(), peer_lists: Vec::new() };
                facts.insert("format", &*encode(&FORMAT))?;
                facts.insert("identity", &*encode(&identity))?;
            }
        }
        let identity = fact(&facts, "identity")?.ok_or("the node's identity is missing")?;
        let mut contents =
            Contents { vote: fact(&facts, "vote")?, purged: fact(&facts, "purged")?, ..Contents::default() };
        for row in transaction.open_table(ENTRIES)?.iter()? {
            let (index, entry) = row?;
            contents.entries.insert(index.value(), decode(entry.value())?);
        }
        drop(facts);
        transaction.commit()?;
        Ok((identity, contents))
    }

    pub fn write<'a>(&self, edits: impl Iterator<Item = &'a Edit>) -> io::Result<()> {
        self.commit(edits).map_err(io::Error::other)
    }

    fn commit<'a>(&self, edits: impl Iterator<Item = &'a Edit>) -> Result<(), Failure> {
        let transaction = self.0.begin_write()?;
        let mut entries = transaction.open_table(ENTRIES)?;
        let set = |name: &str, value: &[u8]| -> Result<(), Failure> {
            transaction.open_table(FACTS)?.insert(name, value)?;
            Ok(())
        };
        for edit in edits {
            match edit {
                Edit::Format => set("format", &encode(&FORMAT))?,
                Edit::Identity(identity) => set("identity", &encode(identity))?,
                Edit::Vote(vote) => set("vote", &encode(vote))?,
                Edit::Append(appended) => {
                    for entry in appended {
                        entries.insert(entry.log_id.index, &*encode(entry))?;
                    }
                }
                Edit::Truncate(first) => entries.retain_in(*first.., |_, _| false)?,
                Edit::Purge(last) => {
                    entries.retain_in(..=last.index, |_, _| false)?;
                    set("purged", &encode(last))?;
                }
            }
        }
        drop(entries);
        Ok(transaction.commit()?)
    }
}

fn fact<T: DeserializeOwned>(facts: &redb::Table<&str, &[u8]>, name: &str) -> Result<Option<T>, Failure> {
    Ok(facts.get(name)?.map(|value| decode(value.value())).transpose()?)
}
