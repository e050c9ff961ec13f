//! Statements that no shard can run as they are: the document may be on any of several, may end up
//! with another shard's key, or has yet to be computed.
//!
//! Each reads, decides, and then writes on the condition that what it read still holds. If it doesn't,
//! another write came first, and the statement starts again.

use shardgate_protocol::{Code, Doc, Error, Result};

use super::attempt::{Admitted, Step, admit};
use super::collision::Patience;
use super::outcome::Outcome;
use super::statement::Statement;
use super::{Write, key_change, retry};
use crate::index;

/// Each lost race is another write's success, so only a filter that picks at random gets this far.
const MAX_RACES: usize = 1000;
/// How often an upsert looks again for a document with which its insert collided.
const MAX_COLLISIONS: usize = 2;
/// How often a statement starts again because a shard failed before anything was written.
const MAX_FAILURES: usize = 2;

pub(super) async fn run(write: Write<'_>, index: usize) -> Result<Outcome> {
    let statement = write.batch.statement(index)?;
    let result = if statement.multi {
        many(write, index, statement).await
    } else {
        one(write, index, statement).await
    };
    // What `mongod` would have found wrong with the statement shows when we read or compute for it.
    let is_about_command = |error: &Error| {
        let about_command =
            [Code::UNAUTHORIZED, Code::TRANSACTION_TOO_OLD, Code::MAX_TIME_MS_EXPIRED, Code(40415)];
        error.code.is_retryable()
            || error.extra.has("errorLabels")
            || about_command.contains(&error.code)
            || write.retry.is_some_and(retry::Retry::is_resend)
    };
    result.or_else(
        |error| if is_about_command(&error) { Err(error) } else { Ok(Outcome::failed(index, error)) },
    )
}

async fn many(write: Write<'_>, index: usize, statement: Statement<'_>) -> Result<Outcome> {
    let attempt = match admit(write, index, statement).await? {
        Admitted::Sharded(attempt) => attempt,
        Admitted::Done(outcome) => return Ok(outcome),
    };
    let (mut total, documents) = attempt.run_many().await?;
    drop(attempt);
    for document in documents {
        if !total.errors.is_empty() {
            break;
        }
        let single = statement.for_one(document.doc()).without(&["upsert", "upsertSupplied"]).finish();
        let outcome = one(write, index, Statement::parse(statement.op, single.doc())?).await;
        total.add(outcome.unwrap_or_else(|error| Outcome::failed(index, error)));
    }
    if statement.upsert && total.missed() {
        return one(write, index, Statement::parse(statement.op, statement.for_one(Doc::EMPTY).doc())?).await;
    }
    Ok(total)
}

async fn one(write: Write<'_>, index: usize, statement: Statement<'_>) -> Result<Outcome> {
    let (mut races, mut collisions, mut patience) = (0..MAX_RACES, 0..MAX_COLLISIONS, Patience::default());
    let mut claims = index::Wait::default();
    let mut failures = 0..if write.request.transaction.is_some() { 0 } else { MAX_FAILURES };
    loop {
        let attempt = match admit(write, index, statement).await? {
            Admitted::Sharded(attempt) => attempt,
            Admitted::Done(outcome) => return Ok(outcome),
        };
        let step = match attempt.run().await {
            Err(error) if error.code.is_retryable() && !attempt.has_sent() && failures.next().is_some() => {
                continue;
            }
            step => step?,
        };
        drop(attempt);
        match step {
            Step::Done(outcome) => return Ok(outcome),
            Step::Collided(outcome) if write.request.transaction.is_some() || collisions.next().is_none() => {
                return Ok(outcome);
            }
            Step::Blocked => patience.wait(write.request).await?,
            Step::Busy(other) => claims.pause(write.request, other).await?,
            Step::Relocate(change) if key_change::commit(write, &change).await? => return Ok(change.outcome),
            _ if races.next().is_some() => {}
            _ => {
                return Err(Error::new(
                    Code::WRITE_CONFLICT,
                    "the document kept changing between our read and our write",
                ));
            }
        }
    }
}
