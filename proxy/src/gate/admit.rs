//! Letting a request through: plan it, and if it meets a hold, wait and plan it again.

use std::sync::Arc;
use std::time::Duration;

use shardgate_backend::records::decision::{self, Verdict};
use shardgate_config_store::catalog::{Catalog, Decision, Hold, ShardName};
use shardgate_protocol::{Code, Doc, Error, Namespace, Result, is_system_db};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;

use super::{Access, Ticket, Touch, touch};
use crate::target::{self, Route};
use crate::{Proxy, Request, databases};

const ASK_AGAIN: Duration = Duration::from_millis(500);
/// How long a request waits for a hold that only the migrator can end.
const HOLD_LIMIT: Duration = Duration::from_secs(120);

impl Request {
    /// Plans the request by one snapshot. `plan` must be pure, since it may run several times, and
    /// must return everything that the request may touch.
    ///
    /// On return, nothing that it touches is held, and for a write each database has a shard.
    /// Drop any earlier ticket before asking for another: the hold that this waits for may be waiting for it.
    pub async fn admit<P>(
        &self,
        access: Access,
        plan: impl Fn(&Arc<Catalog>) -> Result<(P, Vec<Touch>)>,
    ) -> Result<(Ticket, P)> {
        let (proxy, hint) = (&self.proxy, self.client.id as usize);
        let mut looked_for = Vec::new();
        let mut held_since = None;
        loop {
            let kept = self.transaction.as_ref().and_then(|transaction| transaction.snapshot());
            let ticket = proxy.gate.enter(hint, access, kept.clone());
            let catalog = ticket.catalog().clone();
            let (planned, touches) = plan(&catalog)?;
            if access == Access::Write {
                touches.iter().filter_map(Touch::namespace).try_for_each(databases::check_writable)?;
            }

            let unplaced = |db: &&str| !catalog.databases.contains_key(*db) && !is_system_db(db);
            let wanted = |db: &&str| access == Access::Write || !looked_for.iter().any(|seen| seen == db);
            if let Some(db) = touches.iter().map(Touch::db).filter(unplaced).find(wanted) {
                drop(ticket);
                // The boxes keep the rare paths out of every request's future.
                if access == Access::Write {
                    Box::pin(crate::auth::require_to_create(self, db)).await?;
                }
                Box::pin(databases::place(proxy, db, access)).await?;
                looked_for.push(db.to_owned());
                if let Some(transaction) = &self.transaction {
                    transaction.adopt_database(&proxy.gate.catalog(), db);
                }
                continue;
            }
            if let Some(hold) = held(&catalog, &touches).filter(|_| kept.is_none()) {
                drop(ticket);
                let since = *held_since.get_or_insert_with(Instant::now);
                Box::pin(self.within(outwait(proxy, hold, since))).await?;
                continue;
            }
            match &self.transaction {
                Some(transaction) => transaction.admit(&ticket, &touches, || {
                    let whole = proxy.gate.enter(hint, Access::Write, None);
                    whole.note_nothing();
                    whole
                })?,
                None => self.check_read_concern(&catalog, &touches)?,
            }
            if let Some(since) = held_since {
                proxy.metrics.held_seconds.observe(since.elapsed().as_secs_f64());
            }
            if let (Some(session), Some(_), None) = (&self.session, self.txn_number, &self.transaction) {
                ticket.note_session(session.id);
            }
            ticket.narrow(touches);
            return Ok((ticket, planned));
        }
    }

    /// Admits a command that touches no documents.
    pub async fn admit_nothing(&self) -> Result<Ticket> {
        Ok(self.admit(Access::Read, |_| Ok(((), Vec::new()))).await?.0)
    }

    /// Admits a read of the documents that match `filter` in one collection.
    pub async fn route(
        &self,
        namespace: &Namespace,
        filter: Doc<'_>,
        collation: Option<Doc<'_>>,
    ) -> Result<(Ticket, Route)> {
        let plan = |catalog: &Arc<Catalog>| {
            target::route(catalog, namespace, filter, collation).map(|(route, touch)| (route, vec![touch]))
        };
        self.admit(Access::Read, plan).await
    }

