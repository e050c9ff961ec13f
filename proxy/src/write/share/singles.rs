//! Single writes of several clients as one unordered batch.
//!
//! On a replica set the batch runs under a session of the proxy's, and each client's claim records its
//! statement's name there. Whatever goes wrong, each can then go on alone under that name.

use std::sync::Arc;
use std::time::{Duration, Instant};

use shardgate_backend::records::claims::{self, Claim, Via};
use shardgate_backend::{Login, Pin, SendError, Server};
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Document, Error, Result, doc};

use super::bulk;
use crate::Request;
use crate::coalesce::{Flight, Item, Turn};
use crate::gate::Ticket;
use crate::request::translate;
use crate::write::Write;
use crate::write::batch::{self, Part};
use crate::write::outcome::Outcome;
use crate::write::statement::Op;

/// A larger statement costs a shard more than its command does.
const MAX_BYTES: usize = 16 << 10;
/// With any other option, a write goes alone.
const OPTIONS: &[&str] = &["writeConcern", "bypassDocumentValidation", "bypassEmptyTsReplacement", "$db"];

pub(in crate::write) enum Shared {
    Done(Result<Outcome>),
    /// Send it the usual way, and keep the flight until then.
    Alone(Option<Flight<Single>>),
}

pub(in crate::write) struct Single {
    request: Arc<Request>,
    ticket: Ticket,
    key: Key,
    statement: Document,
    claim: Option<Claim>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(in crate::write) struct Key {
    shard: ShardName,
    login: Login,
    op: Op,
    /// With the API parameters and the comment.
    options: Document,
    retryable: bool,
    /// It takes another privilege.
    upsert: bool,
}

/// Whether a request may be shared on any shard. It depends on the request alone, so that all its sends agree.
pub(in crate::write) fn suits(write: Write<'_>) -> bool {
    write.batch.op == Op::Insert && is_single(write)
}

fn is_single(write: Write<'_>) -> bool {
    let Write { request, batch, retry } = write;
    request.spec.name == batch.op.command()
        && request.transaction.is_none()
        && !(batch.made_ids && retry.is_some())
        && matches!(&batch.statements[..], [only] if only.as_bytes().len() <= MAX_BYTES)
        && batch.options.iter().skip(1).all(|option| OPTIONS.contains(&option.key()))
}

/// Runs the write together with others, if any are waiting for the same shard.
pub(in crate::write) async fn offer(
    write: Write<'_>,
    ticket: &Ticket,
    shard: &ShardName,
    part: &Part,
) -> Shared {
    let Write { request, batch, retry } = write;
    let statement = &part[0].1;
    let fits = is_single(write)
        && request.deadline.is_none()
        && (batch.op == Op::Insert || bulk::takes(request, ticket, shard, batch.op, statement.doc()));
    if !fits {
        return Shared::Alone(None);
    }
    let key = Key {
        shard: shard.clone(),
        login: request.login.clone(),
        op: batch.op,
        options: match request.api_parameters() {
            parameters if parameters.is_empty() => batch.options.clone(),
            parameters => batch.options.without(&[]).extend(parameters).finish(),
        },
        retryable: retry.is_some(),
        upsert: batch.op == Op::Update && statement.flag("upsert"),
    };
    let single = || Single {
        request: request.clone(),
        ticket: ticket.clone(),
        key: key.clone(),
        statement: statement.clone(),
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
type Share = Option<Result<Outcome>>;

impl Item for Single {
    type Key = Key;
    type Outcome = Share;
    const SLOW: Duration = Duration::from_millis(20);

    fn bytes(&self) -> usize {
        self.statement.as_bytes().len()
    }

    async fn run(singles: Vec<Single>) -> Vec<Share> {
        let Single { request, ticket, key, .. } = &singles[0];
        let (queues, mut shares) = (&request.proxy.writes.shared, vec![None; singles.len()]);
        let server = async { request.proxy.shard(ticket.catalog(), &key.shard)?.primary().await };
        let server = match server.await {
            Ok(server) => server,
            Err(error) => return vec![Some(Err(error)); singles.len()],
        };
        let name = (key.retryable && server.is_replica_set()).then(|| queues.names.take(Instant::now()));
        let first = name.as_ref().map(|name| name.next);
        let places = claim(&server, &singles, first).await.unwrap_or_default();
        if places.is_empty() {
            return shares;
        }
        let outcomes = match send(&server, &singles, &places, first).await {
            Ok(reply) if key.op == Op::Insert => split(&reply, places.len()),
            Ok(reply) if bulk::was_refused(&reply, queues, &key.shard) => return shares,
            Ok(reply) => bulk::split(&reply, places.len()),
            Err(SendError::NotSent(_)) => return shares,
            Err(error) => Err(error.into()),
        };
        if let Some(name) = name {
            let interrupted = |all: &Vec<Outcome>| all.iter().any(Outcome::was_interrupted);
            if outcomes.as_ref().map_or_else(|error| error.code.is_retryable(), interrupted) {
                return shares;
            }
            queues.names.give_back(name, singles.len());
        }
        request.proxy.metrics.coalesced.inc_by(places.len() as u64);
        match outcomes {
            Ok(each) => places.into_iter().zip(each).for_each(|(place, it)| shares[place] = Some(Ok(it))),
            Err(error) => places.into_iter().for_each(|place| shares[place] = Some(Err(error.clone()))),
        }
        shares
    }
}

/// Returns the places of the writes that may run.
async fn claim(server: &Server, singles: &[Single], first: Option<Via>) -> Result<Vec<usize>> {
    let Single { request, ticket, key, .. } = &singles[0];
    if !key.retryable {
        return Ok((0..singles.len()).collect());
    }
    super::prepare(request, ticket, &key.shard);
    let named = |(place, claim): (usize, &Claim)| Claim {
        via: first.map(|first| Via { statement: first.statement + place, ..first }),
        ..claim.clone()
    };
    let bids: Vec<_> = singles.iter().flat_map(|single| &single.claim).enumerate().map(named).collect();
    let standing = claims::claim(server, &bids, false).await?;
    Ok((0..bids.len()).filter(|&place| standing[place] == bids[place]).collect())
}

async fn send(
    server: &Server,
    singles: &[Single],
    places: &[usize],
    first: Option<Via>,
) -> Result<Document, SendError> {
    let Key { shard, login, op, options, .. } = &singles[0].key;
    let statements = places.iter().map(|&place| singles[place].statement.clone());
    let command = if *op == Op::Insert {
        let mut body = options.without(&[]);
        body.put("lsid", first.map(|first| doc! { "id" => first.session }));
        let numbers = first.map(|first| (first.txn, places.iter().map(move |place| first.statement + place)));
        batch::command(Op::Insert, body, false, statements.collect(), numbers)
    } else {
        bulk::command(*op, options.doc(), statements)
    };
    let pin: Pin = Arc::new(singles.iter().map(|single| single.ticket.clone()).collect::<Vec<_>>());
    let reply = server.send(login, &command, Some(&pin)).await?;
    let time = doc! { "operationTime" => reply.get("operationTime") };
    for single in singles {
        single.request.note_reached(shard);
        single.request.note_time(time.doc());
    }
    Ok(translate(reply, shard))
}

/// Each insert's outcome, as if it had been its command's only one.
fn split(reply: &Document, count: usize) -> Result<Vec<Outcome>> {
    let all = Outcome::read(Op::Insert, reply, |place| (place < count).then_some(place))?;
    if all.n + all.errors.len() != count {
        return Err(all.errors.into_iter().next_back().map_or_else(no_answer, |(_, error)| error));
    }
    let inserted = Outcome { n: 1, concern_error: all.concern_error, began: true, ..Outcome::default() };
    let mut each = vec![inserted; count];
    for (place, error) in all.errors {
        (each[place].n, each[place].errors) = (0, vec![(0, error)]);
    }
    Ok(each)
}
