//! Sending a command to a shard on a client's behalf.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use shardgate_backend::{ReadPreference, SendError, Server, Tenure};
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Builder, Code, Command, Doc, Document, Error, Result};
use tokio::time::{Instant, sleep};

use super::Request;
use crate::gate::{Access, Ticket};

/// How often a command goes out again when that can't make it run twice.
const RESENDS: usize = 2;
const KEYS_ARRIVE_WITHIN: Duration = Duration::from_millis(500);

/// A reply, and the server that a cursor in it lives on.
pub(crate) struct Reply {
    pub server: Arc<Server>,
    pub document: Document,
}

impl Request {
    /// Runs `command` on `shard` as the client, and returns the reply as it came, `ok: 0` included.
    ///
    /// The command may be the client's own, changed or not, or a new one. Either way it goes out with the
    /// request's session, transaction, API parameters, comment, remaining time and, if it is a read, read
    /// concern. `$db` defaults to the request's. Outside a transaction, `txnNumber` is left as given.
    /// Only a read ticket's commands follow the read preference, and are resent if the server fails.
    pub async fn send(
        &self,
        ticket: &Ticket,
        shard: &ShardName,
        command: impl Into<Command>,
    ) -> Result<Document> {
        self.exchange(ticket, shard, command.into()).await.map(|reply| reply.document)
    }

    /// [`Request::send`], with `ok: 0` as an error.
    pub async fn run(
        &self,
        ticket: &Ticket,
        shard: &ShardName,
        command: impl Into<Command>,
    ) -> Result<Document> {
        let reply = self.send(ticket, shard, command).await?;
        Error::check(reply.doc()).map(|()| reply)
    }

