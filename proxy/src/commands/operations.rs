//! `currentOp` and `killOp`. An operation is named `shard:opid`, as on `mongos`.

use std::sync::Arc;

use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{
    Array, Builder, Code, Doc, Document, Error, INTERNAL_DB, MAX_DOCUMENT_BYTES, Result, Value, doc,
};

use super::passthrough::ask_each;
use super::{Needs, Spec};
use crate::Request;

pub(super) const COMMANDS: &[Spec] = &[
    Spec::new("currentOp", Needs::Login, |request| Box::pin(current_op(request))).reads().admin_only(),
    Spec::new("killOp", Needs::Login, |request| Box::pin(kill_op(request))).admin_only(),
];

async fn current_op(request: Arc<Request>) -> Result<Document> {
    let ticket = request.admit_nothing().await?;
    let (mut command, mut only) = (request.command.body.clone(), None);
    if let Some(Ok((shard, opid))) = request.body().get("opid").map(parse_opid) {
        (command, only) = (command.with("opid", opid), Some(shard));
    }
    let shards: Vec<_> =
        ticket.catalog().shards.keys().filter(|it| only.as_ref().is_none_or(|only| only == *it)).collect();
    let mut running = Array::new();
    for (shard, reply) in ask_each(&request, &ticket, shards, &command).await? {
        for operation in reply.get_array("inprog").unwrap_or_default().docs() {
            running.push(present_operation(&shard, operation));
        }
    }
    if running.size() > MAX_DOCUMENT_BYTES {
        return Err(Error::new(
            Code::BSON_OBJECT_TOO_LARGE,
            "too many operations for one reply; use $currentOp",
        ));
    }
    Ok(doc! { "inprog" => running, "ok" => 1.0 })
}

/// A shard's operation as a client sees it, unless it is on Shardgate's own records.
pub(crate) fn present_operation(shard: &ShardName, operation: Doc<'_>) -> Option<Document> {
    if operation.get_str("ns").is_some_and(|namespace| namespace.split('.').next() == Some(INTERNAL_DB)) {
        return None;
    }
    let mut shown = Builder::new();
    shown.put("shard", shard);
    for field in operation {
        match (field.name, field.value.as_i64()) {
            (b"opid", Some(opid)) => shown.put("opid", format!("{shard}:{opid}")),
            (b"client", _) => shown.put("client_s", field.value),
            _ => shown.copy(field),
        };
    }
    Some(shown.finish())
}

/// Killing one shard's part of a request fails the request, which stops its other parts.
async fn kill_op(request: Arc<Request>) -> Result<Document> {
    let (shard, opid) = parse_opid(request.body().get("op").unwrap_or(Value::NULL))?;
    let ticket = request.admit_nothing().await?;
    request.run(&ticket, &shard, doc! { "killOp" => 1, "op" => opid }).await?;
    Ok(doc! { "shard" => shard, "shardid" => opid, "ok" => 1.0 })
}

fn parse_opid(given: Value<'_>) -> Result<(ShardName, i64)> {
    let parsed = given.as_str().and_then(|text| text.rsplit_once(':'));
    let parsed = parsed.and_then(|(shard, opid)| Some((shard.into(), opid.parse().ok()?)));
    parsed
        .ok_or_else(|| Error::new(Code(28625), "an operation is named as currentOp names it: \"shard:opid\""))
}
