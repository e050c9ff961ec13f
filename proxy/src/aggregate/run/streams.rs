//! The stream shapes that steps are made of.

use std::collections::VecDeque;

use futures::future::BoxFuture;
use shardgate_protocol::{Document, Result};

use crate::cursor::{Batch, BoxStream, Stream};

/// What a document costs in an array or a queue beside its own bytes, about.
const ITEM_BYTES: usize = 32;

pub(in crate::aggregate) fn bytes_of(documents: &[Document]) -> usize {
    documents.iter().map(|document| document.as_bytes().len() + ITEM_BYTES).sum()
}

/// A stream that isn't opened until it is read.
pub(super) fn deferred(open: impl Future<Output = Result<BoxStream>> + Send + 'static) -> BoxStream {
    Box::new(Deferred { open: Some(Box::pin(open)), stream: Box::new(Vec::new()) })
}

struct Deferred {
    open: Option<BoxFuture<'static, Result<BoxStream>>>,
    stream: BoxStream,
}

impl Stream for Deferred {
    fn next(&mut self, want: Option<usize>) -> BoxFuture<'_, Result<Batch>> {
        Box::pin(async move {
            if let Some(open) = self.open.take() {
                self.stream = open.await?;
            }
            self.stream.next(want).await
        })
    }
}

/// All of `first`, then all of `second` if there is one.
pub(in crate::aggregate) fn chain(first: BoxStream, second: Option<BoxStream>) -> BoxStream {
    match second {
        Some(second) => Box::new(Chain { current: first, second: Some(second) }),
        None => first,
    }
}

struct Chain {
    current: BoxStream,
    second: Option<BoxStream>,
}

impl Stream for Chain {
    fn next(&mut self, want: Option<usize>) -> BoxFuture<'_, Result<Batch>> {
        Box::pin(async move {
            let mut batch = self.current.next(want).await?;
            if let Some(second) = self.second.take_if(|_| batch.last) {
                (self.current, batch.last) = (second, false);
            }
            Ok(batch)
        })
    }
}

/// The same stream, once it has given its first batch without failing.
pub(super) async fn primed(mut stream: BoxStream, want: Option<usize>) -> Result<BoxStream> {
    let Batch { documents, last } = stream.next(want.filter(|want| *want > 0)).await?;
    Ok(chain(Box::new(documents), (!last).then_some(stream)))
}

/// Reads until the stream ends or has given more than `limit` bytes. Returns the stream too if it has more.
pub(super) async fn read_up_to(
    mut stream: BoxStream,
    limit: usize,
) -> Result<(Vec<Document>, Option<BoxStream>)> {
    let (mut all, mut bytes) = (Vec::new(), 0);
    while bytes <= limit {
        let Batch { documents, last } = stream.next(None).await?;
        bytes += bytes_of(&documents);
        all.extend(documents);
        if last {
            return Ok((all, None));
        }
    }
    Ok((all, Some(stream)))
}

/// Cuts a stream into batches that fit in a command.
pub(in crate::aggregate) struct Chunks {
    stream: Option<BoxStream>,
    ready: VecDeque<Document>,
    bytes: usize,
}

impl Chunks {
    /// A chunk has at most `bytes`, unless it is one document.
    pub fn new(stream: BoxStream, bytes: usize) -> Chunks {
        Chunks { stream: Some(stream), ready: VecDeque::new(), bytes }
    }

    pub fn is_done(&self) -> bool {
        self.stream.is_none() && self.ready.is_empty()
    }

    /// Empty only at the end.
    pub async fn next(&mut self, want: Option<usize>) -> Result<Vec<Document>> {
        while let (true, Some(stream)) = (self.ready.is_empty(), &mut self.stream) {
            let Batch { documents, last } = stream.next(want).await?;
            self.ready = documents.into();
            self.stream.take_if(|_| last);
        }
        let mut bytes = 0;
        let fitting = self.ready.iter().take_while(|document| {
            bytes += bytes_of(std::slice::from_ref(document));
            bytes <= self.bytes
        });
        let count = fitting.count().max(1).min(self.ready.len());
        Ok(self.ready.drain(..count).collect())
    }
}

/// The streams that `open` gives for each chunk, one after another. It is called at least once.
pub(super) fn flat_map<F>(input: Chunks, open: F) -> BoxStream
where
    F: FnMut(Vec<Document>) -> BoxFuture<'static, Result<BoxStream>> + Send + 'static,
{
    Box::new(FlatMap { input, open, current: None })
}

struct FlatMap<F> {
    input: Chunks,
    open: F,
    current: Option<BoxStream>,
}

impl<F: FnMut(Vec<Document>) -> BoxFuture<'static, Result<BoxStream>> + Send> Stream for FlatMap<F> {
    fn next(&mut self, want: Option<usize>) -> BoxFuture<'_, Result<Batch>> {
        Box::pin(async move {
            let mut current = match self.current.take() {
                Some(current) => current,
                None => {
                    let chunk = self.input.next(want).await?;
                    (self.open)(chunk).await?
                }
            };
            let Batch { documents, last } = current.next(want).await?;
            self.current = (!last).then_some(current);
            Ok(Batch { documents, last: last && self.input.is_done() })
        })
    }
}
