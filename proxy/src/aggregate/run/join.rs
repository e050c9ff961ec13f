//! Joins a stream with a collection on other shards, keeping the stream's order.
//!
//! Each document gets a key that decides its matches. Matches are fetched for several keys at once,
//! and kept while there is room, since keys repeat.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use futures::future::{BoxFuture, try_join_all};
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Code, Document, Error, MAX_DOCUMENT_BYTES, Result, Value, doc};

use super::path::{local_values, with_path};
use super::steps::CHUNK_BYTES;
use super::streams::{Chunks, bytes_of, chain, read_up_to};
use super::{Run, graph, lookup};
use crate::aggregate::plan::{Join, Method};
use crate::cursor::{self, Batch, BoxStream, Stream};

const OUTPUT_BYTES: usize = 1 << 20;
const KEPT_BYTES: usize = 8 << 20;
/// How much of one key's matches is read before their turn.
const AHEAD_BYTES: usize = 256 << 10;
/// The most keys in one batched query.
const BATCH_KEYS: usize = 2000;
/// The most queries for single keys that run at once.
const QUERIES: usize = 8;

pub(super) fn stream(run: Run, join: Arc<Join>, input: BoxStream, merger: ShardName) -> BoxStream {
    Box::new(Joining {
        run,
        join,
        merger,
        input: Chunks::new(input, CHUNK_BYTES),
        waiting: VecDeque::new(),
        seen: 0,
        found: HashMap::new(),
        found_bytes: 0,
        batch_keys: BATCH_KEYS,
        unwinding: None,
    })
}

struct Joining {
    run: Run,
    join: Arc<Join>,
    merger: ShardName,
    input: Chunks,
    /// Documents, each with its key: `{values: [local values], inputs: {evaluated expressions}}`.
    waiting: VecDeque<(Document, Document)>,
    seen: usize,
    found: HashMap<Document, Found>,
    found_bytes: usize,
    /// Shrinks when a batch's matches don't fit in memory.
    batch_keys: usize,
    unwinding: Option<Unwinding>,
}

struct Found {
    documents: Vec<Document>,
    rest: Option<BoxStream>,
}

struct Unwinding {
    document: Document,
    ready: std::vec::IntoIter<Document>,
    rest: Option<BoxStream>,
    index: i64,
}

impl Stream for Joining {
    fn next(&mut self, want: Option<usize>) -> BoxFuture<'_, Result<Batch>> {
        Box::pin(async move {
            let (mut documents, mut bytes) = (Vec::new(), 0);
            while bytes < OUTPUT_BYTES {
                let is_ready = self.waiting.front().is_some_and(|(_, key)| self.found.contains_key(key));
                let joined = match () {
                    () if self.unwinding.is_some() => self.unwind().await?,
                    () if is_ready => self.attach().await?,
                    () if !documents.is_empty() || (self.waiting.is_empty() && self.input.is_done()) => break,
                    () if self.waiting.is_empty() => self.read_input(want).await.map(|()| None)?,
                    () => self.fetch().await.map(|()| None)?,
                };
                bytes += bytes_of(joined.as_slice());
                documents.extend(joined);
            }
            Ok(Batch {
                documents,
                last: self.unwinding.is_none() && self.waiting.is_empty() && self.input.is_done(),
            })
        })
    }
}

impl Joining {
    async fn read_input(&mut self, want: Option<usize>) -> Result<()> {
        let documents = self.input.next(want).await?;
        let mut inputs = Vec::new();
        if !self.join.inputs.is_empty() && !documents.is_empty() {
            let stages = [doc! { "$replaceWith" => self.join.inputs }];
            inputs = cursor::collect(self.run.evaluate(&self.merger, &documents, &stages).await?).await?;
        }
        let mut inputs = inputs.into_iter();
        for document in documents {
            let (mut values, mut serial) = (None, None);
            if let Method::Lookup(lookup) = &self.join.method {
                values = lookup.equality.as_ref().map(|(local, _)| local_values(document.doc(), local));
                serial = (!lookup.is_repeatable).then_some(self.seen);
            }
            let key = doc! { "values" => values, "inputs" => inputs.next(), "serial" => serial };
            self.waiting.push_back((document, key));
            self.seen += 1;
        }
        Ok(())
    }

