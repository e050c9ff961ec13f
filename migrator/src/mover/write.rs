//! Putting documents on a side byte for byte, and deleting exactly the ones meant.

use shardgate_protocol::{
    Array, Code, Command, Document, Element, Error, KeyRange, Kind, Result, Value, array, doc, hash,
    predicate,
};

use super::scan::id_filter;
use super::side::Side;

/// What `mongod` answers to a field that it doesn't know.
const UNKNOWN_FIELD: Code = Code(40415);
/// Documents of this many bytes fit in one statement, even with each `_id` twice more.
const COMMAND_BYTES: usize = 4 << 20;
const COMMAND_STATEMENTS: usize = 10_000;

/// A document that a unique index refused.
pub(crate) struct Collision {
    pub document: Document,
    pub error: Error,
}

impl Side {
    /// Inserts all but the duplicates, in order. It never overwrites.
    pub async fn insert(&self, documents: &[Document], validate: bool) -> Result<Vec<Collision>> {
        let start = |name| {
            self.command(name).put("ordered", false).put("bypassDocumentValidation", !validate).finish()
        };
        let mut collisions = Vec::new();
        let runs = documents.chunk_by(|a, b| has_empty_timestamp(a) == has_empty_timestamp(b));
        for batch in runs.flat_map(batches) {
            let delicate = has_empty_timestamp(&batch[0]);
            let insert = start("insert").with("bypassEmptyTsReplacement", delicate.then_some(true));
            let reply =
                match self.write(Command::from(insert).with_sequence("documents", batch.to_vec())).await {
                    Err(error) if delicate && error.code == UNKNOWN_FIELD => {
                        let upserts = batch.iter().map(as_upsert).collect();
                        self.write(Command::from(start("update")).with_sequence("updates", upserts)).await?
                    }
                    reply => reply?,
                };
            for refusal in reply.get_array("writeErrors").unwrap_or_default().docs() {
                let document = refusal.get_i64("index").and_then(|index| batch.get(index as usize));
                match (Error::from_doc(refusal), document) {
                    (error, Some(document)) if error.code == Code::DUPLICATE_KEY => {
                        collisions.push(Collision { document: document.clone(), error });
                    }
                    (error, _) => return Err(error),
                }
            }
        }
        Ok(collisions)
    }

    /// Deletes the documents with these `_id`s, if their keys are in `range`. Returns how many.
    ///
    /// An `_id` alone is not enough: a TTL index may free it at any time for a document that the shard owns.
    pub async fn delete_in(&self, range: &KeyRange, documents: &[Document]) -> Result<u64> {
        let inside = predicate::inside(&self.key, [range], self.collated);
        let statements = batches(documents).map(|batch| {
            let ids = id_filter(batch.iter().filter_map(|document| document.get("_id")));
            doc! { "q" => predicate::and(ids.doc(), inside.doc()), "limit" => 0 }
        });
        self.delete(statements.collect()).await
    }

    /// Deletes each of these documents unless it has changed. Returns how many.
    pub async fn delete_unchanged(&self, documents: &[Document]) -> Result<u64> {
        let statements = batches(documents).map(|batch| {
            let ids = || batch.iter().map(|document| document.get("_id").unwrap_or(Value::NULL));
            // A collation blinds the comparison to some strings, and the hash is blind to fractions.
            let hashed = |document: &Document| array![document, hash::hash(document.doc().as_value())];
            let as_read = doc! { "$literal" => batch.iter().map(hashed).collect::<Array>() };
            let place =
                doc! { "$indexOfArray" => array![doc! { "$literal" => ids().collect::<Array>() }, "$_id"] };
            let now = array!["$$ROOT", doc! { "$toHashedIndexKey" => "$$ROOT" }];
            let unchanged = doc! { "$eq" => array![now, doc! { "$arrayElemAt" => [as_read, place] }] };
            doc! { "q" => id_filter(ids()).with("$expr", unchanged), "limit" => 0 }
        });
        self.delete(statements.collect()).await
    }

    pub async fn delete(&self, statements: Vec<Document>) -> Result<u64> {
        let mut deleted = 0;
        for batch in batches(&statements) {
            let delete = Command::from(self.command("delete").finish());
            let reply = self.write(delete.with_sequence("deletes", batch.to_vec())).await?;
            Error::check_write(reply.doc())?;
            deleted += reply.get_i64("n").unwrap_or(0) as u64;
        }
        Ok(deleted)
    }
}

/// Cuts `documents` into runs that each fit one command.
fn batches(mut documents: &[Document]) -> impl Iterator<Item = &[Document]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fitting = documents.iter().take(COMMAND_STATEMENTS).take_while(|document| {
            bytes += document.as_bytes().len();
            bytes <= COMMAND_BYTES
        });
        let count = fitting.count().max(1);
        documents.split_off(..count)
    })
}

/// An insert replaces a top-level `Timestamp(0, 0)` with the time, unless it is told not to.
fn has_empty_timestamp(document: &Document) -> bool {
    let is_empty =
        |element: Element<'_>| element.value.kind() == Kind::Timestamp && element.value.bytes() == [0; 8];
    document.doc().iter().any(is_empty)
}

/// Inserts `document` as it is, on a server that can't be told to leave timestamps alone.
fn as_upsert(document: &Document) -> Document {
    let replace = doc! { "$replaceWith" => doc! { "$literal" => document } };
    doc! { "q" => doc! { "$alwaysFalse" => 1 }, "u" => [replace], "upsert" => true }
}
