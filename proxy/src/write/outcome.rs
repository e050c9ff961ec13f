//! What statements did, summed over the shards' replies.

use shardgate_protocol::{Array, Builder, Code, Doc, Document, Error, Result, Value, doc};

use super::statement::Op;
use crate::Request;

/// Past this many bytes of errors, `mongod` leaves out their messages, so that the reply fits.
const MESSAGE_BYTES: usize = 1 << 20;

/// Statements are named by their place in the batch.
#[derive(Clone, Debug, Default)]
pub(super) struct Outcome {
    /// Documents inserted, deleted, matched or upserted.
    pub n: usize,
    pub modified: usize,
    /// Each as `{_id: value}`.
    pub upserted: Vec<(usize, Document)>,
    pub errors: Vec<(usize, Error)>,
    pub concern_error: Option<Document>,
    /// The `lastErrorObject` and `value` of a `findAndModify`.
    pub found: Option<Document>,
    /// Some statement has reached a shard that ran it.
    pub began: bool,
}

impl Outcome {
    /// Reads a shard's reply. `index` maps a place in the command that it got to one in the batch.
    pub fn read(op: Op, reply: &Document, index: impl Fn(usize) -> Option<usize>) -> Result<Outcome> {
        let place = |entry: Doc<'_>| {
            let place = index(entry.get_i64("index").unwrap_or_default() as usize);
            place.ok_or_else(|| Error::internal("a shard reported on a statement that it wasn't sent"))
        };
        if let Err(error) = Error::check(reply.doc()) {
            let collided = op == Op::FindAndModify && error.code == Code::DUPLICATE_KEY;
            return if collided { Ok(Outcome::failed(place(Doc::EMPTY)?, error)) } else { Err(error) };
        }
        let count = |value: Option<Value<'_>>| value.and_then(Value::as_i64).unwrap_or_default() as usize;
        let mut outcome = Outcome { began: true, ..Outcome::default() };
        for field in reply.iter() {
            let entries = || field.value.as_array().unwrap_or_default().docs();
            match field.name {
                b"n" => outcome.n = count(Some(field.value)),
                b"nModified" => outcome.modified = count(Some(field.value)),
                b"writeConcernError" => outcome.concern_error = field.value.as_doc().map(Doc::to_document),
                b"lastErrorObject" => {
                    outcome.n = count(reply.get_path("lastErrorObject.n"));
                    outcome.found =
                        Some(doc! { "lastErrorObject" => field.value, "value" => reply.get("value") });
                }
                b"upserted" => {
                    let each = entries().map(|entry| Ok((place(entry)?, doc! { "_id" => entry.get("_id") })));
                    outcome.upserted = each.collect::<Result<_>>()?;
                }
                b"writeErrors" => {
                    let each = entries().map(|entry| Ok((place(entry)?, Error::from_doc(entry))));
                    outcome.errors = each.collect::<Result<_>>()?;
                }
                _ => {}
            }
        }
        Ok(outcome)
    }

    pub fn failed(index: usize, error: Error) -> Outcome {
        Outcome { errors: vec![(index, error)], ..Outcome::default() }
    }

    pub fn add(&mut self, other: Outcome) {
        self.n += other.n;
        self.modified += other.modified;
        self.upserted.extend(other.upserted);
        self.errors.extend(other.errors);
        self.concern_error = self.concern_error.take().or(other.concern_error);
        self.found = self.found.take().or(other.found);
        self.began |= other.began;
    }

    /// No document matched, and nothing went wrong.
    pub fn missed(&self) -> bool {
        self.n == 0 && self.errors.is_empty()
    }

    /// Whether it may go better on a replica set's next primary.
    pub fn was_interrupted(&self) -> bool {
        let concern = self.concern_error.as_ref().map(|error| Error::from_doc(error.doc()).code);
        concern.into_iter().chain(self.errors.iter().map(|(_, error)| error.code)).any(Code::is_retryable)
    }

    /// Puts its lists in the batch's order, with one error for a statement that failed on several shards.
    pub fn sort(&mut self) {
        self.upserted.sort_by_key(|(index, _)| *index);
        self.errors.sort_by_key(|(index, _)| *index);
        self.errors.dedup_by_key(|(index, _)| *index);
    }

    pub fn into_reply(mut self, op: Op, request: &Request) -> Result<Document> {
        self.sort();
        let mut reply = Builder::new();
        if op == Op::FindAndModify {
            if let Some((_, error)) = self.errors.pop() {
                return Err(error);
            }
            reply.extend(self.found.iter().flat_map(Document::iter));
        } else {
            let upserted =
                |(index, id): &(usize, Document)| doc! { "index" => index, "_id" => id.get("_id") };
            let upserted: Array = self.upserted.iter().map(upserted).collect();
            let errors: Array =
                write_errors(std::mem::take(&mut self.errors)).map(|(_, error)| error).collect();
            reply.put("n", self.n).put("upserted", Some(upserted).filter(|all| !all.is_empty()));
            reply.put("writeErrors", Some(errors).filter(|all| !all.is_empty()));
            reply.put("nModified", (op == Op::Update).then_some(self.modified));
        }
        self.put_concern_error(request, &mut reply);
        Ok(reply.put("ok", 1.0).put("operationTime", request.operation_time()).finish())
    }

    pub fn put_concern_error(&self, request: &Request, reply: &mut Builder) {
        let Some(error) = &self.concern_error else { return };
        reply.put("writeConcernError", error);
        let resendable = request.txn_number.is_some() && request.transaction.is_none();
        if resendable && Error::from_doc(error.doc()).code.is_retryable() {
            reply.put("errorLabels", ["RetryableWriteError"]);
        }
    }
}

/// The entries of `writeErrors`.
pub(super) fn write_errors(errors: Vec<(usize, Error)>) -> impl Iterator<Item = (usize, Document)> {
    let mut bytes = 0;
    errors.into_iter().map(move |(index, mut error)| {
        if bytes > MESSAGE_BYTES {
            (error.message, error.extra) = Default::default();
        }
        let entry = error.to_write_error(index);
        bytes += entry.as_bytes().len();
        (index, entry)
    })
}
