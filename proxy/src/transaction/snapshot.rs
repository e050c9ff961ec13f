//! The one catalog snapshot that a transaction plans by.

use std::sync::Arc;

use shardgate_config_store::catalog::{Catalog, Collection, Hold};
use shardgate_protocol::{Code, Error, Result};

use super::{TRANSIENT, Transaction};
use crate::gate::{self, Access, Ticket, Touch};

impl Transaction {
    /// Absent until the first statement has been admitted.
    pub fn snapshot(&self) -> Option<Arc<Catalog>> {
        self.state.lock().snapshot.clone()
    }

    /// Takes in a database that was placed after the transaction began.
    pub fn adopt_database(&self, now: &Catalog, db: &str) {
        if let (Some(snapshot), Some(database)) = (&mut self.state.lock().snapshot, now.databases.get(db)) {
            let snapshot = Arc::make_mut(snapshot);
            snapshot.databases.insert(db.into(), database.clone());
            snapshot
                .shards
                .extend(now.shards.get(&database.primary).map(|shard| (shard.name.clone(), shard.clone())));
        }
    }

    /// Makes barriers wait for the transaction wherever a statement touches. `enter` gives a write ticket
    /// for the proxy's present snapshot.
    pub fn admit(&self, ticket: &Ticket, touches: &[Touch], enter: impl Fn() -> Ticket) -> Result<()> {
        let state = &mut *self.state.lock();
        let kept = state.snapshot.get_or_insert_with(|| ticket.catalog().clone()).clone();
        for touch in touches {
            let whole = touch.namespace().map_or_else(|| touch.clone(), Touch::whole);
            if gate::held(&kept, std::slice::from_ref(touch)).is_some() {
                return Err(moved(touch));
            }
            if !state.claimed.contains(&whole) {
                let claim = enter();
                if !agree(&kept, claim.catalog(), &whole) {
                    return Err(moved(touch));
                }
                claim.narrow(vec![whole.clone()]);
                state.claimed.push(whole);
                state.tickets.push(claim);
            }
        }
        // Its notes must wait until the write can be seen.
        let mut namespaces = touches.iter().filter_map(Touch::namespace);
        if ticket.access() == Access::Write && namespaces.any(|namespace| ticket.is_moving(namespace)) {
            state.tickets.push(ticket.clone());
        }
        Ok(())
    }
}

/// Whether nothing about `whole` has changed from `kept` to `now`, and no new hold is about to change it.
fn agree(kept: &Catalog, now: &Catalog, whole: &Touch) -> bool {
    let placement = |catalog: &Catalog| -> Option<*const Collection> {
        catalog.collections.get(whole.namespace()?).map(Arc::as_ptr)
    };
    let is_new = |hold: &Arc<Hold>| !kept.holds.contains_key(&hold.attempt) && whole.is_within(&hold.scopes);
    placement(kept) == placement(now)
        && kept.databases.get(whole.db()) == now.databases.get(whole.db())
        && whole.namespace().is_none_or(|namespace| kept.views.get(namespace) == now.views.get(namespace))
        && !now.holds.values().any(is_new)
}

fn moved(touch: &Touch) -> Error {
    let what = touch.namespace().map_or(touch.db(), |namespace| namespace.as_str());
    let message = format!("{what} was moved or changed while the transaction ran; run the transaction again");
    Error::new(Code::WRITE_CONFLICT, message).with_label(TRANSIENT)
}
