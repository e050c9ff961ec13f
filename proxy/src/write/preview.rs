//! Has a `mongod` compute what an update would make of a document, without touching the collection.
//!
//! The update runs on a copy in a scratch collection of ours. Copies from many requests meet there, so
//! each has an `_id` of its own, and keeps the real one under another name.

use std::time::{Duration, SystemTime};

use bson::oid::ObjectId;
use shardgate_config_store::catalog::{Collection, ShardName};
use shardgate_protocol::{
    Array, Builder, Code, Doc, Document, Error, INTERNAL_DB, Result, Value, doc, order,
};

use super::effect;
use super::statement::{Statement, Update};
use crate::Request;
use crate::gate::Ticket;

const SCRATCH: &str = "scratch";
const REAL_ID: &str = "__shardgateId";
/// A copy this old was left by a proxy that died.
const ABANDONED: Duration = Duration::from_secs(3600);

/// What `statement` makes of `before` or, without one, what it inserts. `variables` are the command's `let`.
pub(super) async fn preview(
    request: &Request,
    ticket: &Ticket,
    shard: &ShardName,
    collection: &Collection,
    statement: &Statement<'_>,
    variables: Option<Doc<'_>>,
    before: Option<&Document>,
) -> Result<Document> {
    let id = before.map_or_else(|| effect::equality(statement.filter, "_id"), |before| before.get("_id"));
    let update =
        statement.supplied().filter(|_| before.is_none()).map(Update::Replacement).or(statement.update);
    let slot = ObjectId::new();
    let change = match update.ok_or_else(|| Error::internal("a delete leaves no document"))? {
        Update::Replacement(after) if after.iter().any(|field| field.name.starts_with(b"$")) => {
            return Err(Error::new(
                Code(52),
                "A dollar ($) prefixed field is not allowed in a replacement document",
            ));
        }
        Update::Replacement(after) => return with_id(after, after.get("_id"), id),
        Update::Operators(operators) => doc! { "update" => rename_targets(operators) },
        Update::Pipeline(stages) => doc! { "update" => enclose(stages, slot) },
    };
    let mut query = Builder::new();
    query.put("_id", slot);
    if before.is_none() || matches!(update, Some(Update::Operators(operators)) if is_positional(operators)) {
        // The filter seeds an upsert, and picks the item that `$` stands for.
        let needless: &[&str] =
            if before.is_none() { &["$text", "$where"] } else { &["$text", "$where", "$expr"] };
        query.extend(rename_conditions(statement.filter.without(needless).finish().doc()).iter());
    }
    let mut constants = variables.unwrap_or_default().without(&[]);
    for constant in statement.fields.get_doc("c").unwrap_or_default() {
        constants.put(constant.name, doc! { "$literal" => constant.value });
    }
    // Shards of different builds may each have their own version of it.
    let default_collation = collection.portable_collation();
    let default_collation = default_collation.as_ref().map(Document::doc);
    let command = doc! {
        "findAndModify" => SCRATCH,
        "query" => query.finish(),
        "update" => change.get("update"),
        "arrayFilters" => statement.fields.get("arrayFilters"),
        "collation" => statement.collation.filter(|collation| !collation.is_empty()).or(default_collation),
        "let" => constants.finish(),
        "upsert" => before.is_none(),
        "new" => true,
        "writeConcern" => doc! { "w" => 1 },
        "$db" => INTERNAL_DB,
    };
    let reply = on_a_copy(request, ticket, shard, slot, before, command).await?;
    let unmatched =
        || Error::unsupported("this filter with a positional update that may change the shard key");
    let result = reply.get_doc("value").ok_or_else(unmatched)?;
    match update {
        Some(Update::Pipeline(_)) => {
            let after = result.get_doc("result").unwrap_or_default();
            with_id(after, after.get("_id"), id)
        }
        _ if before.is_some() && !result.has(REAL_ID) => Err(immutable_id()),
        _ => with_id(result, result.get(REAL_ID), id),
    }
}

