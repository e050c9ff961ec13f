//! Gets one part of a batch to one shard, so that each of its statements runs there at most once.

use shardgate_backend::SendError;
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Code, Doc, Document, Result};

use super::Write;
use super::batch::Part;
use super::outcome::Outcome;
use super::retry::{self, Retry};
use super::share::{self, Shared};
use crate::gate::Ticket;

/// How often a part goes again where that can't make it run twice.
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
        let backend = self.request.proxy.shard(ticket.catalog(), shard)?;
        let key = share::Key::of(self, shard, &backend, part);
        if let Some(retry) = self.retry
            && backend.primary().await?.is_replica_set()
        {
            return match share::suits(self) {
                true => self.deliver_by_name(retry, ticket, shard, &backend, part, key).await,
                false => resending(|| self.transmit(ticket, shard, part, Some(retry.txn))).await,
            };
        }
        // The flight holds back the writes that arrive meanwhile, so that they can leave together.
        let _flight = match share::offer(self, ticket, key, part).await {
            Shared::Done(outcome) => return outcome,
            Shared::Alone(flight) => flight,
        };
        match self.retry {
            Some(retry) => self.transmit_claimed(retry, ticket, shard, part).await,
            None => self.transmit(ticket, shard, part, None).await,
        }
    }

    /// On a standalone, only the send that holds the claim may run. A restart may have undone that.
    async fn transmit_claimed(
        self,
        retry: &Retry,
        ticket: &Ticket,
        shard: &ShardName,
        part: &Part,
    ) -> Result<Outcome> {
        let mut resends = 0..RESENDS;
        loop {
            let tenure = retry.claim_for_itself(self.request, ticket, shard, false).await?;
            retry.note_sent();
            match self
                .request
                .write_during(&tenure, ticket, shard, self.batch.command(part, None), Doc::EMPTY)
                .await
            {
                Err(SendError::NotSent(error))
                    if error.code == Code::HOST_UNREACHABLE && resends.next().is_some() => {}
                reply => return self.read(&reply?, part),
            }
        }
    }

    /// For statements that rest on no claim there.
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

/// A replica set knows the statements that it has run, so they can go again after an election.
pub(super) async fn resending<F: Future<Output = Result<Outcome>>>(send: impl Fn() -> F) -> Result<Outcome> {
    let mut resends = 0..RESENDS;
    loop {
        let result = send().await;
        let interrupted =
            result.as_ref().map_or_else(|error| error.code.is_retryable(), Outcome::was_interrupted);
        if !interrupted || resends.next().is_none() {
            return result;
        }
    }
}
