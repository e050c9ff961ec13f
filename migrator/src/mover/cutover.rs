//! Drives the move machine, and carries out the steps that every kind of move shares.

use std::time::Instant;

use shardgate_backend::records::decision::{self, Verdict};
use shardgate_config_store::catalog::{Change, Decision, Hold, HoldChange, ShardName};
use shardgate_protocol::{Code, Document, Error, Id, Result};

use super::machine::{Action, Event, Migration, Outcome};
use super::restore;
use super::side::Requests;
use crate::context::Context;

/// How long proxies let a request wait for a hold that should be short.
pub(super) const PATIENCE_MS: u64 = 500;

/// What differs between a range, a single document and a predecessor's move.
pub(super) trait Steps {
    /// Carries out an action, other than those that [`drive`] does itself.
    async fn perform(&mut self, action: Action) -> Result<Event>;

    /// The hold that [`Action::Hold`] placed or tried to place last.
    fn hold(&self) -> Option<&Hold>;

    fn decided(&mut self, _winner: Decision) {}
}

/// Runs `machine` to its end. Returns the first error of a move that stopped.
pub(super) async fn drive(
    cx: &Context,
    mut machine: Migration,
    steps: &mut impl Steps,
    requests: &Requests,
) -> Result<Outcome> {
    let (mut failure, mut held_since) = (None, None);
    loop {
        let event = match (machine.action(), steps.hold().cloned()) {
            (Action::Finish(outcome), _) => return failure.map_or(Ok(outcome), Err),
            (Action::Settle, _) => {
                requests.settled().await;
                Ok(Event::Done)
            }
            (Action::Decide(proposal), Some(hold)) => Ok(Event::Decided(cx.decide(&hold, proposal).await)),
            (Action::Resolve(winner), Some(hold)) => {
                cx.resolve(&hold, winner).await;
                steps.decided(winner);
                if let Some(since) = held_since.take() {
                    cx.metrics.hold_seconds.observe(Instant::elapsed(&since).as_secs_f64());
                }
                Ok(Event::Done)
            }
            (action, _) => {
                if action == Action::Hold {
                    held_since = Some(Instant::now());
                }
                steps.perform(action).await
            }
        };
        machine.step(event.unwrap_or_else(|error| {
            failure.get_or_insert(error);
            Event::Failed
        }));
    }
}

impl Context {
    /// Ends a hold that has an arbiter with `proposal`, unless a proxy has decided first. Returns the winner.
    pub async fn settle(&self, hold: &Hold, proposal: Decision) -> Result<Decision> {
        let winner = self.decide(hold, proposal).await;
        self.resolve(hold, winner).await;
        Ok(winner)
    }

    /// Inserts the hold's decision record, for as long as it takes. Returns the one that won.
    pub(super) async fn decide(&self, hold: &Hold, proposal: Decision) -> Decision {
        let Some(arbiter) = &hold.arbiter else { return proposal };
        self.record_decision(arbiter, hold.attempt, proposal, restore::describe(&self.catalog(), hold)).await
    }

    pub(super) async fn record_decision(
        &self,
        arbiter: &ShardName,
        attempt: Id,
        proposal: Decision,
        details: Document,
    ) -> Decision {
        let verdict = if proposal == Decision::Commit { Verdict::Commit } else { Verdict::Abort };
        let decide = || async {
            // A shard that has left the cluster owned nothing to commit.
            let Ok(shard) = self.shard(arbiter) else { return Ok(Verdict::Abort) };
            Ok(decision::decide(&shard, attempt, verdict, details.clone()).await?.verdict)
        };
        match self.persist(&format!("decide a hold on shard {arbiter}"), decide).await {
            Verdict::Commit => Decision::Commit,
            Verdict::Abort => Decision::Abort,
        }
    }

    async fn resolve(&self, hold: &Hold, decision: Decision) {
        let change = HoldChange::Resolve { attempt: hold.attempt, decision };
        // A hold that was never placed needs no resolving.
        let propose =
            || async { self.propose(change.clone()).await.map(drop).or_else(ignore(Code::NO_SUCH_KEY)) };
        self.persist("resolve a hold", propose).await;
        match decision {
            Decision::Commit => self.metrics.holds_committed.inc(),
            Decision::Abort => self.metrics.holds_aborted.inc(),
        }
    }

    /// Makes a change that the catalog never refuses to a member.
    pub(super) async fn record(&self, change: impl Into<Change>) {
        let change = change.into();
        self.persist("change the catalog", || self.propose(change.clone())).await;
    }
}

fn ignore(code: Code) -> impl Fn(Error) -> Result<()> {
    move |error| if error.code == code { Ok(()) } else { Err(error) }
}
