//! Merges sorted streams into one.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use futures::future::{BoxFuture, try_join_all};
use shardgate_protocol::{Doc, Document, Error, Result, Value, order};

use super::{Batch, BoxStream, Stream};

/// The field in which shards send each document's sort key, as an array with an item per sort field,
/// or as one value that is not an array.
pub(crate) const SORT_KEY: &str = "__shardgateSortKey";

/// Which fields of a sort specification descend. A `$meta` score always does.
pub(crate) fn descending(sort: Doc<'_>) -> Vec<bool> {
    sort.values().map(|direction| direction.as_f64().is_none_or(|direction| direction < 0.0)).collect()
}

/// Where a merge finds what orders each document.
pub(crate) enum SortKeys {
    /// In [`SORT_KEY`], which the merge removes.
    Sent,
    /// In these top-level fields, under the simple collation. It spares shards a rewrite of each document.
    Fields(Vec<String>),
}

/// Makes `key` the bytes that order a document whose [`SORT_KEY`] is `sent`.
pub(crate) fn encode_sort_key(sent: Value<'_>, descending: &[bool], key: &mut Vec<u8>) {
    let values =
        sent.as_array().unwrap_or_default().values().chain(sent.as_array().is_none().then_some(sent));
    encode(values, descending, key);
}

fn encode<'a>(values: impl Iterator<Item = Value<'a>>, descending: &[bool], key: &mut Vec<u8>) {
    key.clear();
    for (value, &descending) in values.zip(descending) {
        let start = key.len();
        order::encode(value, key);
        if descending {
            key[start..].iter_mut().for_each(|byte| *byte = !*byte);
        }
    }
}

/// An array sorts by its item that comes first, and an empty one below null.
fn sort_value<'a>(document: Doc<'a>, field: &str, descending: bool) -> Value<'a> {
    let value = document.get(field).unwrap_or(Value::NULL);
    let Some(items) = value.as_array().map(Doc::values) else { return value };
    let rank = |item: &Value<'_>| order::encoded(*item);
    if descending { items.max_by_key(rank) } else { items.min_by_key(rank) }.unwrap_or(Value::UNDEFINED)
}

/// Merges streams that are each sorted by `keys`. Ties go to the earlier stream.
pub(crate) fn merge_sorted(streams: Vec<BoxStream>, keys: SortKeys, descending: Vec<bool>) -> BoxStream {
    let input = |stream| Input { stream: Some(stream), rest: Vec::new().into_iter(), head: None };
    let inputs = streams.into_iter().map(input).collect();
    Box::new(Merge { inputs, heads: BinaryHeap::new(), keys, descending })
}

struct Merge {
    inputs: Vec<Input>,
    /// The encoded key of each input's head.
    heads: BinaryHeap<Reverse<(Vec<u8>, usize)>>,
    keys: SortKeys,
    descending: Vec<bool>,
}

struct Input {
    /// Absent once it has given its last batch.
    stream: Option<BoxStream>,
    rest: std::vec::IntoIter<Document>,
    head: Option<Document>,
}

impl Input {
    async fn refill(&mut self, want: Option<usize>) -> Result<()> {
        while let (0, Some(stream)) = (self.rest.len(), &mut self.stream) {
            let Batch { documents, last } = stream.next(want).await?;
            self.rest = documents.into_iter();
            self.stream.take_if(|_| last);
        }
        Ok(())
    }
}

impl Merge {
    /// Moves an input's next document into the heap, reusing `key`'s allocation.
    fn promote(&mut self, index: usize, mut key: Vec<u8>) -> Result<()> {
        let input = &mut self.inputs[index];
        let Some(document) = input.rest.next() else { return Ok(()) };
        match &self.keys {
            SortKeys::Sent => {
                let sent =
                    document.get(SORT_KEY).ok_or_else(|| Error::internal("a shard sent no sort key"))?;
                encode_sort_key(sent, &self.descending, &mut key);
            }
            SortKeys::Fields(fields) => {
                let each = fields.iter().zip(&self.descending);
                encode(
                    each.map(|(field, &down)| sort_value(document.doc(), field, down)),
                    &self.descending,
                    &mut key,
                );
            }
        }
        input.head = Some(document);
        self.heads.push(Reverse((key, index)));
        Ok(())
    }
}

impl Stream for Merge {
    fn next(&mut self, want: Option<usize>) -> BoxFuture<'_, Result<Batch>> {
        Box::pin(async move {
            let headless = self.inputs.iter_mut().filter(|input| input.head.is_none());
            try_join_all(headless.map(|input| input.refill(want))).await?;
            for index in 0..self.inputs.len() {
                if self.inputs[index].head.is_none() {
                    self.promote(index, Vec::new())?;
                }
            }
            let mut documents = Vec::new();
            while let Some(Reverse((key, index))) = self.heads.pop() {
                documents.extend(self.inputs[index].head.take().map(|head| match self.keys {
                    SortKeys::Sent => head.without(&[SORT_KEY]).finish(),
                    SortKeys::Fields(_) => head,
                }));
                self.promote(index, key)?;
                let input = &self.inputs[index];
                // An input that has run dry may yet hold the next document.
                if (input.head.is_none() && input.stream.is_some()) || Some(documents.len()) == want {
                    break;
                }
            }
            let last = self.heads.is_empty() && self.inputs.iter().all(|input| input.stream.is_none());
            Ok(Batch { documents, last })
        })
    }
}
