//! Replies that carry a cursor: `{cursor: {id, ns, firstBatch | nextBatch}}`.

use crate::{Code, Doc, Document, Error, Result};

fn array(reply: &Document) -> Option<Doc<'_>> {
    let cursor = reply.get_doc("cursor")?;
    cursor.iter().find(|field| matches!(field.name, b"firstBatch" | b"nextBatch"))?.value.as_array()
}

/// The batch's documents, which share the reply's buffer. A reply without a batch is not an empty one.
pub fn documents(reply: &Document) -> Result<Vec<Document>> {
    let batch = array(reply).filter(|_| id(reply).is_some());
    let batch = batch.ok_or_else(|| Error::new(Code::PROTOCOL_ERROR, "a shard's reply has no cursor"))?;
    Ok(batch.docs().map(|document| reply.share(document)).collect())
}

/// The array of documents, which is empty if `reply` has no cursor.
pub fn batch(reply: &Document) -> Doc<'_> {
    array(reply).unwrap_or_default()
}

pub fn first(reply: &Document) -> Option<Doc<'_>> {
    batch(reply).docs().next()
}

/// 0 once the cursor has ended, and `None` if `reply` has no cursor.
pub fn id(reply: &Document) -> Option<i64> {
    reply.get_doc("cursor")?.get_i64("id")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Array, doc};

    #[test]
    fn only_a_whole_cursor_is_an_empty_result() {
        let read = |cursor| documents(&doc! { "cursor" => cursor, "ok" => 1.0 }).map_err(|error| error.code);
        assert_eq!(read(Some(doc! { "id" => 0i64, "nextBatch" => Array::new() })), Ok(Vec::new()));
        for cursor in [None, Some(doc! { "id" => 0i64 }), Some(doc! { "firstBatch" => Array::new() })] {
            assert_eq!(read(cursor), Err(Code::PROTOCOL_ERROR));
        }
    }
}
