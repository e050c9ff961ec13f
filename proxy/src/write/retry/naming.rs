//! Under which name a replica set is sent a write that [may share a command](super::share::suits).
//!
//! Its sends must agree on one, or the set would not recognise the second. So the first to claim it
//! decides: its own name, or a statement's of a shared command. A session that has nobody to share with
//! reserves its next numbers for their own names, and those need no claim.

use shardgate_backend::records::claims::{self, Claim, Via};
use shardgate_backend::{Reign, Tenure};
use shardgate_config_store::catalog::{Feature, ShardName};
use shardgate_protocol::Result;

use super::{Reservation, Retry};
use crate::Request;
use crate::gate::Ticket;

/// What a write that goes alone knows of its session's prospects.
#[derive(Clone, Copy)]
pub(in crate::write) enum Company {
    None,
    Crowd,
    /// It left with a crowd in vain, perhaps for a reservation that this proxy doesn't know of.
    Refused,
}

/// What a write goes by for the rest of a tenure.
#[derive(Default)]
pub(in crate::write) struct Name {
    /// Absent if that is its own name.
    pub via: Option<Via>,
    /// The claim of another send, which chose it.
    pub rival: Option<Claim>,
}

impl Retry {
    pub fn holds_claim(&self) -> bool {
        !self.state.lock().held.is_empty()
    }

    pub fn is_reserved(&self, request: &Request, reign: Reign) -> bool {
        request.proxy.writes.sessions.is_reserved(&self.session, reign, self.txn)
    }

    pub async fn name(
        &self,
        request: &Request,
        ticket: &Ticket,
        shard: &ShardName,
        tenure: &Tenure,
        company: Company,
    ) -> Result<Name> {
        if let Some(held) =
            self.state.lock().held.iter().find(|it| it.shard == *shard && it.reign == tenure.reign)
        {
            return Ok(Name { via: held.via, rival: None });
        }
        match self.is_reserved(request, tenure.reign) {
            true => Ok(Name::default()),
            false => Box::pin(self.claim_name(request, ticket, shard, tenure, company)).await,
        }
    }

    async fn claim_name(
        &self,
        request: &Request,
        ticket: &Ticket,
        shard: &ShardName,
        tenure: &Tenure,
        company: Company,
    ) -> Result<Name> {
        let sessions = &request.proxy.writes.sessions;
        let reservation = match company {
            _ if !ticket.catalog().marks.allow(Feature::Reservations) => None,
            Company::None => Some(sessions.next_reservation(&self.session, tenure.reign, self.txn)),
            Company::Crowd => None,
            Company::Refused => (claims::find(&tenure.server, &self.session).await?)
                .and_then(|standing| standing.until.filter(|until| *until > self.txn))
                .map(|until| Reservation::of(tenure.reign, self.txn..=until)),
        };
        self.list(request);
        let bid = Claim { until: reservation.as_ref().map(Reservation::until), ..self.bid(request) };
        let standing = self.claim(request, ticket, shard, &tenure.server, bid.clone(), false).await?;
        if let Some(reservation) = reservation.filter(|_| standing == bid) {
            sessions.reserve(&self.session, reservation);
        }
        Ok(Name { via: standing.via, rival: (standing.token != self.token).then_some(standing) })
    }

    /// Whether `shard` has taken an earlier number of the session since updates could be shared. Until
    /// then, a proxy of an earlier release may have run this one, and left no claim.
    pub fn is_introduced(&self, request: &Request, shard: &ShardName) -> bool {
        request.proxy.writes.sessions.is_introduced(&self.session, shard, self.txn)
    }

    /// For a write that `shard` has taken under its own name, by a catalog that allows shared updates.
    pub fn introduce(&self, request: &Request, shard: &ShardName) {
        request.proxy.writes.sessions.introduce(&self.session, shard, self.txn);
    }
}
