//! Runs a batch to its end, one planned segment at a time.

use std::sync::Arc;

use futures::future::join_all;
use shardgate_config_store::catalog::Catalog;
use shardgate_protocol::{Code, Error, Result};

use super::by_id::Runs;
use super::collision::{self, Patience};
use super::outcome::Outcome;
use super::plan::{self, Next, Segment, Wave};
use super::retry::Retry;
use super::{Write, effect, stepwise};
use crate::gate::{Access, Ticket};
use crate::index::Wait;

/// An error is about the whole command. Once a statement has run, errors are reported in the outcome.
pub(super) async fn run(write: Write<'_>) -> Result<Outcome> {
    let mut run = Run { write, total: Outcome::default() };
    let mut pending: Vec<usize> = (0..write.batch.statements.len()).collect();
    let mut done = 0;
    let (mut patience, mut runs) = (Patience::default(), Runs::default());
    // Where terms are claimed, a segment may be cut short, and the rest was planned in vain.
    let (mut window, mut claims) = (usize::MAX, Wait::default());
    while done < pending.len() && !run.has_stopped() {
        let (rest, first) = (&pending[done..], pending[done]);
        let planned = &rest[..rest.len().min(window)];
        let plan = |catalog: &Arc<Catalog>| {
            plan::next(catalog, write.batch, planned, write.retry.is_some())
                .map(|(next, touch)| (next, vec![touch]))
        };
        let (ticket, next) = match write.request.admit(Access::Write, plan).await {
            Ok(admitted) => admitted,
            Err(error) => return run.fail(rest.iter().copied(), error).map(|()| run.total),
        };
        ticket.note_nothing();
        let frees_terms =
            matches!(&next, Next::Send(Segment { collection: Some(it), .. }) if write.frees_terms(it));
        let blocked = match next {
            Next::Send(mut segment) if !frees_terms => {
                let guarded =
                    segment.collection.clone().filter(|it| write.inserts_terms(it, &rest[..segment.length]));
                if let Some(collection) = guarded {
                    match Box::pin(write.screen(&ticket, &collection, &mut segment, rest)).await {
                        Ok(Ok(recalled)) => run.total.add(recalled),
                        Ok(Err(other)) => {
                            drop(ticket);
                            if let Err(error) = Box::pin(claims.pause(write.request, other)).await {
                                return run.fail(rest.iter().copied(), error).map(|()| run.total);
                            }
                            window = 1;
                            continue;
                        }
                        Err(error) => return run.fail(rest.iter().copied(), error).map(|()| run.total),
                    }
                    (window, claims) = (2 * segment.length + 8, Wait::default());
                }
                let covered = &rest[..segment.length];
                done += covered.len();
                run.send(ticket, segment, covered).await?
            }
            Next::Send(_) | Next::Stepwise => {
                drop(ticket);
                let Some((ticket, segment)) = Box::pin(runs.next(write, rest)).await else {
                    done += 1;
                    match Box::pin(stepwise::run(write, first)).await {
                        Ok(outcome) => run.total.add(outcome),
                        Err(error) => run.fail([first], error)?,
                    }
                    continue;
                };
                let covered = &rest[..segment.length];
                done += covered.len();
                Box::pin(run.send(ticket, segment, covered)).await?
            }
            Next::Wait => {
                drop(ticket);
                done += 1;
                vec![first]
            }
        };
        if blocked.is_empty() {
            continue;
        }
        match Box::pin(patience.wait(write.request)).await {
            Ok(()) => {
                done -= blocked.len();
                pending[done..done + blocked.len()].copy_from_slice(&blocked);
            }
            Err(error) => run.fail(blocked, error)?,
        }
    }
    Ok(run.total)
}

struct Run<'a> {
    write: Write<'a>,
    total: Outcome,
}

impl Run<'_> {
    fn stops_at_errors(&self) -> bool {
        self.write.batch.ordered || self.write.request.transaction.is_some()
    }

    fn has_stopped(&self) -> bool {
        self.stops_at_errors() && !self.total.errors.is_empty()
    }

    /// Takes an error that a whole command got as these statements' own, unless it can stand for the batch.
    fn fail(&mut self, statements: impl IntoIterator<Item = usize>, error: Error) -> Result<()> {
        let Write { request, retry, .. } = self.write;
        let error = about_a_shard(error);
        if !self.total.began || request.transaction.is_some() || retry.is_some_and(Retry::is_resend) {
            return Err(error);
        }
        let count = if self.stops_at_errors() { 1 } else { usize::MAX };
        self.total.errors.extend(statements.into_iter().take(count).map(|index| (index, error.clone())));
        Ok(())
    }

    /// Returns those of the `covered` statements that must run again, because of a hidden copy.
    async fn send(&mut self, ticket: Ticket, segment: Segment, covered: &[usize]) -> Result<Vec<usize>> {
        let Write { request, batch, retry } = self.write;
        let Segment { waves, refused, notes, collection, bytes, .. } = segment;
        for (keys, note) in notes {
            ticket.note(&batch.namespace, &keys, note);
        }
        if let Some(collection) = &collection {
            request.proxy.writes.count(&batch.namespace, bytes);
            let by_id = || collection.key.fields().iter().any(|field| effect::overlap("_id", &field.path));
            if let Some(retry) = retry.filter(|_| batch.made_ids && by_id()) {
                // A resend would get other ids, and so other shards.
                let home = &collection.chunks.find(collection.key.whole_range().min.order()).owner;
                if let Err(error) = Box::pin(retry.claim_for_itself(request, &ticket, home, true)).await {
                    return self.fail(covered.iter().copied(), error).map(|()| Vec::new());
                }
            }
        }
        let mut blocked = Vec::new();
        for wave in waves {
            self.send_wave(&ticket, wave, &mut blocked).await?;
            if let (Some(&first), true) = (blocked.first(), batch.ordered) {
                return Ok(covered.iter().copied().filter(|&index| index >= first).collect());
            }
            if self.has_stopped() {
                return Ok(Vec::new());
            }
        }
        self.total.errors.extend(refused);
        blocked.sort_unstable();
        Ok(blocked)
    }

    async fn send_wave(&mut self, ticket: &Ticket, wave: Wave, blocked: &mut Vec<usize>) -> Result<()> {
        let write = self.write;
        let results = match &wave[..] {
            [(shard, part)] => vec![write.deliver(ticket, shard, part).await],
            _ => {
                Box::pin(join_all(wave.iter().map(|(shard, part)| write.deliver(ticket, shard, part)))).await
            }
        };
        let mut failures = Vec::new();
        for ((shard, part), result) in wave.iter().zip(results) {
            match result {
                Ok(mut outcome) => {
                    if !outcome.errors.is_empty() {
                        blocked.extend(
                            Box::pin(collision::take_blocked(write, ticket, shard, &mut outcome, None)).await,
                        );
                    }
                    self.total.add(outcome);
                }
                Err(error) => failures.push((part, error)),
            }
        }
        failures
            .into_iter()
            .try_for_each(|(part, error)| self.fail(part.iter().map(|(index, _)| *index), error))
    }
}

/// A driver that hears "not primary" from one of our own commands would take it to be about the proxy.
fn about_a_shard(error: Error) -> Error {
    if !error.code.is_state_change() {
        return error;
    }
    Error::new(Code::HOST_UNREACHABLE, format!("a shard is changing its primary: {error}"))
}
