//! Delivers a retryable write that [may share a command](share::suits) to a replica set: with others, or
//! alone under the name that its claim gives it.

use std::time::{Duration, Instant};

use shardgate_backend::records::claims::Via;
use shardgate_backend::{Shard, Tenure};
use shardgate_config_store::catalog::{Feature, ShardName};
use shardgate_protocol::{Doc, Result, doc};
use tokio::time::{sleep, timeout};

use super::Write;
use super::batch::{self, Part};
use super::deliver::resending;
use super::outcome::Outcome;
use super::retry::{self, Company, Retry};
use super::share::{self, Late, Shared};
use super::statement::Op;
use crate::gate::Ticket;

/// A statement that waits for a transaction keeps its session from all others. So under a shared one it
/// takes turns, of this many milliseconds. The last doubles each time round, in case it needs that long.
const TURNS: [usize; 6] = [50, 50, 100, 200, 400, 1600];
/// The other send may be waiting for this one's ticket or index claims.
const RIVAL_ENDS_WITHIN: Duration = Duration::from_secs(5);
const BETWEEN_TURNS: Duration = Duration::from_millis(20);

impl Write<'_> {
    /// This send may be shared only if it has a `key`.
    pub(super) async fn deliver_by_name(
        self,
        retry: &Retry,
        ticket: &Ticket,
        shard: &ShardName,
        backend: &Shard,
        part: &Part,
        key: Option<share::Key>,
    ) -> Result<Outcome> {
        let (request, is_insert) = (self.request, self.batch.op == Op::Insert);
        let is_allowed = is_insert || ticket.catalog().marks.allow(Feature::SharedUpdates);
        let is_new = !is_insert && is_allowed && !retry.is_introduced(request, shard);
        let key = key.filter(|_| is_allowed && !retry.holds_claim());
        let presence = key.as_ref().map(|key| request.proxy.writes.shared.crowds.join(key, Instant::now()));
        let is_crowded = presence.as_ref().is_some_and(|presence| presence.is_crowded);
        let (mut company, mut _flight) = (if is_crowded { Company::Crowd } else { Company::None }, None);
        if is_crowded && !is_new && !retry.is_reserved(request, backend.primary().await?.reign()) {
            match share::offer(self, ticket, key, part).await {
                Shared::Done(outcome) => return outcome,
                Shared::Alone(None) => company = Company::Refused,
                Shared::Alone(flight) => _flight = flight,
            }
        }
        retry.note_sent();
        resending(|| async move {
            let tenure = Tenure::of(backend.primary().await?);
            let name = retry.name(request, ticket, shard, &tenure, company).await?;
            let send = async || match name.via {
                Some(via) => Box::pin(self.send_in_turns(via, &tenure, ticket, shard, part)).await,
                None => {
                    let command = self.batch.command(part, Some(retry.txn));
                    self.read(&request.write_during(&tenure, ticket, shard, command, Doc::EMPTY).await?, part)
                }
            };
            let mut outcome = send().await?;
            // A shard has no record of a statement that changed nothing, so another send could yet run it.
            let changed = if self.batch.op == Op::Update { outcome.modified } else { outcome.n };
            if let Some(rival) = name.rival.as_ref().filter(|_| changed == 0 && !outcome.was_interrupted()) {
                let ended = Box::pin(timeout(RIVAL_ENDS_WITHIN, retry::outlast(request, rival))).await;
                ended.map_err(|_| retry::outcome_unknown())??;
                outcome = Box::pin(send()).await?;
            }
            if is_new && name.via.is_none() {
                retry.introduce(request, shard);
            }
            Ok(outcome)
        })
        .await
    }

    fn turn(self, number: usize) -> usize {
        let (round, place) = (number / TURNS.len(), number % TURNS.len());
        let turn = TURNS[place] << if place == TURNS.len() - 1 { round.min(10) } else { 0 };
        let left = self.request.deadline.map(|at| at.duration_since(tokio::time::Instant::now()).as_millis());
        left.map_or(turn, |left| turn.min(left as usize + 1))
    }

    async fn send_in_turns(
        self,
        via: Via,
        tenure: &Tenure,
        ticket: &Ticket,
        shard: &ShardName,
        part: &Part,
    ) -> Result<Outcome> {
        let (options, numbers) = (self.batch.options.without(&[]), (via.txn, vec![via.statement]));
        let command = batch::command(self.batch.op, options, true, vec![part[0].1.clone()], Some(numbers));
        let mut turns = (0..).map(|turn| self.turn(turn));
        let mut limit = turns.next();
        loop {
            let own = doc! { "lsid" => doc! { "id" => via.session }, "maxTimeMS" => limit };
            let reply = self.request.write_during(tenure, ticket, shard, command.clone(), own.doc()).await?;
            match Late::of(&reply).filter(|_| limit.is_some()) {
                Some(Late::Statement) => {
                    sleep(BETWEEN_TURNS).await;
                    limit = turns.next();
                }
                Some(Late::Concern) => limit = None,
                None => return self.read(&retry::unless_forgotten(reply, Some(via))?, part),
            }
        }
    }
}
