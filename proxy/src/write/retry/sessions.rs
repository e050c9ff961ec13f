//! What this proxy remembers of each session's latest write. Forgetting any of it is safe.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use shardgate_backend::Reign;
use shardgate_backend::records::carried::Carried;
use shardgate_backend::records::claims::SessionKey;
use shardgate_config_store::catalog::{ShardName, Version};
use shardgate_protocol::{Doc, Document, Id, doc};

use super::Reservation;

/// A driver resends as soon as it has found a proxy, and by default gives that up after 30 s.
const KEPT_FOR: Duration = Duration::from_secs(120);
const MAX_SESSIONS: usize = 100_000;
const MAX_REPLY_BYTES: usize = 16 << 10;
/// The send that holds a claim is one of the first.
const MAX_SENDS: usize = 4;

#[derive(Default)]
pub(crate) struct Sessions(DashMap<SessionKey, Session>);

struct Session {
    used: Instant,
    txn: i64,
    /// The sends of `txn` that came through this proxy, by token.
    sends: Vec<(Id, Progress)>,
    /// What each shard had been carried as of its `received_at`.
    carried: Vec<(ShardName, Version, Arc<[Carried]>)>,
    reserved: Vec<Reservation>,
    /// See [`super::Retry::is_introduced`].
    introduced: Vec<(ShardName, i64)>,
}

enum Progress {
    Running,
    Ended(Option<Document>),
}

impl Sessions {
    /// Answers `{firstReply: session, token}` with `running`, with `reply`, or with neither.
    pub fn answer(&self, question: Doc<'_>) -> Document {
        let session =
            question.get("firstReply").and_then(SessionKey::from_value).and_then(|key| self.0.get(&key));
        let token = question.get("token").and_then(Id::from_value);
        match session
            .as_ref()
            .and_then(|session| session.sends.iter().find(|(known, _)| Some(*known) == token))
        {
            Some((_, Progress::Running)) => doc! { "running" => true, "ok" => 1.0 },
            Some((_, Progress::Ended(reply))) => doc! { "reply" => reply, "ok" => 1.0 },
            None => doc! { "ok" => 1.0 },
        }
    }

    /// Call it every second or so.
    pub fn expire(&self) {
        let kept_for = if self.0.len() > MAX_SESSIONS { Duration::from_secs(1) } else { KEPT_FOR };
        let now = Instant::now();
        let is_running =
            |session: &Session| session.sends.iter().any(|(_, it)| matches!(it, Progress::Running));
        self.0.retain(|_, session| now - session.used < kept_for || is_running(session));
    }

    pub(super) fn begin(&self, key: &SessionKey, txn: i64, token: Id) {
        self.edit(key, |session| {
            if txn > session.txn {
                session.txn = txn;
                session.sends.clear();
            }
            if txn == session.txn && session.sends.len() < MAX_SENDS {
                session.sends.push((token, Progress::Running));
            }
        });
    }

    pub(super) fn end(&self, key: &SessionKey, token: Id, reply: Option<Document>) {
        let reply = reply.filter(|reply| reply.as_bytes().len() <= MAX_REPLY_BYTES);
        self.edit(key, |session| {
            if let Some((_, progress)) = session.sends.iter_mut().find(|(known, _)| *known == token) {
                *progress = Progress::Ended(reply);
            }
        });
    }

    pub(super) fn carried(
        &self,
        key: &SessionKey,
        shard: &ShardName,
        as_of: Version,
    ) -> Option<Arc<[Carried]>> {
        let session = self.0.get(key)?;
        session
            .carried
            .iter()
            .find(|(known, at, _)| known == shard && *at == as_of)
            .map(|known| known.2.clone())
    }

    pub(super) fn keep_carried(
        &self,
        key: &SessionKey,
        shard: &ShardName,
        as_of: Version,
        carried: Arc<[Carried]>,
    ) {
        self.edit(key, |session| {
            session.carried.retain(|(known, ..)| known != shard);
            session.carried.push((shard.clone(), as_of, carried));
        });
    }

    pub(super) fn is_reserved(&self, key: &SessionKey, reign: Reign, txn: i64) -> bool {
        self.0.get(key).is_some_and(|session| session.reserved.iter().any(|it| it.covers(reign, txn)))
    }

    pub(super) fn next_reservation(&self, key: &SessionKey, reign: Reign, txn: i64) -> Reservation {
        Reservation::new(reign, txn, self.0.get(key).as_ref().and_then(|session| session.reserved.last()))
    }

    pub(super) fn reserve(&self, key: &SessionKey, reservation: Reservation) {
        self.edit(key, |session| {
            session.reserved.retain(|earlier| earlier.is_of_use(reservation.first()));
            session.reserved.push(reservation);
        });
    }

    pub(super) fn is_introduced(&self, key: &SessionKey, shard: &ShardName, txn: i64) -> bool {
        self.0
            .get(key)
            .is_some_and(|session| session.introduced.iter().any(|(to, by)| to == shard && *by < txn))
    }

    pub(super) fn introduce(&self, key: &SessionKey, shard: &ShardName, txn: i64) {
        self.edit(key, |session| {
            if session.introduced.iter().all(|(to, _)| to != shard) {
                session.introduced.push((shard.clone(), txn));
            }
        });
    }

    fn edit(&self, key: &SessionKey, change: impl FnOnce(&mut Session)) {
        let used = Instant::now();
        let new = || Session {
            used,
            txn: -1,
            sends: Vec::new(),
            carried: Vec::new(),
            reserved: Vec::new(),
            introduced: Vec::new(),
        };
        let mut session = self.0.entry(key.clone()).or_insert_with(new);
        session.used = used;
        change(&mut session);
    }
}
