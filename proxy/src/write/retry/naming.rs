//! Under which name a replica set is sent a write that [may share a command](super::share::suits).
//!
//! Its sends must agree on one, or the set would not recognise the second. So the first to claim it
//! decides: its own name, or a statement's of a shared command. A session that has nobody to share with
//! reserves its next numbers for their own names, and those need no claim.

use shardgate_backend::records::claims::{Claim, Via};
use shardgate_backend::{Reign, Tenure};
use shardgate_config_store::catalog::{Feature, ShardName};
use shardgate_protocol::Result;

use super::{Reservation, Retry};
use crate::Request;
use crate::gate::Ticket;

impl Retry {
    /// Whether a bid for a shared name would come too late.
    pub fn is_named(&self, request: &Request, reign: Reign) -> bool {
        !self.state.lock().held.is_empty() || self.is_reserved(request, reign)
    }

    fn is_reserved(&self, request: &Request, reign: Reign) -> bool {
        request.proxy.writes.sessions.is_reserved(&self.session, reign, self.txn)
    }

    /// The name that the write has for the rest of `tenure`, unless that is its own. `alone` says that the
    /// session's next writes are unlikely to find company.
    pub async fn shared_name(
        &self,
        request: &Request,
        ticket: &Ticket,
        shard: &ShardName,
        tenure: &Tenure,
        alone: bool,
    ) -> Result<Option<Via>> {
        if let Some(held) =
            self.state.lock().held.iter().find(|it| it.shard == *shard && it.reign == tenure.reign)
        {
            return Ok(held.via);
        }
        if self.is_reserved(request, tenure.reign) {
            return Ok(None);
        }
        let sessions = &request.proxy.writes.sessions;
        let reserves = alone && ticket.catalog().marks.allow(Feature::Reservations);
        let reservation = reserves.then(|| sessions.next_reservation(&self.session, tenure.reign, self.txn));
        let bid = Claim { until: reservation.as_ref().map(Reservation::until), ..self.bid(request) };
        let standing =
            Box::pin(self.claim(request, ticket, shard, &tenure.server, bid.clone(), false)).await?;
        if let Some(reservation) = reservation.filter(|_| standing == bid) {
            sessions.reserve(&self.session, reservation);
        }
        Ok(standing.via)
    }

    /// Whether `shard` has taken an earlier number of the session since updates could be shared. Until
    /// then, a proxy of an earlier release may have run this one, and left no claim.
    pub fn is_introduced(&self, request: &Request, shard: &ShardName) -> bool {
        request.proxy.writes.sessions.is_introduced(&self.session, shard, self.txn)
    }

    /// For a write that `shard` has taken under its own name.
    pub fn introduce(&self, request: &Request, ticket: &Ticket, shard: &ShardName) {
        if ticket.catalog().marks.allow(Feature::SharedUpdates) {
            request.proxy.writes.sessions.introduce(&self.session, shard, self.txn);
        }
    }
}
