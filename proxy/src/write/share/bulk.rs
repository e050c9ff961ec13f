//! Updates and deletes by `_id` share a `bulkWrite`, the one command that gives each its own counts.
//!
//! Only on standalones. There each needs a claim anyway, and no transaction can hold one of them up,
//! and the others with it.

use shardgate_backend::ReadPreference;
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{
    Builder, Code, Command, Doc, Document, Error, Kind, Namespace, Result, cursor, doc,
};

use super::Queues;
use super::singles::no_answer;
use crate::Request;
use crate::gate::Ticket;
use crate::write::effect;
use crate::write::outcome::Outcome;
use crate::write::statement::Op;

/// MongoDB 8.0.
const WIRE_VERSION: i32 = 25;

/// Whether `shard` can take this statement beside others, none of which it can keep waiting.
pub(super) fn takes(
    request: &Request,
    ticket: &Ticket,
    shard: &ShardName,
    op: Op,
    statement: Doc<'_>,
) -> bool {
    let backend = request.proxy.shard(ticket.catalog(), shard).ok();
    let server = backend.and_then(|backend| backend.selected(&ReadPreference::PRIMARY));
    let is_quick = |filter: Doc<'_>| {
        effect::equality(filter, "_id").is_some()
            && !filter.iter().any(|condition| condition.name.starts_with(b"$"))
    };
    server.is_some_and(|server| {
        !server.is_replica_set() && server.description().max_wire_version >= WIRE_VERSION
    }) && !request.proxy.writes.shared.without_bulk.contains(shard)
        && statement.iter().all(|field| match (op, field.key()) {
            (_, "q") => field.value.as_doc().is_some_and(is_quick),
            (Op::Update, "u") => field.value.kind() == Kind::Document,
            (Op::Update, "upsert") => field.value.kind() == Kind::Bool,
            (Op::Update, "multi") => field.value.as_bool() == Some(false),
            (Op::Delete, "limit") => field.value.as_i64() == Some(1),
            _ => false,
        })
        && statement.has("q")
        && statement.has(if op == Op::Update { "u" } else { "limit" })
}

/// `options` are those of the `update` or `delete` that each statement came in.
pub(super) fn command(op: Op, options: Doc<'_>, statements: impl Iterator<Item = Document>) -> Command {
    let name = |field| options.get_str(field).unwrap_or_default();
    let mut body = Builder::new();
    body.put("bulkWrite", 1).put("ordered", false);
    body.put("nsInfo", [doc! { "ns" => Namespace::new(name("$db"), name(op.command())) }]);
    body.extend(options.iter().skip(1).filter(|option| option.name != b"$db")).put("$db", "admin");
    let operation = |statement: Document| {
        doc! {
            op.command() => 0,
            "filter" => statement.get("q"),
            "updateMods" => statement.get("u"),
            "upsert" => statement.get("upsert"),
        }
    };
    Command::from(body.finish()).with_sequence("ops", statements.map(operation).collect())
}

/// Whether the command was refused before anything ran, perhaps for what only one client sent.
pub(super) fn was_refused(reply: &Document, queues: &Queues, shard: &ShardName) -> bool {
    let Err(Error { code, .. }) = Error::check(reply.doc()) else { return false };
    if matches!(code, Code::COMMAND_NOT_FOUND | Code::COMMAND_NOT_SUPPORTED) {
        queues.without_bulk.insert(shard.clone());
        return true;
    }
    matches!(
        code,
        Code::BAD_VALUE | Code::FAILED_TO_PARSE | Code::TYPE_MISMATCH | Code::UNAUTHORIZED | Code(40415)
    )
}

/// Each statement's outcome, as if it had been its command's only one.
pub(super) fn split(reply: &Document, count: usize) -> Result<Vec<Outcome>> {
    Error::check(reply.doc())?;
    let concern_error = reply.get_doc("writeConcernError").map(Doc::to_document);
    let mut results = cursor::batch(reply).docs().peekable();
    let outcome = |place: usize| {
        let result = results.next_if(|result| result.get_i64("idx") == Some(place as i64));
        let outcome = match result {
            Some(result) if result.flag("ok") => Outcome {
                n: result.get_i64("n").unwrap_or_default() as usize,
                modified: result.get_i64("nModified").unwrap_or_default() as usize,
                upserted: result.get_doc("upserted").map(|id| (0, id.to_document())).into_iter().collect(),
                ..Outcome::default()
            },
            Some(result) => {
                Outcome::failed(0, Error::from_doc(result.without(&["idx", "n", "nModified"]).finish().doc()))
            }
            None => Outcome::failed(0, no_answer()),
        };
        Outcome { concern_error: concern_error.clone(), began: true, ..outcome }
    };
    Ok((0..count).map(outcome).collect())
}
