//! Gets one part of a batch to one shard, so that each of its statements runs there at most once.

use std::time::Instant;

use shardgate_backend::records::claims::Via;
use shardgate_backend::{ReadPreference, Server, Shard};
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Code, Document, Error, Result};

use super::Write;
use super::batch::Part;
use super::outcome::Outcome;
use super::retry::{self, Retry};
use super::share::{self, Shared};
use crate::gate::Ticket;

/// How often a part goes again to a replica set, which knows the statements that it has run.
const RESENDS: usize = 3;

impl Write<'_> {
    pub(super) async fn deliver(self, ticket: &Ticket, shard: &ShardName, part: &Part) -> Result<Outcome> {
        if let Some(retry) = self.retry
            && let Some(origins) = retry.origins(self.request, ticket, shard).await?
        {
            let (mut outcome, rest) = Box::pin(retry::recall(self, retry, ticket, &origins, part)).await?;
            if !rest.is_empty() {
                outcome.add(Box::pin(self.deliver_here(ticket, shard, &rest)).await?);
            }
            return Ok(outcome);
        }
        self.deliver_here(ticket, shard, part).await
    }

    async fn deliver_here(self, ticket: &Ticket, shard: &ShardName, part: &Part) -> Result<Outcome> {
        if let Some(retry) = self.retry {
            let backend = self.request.proxy.shard(ticket.catalog(), shard)?;
            let primary = backend.primary().await?;
            if primary.is_replica_set() {
                return self.deliver_to_set(retry, ticket, shard, &backend, &primary, part).await;
            }
        }
        // The flight holds back the writes that arrive meanwhile, so that they can leave together.
        let _flight = match share::offer(self, ticket, shard, part).await {
            Shared::Done(outcome) => return outcome,
            Shared::Alone(flight) => flight,
        };
        if let Some(retry) = self.retry {
            retry.claim_for_itself(self.request, ticket, shard, false).await?;
            retry.note_sent();
        }
        self.transmit(ticket, shard, part, None).await
    }

    /// A replica set knows the statements that it has run, so they can go again after an election.
    async fn deliver_to_set(
        self,
        retry: &Retry,
        ticket: &Ticket,
        shard: &ShardName,
        backend: &Shard,
        primary: &Server,
        part: &Part,
    ) -> Result<Outcome> {
        let crowds = &self.request.proxy.writes.shared.crowds;
        let presence = share::suits(self).then(|| crowds.join(shard, Instant::now()));
        let is_crowded = presence.as_ref().is_some_and(|presence| presence.is_crowded);
        let mut _flight = None;
        if is_crowded && !retry.is_reserved(self.request, primary) {
            match share::offer(self, ticket, shard, part).await {
                Shared::Done(outcome) => return outcome,
                Shared::Alone(flight) => _flight = flight,
            }
        }
        retry.note_sent();
        let mut resends = 0..RESENDS;
        loop {
            let result = if presence.is_some() {
                self.transmit_by_name(retry, ticket, shard, backend, part, !is_crowded).await
            } else {
                self.transmit(ticket, shard, part, Some(retry.txn)).await
            };
            let interrupted =
                result.as_ref().map_or_else(|error| error.code.is_retryable(), Outcome::was_interrupted);
            if !interrupted || resends.next().is_none() {
                return result;
            }
        }
    }

    /// Another send of an insert that may be shared may have been, and only its claim tells under what name.
    async fn transmit_by_name(
        self,
        retry: &Retry,
        ticket: &Ticket,
        shard: &ShardName,
        backend: &Shard,
        part: &Part,
        alone: bool,
    ) -> Result<Outcome> {
        let server = backend.primary().await?;
        let term = server.description().election_id;
        let outcome = match retry.shared_name(self.request, ticket, shard, &server, alone).await? {
            None => self.transmit(ticket, shard, part, Some(retry.txn)).await?,
            Some(via) => Box::pin(self.replay(via, ticket, shard, part)).await?,
        };
        let primary = backend.selected(&ReadPreference::PRIMARY);
        if primary.is_none_or(|primary| primary.description().election_id != term) {
            // The write may have outlived its claim.
            return Err(Error::new(Code::HOST_UNREACHABLE, format!("shard {shard} changed its primary")));
        }
        Ok(outcome)
    }

    async fn replay(self, via: Via, ticket: &Ticket, shard: &ShardName, part: &Part) -> Result<Outcome> {
        let statements = part.iter().map(|(_, statement)| statement.clone()).collect();
        let reply =
            retry::send_as(self, Some(via), ticket, shard, self.batch.options.without(&[]), statements, part)
                .await?;
        self.read(&reply, part)
    }

    /// The one place where a client's own statements go to a shard, shared commands aside.
    async fn transmit(
        self,
        ticket: &Ticket,
        shard: &ShardName,
        part: &Part,
        txn: Option<i64>,
    ) -> Result<Outcome> {
        let reply = self.request.send(ticket, shard, self.batch.command(part, txn)).await?;
        self.read(&reply, part)
    }

    pub(super) fn read(self, reply: &Document, part: &Part) -> Result<Outcome> {
        Outcome::read(self.batch.op, reply, |place| part.get(place).map(|(index, _)| *index))
    }
}
