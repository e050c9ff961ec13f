//! A global index's entries: `{_id, holders, token, pending, format}`, in one collection an index.
//!
//! Every document that holds a term is among the `holders` of an entry for it. Entries may outlive
//! their documents. A unique index has one entry a term, under the term. A lookup index has one a
//! term and document, under both, so that a term's entries are next to each other.
//!
//! Every change to `holders` changes `token`, and a holder is removed only by token: so whoever
//! saw that a document lacks a term can't remove a claim that was made since.

use bytes::Bytes;
use shardgate_protocol::index::{Holder, IndexSpec, Term};
use shardgate_protocol::{Code, Command, Doc, Document, Error, Id, Key, Namespace, Result, doc};

use super::{FORMAT, check_format, damaged, durable};

/// The most entries in one command.
pub const BATCH: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntryId(Bytes);

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub id: EntryId,
    pub holders: Vec<Holder>,
    pub token: Id,
    /// The write that last claimed it. Until that has [ended](super::leases), it may give the term to a holder.
    pub pending: Option<Claimant>,
}

/// A write or a transaction of one member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Claimant {
    pub member: Id,
    pub number: i64,
}

impl EntryId {
    pub fn new(spec: &IndexSpec, term: Term, holder: &Holder) -> EntryId {
        if spec.unique {
            EntryId::span(spec, term).0
        } else {
            EntryId([term.0, holder.digest()].concat().into())
        }
    }

    /// The first and the last id that an entry for `term` can have.
    pub fn span(spec: &IndexSpec, term: Term) -> (EntryId, EntryId) {
        let padding = if spec.unique { 0 } else { Term::BYTES };
        let padded = |byte| EntryId([&term.0[..], &[byte; Term::BYTES][..padding]].concat().into());
        (padded(0), padded(0xff))
    }

    pub fn term(&self) -> Term {
        Term(*self.0.first_chunk().expect("checked when it was made"))
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0
    }

    /// Its place among the chunks of the entries.
    pub fn key(&self) -> Key {
        Key::from(doc! { "_id" => &self.0 })
    }
}

impl Claimant {
    fn to_document(self) -> Document {
        doc! { "member" => self.member, "number" => self.number }
    }
}

impl Entry {
    pub fn parse(record: Doc<'_>) -> Result<Entry> {
        check_format("index", record)?;
        let holder = |stored: &[u8]| {
            let stored = Doc::framed(stored)?;
            let key = Key::from(stored.get_doc("key")?.to_document());
            Some(Holder { key, id: Key::from(doc! { "_id" => stored.get("_id")? }) })
        };
        let claimant = |pending: Doc<'_>| {
            Some(Claimant {
                member: Id::from_value(pending.get("member")?)?,
                number: pending.get_i64("number")?,
            })
        };
        let read = || {
            let id = record.get("_id")?.as_binary().filter(|(_, id)| id.len() >= Term::BYTES)?.1;
            let holders = record.get_array("holders")?.values().map(|stored| holder(stored.as_binary()?.1));
            Some(Entry {
                id: EntryId(Bytes::copy_from_slice(id)),
                holders: holders.collect::<Option<_>>()?,
                token: Id::from_value(record.get("token")?)?,
                pending: record.get_doc("pending").and_then(claimant),
            })
        };
        read().ok_or_else(|| damaged("index"))
    }

    fn to_document(&self) -> Document {
        doc! {
            "_id" => &self.id.0,
            "holders" => self.holders.iter().map(stored).collect::<Vec<_>>(),
            "token" => self.token,
            "pending" => self.pending.map(Claimant::to_document),
            "format" => FORMAT,
        }
    }
}

/// Opaque, since a key's names have dots and its values may look like operators.
fn stored(holder: &Holder) -> Bytes {
    holder.id.doc().with("key", &holder.key).into_bytes()
}

/// Durably stores each entry if the one in its place still has the given token, or there is none.
/// [`lost`] reads the reply.
pub fn put(entries: &Namespace, puts: &[(Option<Id>, Entry)]) -> Command {
    if puts.iter().all(|(replaced, _)| replaced.is_none()) {
        let documents = puts.iter().map(|(_, entry)| entry.to_document()).collect();
        return write("insert", entries).with_sequence("documents", documents);
    }
    // An upsert whose token is out of date collides with the entry that has the new one.
    let swap = |(replaced, entry): &(Option<Id>, Entry)| {
        let unchanged = doc! { "_id" => &entry.id.0, "token" => replaced.unwrap_or_default() };
        doc! { "q" => unchanged, "u" => entry.to_document(), "upsert" => true }
    };
    write("update", entries).with_sequence("updates", puts.iter().map(swap).collect())
}

/// The places in a [`put`] where another entry stands.
pub fn lost(reply: &Document) -> Result<Vec<usize>> {
    Error::check_write(reply.without(&["writeErrors"]).finish().doc())?;
    let place = |error: Doc<'_>| match (Error::from_doc(error), error.get_i64("index")) {
        (Error { code: Code::DUPLICATE_KEY, .. }, Some(index)) => Ok(index as usize),
        (error, _) => Err(error),
    };
    reply.get_array("writeErrors").unwrap_or_default().docs().map(place).collect()
}

/// Durably lists each holder, beside any others.
pub fn add(entries: &Namespace, added: &[(EntryId, Holder)]) -> Command {
    let set = doc! { "token" => Id::random(), "format" => FORMAT };
    let upsert = |(id, holder): &(EntryId, Holder)| {
        let update = doc! { "$addToSet" => doc! { "holders" => stored(holder) }, "$set" => &set };
        doc! { "q" => doc! { "_id" => &id.0 }, "u" => update, "upsert" => true }
    };
    write("update", entries).with_sequence("updates", added.iter().map(upsert).collect())
}

/// Deletes each entry that is unchanged.
pub fn remove(entries: &Namespace, stale: &[Entry]) -> Command {
    let delete =
        |entry: &Entry| doc! { "q" => doc! { "_id" => &entry.id.0, "token" => entry.token }, "limit" => 1 };
    write("delete", entries).with_sequence("deletes", stale.iter().map(delete).collect())
}

/// Finds up to `limit` entries in these inclusive spans.
pub fn find(entries: &Namespace, spans: &[(EntryId, EntryId)], limit: usize) -> Document {
    let between =
        |(first, last): &(EntryId, EntryId)| doc! { "_id" => doc! { "$gte" => &first.0, "$lte" => &last.0 } };
    let filter = match spans {
        [(first, last)] if first == last => doc! { "_id" => &first.0 },
        [only] => between(only),
        _ if spans.iter().all(|(first, last)| first == last) => {
            doc! { "_id" => doc! { "$in" => spans.iter().map(|(id, _)| &id.0).collect::<Vec<_>>() } }
        }
        _ => doc! { "$or" => spans.iter().map(between).collect::<Vec<_>>() },
    };
    doc! {
        "find" => entries.collection(),
        "filter" => filter,
        "limit" => limit,
        "batchSize" => limit + 1,
        "$db" => entries.db(),
    }
}

fn write(verb: &str, entries: &Namespace) -> Command {
    doc! { verb => entries.collection(), "ordered" => false, "writeConcern" => durable(), "$db" => entries.db() }.into()
}
