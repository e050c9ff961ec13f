//! Which writes may share a command, and with which others.

use shardgate_backend::{Login, ReadPreference, Shard};
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Doc, Document, Kind};

use super::bulk;
use crate::write::batch::Part;
use crate::write::statement::Op;
use crate::write::{Write, effect};

/// A larger statement costs a shard more than its command does.
const MAX_BYTES: usize = 16 << 10;
/// With any other option, a write goes alone.
const OPTIONS: &[&str] = &["writeConcern", "bypassDocumentValidation", "bypassEmptyTsReplacement", "$db"];

/// What writes must have in common to share a command.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(in crate::write) struct Key {
    pub(super) shard: ShardName,
    pub(super) login: Login,
    pub(super) op: Op,
    /// With the API parameters and the comment.
    pub(super) options: Document,
    pub(super) retryable: bool,
    /// It takes another privilege.
    upsert: bool,
}

impl Key {
    /// `None` if this send must go alone.
    pub fn of(write: Write<'_>, shard: &ShardName, backend: &Shard, part: &Part) -> Option<Key> {
        let Write { request, batch, retry } = write;
        let statement = part[0].1.doc();
        let is_taken = || match backend.selected(&ReadPreference::PRIMARY) {
            Some(server) if server.is_replica_set() => retry.is_some() && suits(write),
            Some(server) => bulk::is_known_to(&server, &request.proxy.writes.shared, shard),
            None => false,
        };
        let fits = is_single(write)
            && request.deadline.is_none()
            && (batch.op == Op::Insert || (is_quick(batch.op, statement) && is_taken()));
        fits.then(|| Key {
            shard: shard.clone(),
            login: request.login.clone(),
            op: batch.op,
            options: match request.api_parameters() {
                parameters if parameters.is_empty() => batch.options.clone(),
                parameters => batch.options.without(&[]).extend(parameters).finish(),
            },
            retryable: retry.is_some(),
            upsert: batch.op == Op::Update && statement.flag("upsert"),
        })
    }
}

/// Whether a request may be shared on a replica set. It depends on the request alone, so that all its sends agree.
///
/// An upsert that is sent again during a move may have to hold the claim, and couldn't if another send did.
pub(in crate::write) fn suits(write: Write<'_>) -> bool {
    let (op, statement) = (write.batch.op, write.batch.statements[0].doc());
    is_single(write) && (op == Op::Insert || (is_quick(op, statement) && !statement.flag("upsert")))
}

fn is_single(write: Write<'_>) -> bool {
    let Write { request, batch, retry } = write;
    request.spec.name == batch.op.command()
        && request.transaction.is_none()
        && !(batch.made_ids && retry.is_some())
        && matches!(&batch.statements[..], [only] if only.as_bytes().len() <= MAX_BYTES)
        && batch.options.iter().skip(1).all(|option| OPTIONS.contains(&option.key()))
}

/// Whether it is a well-formed update or delete of one `_id`, which takes a shard no time.
fn is_quick(op: Op, statement: Doc<'_>) -> bool {
    let is_by_id = |filter: Doc<'_>| {
        effect::equality(filter, "_id").is_some()
            && !filter.iter().any(|condition| condition.name.starts_with(b"$"))
    };
    statement.iter().all(|field| match (op, field.key()) {
        (_, "q") => field.value.as_doc().is_some_and(is_by_id),
        (Op::Update, "u") => field.value.kind() == Kind::Document,
        (Op::Update, "upsert") => field.value.kind() == Kind::Bool,
        (Op::Update, "multi") => field.value.as_bool() == Some(false),
        (Op::Delete, "limit") => field.value.as_i64() == Some(1),
        _ => false,
    }) && statement.has("q")
        && statement.has(if op == Op::Update { "u" } else { "limit" })
}
