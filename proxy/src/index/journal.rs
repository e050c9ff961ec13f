//! What one transaction has done to documents' terms, which nobody outside it can see yet.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use shardgate_protocol::index::{Holder, Term};
use shardgate_protocol::{Id, Key};

use super::lease::Lease;

/// By index.
pub(super) type HeldTerms = Vec<(Id, Term)>;

/// Its lease, and so every claim of the transaction, lasts until the transaction has ended on the shards.
pub(crate) struct Journal {
    pub(super) lease: Arc<Lease>,
    /// By collection and `_id`.
    written: Mutex<HashMap<(Id, Key), HashMap<Holder, HeldTerms>>>,
}

impl Journal {
    pub(super) fn new(lease: Arc<Lease>) -> Journal {
        Journal { lease, written: Mutex::default() }
    }

    /// A write that fails aborts the transaction, so it may be recorded before it is sent.
    pub(super) fn record(&self, collection: Id, document: &Holder, terms: HeldTerms) {
        let mut written = self.written.lock();
        written.entry((collection, document.id.clone())).or_default().insert(document.clone(), terms);
    }

    /// Whether the document holds the term, if the transaction has written it.
    pub(super) fn holds(&self, collection: Id, holder: &Holder, term: (Id, Term)) -> Option<bool> {
        let written = self.written.lock();
        let named = written.get(&(collection, holder.id.clone()))?.iter().filter(|(it, _)| holder.names(it));
        named.map(|(_, terms)| terms.contains(&term)).max()
    }
}
