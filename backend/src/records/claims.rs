//! What lets a shard recognise a write that a driver sends again.
//!
//! `claims` has one record for each session, `{_id, txn, token, member, via?, until?, at, format}`, which
//! only a later `txnNumber` replaces. So of all the sends of one write, one wins it. `until` only grows,
//! and no `txnNumber` up to it can be claimed with a `via`.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use shardgate_protocol::{
    Array, Code, Command, Doc, Document, Error, INTERNAL_DB, Id, Result, Value, array, cursor, doc,
};

use super::{FORMAT, check_format, damaged, durable, find_here};
use crate::{Server, Shard};

pub(super) const CLAIMS: &str = "claims";

/// Twice the life of an idle MongoDB session.
pub(super) const KEPT_FOR_SECONDS: i32 = 3600;
/// A claim's time is rounded down to this, so that most claims leave the TTL index alone.
const TIME_STEP_MILLIS: i64 = 60_000;

/// From this many claims on, one statement for all of them is the cheaper way.
const MANY: usize = 5;

/// A session as `mongod` tells them apart: by its id and by a digest of its user's name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SessionKey(pub Bytes);

impl SessionKey {
    pub fn new(id: Id, user_digest: &[u8]) -> SessionKey {
        SessionKey([id.as_bytes(), user_digest].concat().into())
    }

