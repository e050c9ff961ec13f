use std::fs;
use std::os::unix::fs::PermissionsExt;

use futures::stream;
use openraft::storage::{RaftLogStorage, RaftLogStorageExt, RaftStateMachine};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{RaftLogReader, RaftSnapshotBuilder, StorageError};
use prometheus::HistogramOpts;
use tempfile::TempDir;

use super::*;
use crate::encoding::encode;
use crate::raft::{Entry, Types, Vote};
use crate::state::Command;
use crate::state::tests::{entry, found, proposal};

fn open_at(dir: &Path) -> Result<Storage> {
    open(dir, Histogram::with_opts(HistogramOpts::new("flushes", "flushes")).unwrap())
}

fn refusal(dir: &Path) -> String {
    open_at(dir).err().expect("the directory was accepted").message
}

/// Six entries, of which a snapshot holds three and two are purged.
async fn used(dir: &Path) -> Storage {
    let mut storage = open_at(dir).unwrap();
    let changes = (2..=6).map(|index| entry(index, Command::Propose(proposal(1))));
    let entries: Vec<Entry> = std::iter::once(entry(1, found())).chain(changes).collect();
    storage.log.blocking_append(entries.clone()).await.unwrap();
    let applied: Vec<_> = entries[..3].iter().map(|entry| Ok((entry.clone(), None))).collect();
    storage.machine.apply(stream::iter(applied)).await.unwrap();
    storage.machine.build_snapshot().await.unwrap();
    storage.log.purge(entries[1].log_id).await.unwrap();
    storage.log.save_vote(&Vote::new(7, 9)).await.unwrap();
    storage
}

struct Fresh;

impl StoreBuilder<Types, Log, Machine, TempDir> for Fresh {
    async fn build(&self) -> Result<(TempDir, Log, Machine), StorageError<Types>> {
        let dir = TempDir::new().unwrap();
        let storage = open_at(dir.path()).unwrap();
        Ok((dir, storage.log, storage.machine))
    }
}

#[tokio::test]
async fn passes_openrafts_suite() {
    Suite::test_all(Fresh).await.unwrap();
}

#[tokio::test]
async fn what_was_acknowledged_survives_a_crash() {
    let (dir, crashed) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let mut before = used(dir.path()).await;
    before.log.truncate_after(Some(entry(5, found()).log_id)).await.unwrap();
    // A copy of the open files is what a kill leaves, here in the middle of the next snapshot.
    for name in [DATABASE, SNAPSHOT] {
        fs::copy(dir.path().join(name), crashed.path().join(name)).unwrap();
    }
    fs::write(crashed.path().join("snapshot.partial"), "half").unwrap();

    assert_eq!(replay(crashed.path()).unwrap().catalog.version, 4);
    let mut after = open_at(crashed.path()).unwrap();
    assert_eq!(after.identity.id, before.identity.id);
    assert_eq!(after.log.read_vote().await.unwrap(), Some(Vote::new(7, 9)));
    assert_eq!(after.log.get_log_state().await.unwrap(), before.log.get_log_state().await.unwrap());
    let entries = after.log.try_get_log_entries(..).await.unwrap();
    assert_eq!(Vec::from_iter(entries.iter().map(|entry| entry.log_id.index)), [3, 4, 5]);
    assert_eq!(after.machine.state().catalog, before.machine.state().catalog);
    after.machine.build_snapshot().await.unwrap();
}

#[tokio::test]
async fn files_are_private_and_used_by_one_node_at_a_time() {
    let root = TempDir::new().unwrap();
    let dir = root.path().join("node");
    let storage = used(&dir).await;
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!([mode(&dir), mode(&dir.join(DATABASE)), mode(&dir.join(SNAPSHOT))], [0o700, 0o600, 0o600]);
    assert!(refusal(&dir).contains("in use by another running process"));
    storage.log.close().await;
    open_at(&dir).unwrap();
}

#[tokio::test]
async fn a_damaged_or_partial_directory_is_refused() {
    let dir = TempDir::new().unwrap();
    used(dir.path()).await.log.close().await;
    let path = dir.path().join(SNAPSHOT);
    let whole = fs::read(&path).unwrap();
    let mut flipped = whole.clone();
    *flipped.last_mut().unwrap() ^= 1;
    for damaged in [&flipped[..], &whole[..whole.len() - 1], &whole[..21]] {
        fs::write(&path, damaged).unwrap();
        assert!(refusal(dir.path()).contains("damaged or incomplete"));
    }
    fs::remove_file(&path).unwrap();
    assert!(refusal(dir.path()).contains("the snapshot is missing"));
    fs::write(&path, whole).unwrap();
    fs::remove_file(dir.path().join(DATABASE)).unwrap();
    assert!(refusal(dir.path()).contains("log.redb is missing"));
}

#[tokio::test]
async fn a_newer_format_is_refused() {
    let dir = TempDir::new().unwrap();
    used(dir.path()).await.log.close().await;
    let path = dir.path().join(SNAPSHOT);
    let mut snapshot = fs::read(&path).unwrap();
    snapshot["Shardgate snapshot\n".len()..][..4].copy_from_slice(&98u32.to_be_bytes());
    fs::write(&path, snapshot).unwrap();
    assert!(refusal(dir.path()).contains("format 98 by a newer Shardgate"));

    let database = redb::Database::create(dir.path().join(DATABASE)).unwrap();
    let transaction = database.begin_write().unwrap();
    transaction.open_table(disk::FACTS).unwrap().insert("format", &*encode(&99)).unwrap();
    transaction.commit().unwrap();
    drop(database);
    assert!(refusal(dir.path()).contains("format 99 by a newer Shardgate"));
}
