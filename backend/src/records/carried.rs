//! Word of the sessions that have written on other shards, so that a resend is recognised after a move.
//!
//! `carried` has `{_id: {session, origin}, txn, at, format}`: the session had reached `txn` on the shard
//! `origin` when data moved from there to here.

use std::collections::HashMap;

use bytes::Bytes;
use futures::try_join;
use shardgate_protocol::{Doc, Document, INTERNAL_DB, Id, MAX_WRITE_BATCH, Result, Value, doc};

use super::claims::{
    CLAIMS, Claim, KEPT_FOR_SECONDS, SessionKey, date, expire, find_all, now_millis, upserts,
};
use super::{FORMAT, check_format, damaged, durable};
use crate::Shard;

const CARRIED: &str = "carried";
/// Of a user's name, by SHA-256.
const DIGEST_BYTES: usize = 32;
const SESSIONS_AT_ONCE: usize = 256;

/// How far a session had come on a shard that data has moved from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Carried {
    pub session: SessionKey,
    pub origin: String,
    pub txn: i64,
    /// When it last wrote there, in milliseconds.
    at: i64,
}

/// What has been carried to `shard` of one session.
pub async fn find(shard: &Shard, session: &SessionKey) -> Result<Vec<Carried>> {
    let bound = |origin| doc! { "session" => session.0, "origin" => origin };
    let range = doc! { "$gte" => bound(Value::MIN_KEY), "$lte" => bound(Value::MAX_KEY) };
    let records = read(shard, INTERNAL_DB, CARRIED, doc! { "_id" => range }).await?;
    records.iter().map(|record| Carried::parse(record.doc())).collect()
}

impl Carried {
    fn statement(&self) -> Document {
        let latest = doc! { "txn" => self.txn, "at" => date(self.at) };
        doc! {
            "q" => doc! { "_id" => doc! { "session" => self.session.0, "origin" => self.origin } },
            "u" => doc! { "$max" => latest, "$set" => doc! { "format" => FORMAT } },
            "upsert" => true,
        }
    }

    fn parse(record: Doc<'_>) -> Result<Carried> {
        check_format(CARRIED, record)?;
        let read = || {
            Some(Carried {
                session: SessionKey::from_value(record.get_path("_id.session")?)?,
                origin: record.get_path("_id.origin")?.as_str()?.into(),
                txn: record.get_i64("txn")?,
                at: record.get("at")?.as_date()?,
            })
        };
        read().ok_or_else(|| damaged(CARRIED))
    }

    fn from_claim(record: Doc<'_>, origin: &str) -> Result<Carried> {
        let Claim { session, txn, .. } = Claim::parse(record)?;
        let at = record.get("at").and_then(Value::as_date).ok_or_else(|| damaged(CLAIMS))?;
        Ok(Carried { session, origin: origin.into(), txn, at })
    }

    /// From a record of `config.transactions`.
    fn from_session(record: Doc<'_>, origin: &str) -> Option<Carried> {
        let (_, user_digest) = record.get_path("_id.uid")?.as_binary()?;
        Some(Carried {
            session: SessionKey::new(Id::from_value(record.get_path("_id.id")?)?, user_digest),
            origin: origin.into(),
            txn: record.get_i64("txnNum")?,
            at: record.get("lastWriteDate")?.as_date()?,
        })
    }
}

/// What one shard is known to have durably. Without it, every move and every key change would write a
/// record for each of the donor's sessions.
#[derive(Default)]
pub(crate) struct Delivered {
    /// The server that it was written to. Another one may not be of the same shard's past.
    process: Option<[u8; 12]>,
    /// By session and origin: the `txnNumber`, and when the session wrote.
    latest: HashMap<(SessionKey, String), (i64, i64)>,
}