    pub fn from_value(value: Value<'_>) -> Option<SessionKey> {
        value.as_binary().map(|(_, bytes)| SessionKey(Bytes::copy_from_slice(bytes)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub session: SessionKey,
    pub txn: i64,
    /// Tells one send of the write from another.
    pub token: Id,
    /// The proxy that got this send.
    pub member: Id,
    pub via: Option<Via>,
    /// Reserves the session's later writes, up to this `txnNumber`, for their own names.
    pub until: Option<i64>,
}

/// The name under which a replica set knows a statement that shared a command with other clients'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Via {
    pub session: Id,
    pub txn: i64,
    pub statement: usize,
}

/// Makes each claim, unless its session has one that [defeats](Claim::defeats) it. Returns those that stand.
///
/// A claim needn't be `lasting` if its write goes in the same [`Tenure`](crate::Tenure), which keeps or loses both in order.
pub async fn claim(server: &Server, claims: &[Claim], lasting: bool) -> Result<Vec<Claim>> {
    let concern = if lasting {
        durable()
    } else {
        doc! { "w" => 1 }
    };
    let now = now_millis();
    let at = date(now - now % TIME_STEP_MILLIS);
    let mut standing = claims.to_vec();
    let mut open: Vec<usize> = (0..claims.len()).collect();
    let mut together = claims.len() >= MANY;
    while !open.is_empty() {
        let statements = match std::mem::take(&mut together) {
            true => vec![replace_earlier(claims, at)],
            false => open.iter().map(|&index| claims[index].statement(at)).collect(),
        };
        let reply = server.run(upserts(CLAIMS, statements, &concern)).await?;
        // Rivals for a session's first record may collide.
        let errors = reply.get_array("writeErrors").unwrap_or_default().docs().map(Error::from_doc);
        let mut errors = errors.filter(|error| error.code != Code::DUPLICATE_KEY);
        reply
            .get_doc("writeConcernError")
            .map(Error::from_doc)
            .or_else(|| errors.next())
            .map_or(Ok(()), Err)?;
        let inserted = reply.get_array("upserted").unwrap_or_default().iter().count();
        if reply.get_i64("nModified") == Some((open.len() - inserted) as i64) {
            break;
        }
        open = read_back(server, &mut standing, open).await?;
    }
    Ok(standing)
}

/// Puts the records that stand in the places of the `doubtful` claims. Returns those still to be made.
async fn read_back(server: &Server, claims: &mut [Claim], mut doubtful: Vec<usize>) -> Result<Vec<usize>> {
    let sessions: Array = doubtful.iter().map(|&index| &claims[index].session.0).collect();
    let reply =
        server.run(find_all(INTERNAL_DB, CLAIMS, doc! { "_id" => doc! { "$in" => sessions } })).await?;
    let records = cursor::documents(&reply)?;
    let records: Vec<_> = records.iter().map(|record| Claim::parse(record.doc())).collect::<Result<_>>()?;
    doubtful.retain(|&index| {
        let claim = &mut claims[index];
        let record = records.iter().find(|record| record.session == claim.session && record.defeats(claim));
        if let Some(rival) = record.filter(|record| !record.fulfils(claim)) {
            *claim = rival.clone();
        }
        record.is_none()
    });
    Ok(doubtful)
}

/// One statement for the claims of sessions that have a record. It costs less than one each would.
fn replace_earlier(claims: &[Claim], at: SystemTime) -> Document {
    let sessions: Array = claims.iter().map(|claim| &claim.session.0).collect();
    let records: Array = claims.iter().map(|claim| claim.record(at)).collect();
    let place = doc! { "$indexOfArray" => array![doc! { "$literal" => sessions }, "$_id"] };
    let new = doc! { "$arrayElemAt" => [doc! { "$literal" => records }, place] };
    let taken = doc! { "$max" => ["$txn", "$until"] };
    let later = doc! { "$cond" => array![doc! { "$lt" => array![taken, "$$new.txn"] }, "$$new", "$$ROOT"] };
    doc! {
        "q" => doc! { "_id" => doc! { "$in" => sessions } },
        "u" => [doc! { "$replaceWith" => doc! { "$let" => doc! { "vars" => doc! { "new" => new }, "in" => later } } }],
        "multi" => true,
    }
}

pub async fn find(server: &Server, session: &SessionKey) -> Result<Option<Claim>> {
    cursor::first(&server.run(find_here(CLAIMS, &session.0)).await?).map(Claim::parse).transpose()
}

/// Lets claims expire. Claims work without it.
pub async fn prepare(shard: &Shard) -> Result<()> {
    expire(shard, CLAIMS).await
}

impl Claim {
    /// Whether this record keeps `bid` from being made.
    fn defeats(&self, bid: &Claim) -> bool {
        self.txn >= bid.txn || (bid.via.is_some() && self.until >= Some(bid.txn))
    }

    /// Whether this record is `bid`'s own. It may have kept a longer reservation.
    fn fulfils(&self, bid: &Claim) -> bool {
        (self.txn, self.token, self.via) == (bid.txn, bid.token, bid.via) && self.until >= bid.until
    }

    /// Changes nothing if it loses. A filter on more than `_id` would cost the server a query plan.
    fn statement(&self, at: SystemTime) -> Document {
        let taken = doc! { "$max" => array!["$txn", self.via.map(|_| "$until"), -1] };
        let until = doc! { "$ifNull" => array![doc! { "$max" => array!["$until", self.until] }, "$$REMOVE"] };
        let new =
            doc! { "$mergeObjects" => [doc! { "$literal" => self.record(at) }, doc! { "until" => until }] };
        let later = doc! { "$cond" => array![doc! { "$lt" => array![taken, self.txn] }, new, "$$ROOT"] };
        doc! { "q" => doc! { "_id" => self.session.0 }, "u" => [doc! { "$replaceWith" => later }], "upsert" => true }
    }

    fn record(&self, at: SystemTime) -> Document {
        let via =
            |via: Via| doc! { "session" => via.session, "txn" => via.txn, "statement" => via.statement };
        doc! {
            "_id" => self.session.0,
            "txn" => self.txn,
            "token" => self.token,
            "member" => self.member,
            "via" => self.via.map(via),
            "until" => self.until,
            "at" => at,
            "format" => FORMAT,
        }
    }

    pub(super) fn parse(record: Doc<'_>) -> Result<Claim> {
        check_format(CLAIMS, record)?;
        let via = |via: Doc<'_>| {
            Some(Via {
                session: Id::from_value(via.get("session")?)?,
                txn: via.get_i64("txn")?,
                statement: via.get_i64("statement")?.try_into().ok()?,
            })
        };
        let read = || {
            Some(Claim {
                session: SessionKey::from_value(record.get("_id")?)?,
                txn: record.get_i64("txn")?,
                token: Id::from_value(record.get("token")?)?,
                member: Id::from_value(record.get("member")?)?,
                via: match record.get_doc("via") {
                    Some(fields) => Some(via(fields)?),
                    None => None,
                },
                until: record.get_i64("until"),
            })
        };
        read().ok_or_else(|| damaged(CLAIMS))
    }
}

pub(super) fn find_all(db: &str, collection: &str, filter: Document) -> Document {
    doc! {
        "find" => collection,
        "filter" => filter,
        "batchSize" => i32::MAX,
        "readConcern" => doc! { "level" => "local" },
        "$db" => db,
    }
}

pub(super) fn upserts(collection: &str, statements: Vec<Document>, concern: &Document) -> Command {
    let body =
        doc! { "update" => collection, "ordered" => false, "writeConcern" => concern, "$db" => INTERNAL_DB };
    Command::from(body).with_sequence("updates", statements)
}

pub(super) async fn expire(shard: &Shard, collection: &str) -> Result<()> {
    let index =
        doc! { "key" => doc! { "at" => 1 }, "name" => "expiry", "expireAfterSeconds" => KEPT_FOR_SECONDS };
    super::create_index(shard, collection, index).await
}

pub(super) fn now_millis() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

pub(super) fn date(millis: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(millis.max(0).unsigned_abs())
}