/// Runs `command` while the scratch collection has a copy of `before` in `slot`.
async fn on_a_copy(
    request: &Request,
    ticket: &Ticket,
    shard: &ShardName,
    slot: ObjectId,
    before: Option<&Document>,
    command: Document,
) -> Result<Document> {
    let backend = request.proxy.shard(ticket.catalog(), shard)?;
    let write = |name: &str, list: &str, statement: Document| {
        doc! { name => SCRATCH, list => [statement], "writeConcern" => doc! { "w" => 1 }, "$db" => INTERNAL_DB }
    };
    let computed = async {
        if let Some(before) = before {
            let mut copy = Builder::with_capacity(before.as_bytes().len() + 48);
            copy.put("_id", slot).put(REAL_ID, before.get("_id"));
            copy.extend(before.iter().filter(|field| field.name != b"_id"));
            backend.write(write("insert", "documents", copy.finish())).await?;
        }
        backend.run(command).await
    };
    let reply = computed.await;
    let seconds =
        (SystemTime::now() - ABANDONED).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    let old = doc! { "$lt" => ObjectId::from_parts(seconds as u32, [0; 5], [0; 3]) };
    let spent = doc! { "$or" => [doc! { "_id" => slot }, doc! { "_id" => old }] };
    let delete = write("delete", "deletes", doc! { "q" => spent, "limit" => 0 });
    request.proxy.spawn(async move { drop(backend.run(delete).await) });
    reply
}

/// `document` as it would be stored: first the `_id` that it is `given`, must keep, or gets anew.
fn with_id(document: Doc<'_>, given: Option<Value<'_>>, kept: Option<Value<'_>>) -> Result<Document> {
    if given.zip(kept).is_some_and(|(given, kept)| !order::equal(given, kept)) {
        return Err(immutable_id());
    }
    let mut stored = Builder::with_capacity(document.as_bytes().len() + 24);
    match given.or(kept) {
        Some(id) => stored.put("_id", id),
        None => stored.put("_id", ObjectId::new()),
    };
    Ok(stored.extend(document.iter().filter(|field| !matches!(field.key(), "_id" | REAL_ID))).finish())
}

fn immutable_id() -> Error {
    Error::new(
        Code::IMMUTABLE_FIELD,
        "Performing an update on the path '_id' would modify the immutable field '_id'",
    )
}

/// The stages, run on the document as it really is, with their result kept in a field.
fn enclose(stages: Doc<'_>, slot: ObjectId) -> Array {
    let mut all = Array::new();
    all.push(doc! { "$set" => doc! { "_id" => format!("${REAL_ID}") } }).push(doc! { "$unset" => REAL_ID });
    for stage in stages.values() {
        all.push(stage);
    }
    all.push(doc! { "$replaceWith" => doc! { "_id" => slot, "result" => "$$ROOT" } });
    all
}

fn is_positional(operators: Doc<'_>) -> bool {
    operators.docs().flatten().any(|target| target.key().split('.').any(|part| part == "$"))
}

fn rename_targets(operators: Doc<'_>) -> Document {
    let mut renamed = Builder::new();
    for operator in operators {
        let Some(targets) = operator.value.as_doc() else {
            renamed.copy(operator);
            continue;
        };
        renamed.nest(operator.key(), |out| {
            for target in targets {
                match target.value.as_str().filter(|_| operator.name == b"$rename") {
                    Some(to) => {
                        out.put(rename(target.name), String::from_utf8_lossy(&rename(to.as_bytes())).as_ref())
                    }
                    None => out.put(rename(target.name), target.value),
                };
            }
        });
    }
    renamed.finish()
}

fn rename_conditions(filter: Doc<'_>) -> Document {
    let mut renamed = Builder::new();
    for condition in filter {
        match condition.value.as_array().filter(|_| matches!(condition.key(), "$and" | "$or" | "$nor")) {
            Some(parts) => {
                renamed.put(condition.name, parts.docs().map(rename_conditions).collect::<Array>())
            }
            None => renamed.put(rename(condition.name), condition.value),
        };
    }
    renamed.finish()
}

fn rename(path: &[u8]) -> Vec<u8> {
    match path.strip_prefix(b"_id") {
        Some(rest) if rest.is_empty() || rest.starts_with(b".") => [REAL_ID.as_bytes(), rest].concat(),
        _ => path.to_vec(),
    }
}
