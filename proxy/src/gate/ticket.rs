//! A request's claim on the snapshot that it planned by.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use shardgate_backend::Pin;
use shardgate_config_store::catalog::{Catalog, Hold, Move, Version};
use shardgate_protocol::{Id, KeySet, Namespace};

use super::{Access, Gate, Note, Running, STRIPES, Touch};

/// Barriers wait until the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Ticket(Arc<Claim>);

/// Names a live ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slot {
    pub(super) stripe: usize,
    pub(super) key: usize,
}

struct Claim {
    gate: Arc<Gate>,
    catalog: Arc<Catalog>,
    access: Access,
    slot: Slot,
    /// By move. `None` until the write describes itself.
    notes: Mutex<Option<Vec<(Id, Note)>>>,
    /// That of a retryable write.
    session: OnceLock<Id>,
    kept: Mutex<Vec<Pin>>,
}

impl Gate {
    /// A ticket for the current snapshot or, in a transaction, for the one that it keeps.
    /// It counts for everything until it is narrowed.
    pub(super) fn enter(self: &Arc<Self>, hint: usize, access: Access, kept: Option<Arc<Catalog>>) -> Ticket {
        let stripe = hint % STRIPES;
        let mut tickets = self.stripes[stripe].lock();
        let key = {
            let running =
                Running { version: tickets.snapshot.version, access, touches: None, resting: false };
            tickets.running.insert(running)
        };
        let catalog = kept.unwrap_or_else(|| tickets.snapshot.clone());
        Ticket(Arc::new(Claim {
            gate: self.clone(),
            catalog,
            access,
            slot: Slot { stripe, key },
            notes: None.into(),
            session: OnceLock::new(),
            kept: Mutex::default(),
        }))
    }
}

impl Ticket {
    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.0.catalog
    }

    pub fn access(&self) -> Access {
        self.0.access
    }

    pub fn slot(&self) -> Slot {
        self.0.slot
    }

    /// The last version that moved any data that the ticket touches, or 0.
    pub fn placed_at(&self) -> Version {
        let Claim { gate, slot, catalog, .. } = &*self.0;
        let tickets = gate.stripes[slot.stripe].lock();
        let placed = |touch: &Touch| match touch
            .namespace()
            .and_then(|namespace| catalog.collections.get(namespace))
        {
            Some(collection) => collection.placed_at,
            // It may have come with its database.
            None => catalog
                .databases
                .get(touch.db())
                .map_or(0, |db| catalog.shard(&db.primary).map_or(0, |s| s.received_at)),
        };
        tickets.running[slot.key].touches.iter().flatten().map(placed).max().unwrap_or(0)
    }

    /// Keeps the ticket alive for a request whose connection broke.
    pub fn pin(&self) -> Pin {
        self.0.clone()
    }

    /// Keeps `pin` until the request has ended on the shards.
    pub fn keep(&self, pin: Pin) {
        self.0.kept.lock().push(pin);
    }

    /// Whether `hold` came after this ticket, and concerns it.
    pub(super) fn delays(&self, hold: &Hold) -> bool {
        let Claim { gate, slot, catalog, .. } = &*self.0;
        let tickets = gate.stripes[slot.stripe].lock();
        let mut touches = tickets.running[slot.key].touches.iter().flatten();
        !catalog.holds.contains_key(&hold.attempt) && touches.any(|touch| touch.is_within(&hold.scopes))
    }

    /// Whether any write to this collection needs a [note](Ticket::note).
    pub fn is_moving(&self, namespace: &Namespace) -> bool {
        self.0.moves(namespace, &KeySet::all()).next().is_some()
    }

    /// Describes a write to `keys`, before it is sent. The migrator hears of it once the ticket is dropped.
    ///
    /// A write ticket that is never given a note counts as having written anything that it touches.
    /// One that is given any must be given all.
    pub fn note(&self, namespace: &Namespace, keys: &KeySet, note: Note) {
        let reached = self.0.moves(namespace, keys).map(|plan| (plan.id, note.clone()));
        self.0.notes.lock().get_or_insert_default().extend(reached);
    }

    /// Says that the ticket has written nothing but what its notes describe.
    pub fn note_nothing(&self) {
        self.0.notes.lock().get_or_insert_default();
    }

    /// Marks the write as one that a driver may send again.
    pub(super) fn note_session(&self, session: Id) {
        self.0.session.get_or_init(|| session);
    }

    /// From now on the ticket counts only for `touches`.
    pub fn narrow(&self, touches: Vec<Touch>) {
        let Claim { gate, slot, .. } = &*self.0;
        gate.stripes[slot.stripe].lock().running[slot.key].touches = Some(touches);
        gate.wake_barriers();
    }

    /// From now on the ticket stands for a cursor.
    pub fn rest(&self) {
        let Claim { gate, slot, .. } = &*self.0;
        gate.stripes[slot.stripe].lock().running[slot.key].resting = true;
        gate.wake_barriers();
    }
}

impl Claim {
    fn moves(&self, namespace: &Namespace, keys: &KeySet) -> impl Iterator<Item = &Move> {
        let moves = self.catalog.collections.get(namespace).map_or(&[][..], |collection| &collection.moves);
        moves.iter().filter(|plan| keys.overlaps(&plan.range))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let notes = self.notes.get_mut().take();
        let mut tickets = self.gate.stripes[self.slot.stripe].lock();
        let running = tickets.running.remove(self.slot.key);
        // Note the write only once it has ended: noted earlier, the migrator could recopy the old
        // value and never look again. Under the lock, so a barrier that misses the ticket finds the note.
        match notes {
            Some(notes) => notes.into_iter().for_each(|(id, note)| self.gate.notes.add(id, note)),
            None if self.access == Access::Write => {
                for touch in running.touches.iter().flatten() {
                    let anything = |plan: &Move| self.gate.notes.add(plan.id, Note::Anything);
                    match touch {
                        Touch::Collection { namespace, keys } => {
                            self.moves(namespace, keys).for_each(anything)
                        }
                        Touch::Database(db) => {
                            let all = self.catalog.collections.values().filter(|it| it.namespace.db() == db);
                            all.flat_map(|collection| &collection.moves).for_each(anything);
                        }
                    }
                }
            }
            None => {}
        }
        if let Some(&session) = self.session.get() {
            // Its claim may be at the home of any key, so every move of the collection hears of it.
            let namespaces = running.touches.iter().flatten().filter_map(Touch::namespace);
            let collections = namespaces.filter_map(|namespace| self.catalog.collections.get(namespace));
            for plan in collections.flat_map(|collection| &collection.moves) {
                self.gate.notes.add(plan.id, Note::Session(session));
            }
        }
        drop(tickets);
        self.gate.wake_barriers();
    }
}
