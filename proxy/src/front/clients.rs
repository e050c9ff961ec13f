//! The clients that are connected to this proxy.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bson::oid::ObjectId;
use dashmap::DashMap;
use shardgate_protocol::{Document, Result, doc};

use crate::metrics::Limit;
use crate::{Proxy, auth, transaction};

/// One connection.
pub(crate) struct Client {
    pub id: u64,
    pub peer: SocketAddr,
    pub local: SocketAddr,
    pub identity: auth::Identity,
    /// The `client` field of its first `hello`.
    pub(super) metadata: OnceLock<Document>,
    /// Its cursors and transactions end with the connection, since it can't reach this proxy again at will.
    pub(super) load_balanced: AtomicBool,
    /// It is waiting for a reply, other than to `hello`.
    pub(super) working: AtomicBool,
}

pub(crate) struct Clients {
    connected: DashMap<u64, Arc<Client>>,
    /// Names this run of the proxy to drivers.
    pub(super) process_id: ObjectId,
    started: Instant,
    pub created: AtomicU64,
    pub bytes_in: AtomicU64,
    pub bytes_out: AtomicU64,
    pub(super) served: AtomicU64,
}

/// Keeps a client listed.
pub(super) struct Seat<'a> {
    proxy: &'a Arc<Proxy>,
    pub client: Arc<Client>,
}

impl Client {
    pub(super) fn application(&self) -> Option<&str> {
        self.metadata.get()?.get_path("application.name")?.as_str()
    }
}

impl Default for Clients {
    fn default() -> Clients {
        Clients {
            connected: DashMap::new(),
            process_id: ObjectId::new(),
            started: Instant::now(),
            created: 0.into(),
            bytes_in: 0.into(),
            bytes_out: 0.into(),
            served: 0.into(),
        }
    }
}

impl Clients {
    pub(super) fn seat(proxy: &Arc<Proxy>, peer: SocketAddr, local: SocketAddr) -> Result<Seat<'_>> {
        let limit = proxy.options.limits.connections;
        if proxy.clients.count() >= limit {
            return Err(proxy.metrics.refuse(Limit::Connections, limit));
        }
        let client = Arc::new(Client {
            id: proxy.clients.created.fetch_add(1, Relaxed) + 1,
            peer,
            local,
            identity: auth::Identity::default(),
            metadata: OnceLock::new(),
            load_balanced: false.into(),
            working: false.into(),
        });
        proxy.clients.connected.insert(client.id, client.clone());
        proxy.metrics.connections.inc();
        Ok(Seat { proxy, client })
    }

    pub fn count(&self) -> usize {
        self.connected.len()
    }

    /// How many are waiting for a reply.
    pub fn working(&self) -> usize {
        self.connected.iter().filter(|client| client.working.load(Relaxed)).count()
    }

    /// Requests so far, `hello` aside.
    pub fn served(&self) -> u64 {
        self.served.load(Relaxed)
    }

    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    /// For another member.
    pub fn summary(&self, proxy: &Proxy) -> Document {
        doc! {
            "connections" => self.count(),
            "cursors" => proxy.metrics.cursors.get(),
            "transactions" => proxy.metrics.transactions.get(),
            "requests" => self.served(),
            "ok" => 1.0,
        }
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        let (proxy, id) = (self.proxy, self.client.id);
        proxy.clients.connected.remove(&id);
        proxy.metrics.connections.dec();
        if self.client.load_balanced.load(Relaxed) {
            proxy.cursors.kill_where(|request, _| request.client.id == id);
            transaction::abort_where(proxy, |transaction| transaction.client == id);
        }
    }
}