    pub async fn exchange(&self, ticket: &Ticket, shard: &ShardName, command: Command) -> Result<Reply> {
        self.note_reached(shard);
        if let Some(transaction) = &self.transaction {
            return Box::pin(transaction.exchange(self, ticket, shard, command)).await;
        }
        let backend = self.proxy.shard(ticket.catalog(), shard)?;
        let is_read = ticket.access() == Access::Read;
        let preference = if is_read { &self.read_preference } else { &ReadPreference::PRIMARY };
        let mut resends = 0..RESENDS;
        loop {
            let server = backend.select(preference).await?;
            let mut body = self.shared_fields(command.body.doc())?;
            if !preference.is_primary() {
                body.put("$readPreference", preference.to_document());
            }
            if takes_read_concern(&command) {
                self.add_read_concern(ticket, shard, &server, command.body.doc(), &mut body).await?;
            }
            let outgoing = Command { body: body.finish(), sequences: command.sequences.clone() };
            match self.transmit(&server, &outgoing, ticket).await {
                Ok(reply)
                    if is_read && failed_with(&reply, Code::is_state_change) && resends.next().is_some() => {}
                // A secondary that has just started can't yet check the signature on its primary's time.
                Ok(reply)
                    if is_read
                        && failed_with(&reply, |code| code == Code::KEY_NOT_FOUND)
                        && resends.next().is_some() =>
                {
                    sleep(KEYS_ARRIVE_WITHIN).await;
                }
                Ok(reply) => return Ok(Reply { server, document: translate(reply, shard) }),
                Err(SendError::NotSent(error))
                    if error.code == Code::HOST_UNREACHABLE && resends.next().is_some() => {}
                Err(SendError::OutcomeUnknown(_)) if is_read && resends.next().is_some() => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Sends a write that rests on an earlier one of `tenure`, once. `own` fields replace the client's.
    pub async fn write_during(
        &self,
        tenure: &Tenure,
        ticket: &Ticket,
        shard: &ShardName,
        mut command: Command,
        own: Doc<'_>,
    ) -> Result<Document, SendError> {
        self.note_reached(shard);
        command.body = self.shared_fields(command.body.doc()).map_err(SendError::NotSent)?.finish();
        for field in own {
            command.body = command.body.with(field.key(), field.value);
        }
        let reply = tenure.send(&self.login, &command, Some(&ticket.pin())).await?;
        self.note_time(reply.doc());
        Ok(translate(reply, shard))
    }

    /// Sends `command` as it is.
    pub async fn transmit(
        &self,
        server: &Server,
        command: &Command,
        ticket: &Ticket,
    ) -> Result<Document, SendError> {
        // A read that is dropped has its connection closed, which stops it, and can change nothing.
        let pin = (ticket.access() == Access::Write).then(|| ticket.pin());
        let reply = server.send(&self.login, command, pin.as_ref()).await?;
        self.note_time(reply.doc());
        Ok(reply)
    }

    /// `body` with the shared fields as this request has them, less those that depend on the server.
    pub fn shared_fields(&self, body: Doc<'_>) -> Result<Builder> {
        let mut out = Builder::with_capacity(body.as_bytes().len() + 128);
        let is_get_more = body.first().is_some_and(|first| first.name == b"getMore");
        let mut has_db = false;
        for element in body {
            match element.name {
                b"lsid" | b"$clusterTime" | b"$readPreference" | b"readConcern" | b"autocommit" => {}
                b"startTransaction" | b"apiVersion" | b"apiStrict" | b"apiDeprecationErrors" | b"comment" => {
                }
                b"txnNumber" if self.transaction.is_some() => {}
                b"maxTimeMS" if !is_get_more => {}
                name => {
                    has_db |= name == b"$db";
                    out.copy(element);
                }
            }
        }
        out.extend(self.passed_on.iter());
        out.put("lsid", self.session.as_ref().map(|session| &session.lsid));
        out.put("$db", (!has_db).then_some(&self.db));
        if let Some(deadline) = self.deadline.filter(|_| !is_get_more) {
            let left = deadline.checked_duration_since(Instant::now()).ok_or_else(out_of_time)?;
            out.put("maxTimeMS", left.as_millis().max(1) as usize);
        }
        if self.transaction.is_some() {
            out.put("txnNumber", self.txn_number).put("autocommit", false);
        }
        Ok(out)
    }

    pub fn note_reached(&self, shard: &ShardName) {
        let mut reached = self.reached.lock();
        if !reached.contains(shard) {
            reached.push(shard.clone());
        }
    }

    /// Takes the `operationTime` of a reply that was got on this request's behalf.
    pub fn note_time(&self, reply: Doc<'_>) {
        if let Some(time) = reply.get("operationTime").and_then(|time| time.as_timestamp()) {
            self.operation_time
                .fetch_max(u64::from(time.time) << 32 | u64::from(time.increment), Ordering::Relaxed);
        }
    }

    /// For the reply. A driver asks for causal consistency only once it has seen one.
    pub fn operation_time(&self) -> Option<bson::Timestamp> {
        let time = self.operation_time.load(Ordering::Relaxed);
        (time > 0).then_some(bson::Timestamp { time: (time >> 32) as u32, increment: time as u32 })
    }
}

pub(crate) fn out_of_time() -> Error {
    Error::new(Code::MAX_TIME_MS_EXPIRED, "operation exceeded time limit")
}

/// Whether `error` says that a shard can't be used just now, and nothing about the command.
pub(crate) fn is_unreachable(error: &Error) -> bool {
    error.code.is_retryable() || error.code == Code::FAILED_TO_SATISFY_READ_PREFERENCE
}

fn takes_read_concern(command: &Command) -> bool {
    matches!(command.name(), "find" | "aggregate" | "count" | "distinct" | "mapReduce" | "mapreduce")
        || command.body.has("readConcern")
}

fn failed_with(reply: &Document, kind: fn(Code) -> bool) -> bool {
    reply.get_i64("code").is_some_and(|code| kind(Code(code as i32)))
}

/// A driver that hears "not primary" or "shutting down" would take it to be about the proxy.
pub(crate) fn translate(reply: Document, shard: &ShardName) -> Document {
    let unreachable = |error: Doc<'_>| {
        let error = Error::from_doc(error);
        error.code.is_state_change().then(|| Error {
            code: Code::HOST_UNREACHABLE,
            message: format!("shard {shard} is changing its primary: {error}"),
            extra: error.extra.without(&["codeName"]).finish(),
        })
    };
    let reply = match reply.get_doc("writeConcernError").and_then(unreachable) {
        Some(error) => reply.with("writeConcernError", error.to_reply().without(&["ok"]).finish()),
        None => reply,
    };
    if reply.flag("ok") { reply } else { unreachable(reply.doc()).map_or(reply, |error| error.to_reply()) }
}
