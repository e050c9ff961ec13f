//! Cutting a stream into the batches that a client asks for.

use std::collections::VecDeque;

use shardgate_protocol::{Builder, Document, Error, MAX_DOCUMENT_BYTES, Namespace, Result};

use super::{Batch, BoxStream};
use crate::Request;

/// The size of a first batch that the client didn't choose.
pub(crate) const FIRST_BATCH: usize = 101;
/// A batch of no given size reads no further once it has this much, so that the client and the shards work at once.
const ENOUGH_BYTES: usize = 512 << 10;
/// What a document costs in an array beside its own bytes, at most.
const ITEM_BYTES: usize = 10;

/// How a client wants its first batch.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Paging {
    pub first: Option<usize>,
    /// Keep no cursor.
    pub single: bool,
    /// A shard was left out, as the client allowed.
    pub partial: bool,
}

impl Paging {
    /// From the `batchSize` and `singleBatch` options of `find`.
    pub fn from_find_options(request: &Request) -> Result<Paging> {
        let first = request.count_option("batchSize")?;
        Ok(Paging { first, single: request.body().flag("singleBatch"), partial: false })
    }

    /// From the `cursor: {batchSize}` option of `aggregate` and the `list` commands.
    pub fn from_cursor_option(request: &Request) -> Result<Paging> {
        let size = request.doc_option("cursor")?.and_then(|cursor| cursor.get("batchSize"));
        let invalid = || Error::bad_value("cursor.batchSize must be a whole number that is not negative");
        let first = size.map(|size| size.as_i64().and_then(|size| size.try_into().ok()).ok_or_else(invalid));
        Ok(Paging { first: first.transpose()?, ..Paging::default() })
    }
}

pub(super) struct Pager {
    /// Absent once it has given its last batch.
    pub stream: Option<BoxStream>,
    ready: VecDeque<Document>,
    pub partial: bool,
}

impl Pager {
    pub fn new(stream: BoxStream, partial: bool) -> Pager {
        Pager { stream: Some(stream), ready: VecDeque::new(), partial }
    }

    pub fn is_done(&self) -> bool {
        self.stream.is_none() && self.ready.is_empty()
    }

    /// The next `size` documents, or as many as one reply holds.
    pub async fn page(&mut self, size: Option<usize>) -> Result<Vec<Document>> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        while size.is_none_or(|size| page.len() < size) {
            if let Some(document) = self.ready.pop_front() {
                bytes += document.as_bytes().len() + ITEM_BYTES;
                if bytes > MAX_DOCUMENT_BYTES && !page.is_empty() {
                    self.ready.push_front(document);
                    break;
                }
                page.push(document);
                continue;
            }
            let Some(stream) = self.stream.as_mut().filter(|_| size.is_some() || bytes < ENOUGH_BYTES) else {
                break;
            };
            let Batch { documents, last } = stream.next(size.map(|size| size - page.len())).await?;
            self.ready = documents.into();
            self.stream.take_if(|_| last);
        }
        Ok(page)
    }
}

pub(super) fn reply(
    request: &Request,
    batch_name: &str,
    id: i64,
    namespace: &Namespace,
    documents: &[Document],
    partial: bool,
) -> Document {
    let bytes: usize = documents.iter().map(|document| document.as_bytes().len() + ITEM_BYTES).sum();
    Builder::with_capacity(bytes + namespace.as_str().len() + 160)
        .nest("cursor", |cursor| {
            cursor.put(batch_name, documents).put("id", id).put("ns", namespace);
            cursor.put("partialResultsReturned", partial.then_some(true));
        })
        .put("ok", 1.0)
        .put("operationTime", request.operation_time())
        .finish()
}

/// A cursor reply that holds a whole result, which the caller knows to fit.
pub(crate) fn whole_reply(request: &Request, namespace: &Namespace, documents: &[Document]) -> Document {
    reply(request, "firstBatch", 0, namespace, documents, false)
}
