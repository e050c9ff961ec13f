//! Raft's state machine: a [`State`] in memory, rebuilt at start from the snapshot file and the log.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use openraft::RaftSnapshotBuilder;
use openraft::storage::{EntryResponder, RaftStateMachine};
use parking_lot::Mutex;
use shardgate_protocol::Result;
use tokio::sync::watch;

use super::file::SNAPSHOT;
use crate::encoding::{blocking, decode, encode, sized};
use crate::errors::at_path;
use crate::raft::{LogId, Roster, Snapshot, SnapshotMeta, Types, weight};
use crate::state::State;

#[derive(Clone)]
pub(crate) struct Machine {
    state: watch::Sender<State>,
    file: Arc<Mutex<SnapshotFile>>,
}

struct SnapshotFile {
    path: PathBuf,
    holds: Option<SnapshotMeta>,
    closed: bool,
}

impl Machine {
    pub(super) fn open(path: PathBuf) -> Result<Machine> {
        let saved: Option<State> = match SNAPSHOT.read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            body => Some(body.and_then(|body| decode(&body)).map_err(|error| at_path(&path, error))?),
        };
        let file = SnapshotFile { path, holds: saved.as_ref().map(meta), closed: false };
        Ok(Machine { state: watch::Sender::new(saved.unwrap_or_default()), file: Arc::new(Mutex::new(file)) })
    }

    pub fn state(&self) -> State {
        self.state.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<State> {
        self.state.subscribe()
    }

    /// Waits for a snapshot that is being written, and lets no other start.
    pub async fn close(&self) {
        let file = Arc::clone(&self.file);
        blocking(move || file.lock().closed = true).await;
    }
}

fn meta(state: &State) -> SnapshotMeta {
    SnapshotMeta { last_log_id: state.applied, last_membership: state.roster.clone() }
}

impl SnapshotFile {
    fn save(&mut self, meta: &SnapshotMeta, body: &[u8]) -> io::Result<()> {
        if self.closed {
            return Err(io::Error::other("the node has stopped"));
        }
        // One of this node's own may finish after a later one has come from the leader.
        if self.holds.as_ref().is_none_or(|held| held.last_log_id <= meta.last_log_id) {
            SNAPSHOT.write(&self.path, body)?;
            self.holds = Some(meta.clone());
        }
        Ok(())
    }

    fn load(&self) -> io::Result<Option<Snapshot>> {
        let Some(meta) = self.holds.clone() else { return Ok(None) };
        Ok(Some(Snapshot { meta, snapshot: SNAPSHOT.read(&self.path)? }))
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    type SnapshotData = Bytes;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let (state, file) = (self.state(), Arc::clone(&self.file));
        blocking(move || {
            let snapshot = Snapshot { meta: meta(&state), snapshot: encode(&state) };
            file.lock().save(&snapshot.meta, &snapshot.snapshot)?;
            Ok(snapshot)
        })
        .await
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Bytes;
    type SnapshotBuilder = Machine;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, Roster)> {
        let state = self.state.borrow();
        Ok((state.applied, state.roster.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let mut state = self.state();
            let applying = sized(weight(&entry), move || state.apply(entry).map(|outcome| (state, outcome)));
            let (state, outcome) = applying.await?;
            self.state.send_replace(state);
            if let Some(responder) = responder {
                responder.send(outcome);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Machine {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, body: Bytes) -> io::Result<()> {
        let (meta, file) = (meta.clone(), Arc::clone(&self.file));
        let state = blocking(move || {
            let state: State = decode(&body)?;
            file.lock().save(&meta, &body).map(|()| state)
        });
        self.state.send_replace(state.await?);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let file = Arc::clone(&self.file);
        blocking(move || file.lock().load()).await
    }
}
