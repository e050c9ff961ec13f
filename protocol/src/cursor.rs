//! Replies that carry a cursor: `{cursor: {id, ns, firstBatch | nextBatch}}`.

use crate::{Doc, Document};

/// The array of documents, which is empty if `reply` has no cursor.
pub fn batch(reply: &Document) -> Doc<'_> {
    let cursor = reply.get_doc("cursor").unwrap_or_default();
    let batch = cursor.iter().find(|field| matches!(field.name, b"firstBatch" | b"nextBatch"));
    batch.and_then(|batch| batch.value.as_array()).unwrap_or_default()
}

/// The documents of the [`batch`], which share the reply's buffer.
pub fn documents(reply: &Document) -> Vec<Document> {
    batch(reply).docs().map(|document| reply.share(document)).collect()
}

pub fn first(reply: &Document) -> Option<Doc<'_>> {
    batch(reply).docs().next()
}

/// 0 once the cursor has ended, and `None` if `reply` has no cursor.
pub fn id(reply: &Document) -> Option<i64> {
    reply.get_doc("cursor")?.get_i64("id")
}
