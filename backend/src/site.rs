//! What a shard and its servers share: which servers there are, published for requests to choose from.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use shardgate_protocol::Error;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::address::{self, Target};
use crate::backends::Member;
use crate::error::unreachable;
use crate::metrics::{NO_SHARD, ShardMetrics};
use crate::monitor::HEARTBEAT;
use crate::records::identity::Identity;
use crate::topology::Topology;
use crate::{Description, Server};

/// How often a shard with no reachable server goes back to its seeds or its SRV record.
const RESEED: Duration = Duration::from_secs(10);

pub(crate) struct Site {
    pub name: String,
    /// False of servers that are being examined before they become one.
    pub is_shard: bool,
    pub member: Arc<Member>,
    pub identity: Option<Identity>,
    pub metrics: ShardMetrics,
    pub view: ArcSwap<View>,
    pub changes: watch::Sender<()>,
    pub closing: CancellationToken,
    /// Held while `view` is replaced.
    topology: Mutex<Topology>,
}

#[derive(Default)]
pub(crate) struct View {
    pub servers: Vec<(Arc<Server>, Arc<Description>)>,
    pub primary: Option<Arc<Server>>,
    pub is_replica_set: bool,
    /// Why there are no servers, and when that attempt began.
    pub unresolved: Option<(Error, Instant)>,
}

impl View {
    /// If no election could help, when the oldest of the checks that say so began.
    pub fn hopeless_since(&self) -> Option<Instant> {
        if let Some((_, began)) = &self.unresolved {
            return Some(*began);
        }
        let failed = self.servers.iter().map(|(_, description)| {
            let lasting =
                description.is_misconfigured() || (description.error.is_some() && !self.is_replica_set);
            description.checked.filter(|_| lasting)
        });
        failed.min()?
    }
}

impl Site {
    pub fn start(member: &Arc<Member>, name: Option<&str>, uri: &str) -> Arc<Site> {
        let hosts = || address::redact(uri).split('/').nth(2).unwrap_or_default().to_owned();
        let identity = name.zip(member.options.cluster);
        let site = Arc::new(Site {
            name: name.map_or_else(hosts, String::from),
            is_shard: name.is_some(),
            member: Arc::clone(member),
            identity: identity.map(|(shard, cluster)| Identity { cluster, shard: shard.into() }),
            metrics: member.metrics.shard(name.unwrap_or(NO_SHARD)),
            view: ArcSwap::default(),
            changes: watch::Sender::new(()),
            closing: member.closed.child_token(),
            topology: Mutex::default(),
        });
        let (owner, uri) = (Arc::clone(&site), uri.to_owned());
        member.tasks.spawn(async move {
            owner.closing.run_until_cancelled(owner.keep_seeded(&uri)).await;
            // The servers point back at the site.
            let _editing = owner.topology.lock();
            owner.view.store(Arc::default());
        });
        site
    }

    pub fn closed(&self) -> Error {
        let why =
            if self.member.fenced.is_cancelled() { "this process was fenced" } else { "they were shut down" };
        unreachable(format!("the connections to shard {} are closed: {why}", self.name))
    }

    /// Asks for another look at the servers that are down.
    pub fn hurry(&self) {
        for (server, _) in self.view.load().servers.iter().filter(|(_, known)| known.error.is_some()) {
            server.wanted.notify_one();
        }
    }

    pub fn observe(self: &Arc<Self>, server: &Server, description: Description) {
        self.edit(&server.target, |topology| topology.observe(server.address(), description));
    }

    pub fn required_election(&self) -> Option<[u8; 12]> {
        self.topology.lock().least_election
    }

    pub fn require_election(self: &Arc<Self>, least: Option<[u8; 12]>) {
        let mut topology = self.topology.lock();
        topology.least_election = least;
        let primary = self.view.load().primary.clone();
        let deposed = primary.filter(|server| topology.is_deposed(&server.description()));
        drop(topology);
        if let Some(server) = deposed {
            self.observe(&server, Description::default());
        }
    }

    async fn keep_seeded(self: &Arc<Self>, uri: &str) {
        loop {
            let (began, view) = (Instant::now(), self.view.load_full());
            if view.servers.iter().all(|(_, description)| description.error.is_some()) {
                match Target::resolve(uri, &self.member.options).await.map(Arc::new) {
                    Ok(target) => self.edit(&target, |topology| {
                        topology.seed(&target.seeds, target.set.as_deref(), target.direct);
                    }),
                    Err(error) if view.servers.is_empty() => {
                        self.view.store(View { unresolved: Some((error, began)), ..View::default() }.into());
                        self.changes.send_replace(());
                    }
                    Err(error) => warn!(shard = self.name, %error, "cannot look up the shard's servers"),
                }
            }
            drop(view);
            sleep(if self.view.load().servers.is_empty() { HEARTBEAT } else { RESEED }).await;
        }
    }

    fn edit(self: &Arc<Self>, target: &Arc<Target>, change: impl FnOnce(&mut Topology)) {
        let mut topology = self.topology.lock();
        if self.closing.is_cancelled() {
            return;
        }
        change(&mut topology);
        let old = self.view.load_full();
        for (gone, _) in
            old.servers.iter().filter(|(server, _)| !topology.servers.contains_key(server.address()))
        {
            gone.removed.cancel();
        }
        let servers = Vec::from_iter(topology.servers.iter().map(|(address, description)| {
            let known =
                old.servers.iter().map(|(server, _)| server).find(|server| server.address() == address);
            let server = known.cloned().unwrap_or_else(|| self.watch(address, target));
            server.describe(Arc::clone(description));
            (server, Arc::clone(description))
        }));
        let primary =
            servers.iter().find(|(_, known)| known.is_writable()).map(|(server, _)| Arc::clone(server));
        let address = primary.as_deref().map(Server::address);
        if address != old.primary.as_deref().map(Server::address) {
            self.metrics.primary_changes.inc();
            if old.servers.len() > 1 {
                info!(shard = self.name, primary = address.unwrap_or("none"), "the shard's primary changed");
            }
        }
        self.metrics.up.set(primary.is_some().into());
        let is_replica_set = topology.set.is_some() || servers.len() > 1;
        self.view.store(View { servers, primary, is_replica_set, unresolved: None }.into());
        self.changes.send_replace(());
    }

    fn watch(self: &Arc<Self>, address: &str, target: &Arc<Target>) -> Arc<Server> {
        let server = Server::new(self, address, target);
        // With no account to lend, Shardgate can only ever have joined a server that is open.
        if target.account.is_absent() {
            server.note_protection(false);
        }
        let watched = Arc::clone(&server);
        self.member.tasks.spawn(async move {
            watched.removed.run_until_cancelled(watched.monitor()).await;
            watched.pool.clear();
            watched.protection.lock().take();
        });
        server
    }
}