    /// Finds the matches of the first waiting document, and of some after it.
    async fn fetch(&mut self) -> Result<()> {
        if self.found_bytes > KEPT_BYTES {
            (self.found, self.found_bytes) = (HashMap::new(), 0);
        }
        let is_batched = self.join.is_batched();
        while is_batched && self.batch_keys > 1 && lookup::is_batchable(&self.waiting[0].1) {
            let keys = self.unknown_keys(self.batch_keys, lookup::is_batchable);
            let Some(matches) = lookup::fetch_batch(&self.run, &self.join, &keys).await? else {
                self.batch_keys = keys.len() / 4;
                continue;
            };
            for (key, documents) in keys.into_iter().zip(matches) {
                self.keep(key, Found { documents, rest: None });
            }
            return Ok(());
        }
        let is_alone = |key: &Document| !is_batched || self.batch_keys <= 1 || !lookup::is_batchable(key);
        // A transaction runs one command at a time on each shard.
        let keys = self
            .unknown_keys(if self.run.settings.reader.transaction.is_some() { 1 } else { QUERIES }, is_alone);
        let (run, join) = (&self.run, &*self.join);
        let each = keys.iter().map(|key| async move {
            match &join.method {
                Method::Lookup(_) => read_up_to(lookup::fetch(run, join, key).await?, AHEAD_BYTES).await,
                Method::Graph(search) => Ok((graph::search(run, &join.from, search, key).await?, None)),
            }
        });
        let all = try_join_all(each).await?;
        for (key, (documents, rest)) in keys.into_iter().zip(all) {
            self.keep(key, Found { documents, rest });
        }
        Ok(())
    }

    fn unknown_keys(&self, most: usize, wanted: impl Fn(&Document) -> bool) -> Vec<Document> {
        let mut distinct = HashSet::new();
        let keys = self.waiting.iter().map(|(_, key)| key).filter(|key| !self.found.contains_key(*key));
        keys.filter(|key| wanted(key) && distinct.insert(*key)).take(most).cloned().collect()
    }

    fn keep(&mut self, key: Document, found: Found) {
        // An open stream holds batches of its own.
        let open = if found.rest.is_some() { OUTPUT_BYTES } else { 0 };
        self.found_bytes += bytes_of(std::slice::from_ref(&key)) + bytes_of(&found.documents) + open;
        self.found.insert(key, found);
    }

    /// Gives the first waiting document its matches, or starts to unwind them.
    async fn attach(&mut self) -> Result<Option<Document>> {
        let Some((document, key)) = self.waiting.pop_front() else { return Ok(None) };
        if self.found[&key].rest.is_some() {
            let Found { documents, rest } = self.found.remove(&key).expect("indexed above");
            let (documents, rest) = read_up_to(chain(Box::new(documents), rest), MAX_DOCUMENT_BYTES).await?;
            match rest {
                None => self.keep(key.clone(), Found { documents, rest }),
                Some(_) if self.join.unwind.is_none() => return Err(too_large()),
                Some(_) => {
                    self.unwinding =
                        Some(Unwinding { document, ready: documents.into_iter(), rest, index: 0 });
                    return Ok(None);
                }
            }
        }
        let matches = &self.found[&key].documents;
        if self.join.unwind.is_some() {
            self.unwinding =
                Some(Unwinding { document, ready: matches.clone().into_iter(), rest: None, index: 0 });
            return Ok(None);
        }
        checked(with_path(document.doc(), &self.join.output, matches))
    }

    async fn unwind(&mut self) -> Result<Option<Document>> {
        let (Some(current), Some(unwind)) = (&mut self.unwinding, &self.join.unwind) else { return Ok(None) };
        while let (0, Some(rest)) = (current.ready.len(), &mut current.rest) {
            let Batch { documents, last } = rest.next(None).await?;
            current.ready = documents.into_iter();
            current.rest.take_if(|_| last);
        }
        let matched = current.ready.next();
        let joined = (matched.is_some() || (current.index == 0 && unwind.keeps_unmatched)).then(|| {
            let joined = with_path(current.document.doc(), &self.join.output, &matched);
            match (&unwind.index, &matched) {
                (Some(path), Some(_)) => with_path(joined.doc(), path, &current.index),
                (Some(path), None) => with_path(joined.doc(), path, &Value::NULL),
                (None, _) => joined,
            }
        });
        current.index += 1;
        self.unwinding.take_if(|_| matched.is_none());
        joined.map_or(Ok(None), checked)
    }
}

fn checked(joined: Document) -> Result<Option<Document>> {
    if joined.as_bytes().len() > MAX_DOCUMENT_BYTES { Err(too_large()) } else { Ok(Some(joined)) }
}

fn too_large() -> Error {
    let message = "a document and its matches from other shards pass 16 MB; follow the join with an $unwind of its output";
    Error::new(Code::BSON_OBJECT_TOO_LARGE, message)
}
