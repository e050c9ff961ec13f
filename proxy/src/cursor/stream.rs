//! Streams of documents, and the simple ways to combine them.

use std::collections::VecDeque;

use futures::future::BoxFuture;
use shardgate_protocol::{Document, Result};

/// Some documents of a stream, in order.
#[derive(Debug, Default)]
pub(crate) struct Batch {
    pub documents: Vec<Document>,
    /// Nothing follows. A batch that isn't the last may still be empty.
    pub last: bool,
}

/// Dropping a stream stops its work on the shards. After an error, the last batch or a dropped
/// `next`, it is not asked again.
pub(crate) trait Stream: Send {
    /// `want` is how many more documents the reader will take at most, if it knows. A stream may give more.
    fn next(&mut self, want: Option<usize>) -> BoxFuture<'_, Result<Batch>>;
}

pub(crate) type BoxStream = Box<dyn Stream>;

/// Documents that are already here.
impl Stream for Vec<Document> {
    fn next(&mut self, _: Option<usize>) -> BoxFuture<'_, Result<Batch>> {
        Box::pin(async move { Ok(Batch { documents: std::mem::take(self), last: true }) })
    }
}

/// Reads a whole stream, which the caller knows to be small.
pub(crate) async fn collect(mut stream: BoxStream) -> Result<Vec<Document>> {
    let mut all = Vec::new();
    loop {
        let Batch { documents, last } = stream.next(None).await?;
        all.extend(documents);
        if last {
            return Ok(all);
        }
    }
}

/// All of each stream, in no order. Taking turns lets every shard read ahead at once.
pub(crate) fn union(mut streams: Vec<BoxStream>) -> BoxStream {
    if streams.len() == 1 { streams.remove(0) } else { Box::new(Union(streams.into())) }
}

struct Union(VecDeque<BoxStream>);

impl Stream for Union {
    fn next(&mut self, want: Option<usize>) -> BoxFuture<'_, Result<Batch>> {
        Box::pin(async move {
            let Some(mut stream) = self.0.pop_front() else {
                return Ok(Batch { documents: Vec::new(), last: true });
            };
            let Batch { documents, last } = stream.next(want).await?;
            if !last {
                self.0.push_back(stream);
            }
            Ok(Batch { documents, last: self.0.is_empty() })
        })
    }
}

/// Skips `skip` documents, then gives at most `limit`.
pub(crate) fn window(stream: BoxStream, skip: usize, limit: Option<usize>) -> BoxStream {
    if skip == 0 && limit.is_none() { stream } else { Box::new(Window { stream, skip, limit }) }
}

struct Window {
    stream: BoxStream,
    skip: usize,
    limit: Option<usize>,
}

impl Stream for Window {
    fn next(&mut self, want: Option<usize>) -> BoxFuture<'_, Result<Batch>> {
        Box::pin(async move {
            let want = want.into_iter().chain(self.limit).min().map(|want| want.saturating_add(self.skip));
            let mut batch = self.stream.next(want).await?;
            self.skip -= batch.documents.drain(..self.skip.min(batch.documents.len())).len();
            if let Some(limit) = &mut self.limit {
                batch.documents.truncate(*limit);
                *limit -= batch.documents.len();
                batch.last |= *limit == 0;
            }
            Ok(batch)
        })
    }
}

/// Changes each document, or drops it by returning `None`.
pub(crate) fn filter_map<F>(stream: BoxStream, change: F) -> BoxStream
where
    F: FnMut(Document) -> Option<Document> + Send + 'static,
{
    Box::new(FilterMap(stream, change))
}

struct FilterMap<F>(BoxStream, F);

impl<F: FnMut(Document) -> Option<Document> + Send> Stream for FilterMap<F> {
    fn next(&mut self, want: Option<usize>) -> BoxFuture<'_, Result<Batch>> {
        Box::pin(async move {
            let Batch { documents, last } = self.0.next(want).await?;
            Ok(Batch { documents: documents.into_iter().filter_map(&mut self.1).collect(), last })
        })
    }
}