/// Takes each session's latest `txnNumber` from a move's donor to its recipient. Durable once this returns.
pub async fn carry(donor: &Shard, recipient: &Shard) -> Result<()> {
    let (own, carried) = try_join!(sessions_on(donor, None), read(donor, INTERNAL_DB, CARRIED, doc! {}))?;
    let carried = carried.iter().map(|record| Carried::parse(record.doc()));
    let expired = now_millis() - i64::from(KEPT_FOR_SECONDS) * 1000;
    recipient.delivered.lock().latest.retain(|_, (_, at)| *at > expired);
    deliver(recipient, own.into_iter().map(Ok).chain(carried).collect::<Result<_>>()?).await
}

/// Like [`carry`], for what these sessions have done on the donor itself.
pub async fn carry_only(donor: &Shard, recipient: &Shard, sessions: &[Id]) -> Result<()> {
    let mut news = Vec::new();
    for some in sessions.chunks(SESSIONS_AT_ONCE) {
        news.extend(sessions_on(donor, Some(some)).await?);
    }
    deliver(recipient, news).await
}

async fn deliver(recipient: &Shard, mut news: Vec<Carried>) -> Result<()> {
    let process = recipient.primary().await?.description().process_id;
    let is_first = {
        let mut delivered = recipient.delivered.lock();
        if delivered.process != process || process.is_none() {
            *delivered = Delivered { process, latest: HashMap::new() };
        }
        news.retain(|it| {
            let known = delivered.latest.get(&(it.session.clone(), it.origin.clone()));
            it.origin != recipient.name() && known.is_none_or(|&(txn, _)| txn < it.txn)
        });
        delivered.latest.is_empty()
    };
    if is_first && !news.is_empty() {
        expire(recipient, CARRIED).await?;
    }
    for some in news.chunks(MAX_WRITE_BATCH) {
        recipient.write(upserts(CARRIED, some.iter().map(Carried::statement).collect(), &durable())).await?;
    }
    let mut delivered = recipient.delivered.lock();
    if delivered.process == process {
        for Carried { session, origin, txn, at } in news {
            let known = delivered.latest.entry((session, origin)).or_insert((txn, at));
            *known = (txn, at).max(*known);
        }
    }
    Ok(())
}

/// Its claims and its server's own retry records: all of them, or `only` those of some sessions, under any user.
async fn sessions_on(shard: &Shard, only: Option<&[Id]>) -> Result<Vec<Carried>> {
    let among = |bound: fn(Id, Bytes) -> Document| {
        let (least, greatest) =
            (Bytes::from_static(&[0; DIGEST_BYTES]), Bytes::from_static(&[0xff; DIGEST_BYTES]));
        let span = |&id: &Id| {
            let (from, to) = (bound(id, least.clone()), bound(id, greatest.clone()));
            doc! { "_id" => doc! { "$gte" => from.get("_id"), "$lte" => to.get("_id") } }
        };
        doc! { "$or" => only.map(|sessions| Vec::from_iter(sessions.iter().map(span))) }
    };
    let native = async {
        if !shard.primary().await?.is_replica_set() {
            return Ok(Vec::new());
        }
        let filter = among(|id, user| doc! { "_id" => doc! { "id" => id, "uid" => user } });
        // Those with a `txnUUID` are the server's internal transactions.
        read(shard, "config", "transactions", filter.with("_id.txnUUID", doc! { "$exists" => false })).await
    };
    let claimed = among(|id, user| doc! { "_id" => SessionKey::new(id, &user).0 });
    let (claims, native) = try_join!(read(shard, INTERNAL_DB, CLAIMS, claimed), native)?;
    (claims.iter().map(|record| Carried::from_claim(record.doc(), shard.name())))
        .chain(native.iter().filter_map(|record| Carried::from_session(record.doc(), shard.name())).map(Ok))
        .collect()
}

async fn read(shard: &Shard, db: &str, collection: &str, filter: Document) -> Result<Vec<Document>> {
    shard.read_all(find_all(db, collection, filter)).await
}
