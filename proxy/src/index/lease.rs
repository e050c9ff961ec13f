//! Which of this proxy's writes may still give a document a term.
//!
//! A claim is taken over or swept only once its lease has ended, and a lease ends only when its
//! write has ended on the shard. No timeout is involved.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use shardgate_backend::records::entries::{self, Claimant, EntryId};
use shardgate_protocol::{Id, Namespace};
use tokio::sync::Notify;
use tokio::time::sleep;
use tracing::debug;

use super::store::Store;
use crate::Proxy;

/// Past this many, claims are left pending: whoever meets one then asks this proxy about it.
const MAX_UNSETTLED: usize = 100_000;
/// Lets the claims of many writes be settled by one command.
const SETTLE_PAUSE: Duration = Duration::from_millis(5);
const DRAIN_POLL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Leases {
    book: Mutex<Book>,
    ended: Notify,
}

#[derive(Default)]
struct Book {
    next: i64,
    /// The indexes that each running lease has claims in.
    running: BTreeMap<i64, Vec<Id>>,
    unsettled: Vec<(Namespace, EntryId, Claimant)>,
}

/// Ends when it is dropped.
pub(crate) struct Lease {
    leases: Arc<Leases>,
    pub(super) claimant: Claimant,
    pending: Mutex<Vec<(Namespace, EntryId)>>,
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
            pending: Mutex::default(),
        })
    }

    pub fn is_running(&self, number: i64) -> bool {
        self.book.lock().running.contains_key(&number)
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
    pub(super) fn enter(&self, index: Id) {
        let mut book = self.leases.book.lock();
        let indexes = book.running.entry(self.claimant.number).or_default();
        if !indexes.contains(&index) {
            indexes.push(index);
        }
    }

    pub(super) fn settle_later(&self, entries: &Namespace, id: &EntryId) {
        self.pending.lock().push((entries.clone(), id.clone()));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut book = self.leases.book.lock();
        book.running.remove(&self.claimant.number);
        let room = MAX_UNSETTLED.saturating_sub(book.unsettled.len());
        let claims = self.pending.get_mut().drain(..).take(room);
        book.unsettled.extend(claims.map(|(entries, id)| (entries, id, self.claimant)));
        self.leases.ended.notify_one();
    }
}

/// Settles the claims of ended leases, for as long as the proxy runs.
pub(crate) async fn settle(proxy: &Proxy) {
    let leases = &proxy.indexes.leases;
    loop {
        leases.ended.notified().await;
        sleep(SETTLE_PAUSE).await;
        let mut by_index: HashMap<_, Vec<_>> = HashMap::new();
        for (entries, id, claimant) in std::mem::take(&mut leases.book.lock().unsettled) {
            by_index.entry(entries).or_default().push((id, claimant));
        }
        for (namespace, claims) in by_index {
            let store = Store { proxy, within: None, entries: &namespace };
            if let Err(error) = store.write(claims, |claim| &claim.0, entries::settle).await {
                debug!(%namespace, code = error.code.0, "cannot settle index entries");
            }
        }
    }
}