    /// Admits a read about the request's database as a whole, and returns its primary.
    pub async fn route_database(&self) -> Result<(Ticket, ShardName)> {
        let plan = |catalog: &Arc<Catalog>| {
            Ok((target::primary(catalog, &self.db)?.clone(), vec![Touch::Database(self.db.clone())]))
        };
        self.admit(Access::Read, plan).await
    }

    fn check_read_concern(&self, catalog: &Catalog, touches: &[Touch]) -> Result<()> {
        let level = self.read_concern().and_then(|concern| concern.get_str("level"));
        let mut namespaces = touches.iter().filter_map(Touch::namespace);
        if level == Some("snapshot")
            && namespaces.any(|namespace| catalog.collections.contains_key(namespace))
        {
            // The shards' clocks are unrelated, and a past snapshot knows nothing of moves since.
            return Err(Error::unsupported(
                "read concern 'snapshot' on a sharded collection outside a transaction",
            ));
        }
        Ok(())
    }
}

impl Proxy {
    /// A ticket for work of Shardgate's own, by the present snapshot.
    ///
    /// It is done `within` a request, and passes the holds that are waiting for that request: they
    /// can't end before it does, so nothing has moved yet.
    pub async fn admit_own(&self, within: &Ticket, access: Access, touch: Touch) -> Result<Ticket> {
        let (touches, mut held_since) = (vec![touch], None);
        loop {
            let ticket = self.gate.enter(rand::random::<u8>().into(), access, None);
            let catalog = ticket.catalog().clone();
            let stands =
                |hold: &&Arc<Hold>| touch::any_within(&touches, &hold.scopes) && !within.delays(hold);
            let Some(hold) = catalog.holds.values().find(stands) else {
                ticket.narrow(touches);
                return Ok(ticket);
            };
            drop(ticket);
            Box::pin(outwait(self, hold, *held_since.get_or_insert_with(Instant::now))).await?;
        }
    }
}

/// A hold that keeps back a request with these touches.
pub(crate) fn held<'a>(catalog: &'a Catalog, touches: &[Touch]) -> Option<&'a Arc<Hold>> {
    catalog.holds.values().find(|hold| touch::any_within(touches, &hold.scopes))
}

/// Waits until `hold` is gone from the proxy's snapshot.
async fn outwait(proxy: &Proxy, hold: &Hold, since: Instant) -> Result<()> {
    let mut snapshots = proxy.gate.watch();
    let ended =
        async { drop(snapshots.wait_for(|snapshot| !snapshot.holds.contains_key(&hold.attempt)).await) };
    let decided = async {
        sleep(Duration::from_millis(hold.patience_ms)).await;
        // One request asks for all that wait.
        let _turn = proxy.gate.deciding(hold.attempt).lock_owned().await;
        while let Err(error) = decide(proxy, hold).await {
            warn!(attempt = %hold.attempt, code = error.code.0, "cannot reach a hold's decision record");
            sleep(ASK_AGAIN).await;
        }
        std::future::pending::<()>().await;
    };
    tokio::select! {
        () = ended => Ok(()),
        () = decided => Ok(()),
        () = sleep_until(since + HOLD_LIMIT) => {
            let message = "the collection is being moved or changed, and that has stalled; see `shardgate status`";
            Err(Error::new(Code::LOCK_TIMEOUT, message))
        }
    }
}

async fn decide(proxy: &Proxy, hold: &Hold) -> Result<()> {
    let Some(arbiter) = &hold.arbiter else { return Ok(()) };
    let shard = proxy.unvetted_shard(&proxy.gate.catalog(), arbiter)?;
    let committed = decision::decide(&shard, hold.attempt, Verdict::Abort, Default::default()).await?.verdict
        == Verdict::Commit;
    proxy.gate.obey(hold.attempt, if committed { Decision::Commit } else { Decision::Abort });
    Ok(())
}
