//! The whole input of some stages, where a `mongod` can read it.

use std::sync::Arc;

use futures::future::BoxFuture;
use shardgate_backend::{Login, ReadPreference};
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Doc, Document, INTERNAL_DB, Result, doc};

use super::streams::{bytes_of, chain, read_up_to};
use super::temporary::Temporary;
use super::{LARGE_BATCH, Run};
use crate::cursor::{self, Batch, BoxStream, Handle, Stream};

/// The most that is sent inside a command, stages included.
const INLINE_BYTES: usize = 8 << 20;

pub(in crate::aggregate) struct Gathered {
    shard: ShardName,
    rows: Rows,
}

enum Rows {
    Inline(Vec<Document>),
    Spilled(Arc<Temporary>),
}

impl Gathered {
    /// Reads all of `input`, to run `stages` over it on `shard`.
    pub async fn new(
        run: &Run,
        input: BoxStream,
        shard: &ShardName,
        stages: &[Document],
    ) -> Result<Gathered> {
        let room = INLINE_BYTES.saturating_sub(bytes_of(stages) + run.variables.as_bytes().len());
        let rows = match read_up_to(input, room).await? {
            (rows, None) if bytes_of(&rows) <= room => Rows::Inline(rows),
            (rows, rest) => {
                let proxy = &run.settings.reader.proxy;
                let backend = proxy.shard(run.ticket().catalog(), shard)?;
                Rows::Spilled(Temporary::fill(proxy, backend, chain(Box::new(rows), rest)).await?.into())
            }
        };
        Ok(Gathered { shard: shard.clone(), rows })
    }

    /// `stages` must name no collection, since they may run with Shardgate's account.
    pub async fn read(&self, run: &Run, stages: &[Document]) -> Result<BoxStream> {
        match &self.rows {
            Rows::Inline(rows) if stages.is_empty() => Ok(Box::new(rows.clone())),
            Rows::Inline(rows) => run.evaluate(&self.shard, rows, stages).await,
            Rows::Spilled(temporary) => {
                let (handle, reply) = self.on_spilled(run, temporary, stages, Doc::EMPTY).await?;
                let stream = handle.into_stream(cursor::batch_in(&reply)?);
                Ok(Box::new(Reading { stream, _temporary: temporary.clone() }))
            }
        }
    }

    /// Runs an `$out` that the client is known to have the right to, and returns the reply.
    pub async fn write(&self, run: &Run, stage: &Document, options: Doc<'_>) -> Result<Document> {
        let stages = std::slice::from_ref(stage);
        match &self.rows {
            Rows::Inline(rows) => {
                let command = run.over(rows, stages).extend(options).finish();
                run.settings.evaluator.run(run.ticket(), &self.shard, command).await
            }
            Rows::Spilled(temporary) => Ok(self.on_spilled(run, temporary, stages, options).await?.1),
        }
    }

    async fn on_spilled(
        &self,
        run: &Run,
        temporary: &Temporary,
        stages: &[Document],
        options: Doc<'_>,
    ) -> Result<(Handle, Document)> {
        // The Stable API's limits are the client's, and the read below goes past them.
        let evaluator = &run.settings.evaluator;
        let mut request =
            evaluator.derive(evaluator.spec, evaluator.body().without(&["apiStrict"]).finish())?;
        request.deadline = evaluator.deadline;
        (request.login, request.read_preference) = (Login::own(), ReadPreference::PRIMARY);
        let request = Arc::new(request);
        let stages = [&Temporary::unpacking(), stages].concat();
        let mut command = run.command(Some(temporary.namespace()), &stages, LARGE_BATCH);
        command.put("hint", doc! { "$natural" => 1 }).put("readConcern", doc! { "level" => "local" });
        command.put("collectionUUID", temporary.uuid()).extend(options).put("$db", INTERNAL_DB);
        let reply = request.exchange(run.ticket(), &self.shard, command.finish().into()).await?;
        let handle = Handle::new(&request, run.ticket(), &self.shard, &reply)?;
        Ok((handle, reply.document))
    }
}

/// Keeps a temporary collection for as long as it is being read.
struct Reading {
    stream: BoxStream,
    _temporary: Arc<Temporary>,
}

impl Stream for Reading {
    fn next(&mut self, want: Option<usize>) -> BoxFuture<'_, Result<Batch>> {
        self.stream.next(want)
    }
}
