//! Cursors: reading the shards', combining them, and serving the result to a client.

mod commands;
mod merge;
mod page;
mod registry;
mod remote;
mod spool;
mod stream;

use std::sync::Arc;

use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Command, Document, Namespace, Result};

pub(crate) use commands::COMMANDS;
pub(crate) use merge::{SORT_KEY, SortKeys, descending, encode_sort_key, merge_sorted};
pub(crate) use page::{FIRST_BATCH, Paging, whole_reply};
pub(crate) use registry::{Cursors, evict, expire};
pub(crate) use remote::{Handle, batch_in, open, open_all, open_reachable};
pub(crate) use shardgate_protocol::cursor::{first, id};
pub(crate) use spool::drain as spool;
pub(crate) use stream::{Batch, BoxStream, Stream, collect, filter_map, union, window};

use crate::Request;
use crate::gate::Ticket;
use page::Pager;
use registry::Source;

/// Sends a command to one shard and returns its reply as bytes. A cursor in it becomes the
/// client's, and its `getMore`s are forwarded the same way.
pub(crate) async fn forward(
    request: &Arc<Request>,
    ticket: &Ticket,
    shard: &ShardName,
    command: impl Into<Command>,
) -> Result<Document> {
    let reply = request.exchange(ticket, shard, command.into()).await?;
    if id(&reply.document).is_some_and(|id| id != 0) {
        let handle = Handle::new(request, ticket, shard, &reply)?;
        // Ids are random, so the shard's own serves, and the reply needs no change.
        registry::keep(request, Some(ticket), handle.id, handle.namespace.clone(), Source::Forward(handle))?;
    }
    Ok(reply.document)
}

/// Replies with a stream's first batch, and keeps a cursor for the rest.
/// `ticket` is the one that the stream reads by; barriers use it to find the cursor.
pub(crate) async fn reply(
    request: &Arc<Request>,
    ticket: Option<&Ticket>,
    namespace: Namespace,
    stream: BoxStream,
    paging: Paging,
) -> Result<Document> {
    let mut pager = Pager::new(stream, paging.partial);
    let documents = pager.page(Some(paging.first.unwrap_or(page::FIRST_BATCH))).await?;
    let id = if pager.is_done() || paging.single { 0 } else { rand::random_range(1..=i64::MAX) };
    let reply = page::reply(request, "firstBatch", id, &namespace, &documents, paging.partial);
    if id != 0 {
        registry::keep(request, ticket, id, namespace, Source::Merged(pager))?;
    }
    Ok(reply)
}
