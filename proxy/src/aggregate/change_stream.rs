//! Change streams, which pass through where one shard's oplog has every event and no move's copies.
//!
//! The cursor keeps its ticket, so sharding or moving what it watches ends it at the barrier.

use std::sync::Arc;

use shardgate_backend::records::history;
use shardgate_config_store::catalog::Catalog;
use shardgate_protocol::{Code, Doc, Document, Error, Namespace, Result, is_system_db};

use super::pipeline::Pipeline;
use super::query::{Reads, refuse_repeats};
use crate::commands::Needs;
use crate::gate::{Access, Touch};
use crate::{Request, auth, cursor, databases, target};

pub(super) async fn open(request: Arc<Request>, pipeline: Pipeline) -> Result<Document> {
    let (db, namespace) = (&*request.db, pipeline.query.namespace.as_ref());
    let spec = pipeline.query.stages[0].spec("$changeStream").unwrap_or_default();
    refuse_repeats(spec, "$changeStream")?;
    if spec.flag("allChangesForCluster") || is_system_db(db) {
        return Err(Error::unsupported("a change stream on the whole cluster, or on its own databases"));
    }
    let catalog = request.proxy.gate.catalog();
    if pipeline.output.is_some()
        || !Reads::of_stages(&catalog, db, &pipeline.query.stages)?.namespaces.is_empty()
    {
        return Err(Error::new(
            Code::ILLEGAL_OPERATION,
            "a $changeStream pipeline cannot read or write a collection",
        ));
    }
    if !catalog.databases.contains_key(db) {
        // Otherwise its first write could put the database on another shard than the one being watched.
        let action = "changeStream";
        auth::require(
            &request,
            if namespace.is_some() { Needs::Collection(action) } else { Needs::Database(action) },
        )
        .await?;
        databases::place(&request.proxy, db, Access::Write).await?;
    }
    let (ticket, ()) =
        request.admit(Access::Read, |catalog| Ok(((), vec![watched(catalog, db, namespace)?]))).await?;
    let shard = target::primary(ticket.catalog(), db)?;
    if let Some(asked) = starting_time(spec)? {
        let backend = request.proxy.shard(ticket.catalog(), shard)?;
        let start = history::start(&backend, db, namespace.map(Namespace::collection)).await?;
        if start.is_some_and(|start| asked < start) {
            let message = "the change stream cannot start at that point: what it watches has been sharded or moved since";
            return Err(Error::new(Code::CHANGE_STREAM_FATAL_ERROR, message)
                .with_label("NonResumableChangeStreamError"));
        }
    }
    cursor::forward(&request, &ticket, shard, request.command.clone()).await
}

fn watched(catalog: &Catalog, db: &str, namespace: Option<&Namespace>) -> Result<Touch> {
    let placed = match namespace {
        Some(namespace) => catalog.collections.get(namespace),
        None => catalog.collections.values().find(|collection| collection.namespace.db() == db),
    };
    match placed {
        Some(placed) => {
            let what = if placed.unsplittable { "has been moved" } else { "is sharded" };
            Err(Error::unsupported(format!("a change stream that covers {}, which {what}", placed.namespace)))
        }
        None => Ok(namespace.map_or_else(|| Touch::Database(db.into()), Touch::whole)),
    }
}

/// Where in the past a stream starts, if it does.
fn starting_time(spec: Doc<'_>) -> Result<Option<u64>> {
    let Some(token) = spec.get_doc("resumeAfter").or(spec.get_doc("startAfter")) else {
        let time = spec.get("startAtOperationTime").and_then(|time| time.as_timestamp());
        return Ok(time.map(|time| u64::from(time.time) << 32 | u64::from(time.increment)));
    };
    // A token is a key string in hexadecimal, whose first value is the time.
    let digits = token.get_str("_data").and_then(|data| data.strip_prefix("82")?.get(..16));
    let time = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
    time.map(Some).ok_or_else(|| Error::new(Code::FAILED_TO_PARSE, "that is not a resume token"))
}
