//! One server of the config store.

mod addresses;
mod formation;
mod leadership;
mod metrics;
mod network;
mod relay;
mod requests;
mod roster;
mod server;
mod watch;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use openraft::async_runtime::WatchReceiver;
use openraft::{Config, RaftMetrics, SnapshotPolicy};
use parking_lot::Mutex;
use prometheus::Registry;
use shardgate_protocol::{Error, Id, Result};
use tokio::net::TcpListener;
use tokio::sync::watch::{Receiver, Sender, channel};
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::catalog::{Catalog, Version};
use crate::encoding::blocking;
use crate::errors::{at_path, invalid_options};
use crate::raft::{NodeId, Roster, Types, addresses};
use crate::rpc::Status;
use crate::security::credentials;
use crate::state::State;
use crate::storage::{self, Log, Machine, Storage};
use crate::{Security, backup};
use metrics::Metrics;
use relay::Relay;

type Raft = openraft::Raft<Types, Machine>;

#[derive(Clone, Debug)]
pub struct NodeOptions {
    /// `host:port`.
    pub listen: String,
    /// The address of every node, this one included, as the others reach it. Empty for a node on its own.
    pub peers: Vec<String>,
    pub dir: PathBuf,
    pub security: Security,
}

/// Dropping it stops the node in the background.
pub struct Node {
    address: SocketAddr,
    core: Arc<Core>,
    failure: Receiver<Option<Error>>,
    stop: DropGuard,
    task: JoinHandle<()>,
}

/// What a node's tasks share.
struct Core {
    id: NodeId,
    /// Sorted, and never empty.
    peers: Vec<String>,
    dir: PathBuf,
    security: Security,
    raft: Raft,
    state: Receiver<State>,
    /// The cluster and version of the backup in the directory, if it had one at start.
    seed: Option<(Id, Version)>,
    /// Set while this node serves as leader, and cancelled when that ends.
    reign: Sender<Option<CancellationToken>>,
    relay: Arc<Relay>,
    /// Held through a change to the roster.
    roster_change: tokio::sync::Mutex<()>,
    /// When a refused connection was last logged.
    last_refusal: Mutex<Option<tokio::time::Instant>>,
    metrics: Metrics,
}

impl Node {
    /// A node on its own is ready when this returns. Others go on to form or rejoin their group.
    pub async fn start(options: NodeOptions, registry: &Registry) -> Result<Node> {
        let NodeOptions { listen, mut peers, dir, security } = options;
        let listener = addresses::bind(&listen, &security).await?;
        let address = listener.local_addr().map_err(|error| invalid_options(format!("{listen}: {error}")))?;
        peers.sort();
        addresses::check_peers(address, &peers)?;
        let metrics = Metrics::new();
        let (path, flushes) = (dir.clone(), metrics.flushes.clone());
        let storage = blocking(move || storage::open(&path, flushes)).await?;
        let (log, machine) = (storage.log.clone(), storage.machine.clone());
        let alone = storage.roster.nodes().count() <= 1 && peers.len() <= 1;
        let core = match Core::new(storage, address, peers, dir, security, metrics).await {
            Ok(core) => Arc::new(core),
            Err(error) => {
                log.close().await;
                return Err(error);
            }
        };
        let stop = CancellationToken::new();
        let (failed, failure) = channel(None);
        let task = tokio::spawn(run(Arc::clone(&core), listener, (log, machine), stop.clone(), failed));
        let node = Node { address, core, failure, stop: stop.drop_guard(), task };
        match node.finish_starting(alone, registry).await {
            Ok(()) => Ok(node),
            Err(error) => {
                node.stop().await;
                Err(error)
            }
        }
    }

