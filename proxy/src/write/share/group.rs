//! The single writes that have left together: their claims, and their command.

use std::sync::Arc;

use shardgate_backend::records::claims::{self, Claim, Via};
use shardgate_backend::{Pin, SendError, Tenure};
use shardgate_protocol::{Command, Document, Result, doc};

use super::singles::{Share, Single, no_answer};
use super::{Key, Queues, bulk, counts};
use crate::request::translate;
use crate::write::batch;
use crate::write::outcome::Outcome;
use crate::write::statement::Op;

/// Its writes are known by their places in `singles`.
pub(super) struct Group<'a> {
    singles: &'a [Single],
    tenure: Tenure,
    pin: Pin,
}

impl<'a> Group<'a> {
    pub async fn new(singles: &'a [Single]) -> Result<Group<'a>> {
        let Single { request, ticket, key, .. } = &singles[0];
        let tenure = Tenure::of(request.proxy.shard(ticket.catalog(), &key.shard)?.primary().await?);
        let pin = Arc::new(Vec::from_iter(singles.iter().map(|single| single.ticket.clone())));
        Ok(Group { singles, tenure, pin })
    }

    pub fn key(&self) -> &Key {
        &self.singles[0].key
    }

    pub fn queues(&self) -> &Queues {
        &self.singles[0].request.proxy.writes.shared
    }

    pub fn is_on_replica_set(&self) -> bool {
        self.tenure.server.is_replica_set()
    }

    /// For statements that the shard would not recognise, which therefore go once.
    pub async fn run(&self, shares: &mut [Share]) {
        let Key { shard, op, options, .. } = self.key();
        let places = self.claim(None).await;
        if places.is_empty() {
            return;
        }
        let statements = self.statements(&places);
        let command = match op {
            Op::Insert => batch::command(*op, options.without(&[]), false, statements, None),
            _ => bulk::command(*op, options.doc(), statements),
        };
        let outcomes = match self.send(&command).await {
            Ok(reply) if *op == Op::Insert => split_inserts(&reply, places.len()),
            Ok(reply) if bulk::was_refused(&reply, self.queues(), shard) => return,
            Ok(reply) => bulk::split(&reply, places.len()),
            Err(SendError::NotSent(_)) => return,
            Err(error) => Err(error.into()),
        };
        match outcomes {
            Ok(each) => places.into_iter().zip(each).for_each(|(place, it)| shares[place] = Some(Ok(it))),
            Err(error) => places.into_iter().for_each(|place| shares[place] = Some(Err(error.clone()))),
        }
    }

    /// Returns the places of the writes that may run. Their names count on from `first`.
    pub async fn claim(&self, first: Option<Via>) -> Vec<usize> {
        let Single { request, ticket, key, .. } = &self.singles[0];
        if !key.retryable {
            return (0..self.singles.len()).collect();
        }
        super::prepare(request, ticket, &key.shard);
        let named = |(place, claim): (usize, &Claim)| Claim {
            via: first.map(|first| Via { statement: first.statement + place, ..first }),
            ..claim.clone()
        };
        let bids =
            Vec::from_iter(self.singles.iter().flat_map(|single| &single.claim).enumerate().map(named));
        let standing = claims::claim(&self.tenure.server, &bids, false).await.unwrap_or_default();
        (0..standing.len()).filter(|&place| standing[place] == bids[place]).collect()
    }

    pub fn statements(&self, places: &[usize]) -> Vec<Document> {
        places.iter().map(|&place| self.singles[place].statement.clone()).collect()
    }

    pub async fn send(&self, command: &Command) -> Result<Document, SendError> {
        let Key { shard, login, .. } = self.key();
        let reply = self.tenure.send(login, command, Some(&self.pin)).await?;
        let time = doc! { "operationTime" => reply.get("operationTime") };
        for single in self.singles {
            single.request.note_reached(shard);
            single.request.note_time(time.doc());
        }
        Ok(translate(reply, shard))
    }
}

/// Fails if the batch stopped before its end.
fn split_inserts(reply: &Document, count: usize) -> Result<Vec<Outcome>> {
    let all = Outcome::read(Op::Insert, reply, |place| (place < count).then_some(place))?;
    let each: Option<_> = counts::split(Op::Insert, &all, count, &[]).into_iter().collect();
    each.ok_or_else(|| all.errors.into_iter().next_back().map_or_else(no_answer, |(_, error)| error))
}
