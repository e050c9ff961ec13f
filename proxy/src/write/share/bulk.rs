//! On a standalone, updates and deletes share a `bulkWrite`, the one command that gives each its own counts.

use shardgate_backend::Server;
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Builder, Code, Command, Doc, Document, Error, Namespace, Result, cursor, doc};

use super::Queues;
use super::singles::no_answer;
use crate::write::outcome::Outcome;
use crate::write::statement::Op;

/// MongoDB 8.0.
const WIRE_VERSION: i32 = 25;

pub(super) fn is_known_to(server: &Server, queues: &Queues, shard: &ShardName) -> bool {
    server.description().max_wire_version >= WIRE_VERSION && !queues.without_bulk.contains(shard)
}

/// `options` are those of the `update` or `delete` that each statement came in.
pub(super) fn command(op: Op, options: Doc<'_>, statements: Vec<Document>) -> Command {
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
    Command::from(body.finish()).with_sequence("ops", statements.into_iter().map(operation).collect())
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
