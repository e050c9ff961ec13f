//! Single inserts of several clients as one unordered batch.
//!
//! On a replica set the batch runs under a session of the proxy's, and each client's claim records its
//! statement's name there. Whatever goes wrong, each can then go on alone under that name.

use std::sync::Arc;
use std::time::{Duration, Instant};

use shardgate_backend::records::claims::{self, Claim, Via};
use shardgate_backend::{Login, Pin, SendError, Server};
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Document, Error, Result, doc};

use crate::Request;
use crate::coalesce::{Flight, Item, Turn};
use crate::gate::Ticket;
use crate::request::translate;
use crate::write::outcome::Outcome;
use crate::write::statement::Op;
use crate::write::{Write, batch};

/// A larger document costs a shard more than its command does.
const MAX_BYTES: usize = 16 << 10;
/// With any other option, an insert goes alone.
const OPTIONS: &[&str] =
    &["insert", "writeConcern", "bypassDocumentValidation", "bypassEmptyTsReplacement", "$db"];

pub(in crate::write) enum Shared {
    Done(Result<Outcome>),
    /// Send it the usual way, and keep the flight until then.
    Alone(Option<Flight<Insert>>),
}

pub(in crate::write) struct Insert {
    request: Arc<Request>,
    ticket: Ticket,
    key: Key,
    document: Document,
    claim: Option<Claim>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(in crate::write) struct Key {
    shard: ShardName,
    login: Login,
    /// With the API parameters and the comment.
    options: Document,
    retryable: bool,
}

/// Whether a request may be shared. It depends on the request alone, so that all its sends agree.
pub(in crate::write) fn suits(write: Write<'_>) -> bool {
    let Write { request, batch, .. } = write;
    request.spec.name == "insert"
        && request.transaction.is_none()
        && !(batch.made_ids && write.retry.is_some())
        && matches!(&batch.statements[..], [only] if only.as_bytes().len() <= MAX_BYTES)
        && batch.options.iter().all(|option| OPTIONS.contains(&option.key()))
}

/// Runs the write together with others, if any are waiting for the same shard.
pub(in crate::write) async fn offer(write: Write<'_>, ticket: &Ticket, shard: &ShardName) -> Shared {
    let Write { request, batch, retry } = write;
    if !suits(write) || request.deadline.is_some() {
        return Shared::Alone(None);
    }
    let options = match request.api_parameters() {
        parameters if parameters.is_empty() => batch.options.clone(),
        parameters => batch.options.without(&[]).extend(parameters).finish(),
    };
    let key = Key { shard: shard.clone(), login: request.login.clone(), options, retryable: retry.is_some() };
    let insert = || Insert {
        request: request.clone(),
        ticket: ticket.clone(),
        key: key.clone(),
        document: batch.statements[0].clone(),
        claim: retry.map(|retry| {
            retry.list(request);
            retry.bid(request)
        }),
    };
    match request.proxy.writes.shared.inserts.enter(key.clone(), insert).await {
        Turn::Alone(flight) => Shared::Alone(Some(flight)),
        Turn::Shared(Some(outcome)) => Shared::Done(outcome),
        Turn::Shared(None) => Shared::Alone(None),
        Turn::Lost => {
            Shared::Done(Err(Error::internal("a shared insert got no answer, so it may have been applied")))
        }
    }
}

/// `None` tells the insert to go on alone, which its claim or the lack of one makes safe.
type Share = Option<Result<Outcome>>;

impl Item for Insert {
    type Key = Key;
    type Outcome = Share;
    const SLOW: Duration = Duration::from_millis(20);

    fn bytes(&self) -> usize {
        self.document.as_bytes().len()
    }

    async fn run(inserts: Vec<Insert>) -> Vec<Share> {
        let Insert { request, ticket, key, .. } = &inserts[0];
        let mut shares = vec![None; inserts.len()];
        let server = async { request.proxy.shard(ticket.catalog(), &key.shard)?.primary().await };
        let server = match server.await {
            Ok(server) => server,
            Err(error) => return vec![Some(Err(error)); inserts.len()],
        };
        let names = &request.proxy.writes.shared.names;
        let name = (key.retryable && server.is_replica_set()).then(|| names.take(Instant::now()));
        let first = name.as_ref().map(|name| name.next);
        let Ok(places) = claim(&server, &inserts, first).await else { return shares };
        if places.is_empty() {
            return shares;
        }
        let outcome = match send(&server, &inserts, &places, first).await {
            Ok(reply) => Outcome::read(Op::Insert, &reply, |at| places.get(at).copied()),
            Err(SendError::NotSent(_)) => return shares,
            Err(error) => Err(error.into()),
        };
        if let Some(name) = name {
            if outcome.as_ref().map_or_else(|error| error.code.is_retryable(), Outcome::was_interrupted) {
                return shares;
            }
            names.give_back(name, inserts.len());
        }
        request.proxy.metrics.coalesced.inc_by(places.len() as u64);
        for place in places {
            shares[place] = Some(outcome.as_ref().map(|all| share_of(all, place)).map_err(Error::clone));
        }
        shares
    }
}

/// Returns the places of the inserts that may run.
async fn claim(server: &Server, inserts: &[Insert], first: Option<Via>) -> Result<Vec<usize>> {
    let Insert { request, ticket, key, .. } = &inserts[0];
    if !key.retryable {
        return Ok((0..inserts.len()).collect());
    }
    super::prepare(request, ticket, &key.shard);
    let named = |(place, claim): (usize, &Claim)| Claim {
        via: first.map(|first| Via { statement: first.statement + place, ..first }),
        ..claim.clone()
    };
    let bids: Vec<_> = inserts.iter().flat_map(|insert| &insert.claim).enumerate().map(named).collect();
    let standing = claims::claim(server, &bids, false).await?;
    Ok((0..bids.len()).filter(|&place| standing[place] == bids[place]).collect())
}

async fn send(
    server: &Server,
    inserts: &[Insert],
    places: &[usize],
    first: Option<Via>,
) -> Result<Document, SendError> {
    let Key { shard, login, options, .. } = &inserts[0].key;
    let mut body = options.without(&[]);
    body.put("lsid", first.map(|first| doc! { "id" => first.session }));
    let documents = places.iter().map(|&place| inserts[place].document.clone()).collect();
    let numbers = first.map(|first| (first.txn, places.iter().map(move |place| first.statement + place)));
    let command = batch::command(Op::Insert, body, false, documents, numbers);
    let pin: Pin = Arc::new(inserts.iter().map(|insert| insert.ticket.clone()).collect::<Vec<_>>());
    let reply = server.send(login, &command, Some(&pin)).await?;
    let time = doc! { "operationTime" => reply.get("operationTime") };
    for insert in inserts {
        insert.request.note_reached(shard);
        insert.request.note_time(time.doc());
    }
    Ok(translate(reply, shard))
}

fn share_of(all: &Outcome, place: usize) -> Outcome {
    let errors: Vec<_> =
        all.errors.iter().filter(|(at, _)| *at == place).map(|(_, error)| (0, error.clone())).collect();
    let concern_error = all.concern_error.clone();
    Outcome { n: usize::from(errors.is_empty()), errors, concern_error, began: true, ..Outcome::default() }
}
