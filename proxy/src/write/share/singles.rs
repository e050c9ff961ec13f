//! Single writes of several clients wait in one lane, and leave as one unordered batch.

use std::sync::Arc;
use std::time::Duration;

use shardgate_backend::records::claims::Claim;
use shardgate_protocol::{Document, Error, Result};

use super::Key;
use super::group::Group;
use crate::Request;
use crate::coalesce::{Flight, Item, Turn};
use crate::gate::Ticket;
use crate::write::Write;
use crate::write::batch::Part;
use crate::write::outcome::Outcome;

pub(in crate::write) enum Shared {
    Done(Result<Outcome>),
    /// Send it the usual way, and keep the flight until then.
    Alone(Option<Flight<Single>>),
}

pub(in crate::write) struct Single {
    pub(super) request: Arc<Request>,
    pub(super) ticket: Ticket,
    pub(super) key: Key,
    pub(super) statement: Document,
    pub(super) claim: Option<Claim>,
}

/// Runs the write together with others, if any with the same key are waiting.
pub(in crate::write) async fn offer(
    write: Write<'_>,
    ticket: &Ticket,
    key: Option<Key>,
    part: &Part,
) -> Shared {
    let Write { request, retry, .. } = write;
    let Some(key) = key else { return Shared::Alone(None) };
    let single = || Single {
        request: request.clone(),
        ticket: ticket.clone(),
        key: key.clone(),
        statement: part[0].1.clone(),
        claim: retry.map(|retry| {
            retry.list(request);
            retry.bid(request)
        }),
    };
    let sent = |outcome| {
        retry.inspect(|retry| retry.note_sent());
        Shared::Done(outcome)
    };
    match request.proxy.writes.shared.singles.enter(key.clone(), single).await {
        Turn::Alone(flight) => Shared::Alone(Some(flight)),
        Turn::Shared(None) => Shared::Alone(None),
        Turn::Shared(Some(outcome)) => sent(outcome),
        Turn::Lost => sent(Err(no_answer())),
    }
}

pub(super) fn no_answer() -> Error {
    Error::internal("a write that shared a command got no answer, so it may have been applied")
}

/// `None` tells the write to go on alone, which its claim or the lack of one makes safe.
pub(super) type Share = Option<Result<Outcome>>;

impl Item for Single {
    type Key = Key;
    type Outcome = Share;
    const SLOW: Duration = Duration::from_millis(20);

    fn bytes(&self) -> usize {
        self.statement.as_bytes().len()
    }

    async fn run(singles: Vec<Single>) -> Vec<Share> {
        let mut shares = vec![None; singles.len()];
        let group = match Group::new(&singles).await {
            Ok(group) => group,
            Err(error) => return vec![Some(Err(error)); singles.len()],
        };
        match singles[0].key.retryable && group.is_on_replica_set() {
            true => super::named::run(&group, &mut shares).await,
            false => group.run(&mut shares).await,
        }
        singles[0].request.proxy.metrics.coalesced.inc_by(shares.iter().flatten().count() as u64);
        shares
    }
}
