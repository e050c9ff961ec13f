//! The proxy's half of barriers and holds.
//!
//! Every request plans by one snapshot and holds a [`Ticket`] for it until its work has ended on
//! the shards. A barrier passes when no ticket that it concerns is older than it. A snapshot and its
//! ticket are taken under one lock, so no request can slip between a barrier's two checks.

mod admit;
mod notes;
#[cfg(test)]
mod tests;
mod ticket;
mod touch;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use shardgate_config_store::catalog::{Catalog, Change, Decision, HoldChange, Version};
use shardgate_config_store::question::{Barrier, WaitsFor};
use shardgate_protocol::Id;
use slab::Slab;
use tokio::sync::{Notify, watch};

pub(crate) use admit::held;
pub(crate) use notes::Note;
pub(crate) use ticket::{Slot, Ticket};
pub(crate) use touch::Touch;

/// Tickets are spread over this many locks, so that threads rarely meet.
const STRIPES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

pub(crate) struct Gate {
    stripes: Vec<Mutex<Stripe>>,
    source: Mutex<Source>,
    snapshot: watch::Sender<Arc<Catalog>>,
    barriers_waiting: AtomicUsize,
    ticket_changed: Notify,
    pub notes: notes::Notebook,
}

struct Stripe {
    snapshot: Arc<Catalog>,
    running: Slab<Running>,
}

struct Running {
    version: Version,
    access: Access,
    /// Unknown while the request is being planned, when it may touch anything.
    touches: Option<Vec<Touch>>,
    /// Its request has been answered, and only a cursor has it now.
    resting: bool,
}

/// The config store's catalog, and what this proxy has learnt from the shards ahead of it.
#[derive(Default)]
struct Source {
    catalog: Arc<Catalog>,
    decisions: HashMap<Id, Decision>,
    deciding: HashMap<Id, Arc<tokio::sync::Mutex<()>>>,
    assumed: Vec<Change>,
}

impl Gate {
    pub fn new(catalog: Arc<Catalog>) -> Arc<Gate> {
        let stripe = || Mutex::new(Stripe { snapshot: catalog.clone(), running: Slab::new() });
        Arc::new(Gate {
            stripes: std::iter::repeat_with(stripe).take(STRIPES).collect(),
            snapshot: watch::Sender::new(catalog.clone()),
            source: Mutex::new(Source { catalog, ..Source::default() }),
            barriers_waiting: AtomicUsize::new(0),
            ticket_changed: Notify::new(),
            notes: notes::Notebook::default(),
        })
    }

    /// The snapshot that new requests plan by. To touch data by it, take a ticket instead.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.snapshot.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<Catalog>> {
        self.snapshot.subscribe()
    }

    /// Takes the config store's catalog, unless a newer one is already here.
    pub fn advance(&self, catalog: Arc<Catalog>) {
        self.publish(|source| {
            let newer = catalog.version > source.catalog.version;
            if newer {
                source.decisions.retain(|attempt, _| catalog.holds.contains_key(attempt));
                source.deciding.retain(|attempt, _| catalog.holds.contains_key(attempt));
                source.assumed.clear();
                source.catalog = catalog;
            }
            newer
        });
    }

    /// Obeys a hold's decision record without waiting for the config store.
    fn obey(&self, attempt: Id, decision: Decision) {
        self.publish(|source| {
            source.catalog.holds.contains_key(&attempt)
                && source.decisions.insert(attempt, decision).is_none()
        });
    }

    /// Plans by a fact seen on a shard until the config store is next heard from.
    pub fn assume(&self, change: Change) {
        self.publish(|source| {
            source.assumed.push(change);
            true
        });
    }

    /// The lock that a request takes to ask for a hold's decision.
    fn deciding(&self, attempt: Id) -> Arc<tokio::sync::Mutex<()>> {
        self.source.lock().deciding.entry(attempt).or_default().clone()
    }

    fn publish(&self, edit: impl FnOnce(&mut Source) -> bool) {
        let mut source = self.source.lock();
        if !edit(&mut source) {
            return;
        }
        let decided =
            source.decisions.iter().map(|(&attempt, &decision)| HoldChange::Resolve { attempt, decision });
        let local = decided.map(Change::from).chain(source.assumed.iter().cloned());
        let snapshot = local.fold(source.catalog.clone(), |snapshot, change| match snapshot.apply(&change) {
            // It keeps the store's version, so that later barriers still wait for its requests.
            Ok(ahead) => Arc::new(Catalog { version: snapshot.version, ..ahead }),
            Err(_) => snapshot,
        });
        self.notes.follow(&source.catalog);
        for stripe in &self.stripes {
            stripe.lock().snapshot = snapshot.clone();
        }
        self.snapshot.send_replace(snapshot);
    }

    /// Resolves once this proxy has passed `barrier`.
    pub async fn pass(&self, barrier: &Barrier) {
        // The sender lives as long as the gate.
        let _ = self.watch().wait_for(|snapshot| snapshot.version >= barrier.version).await;
        self.until(|| self.blockers(barrier).is_empty()).await;
    }

    /// Resolves once no ticket is left.
    pub async fn emptied(&self) {
        self.until(|| self.is_empty()).await;
    }

    fn is_empty(&self) -> bool {
        self.stripes.iter().all(|stripe| stripe.lock().running.is_empty())
    }

    async fn until(&self, reached: impl Fn() -> bool) {
        let _waiting = Waiting::new(&self.barriers_waiting);
        loop {
            let changed = self.ticket_changed.notified();
            if reached() {
                return;
            }
            changed.await;
        }
    }

    /// The tickets that hold up `barrier`.
    pub fn blockers(&self, barrier: &Barrier) -> Vec<Slot> {
        let blocks = |running: &Running| {
            let counts = match barrier.waits_for {
                WaitsFor::Nothing => false,
                WaitsFor::Writes => running.access == Access::Write,
                WaitsFor::Requests => running.access == Access::Write || !running.resting,
                WaitsFor::Queries => {
                    running.access == Access::Write
                        || !matches!(running.touches.as_deref(), Some([Touch::Database(_)]))
                }
                WaitsFor::Everything => true,
            };
            let in_scope = |touches: &Vec<Touch>| touch::any_within(touches, &barrier.scopes);
            counts && running.version < barrier.version && running.touches.as_ref().is_none_or(in_scope)
        };
        let mut slots = Vec::new();
        for (stripe, tickets) in self.stripes.iter().enumerate() {
            let tickets = tickets.lock();
            slots.extend(
                tickets.running.iter().filter(|(_, r)| blocks(r)).map(|(key, _)| Slot { stripe, key }),
            );
        }
        slots
    }

    fn wake_barriers(&self) {
        if self.barriers_waiting.load(Ordering::SeqCst) > 0 {
            self.ticket_changed.notify_waiters();
        }
    }
}

struct Waiting<'a>(&'a AtomicUsize);

impl<'a> Waiting<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::SeqCst);
        Waiting(count)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}
