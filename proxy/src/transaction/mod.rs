//! Transactions that may read from any shards and write to one.
//!
//! Each shard that a transaction reaches runs a transaction of its own. Only one of them has written, so
//! its commit is the whole commit, and nothing can be half committed. For barriers a transaction is one
//! write, to the whole of every collection that it has touched, until it has ended on every shard.

mod end;
mod participant;
mod snapshot;
mod statement;

use std::sync::{Arc, Weak};
use std::time::Duration;

use dashmap::{DashMap, Entry};
use parking_lot::Mutex;
use shardgate_backend::Login;
use shardgate_config_store::catalog::{Catalog, ShardName};
use shardgate_protocol::{Code, Document, Error, Result};
use tokio::time::Instant;

pub(crate) use end::{COMMANDS, abort_all, abort_where};
pub(crate) use statement::{join, may_be_resent};

use crate::gate::{Ticket, Touch};
use crate::index::Journal;
use crate::metrics::Limit;
use crate::request::Owner;
use crate::{Proxy, Request};
use participant::Participant;

/// By default a shard has aborted a transaction well before this.
const ABANDONED_AFTER: Duration = Duration::from_secs(70);
/// How long a repeated commit is answered from memory. Later, the shard that wrote is asked.
const REMEMBERED_FOR: Duration = Duration::from_secs(10);

/// Each session's latest transaction.
#[derive(Default)]
pub(crate) struct Transactions(DashMap<Owner, Arc<Transaction>>);

pub(crate) struct Transaction {
    pub owner: Owner,
    /// The connection that began it.
    pub client: u64,
    number: i64,
    login: Login,
    /// The session and API parameters, for a command that no request carries.
    credentials: Document,
    read_concern: Option<Document>,
    /// Held by the one statement, commit or abort that is running.
    turn: Arc<tokio::sync::Mutex<()>>,
    state: Mutex<State>,
}

struct State {
    phase: Phase,
    used: Instant,
    snapshot: Option<Arc<Catalog>>,
    /// What `tickets` cover, each as a whole.
    claimed: Vec<Touch>,
    tickets: Vec<Ticket>,
    participants: Vec<Arc<Participant>>,
    writer: Option<ShardName>,
    /// Writes that were sent and not answered, so that it is unknown where they wrote.
    unanswered: usize,
    had_cursors: bool,
    /// `tickets` keep it.
    journal: Weak<Journal>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Open,
    /// The writer has been asked to commit, and only it knows whether it did.
    Committing,
    Committed,
    Aborted,
    /// It was `Committing`, and the proxy has stopped waiting for its client to try again.
    Unknown,
}

impl Transactions {
    pub fn clear(&self) {
        self.0.clear();
    }

    fn get(&self, owner: &Owner) -> Option<Arc<Transaction>> {
        self.0.get(owner).map(|transaction| transaction.clone())
    }

    fn all(&self) -> Vec<Arc<Transaction>> {
        self.0.iter().map(|transaction| transaction.clone()).collect()
    }
}

impl Transaction {
    fn begin(request: &Request, number: i64) -> Result<Arc<Transaction>> {
        let proxy = &request.proxy;
        let limit = proxy.options.limits.transactions;
        if proxy.metrics.transactions.get() as usize >= limit {
            return Err(proxy.metrics.refuse(Limit::Transactions, limit).with_label(TRANSIENT));
        }
        let level = request.read_concern().and_then(|concern| concern.get_str("level"));
        if !matches!(level, None | Some("local" | "majority" | "snapshot")) {
            let message = "a transaction's read concern must be 'local', 'majority' or 'snapshot'";
            return Err(Error::new(Code::INVALID_OPTIONS, message));
        }
        let transaction = Arc::new(Transaction {
            owner: request.owner(),
            client: request.client.id,
            number,
            login: request.login.clone(),
            credentials: end::credentials(request),
            read_concern: request.read_concern().map(|concern| concern.to_document()),
            turn: Arc::default(),
            state: Mutex::new(State {
                phase: Phase::Open,
                used: request.received,
                snapshot: None,
                claimed: Vec::new(),
                tickets: Vec::new(),
                participants: Vec::new(),
                writer: None,
                unanswered: 0,
                had_cursors: false,
                journal: Weak::new(),
            }),
        });
        let earlier = match proxy.transactions.0.entry(request.owner()) {
            Entry::Occupied(latest) if latest.get().number > number => return Err(too_old(number)),
            Entry::Occupied(latest) if latest.get().number == number => {
                let message = format!("transaction {number} has already been started on this session");
                return Err(Error::new(Code::CONFLICTING_OPERATION_IN_PROGRESS, message));
            }
            Entry::Occupied(mut latest) => Some(latest.insert(transaction.clone())),
            Entry::Vacant(place) => {
                place.insert(transaction.clone());
                None
            }
        };
        proxy.metrics.transactions.inc();
        if let Some(earlier) = earlier {
            earlier.abort_later(proxy);
        }
        Ok(transaction)
    }

    /// Its dealings with global indexes, which last until it has ended on the shards. A statement
    /// must have been admitted.
    pub fn journal(&self, begin: impl FnOnce() -> Journal) -> Arc<Journal> {
        let mut state = self.state.lock();
        state.journal.upgrade().unwrap_or_else(|| {
            let journal = Arc::new(begin());
            state.tickets.iter().for_each(|ticket| ticket.keep(journal.clone()));
            state.journal = Arc::downgrade(&journal);
            journal
        })
    }

    fn phase(&self) -> Phase {
        self.state.lock().phase
    }
}

impl Phase {
    fn has_ended(self) -> bool {
        !matches!(self, Phase::Open | Phase::Committing)
    }
}

/// Aborts the transactions that their clients have left, and forgets those that ended a while ago.
pub(crate) fn expire(proxy: &Arc<Proxy>) {
    for transaction in
        proxy.transactions.all().iter().filter(|transaction| transaction.turn.try_lock().is_ok())
    {
        let (phase, idle) = {
            let state = transaction.state.lock();
            (state.phase, state.used.elapsed())
        };
        match phase {
            Phase::Open if idle > ABANDONED_AFTER => transaction.abort_later(proxy),
            Phase::Committing if idle > REMEMBERED_FOR => transaction.abort_later(proxy),
            _ if phase.has_ended() && idle > REMEMBERED_FOR => {
                proxy
                    .transactions
                    .0
                    .remove_if(&transaction.owner, |_, latest| Arc::ptr_eq(latest, transaction));
            }
            _ => {}
        }
    }
}

/// The label on which drivers run a whole transaction again. It says that this one will never commit.
pub(crate) const TRANSIENT: &str = "TransientTransactionError";

fn no_such_transaction(number: i64) -> Error {
    let message = format!("Transaction with {{ txnNumber: {number} }} has been aborted.");
    Error::new(Code::NO_SUCH_TRANSACTION, message).with_label(TRANSIENT)
}

fn already_committed(number: i64) -> Error {
    Error::new(Code::TRANSACTION_COMMITTED, format!("transaction {number} has been committed"))
}

fn too_old(number: i64) -> Error {
    Error::new(
        Code::TRANSACTION_TOO_OLD,
        format!("a transaction newer than {number} has started on this session"),
    )
}
