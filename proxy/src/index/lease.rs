//! Which of this proxy's writes may still give a document a term.
//!
//! A claim is taken over or swept only once its lease has ended, and a lease ends only when its
//! write has ended on the shard. No timeout is involved.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use shardgate_backend::records::entries::Claimant;
use shardgate_backend::records::leases::{self, Ended};
use shardgate_backend::{ReadPreference, Server};
use shardgate_config_store::catalog::GlobalIndex;
use shardgate_protocol::Id;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::Proxy;

/// Lets one record tell of many writes.
const PUBLISH_PAUSE: Duration = Duration::from_millis(10);
const PUBLISH_WITHIN: Duration = Duration::from_secs(1);
const PUBLISH_EVERYWHERE: Duration = Duration::from_secs(60);
const DRAIN_POLL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Leases {
    book: Mutex<Book>,
    news: Notify,
    /// Some entry names one of them.
    has_named: AtomicBool,
}

#[derive(Default)]
struct Book {
    next: i64,
    /// The indexes that each running lease has claims in.
    running: BTreeMap<i64, Vec<Id>>,
}

/// Ends when it is dropped.
pub(crate) struct Lease {
    leases: Arc<Leases>,
    pub(super) claimant: Claimant,
    /// Entries name it, so others may wait for its end.
    is_named: AtomicBool,
}

impl Leases {
    pub fn begin(self: &Arc<Self>, member: Id) -> Arc<Lease> {
        let mut book = self.book.lock();
        book.next += 1;
        let number = book.next;
        book.running.insert(number, Vec::new());
        Arc::new(Lease {
            leases: self.clone(),
            claimant: Claimant { member, number },
            is_named: false.into(),
        })
    }

    pub fn is_running(&self, number: i64) -> bool {
        self.book.lock().running.contains_key(&number)
    }

    fn ended(&self) -> Ended {
        let book = self.book.lock();
        Ended { last: book.next, running: book.running.keys().copied().collect() }
    }

    /// Resolves once every lease that has a claim in `index` now has ended.
    pub async fn drain(&self, index: Id) {
        let last = self.book.lock().next;
        while self.book.lock().running.range(..=last).any(|(_, indexes)| indexes.contains(&index)) {
            sleep(DRAIN_POLL).await;
        }
    }
}

impl Lease {
    /// Call this before any entry of `index` is written.
    pub(super) fn enter(&self, index: &GlobalIndex) {
        self.is_named.fetch_or(index.spec.unique, Relaxed);
        let mut book = self.leases.book.lock();
        let indexes = book.running.entry(self.claimant.number).or_default();
        if !indexes.contains(&index.id) {
            indexes.push(index.id);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.leases.book.lock().running.remove(&self.claimant.number);
        if *self.is_named.get_mut() {
            self.leases.has_named.store(true, Relaxed);
            self.leases.news.notify_one();
        }
    }
}

/// Keeps a record of the ended leases on a shard, so that other proxies can tell without the config store.
pub(crate) async fn publish(proxy: &Proxy) {
    let (own, mut home) = (&proxy.indexes.leases, 0);
    let at_home = async {
        loop {
            own.news.notified().await;
            sleep(PUBLISH_PAUSE).await;
            let servers = primaries(proxy);
            for _ in &servers {
                if publish_on(proxy, &servers[home % servers.len()]).await {
                    break;
                }
                home += 1;
            }
        }
    };
    let everywhere = async {
        loop {
            sleep(PUBLISH_EVERYWHERE).await;
            publish_everywhere(proxy).await;
        }
    };
    tokio::join!(at_home, everywhere);
}

/// So that the record outlasts any one shard, and its proxy.
pub(crate) async fn publish_everywhere(proxy: &Proxy) {
    if proxy.indexes.leases.has_named.load(Relaxed) {
        join_all(Vec::from_iter(primaries(proxy).iter().map(|server| publish_on(proxy, server)))).await;
    }
}

async fn publish_on(proxy: &Proxy, server: &Server) -> bool {
    let ended = proxy.indexes.leases.ended();
    matches!(timeout(PUBLISH_WITHIN, leases::write(server, proxy.membership.id(), &ended)).await, Ok(Ok(())))
}

/// Those of the shards that have one now.
pub(super) fn primaries(proxy: &Proxy) -> Vec<Arc<Server>> {
    let shards = proxy.unvetted_shards(&proxy.gate.catalog()).unwrap_or_default();
    shards.iter().filter_map(|shard| shard.selected(&ReadPreference::PRIMARY)).collect()
}