    async fn finish_starting(&self, alone: bool, registry: &Registry) -> Result<()> {
        let mut reign = self.core.reign.subscribe();
        tokio::select! {
            _ = reign.wait_for(|reign| reign.is_some() || !alone) => {}
            error = self.failed() => return Err(error),
        }
        metrics::register(&self.core, registry).map_err(|error| Error::internal(error.to_string()))
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Whether it leads, or is in touch with the node that does.
    pub fn is_ready(&self) -> bool {
        self.core.reign().is_some() || leadership::follows(&self.core.raft_metrics())
    }

    /// Resolves if the node has stopped by itself, as when its disk fails.
    pub async fn failed(&self) -> Error {
        let mut failure = self.failure.clone();
        let failure = failure.wait_for(Option::is_some).await.ok().and_then(|failure| failure.clone());
        failure.unwrap_or_else(|| Error::internal("the config node stopped unexpectedly"))
    }

    /// Hands over leadership if it has it. The address and the directory are free when this returns.
    pub async fn stop(self) {
        leadership::hand_over(&self.core).await;
        drop(self.stop);
        self.task.await.ok();
    }
}

async fn run(
    core: Arc<Core>,
    listener: TcpListener,
    (log, machine): (Log, Machine),
    stop: CancellationToken,
    failed: Sender<Option<Error>>,
) {
    let working = async {
        tokio::try_join!(server::serve(&core, listener), formation::run(&core), leadership::run(&core))
    };
    let failure = stop.run_until_cancelled(working).await.and_then(Result::err);
    core.raft.shutdown().await.ok();
    machine.close().await;
    log.close().await;
    failed.send_replace(failure);
}

impl Core {
    async fn new(
        Storage { mut identity, roster, log, machine }: Storage,
        address: SocketAddr,
        mut peers: Vec<String>,
        dir: PathBuf,
        security: Security,
        metrics: Metrics,
    ) -> Result<Core> {
        let id = identity.id;
        addresses::check_directory(&mut identity, &roster, address, &peers)
            .map_err(|error| error.context(dir.display()))?;
        log.save_identity(identity).await.map_err(|error| at_path(&dir, error))?;
        if peers.is_empty() {
            peers.push(address.to_string());
        }
        let (state, seed) = (machine.watch(), read_seed(dir.clone()).await?);
        if !security.is_protected() {
            credentials::forbid(&state.borrow().catalog)?;
            seed.as_ref().map_or(Ok(()), credentials::forbid)?;
        }
        let network = network::Network::new(security.clone());
        let raft = Raft::new(id, Arc::new(raft_config()), network, log, machine).await;
        let raft = raft.map_err(|error| at_path(&dir, error))?;
        // Raft's first metrics are blank. Going by them, this node would tell itself and its peers that
        // it has no group.
        let is_current = |now: &RaftMetrics<Types>| now.membership_config.log_id() >= roster.log_id();
        raft.wait(None).metrics(is_current, "start").await.map_err(|error| at_path(&dir, error))?;
        Ok(Core {
            raft,
            id,
            peers,
            dir,
            security,
            state,
            seed: seed.map(|catalog| (catalog.cluster, catalog.version)),
            reign: Sender::new(None),
            relay: Arc::default(),
            roster_change: tokio::sync::Mutex::default(),
            last_refusal: Mutex::default(),
            metrics,
        })
    }

    fn state(&self) -> State {
        self.state.borrow().clone()
    }

    fn reign(&self) -> Option<CancellationToken> {
        self.reign.borrow().clone().filter(|reign| !reign.is_cancelled())
    }

    fn raft_metrics(&self) -> RaftMetrics<Types> {
        self.raft.metrics().borrow_watched().clone()
    }

    /// The latest in the log, committed or not.
    fn roster(&self) -> Arc<Roster> {
        self.raft.metrics().borrow_watched().membership_config.clone()
    }

    fn status(&self) -> Status {
        // In this order, so that a leader never shows the state from before it was ready.
        let leads = self.reign().is_some();
        let state = self.state();
        Status {
            id: self.id,
            peers: self.peers.clone(),
            nodes: addresses(&self.roster()),
            leads,
            cluster: state.is_founded().then_some(state.catalog.cluster),
            index: state.index(),
            version: state.catalog.version,
            seed: self.seed,
        }
    }
}

async fn read_seed(dir: PathBuf) -> Result<Option<Catalog>> {
    let path = dir.join(storage::SEED);
    blocking(move || path.exists().then(|| backup::read(&path)).transpose()).await
}

fn raft_config() -> Config {
    Config {
        cluster_name: "shardgate".into(),
        heartbeat_interval: 100,
        // A follower waits out the leader's lease, which is the maximum, and then its own timeout.
        election_timeout_min: 400,
        election_timeout_max: 700,
        enable_pre_vote: Some(true),
        install_snapshot_timeout: network::TRANSFER_TIMEOUT.as_millis() as u64,
        snapshot_policy: SnapshotPolicy::LogsSinceLast(2000),
        max_in_snapshot_log_to_keep: 500,
        broadcast_submitted_on_append: Some(true),
        // A node whose directory was put back to an older copy is safest brought up to date at once.
        allow_log_reversion: Some(true),
        backoff: Some("25ms 50ms ...250ms".into()),
        ..Config::default()
    }
}
