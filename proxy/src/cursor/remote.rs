//! A cursor on one shard.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, join_all, try_join_all};
use shardgate_backend::Server;
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Command, Doc, Document, Error, Namespace, Result, cursor, doc};
use tokio_util::task::AbortOnDropHandle;

use super::{Batch, BoxStream, Stream};
use crate::Request;
use crate::gate::Ticket;
use crate::request::{Reply, is_unreachable, translate};

/// What a shard is asked for at a time. A merge holds at most two such batches from each.
const BATCH_BYTES: usize = 1 << 20;
const KILL_WITHIN: Duration = Duration::from_secs(10);

/// Names a cursor on a shard, and kills it when dropped unless it has ended.
pub(crate) struct Handle {
    /// The request that opened it: `getMore` needs the same user, session and API parameters.
    request: Arc<Request>,
    ticket: Ticket,
    shard: ShardName,
    server: Arc<Server>,
    pub(super) namespace: Namespace,
    /// 0 once it has ended.
    pub(super) id: i64,
}

impl Handle {
    /// Takes over the cursor in a successful reply.
    pub fn new(request: &Arc<Request>, ticket: &Ticket, shard: &ShardName, reply: &Reply) -> Result<Handle> {
        let cursor = cursor_in(&reply.document)?;
        Ok(Handle {
            request: request.clone(),
            ticket: ticket.clone(),
            shard: shard.clone(),
            server: reply.server.clone(),
            namespace: Namespace::parse(cursor.get_str("ns").unwrap_or_default())?,
            id: cursor.get_i64("id").unwrap_or_default(),
        })
    }

    /// The shard's reply to a `getMore` with these further options.
    pub(super) async fn get_more(&mut self, options: Doc<'_>) -> Result<Document> {
        let command = self
            .command(doc! { "getMore" => self.id, "collection" => self.namespace.collection() }, options)?;
        let reply = match self.request.is_tailable() {
            true => self.server.send_awaiting(&self.request.login, &command, None).await?,
            false => self.request.transmit(&self.server, &command, &self.ticket).await?,
        };
        let reply = translate(reply, &self.shard);
        self.id = cursor_in(&reply)?.get_i64("id").unwrap_or_default();
        Ok(reply)
    }

    fn command(&self, start: Document, options: Doc<'_>) -> Result<Command> {
        let body = start.without(&[]).extend(options).put("$db", self.namespace.db()).finish();
        Ok(self.request.shared_fields(body.doc())?.finish().into())
    }

    pub fn into_stream(self, first: Vec<Document>) -> BoxStream {
        Box::new(Remote { first: Some(first), document_bytes: 0, state: State::Idle(self) })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.id == 0 {
            return;
        }
        let kill = doc! { "killCursors" => self.namespace.collection(), "cursors" => [self.id], "$db" => self.namespace.db() };
        let (server, login) = (self.server.clone(), self.request.login.clone());
        // Best effort: the shard closes an abandoned cursor by itself in the end.
        self.request.proxy.spawn(async move {
            let _ = tokio::time::timeout(KILL_WITHIN, server.send(&login, &kill.into(), None)).await;
        });
    }
}

/// Runs a command that returns a cursor, as the client, and streams its documents.
pub(crate) async fn open(
    request: &Arc<Request>,
    ticket: &Ticket,
    shard: &ShardName,
    command: impl Into<Command>,
) -> Result<BoxStream> {
    let reply = request.exchange(ticket, shard, command.into()).await?;
    Ok(Handle::new(request, ticket, shard, &reply)?.into_stream(batch_in(&reply.document)?))
}

/// [`open`] on each shard at once. The first error stops the others.
pub(crate) async fn open_all(
    request: &Arc<Request>,
    ticket: &Ticket,
    commands: Vec<(ShardName, Document)>,
) -> Result<Vec<BoxStream>> {
    try_join_all(commands.iter().map(|(shard, command)| open(request, ticket, shard, command.clone()))).await
}

/// [`open_all`] that leaves out the shards that can't be reached, and says whether there were any.
pub(crate) async fn open_reachable(
    request: &Arc<Request>,
    ticket: &Ticket,
    commands: Vec<(ShardName, Document)>,
) -> Result<(Vec<BoxStream>, bool)> {
    let opened =
        join_all(commands.iter().map(|(shard, command)| open(request, ticket, shard, command.clone()))).await;
    let streams: Result<Vec<_>> =
        opened.into_iter().filter(|stream| !stream.as_ref().is_err_and(is_unreachable)).collect();
    streams.map(|streams| {
        let partial = streams.len() < commands.len();
        (streams, partial)
    })
}

struct Remote {
    first: Option<Vec<Document>>,
    /// The mean size of the documents in the latest batch.
    document_bytes: usize,
    state: State,
}

enum State {
    Idle(Handle),
    /// The next batch is on its way while the reader works through this one.
    ReadingAhead(AbortOnDropHandle<(Handle, Result<Document>)>),
    Gone,
}

impl Remote {
    fn batch_size(&self, want: Option<usize>) -> Document {
        let fits = BATCH_BYTES.checked_div(self.document_bytes).unwrap_or(101);
        // Small requests are rounded up: a round trip costs more than a hundred documents do.
        doc! { "batchSize" => want.map_or(fits, |want| want.max(101).min(fits)).max(1) }
    }

    async fn read(&mut self, want: Option<usize>) -> Result<Batch> {
        let first = self.first.take();
        let is_first = first.is_some();
        let options = self.batch_size(want);
        let (mut handle, documents) = match (std::mem::replace(&mut self.state, State::Gone), first) {
            (State::Idle(handle), Some(first)) => (handle, first),
            (State::Idle(mut handle), None) => {
                let reply = handle.get_more(options.doc()).await?;
                (handle, batch_in(&reply)?)
            }
            (State::ReadingAhead(task), _) => {
                let (handle, reply) =
                    task.await.map_err(|_| Error::internal("a cursor's read was cancelled"))?;
                (handle, batch_in(&reply?)?)
            }
            (State::Gone, _) => return Err(Error::internal("a cursor was read past its end")),
        };
        let bytes: usize = documents.iter().map(|document| document.as_bytes().len()).sum();
        self.document_bytes = bytes.checked_div(documents.len()).unwrap_or(self.document_bytes);
        let last = handle.id == 0;
        // A transaction runs one command at a time on each shard, and one that ends takes its cursors with it.
        let reads_ahead = !is_first
            && want.is_none_or(|want| want > documents.len())
            && handle.request.transaction.is_none();
        self.state = match () {
            () if last => State::Gone,
            () if reads_ahead => {
                let options = self.batch_size(want.map(|want| want - documents.len()));
                State::ReadingAhead(AbortOnDropHandle::new(tokio::spawn(async move {
                    let reply = handle.get_more(options.doc()).await;
                    (handle, reply)
                })))
            }
            () => State::Idle(handle),
        };
        Ok(Batch { documents, last })
    }
}

impl Stream for Remote {
    fn next(&mut self, want: Option<usize>) -> BoxFuture<'_, Result<Batch>> {
        Box::pin(self.read(want))
    }
}

fn cursor_in(reply: &Document) -> Result<Doc<'_>> {
    Error::check(reply.doc())?;
    reply.get_doc("cursor").ok_or_else(|| Error::internal("a shard's reply has no cursor"))
}

/// The documents in a reply to `find`, `aggregate` or `getMore`. They share the reply's buffer.
pub(crate) fn batch_in(reply: &Document) -> Result<Vec<Document>> {
    Error::check(reply.doc())?;
    cursor::documents(reply)
}
