//! Global indexes: uniqueness and lookups on fields other than the shard key.
//!
//! The invariant: every document that holds a term has an entry. So a write [claims](Guard) its terms
//! first, and a read may [ask the entries](narrow) where to go. Nothing here runs for a collection
//! that has no global index.

mod claim;
mod commands;
mod guard;
mod journal;
mod lease;
mod lookup;
mod store;
mod verdict;
mod wait;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::{IntCounter, IntCounterVec, Opts, Registry};
use shardgate_backend::records::entries::{Claimant, EntryId};
use shardgate_backend::records::leases::Ended;
use shardgate_protocol::Id;

pub(crate) use commands::{COMMANDS, answer, on_one_shard, present};
pub(crate) use guard::{Grant, Guard};
pub(crate) use journal::Journal;
pub(crate) use lease::{Lease, publish, publish_everywhere};
pub(crate) use lookup::{explained, may_narrow, narrow};
pub(crate) use wait::Wait;

use crate::metrics::register;

#[derive(Default)]
pub(crate) struct State {
    leases: Arc<lease::Leases>,
    /// What other members' writes are known to have ended.
    ended: Mutex<HashMap<Id, Ended>>,
    /// The same, of writes that their member was asked about.
    answered: Mutex<HashSet<Claimant>>,
    /// The entries that writes have had to wait for.
    contested: Mutex<HashSet<EntryId>>,
}

pub(crate) struct Metrics {
    claims: IntCounter,
    duplicates: IntCounter,
    waits: IntCounter,
    narrowed: IntCounter,
    broadcast: IntCounter,
}

impl Metrics {
    pub fn new(registry: &Registry) -> Metrics {
        let counter = |name, help| register(registry, IntCounter::new(name, help));
        let lookups =
            Opts::new("shardgate_index_lookups_total", "Requests that asked a global index for shards.");
        let lookups = register(registry, IntCounterVec::new(lookups, &["outcome"]));
        Metrics {
            claims: counter("shardgate_index_claims_total", "Terms that writes have claimed."),
            duplicates: counter("shardgate_index_duplicates_total", "Documents that a global index refused."),
            waits: counter("shardgate_index_waits_total", "Pauses of writes for another one's claim."),
            narrowed: lookups.with_label_values(&["narrowed"]),
            broadcast: lookups.with_label_values(&["broadcast"]),
        }
    }
}
