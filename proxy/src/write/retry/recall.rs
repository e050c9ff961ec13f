//! Asking a replica set whether it has run a statement, and with what result, without running it.
//!
//! It is sent a statement that can change nothing, under the id of the one in question. If it has run
//! that, it answers as it did then.

use std::collections::HashSet;

use shardgate_backend::records::claims::Via;
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Builder, Code, Document, Error, Id, Result, doc};

use super::{Retry, outcome_unknown};
use crate::gate::Ticket;
use crate::request::translate;
use crate::write::batch::{self, Part};
use crate::write::outcome::Outcome;
use crate::write::statement::{Op, Statement, nothing};
use crate::write::{Write, share};

/// A `findAndModify` without `upsert` was sent under the id of one that inserted.
const WAS_AN_UPSERT: Code = Code(40608);

/// The results of those of `part`'s statements that ran on `origins`, and the statements that didn't.
pub(in crate::write) async fn recall(
    write: Write<'_>,
    retry: &Retry,
    ticket: &Ticket,
    origins: &[ShardName],
    part: &Part,
) -> Result<(Outcome, Part)> {
    let (mut total, mut rest) = (Outcome::default(), part.clone());
    for origin in origins {
        let claim = retry.claim_on(write.request, ticket, origin).await?;
        let is_replica_set = is_replica_set(write, ticket, origin).await?;
        if is_replica_set {
            let via = claim.as_ref().and_then(|claim| claim.via);
            total.add(probe(write, via, ticket, origin, &mut rest).await?);
        }
        match claim {
            _ if rest.is_empty() => break,
            Some(claim) if !(is_replica_set && share::suits(write)) => retry.accept(claim)?,
            None if !is_replica_set => return Err(outcome_unknown()),
            _ => {}
        }
    }
    Ok((total, rest))
}

/// [`recall`], for statements that belong on `shard` and that the proxy is about to refuse.
pub(in crate::write) async fn recall_on(
    write: Write<'_>,
    retry: &Retry,
    ticket: &Ticket,
    shard: &ShardName,
    part: &Part,
) -> Result<(Outcome, Part)> {
    let mut origins = retry.origins(write.request, ticket, shard).await?.unwrap_or_default();
    if is_replica_set(write, ticket, shard).await? {
        origins.push(shard.clone());
    } else {
        retry.claim_for_itself(write.request, ticket, shard, false).await?;
    }
    recall(write, retry, ticket, &origins, part).await
}

/// The result of one statement, if any of these shards is a replica set that has run it.
pub(in crate::write) async fn probe_all(
    write: Write<'_>,
    retry: &Retry,
    ticket: &Ticket,
    shards: Vec<ShardName>,
    index: usize,
) -> Result<Option<Outcome>> {
    let mut part = vec![(index, write.batch.statements[index].clone())];
    for shard in &shards {
        if is_replica_set(write, ticket, shard).await? {
            let claim =
                if share::suits(write) { retry.claim_on(write.request, ticket, shard).await? } else { None };
            let outcome = probe(write, claim.and_then(|claim| claim.via), ticket, shard, &mut part).await?;
            if part.is_empty() {
                return Ok(Some(outcome));
            }
        }
    }
    Ok(None)
}

async fn is_replica_set(write: Write<'_>, ticket: &Ticket, shard: &ShardName) -> Result<bool> {
    Ok(write.request.proxy.shard(ticket.catalog(), shard)?.primary().await?.is_replica_set())
}

/// Takes the statements that `shard` has run out of `part`, and returns their results.
async fn probe(
    write: Write<'_>,
    via: Option<Via>,
    ticket: &Ticket,
    shard: &ShardName,
    part: &mut Part,
) -> Result<Outcome> {
    let batch = write.batch;
    let mut options = batch.options.without(&["collectionUUID"]);
    // No collection has this id, so an insert that gets as far as the collection fails.
    options.put("collectionUUID", (batch.op == Op::Insert).then(Id::random));
    let harmless = |(_, statement): &(usize, Document)| match batch.op {
        Op::Insert => Ok(doc! {}),
        op => Statement::parse(op, statement.doc()).map(|statement| statement.missing()),
    };
    let statements = part.iter().map(harmless).collect::<Result<_>>()?;
    let mut reply = send_as(write, via, ticket, shard, options.clone(), statements, part).await?;
    if Error::check(reply.doc()).is_err_and(|error| error.code == WAS_AN_UPSERT) {
        let fails = [doc! { "$replaceWith" => "$missing" }];
        let upsert =
            doc! { "query" => nothing(), "update" => fails, "upsert" => true, "new" => part[0].1.get("new") };
        reply = send_as(write, via, ticket, shard, options, vec![upsert], part).await?;
    }
    let mut outcome = write.read(&reply, part)?;
    let is_expected = |error: &Error| batch.op != Op::Insert || error.code == Code::COLLECTION_UUID_MISMATCH;
    if outcome.was_interrupted() || !outcome.errors.iter().all(|(_, error)| is_expected(error)) {
        return Err(outcome_unknown());
    }
    if outcome.n == 0 {
        return Ok(Outcome::default());
    }
    outcome.errors.clear();
    let ids = reply.get_array("retriedStmtIds").unwrap_or_default().values().filter_map(|id| id.as_i64());
    let ran: HashSet<usize> = ids.map(|id| id as usize).collect();
    match part.len() {
        1 => part.clear(),
        _ if ran.len() == outcome.n => part.retain(|(index, _)| !ran.contains(&(batch.first_id + index))),
        _ => return Err(outcome_unknown()),
    }
    Ok(outcome)
}

/// Sends `statements`, unordered, under the ids of `part`'s: the client's own, or the one that `via` gives.
async fn send_as(
    write: Write<'_>,
    via: Option<Via>,
    ticket: &Ticket,
    shard: &ShardName,
    mut options: Builder,
    statements: Vec<Document>,
    part: &Part,
) -> Result<Document> {
    let Write { request, batch, .. } = write;
    let own = || {
        Some(Via {
            session: request.session.as_ref()?.id,
            txn: request.txn_number?,
            statement: batch.first_id,
        })
    };
    let name = via.or_else(own).ok_or_else(|| Error::internal("a retryable write has no session"))?;
    options.put("lsid", doc! { "id" => name.session });
    let ids = part.iter().map(|(index, _)| name.statement + index);
    let command = batch::command(batch.op, options, false, statements, Some((name.txn, ids.collect())));
    let server = request.proxy.shard(ticket.catalog(), shard)?.primary().await?;
    let reply = translate(request.transmit(&server, &command, ticket).await?, shard);
    unless_forgotten(reply, via)
}

/// The reply to a statement, unless that went under a shared session which has gone on to other writes.
pub(in crate::write) fn unless_forgotten(reply: Document, via: Option<Via>) -> Result<Document> {
    let forgotten = via.is_some()
        && Error::check(reply.doc()).is_err_and(|error| error.code == Code::TRANSACTION_TOO_OLD);
    if forgotten { Err(outcome_unknown()) } else { Ok(reply) }
}
