//! Sending one request to one server.

use std::sync::{Arc, Weak};
use std::time::Instant;

use arc_swap::ArcSwap;
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use shardgate_protocol::{Code, Command, Document, Error, MAX_MESSAGE_BYTES, Result};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::address::Target;
use crate::connection::Stage;
use crate::error::unreachable;
use crate::exchange::Exchange;
use crate::login::Who;
use crate::pool::{Lane, Pool, Pooled};
use crate::protection::Finding;
use crate::site::Site;
use crate::{Description, Login, Pin, ReadPreference, Reign, Role, SendError, journal};

pub struct Server {
    address: String,
    description: ArcSwap<Description>,
    pub(crate) this: Weak<Server>,
    pub(crate) site: Arc<Site>,
    pub(crate) target: Arc<Target>,
    pub(crate) pool: Pool,
    pub(crate) protection: Mutex<Option<Finding>>,
    /// Cancelled when the server leaves its set or the shard closes.
    pub(crate) removed: CancellationToken,
    /// Tells the monitor that a request found the server other than described.
    pub(crate) suspected: Notify,
    /// Tells the monitor of a server that is down that a request is waiting.
    pub(crate) wanted: Notify,
}

impl Server {
    pub(crate) fn new(site: &Arc<Site>, address: &str, target: &Arc<Target>) -> Arc<Server> {
        let removed = site.closing.child_token();
        Arc::new_cyclic(|this| Server {
            address: address.into(),
            description: ArcSwap::default(),
            this: this.clone(),
            site: Arc::clone(site),
            target: Arc::clone(target),
            pool: Pool::new(site, &removed),
            protection: Mutex::default(),
            removed,
            suspected: Notify::new(),
            wanted: Notify::new(),
        })
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn shard_name(&self) -> &str {
        &self.site.name
    }

    /// Stays true while the server is down.
    pub fn is_replica_set(&self) -> bool {
        self.site.view.load().is_replica_set
    }

    /// True of a standalone too.
    pub fn is_primary(&self) -> bool {
        self.description.load().is_writable()
    }

    pub fn description(&self) -> Arc<Description> {
        self.description.load_full()
    }

    pub fn reign(&self) -> Reign {
        self.description.load().reign()
    }

    pub(crate) fn describe(&self, description: Arc<Description>) {
        self.description.store(description);
    }

    /// Sends `command` once and returns the reply as it came, `ok: 0` included.
    ///
    /// If the exchange breaks or this future is dropped after the request was sent, a clone of
    /// `pin` is kept until the request has ended on the server.
    pub async fn send(
        &self,
        login: &Login,
        command: &Command,
        pin: Option<&Pin>,
    ) -> Result<Document, SendError> {
        self.send_in(Lane::of(command), None, login, command, pin).await
    }

    /// Like [`Server::send`], for a request that blocks until there is data, such as a `getMore`
    /// on a change stream. It takes no turn from other requests.
    pub async fn send_awaiting(
        &self,
        login: &Login,
        command: &Command,
        pin: Option<&Pin>,
    ) -> Result<Document, SendError> {
        self.send_in(Lane::Awaiting, None, login, command, pin).await
    }

    /// Runs a command with Shardgate's account, on a secondary too. `ok: 0` is an error.
    pub async fn run(&self, command: impl Into<Command>) -> Result<Document> {
        let mut command = command.into();
        if !self.is_primary() && !command.body.has("$readPreference") {
            command.body =
                command.body.with("$readPreference", ReadPreference::PRIMARY_PREFERRED.to_document());
        }
        self.run_in(Lane::of(&command), command).await
    }

    /// Like [`Server::run`], ahead of the queue: for a short command that other requests wait for.
    pub async fn run_urgently(&self, command: impl Into<Command>) -> Result<Document> {
        self.run_in(Lane::Urgent, command.into()).await
    }

    /// For the handshake, which sending may itself lead to.
    pub(crate) fn run_boxed(&self, command: Document) -> BoxFuture<'_, Result<Document>> {
        self.run_urgently(command).boxed()
    }

    async fn run_in(&self, lane: Lane, command: Command) -> Result<Document> {
        let reply = self.send_in(lane, None, &Login::own(), &command, None).await?;
        Error::check(reply.doc())?;
        Ok(reply)
    }

    pub(crate) async fn send_in(
        &self,
        lane: Lane,
        reign: Option<Reign>,
        login: &Login,
        command: &Command,
        pin: Option<&Pin>,
    ) -> Result<Document, SendError> {
        // A server drops the connection on a longer message, which would look like its death.
        if command.size() + 1024 > MAX_MESSAGE_BYTES && overflows(command) {
            let message =
                format!("the request for shard {} exceeds {MAX_MESSAGE_BYTES} bytes", self.site.name);
            return Err(SendError::NotSent(Error::new(Code::BSON_OBJECT_TOO_LARGE, message)));
        }
        const OWN: &Login = &Login::own();
        let login = if login.0 == Who::Nobody && self.target.account.is_absent() { OWN } else { login };
        loop {
            if reign.is_some_and(|reign| reign != self.reign()) {
                return Err(self.outlived());
            }
            let turn = self.pool.turn(login, lane).await.map_err(SendError::NotSent)?;
            let (pooled, reused) = match turn.idle_connection(reign) {
                Some(pooled) => (pooled, true),
                None => (Box::pin(self.open(login, lane)).await.map_err(SendError::NotSent)?, false),
            };
            if !pooled.is_from(reign) {
                if reign == Some(self.reign()) {
                    self.suspect();
                }
                return Err(self.outlived());
            }
            let standalone = pooled.greeting.role == Role::Standalone;
            let journaled = standalone.then(|| journal::for_standalone(command)).flatten();
            let command = journaled.as_ref().unwrap_or(command);
            let began = Instant::now();
            let mut exchange = Exchange::new(self, turn, pooled, pin);
            let reply = exchange.run(command).await.map_err(|(stage, cause)| self.lost(stage, cause))?;
            let now = Instant::now();
            exchange.finish(now);
            if lane != Lane::Awaiting {
                self.site.metrics.seconds.observe((now - began).as_secs_f64());
            }
            let Some(code) = failure(&reply) else { return Ok(reply) };
            if code.is_state_change() {
                self.heed_state_change(&reply);
            } else if code == Code::UNAUTHORIZED && login.0 != Who::Nobody && is_logged_out(&reply) {
                self.pool.forget(login);
                // The server refused to start it, and a new connection uses the account that replaced this one.
                if reused && login.0 == Who::Own {
                    continue;
                }
            }
            return Ok(reply);
        }
    }

    fn outlived(&self) -> SendError {
        SendError::NotSent(unreachable(format!("shard {} has had a restart or an election", self.site.name)))
    }

    fn lost(&self, stage: Stage, cause: std::io::Error) -> SendError {
        self.site.metrics.broken.inc();
        self.suspect();
        let lost = format!("lost the connection to shard {} ({}): {cause}", self.site.name, self.address);
        match stage {
            Stage::Sent => SendError::OutcomeUnknown(unreachable(lost + "; the request may have run")),
            _ => SendError::NotSent(unreachable(lost)),
        }
    }

    async fn open(&self, login: &Login, lane: Lane) -> Result<Box<Pooled>> {
        let room = self.pool.room(lane).await?;
        let connected = self.removed.run_until_cancelled(self.within_deadline(self.connect(login))).await;
        let (connection, greeting) = connected.ok_or_else(|| self.site.closed())?.map_err(|mut error| {
            self.site.metrics.unreachable.inc();
            // Only the user is at fault for a refused login. Anything else is about the server.
            let refused = matches!(error.code, Code::AUTHENTICATION_FAILED | Code::MECHANISM_UNAVAILABLE);
            if !refused || login.0 == Who::Own {
                self.suspect();
                error = unreachable(error);
            }
            error.context(format!("cannot connect to shard {} ({})", self.site.name, self.address))
        })?;
        Ok(self.pool.adopt(connection, greeting, room))
    }

    /// Stops choosing this server, unless its monitor has heard from it since.
    fn heed_state_change(&self, reply: &Document) {
        self.site.metrics.state_changes.inc();
        if !reply.get_doc("topologyVersion").is_some_and(|version| self.description.load().covers(version)) {
            self.suspect();
        }
    }

    fn suspect(&self) {
        if self.description.load().is_readable() {
            self.site.observe(self, Description::default());
            self.suspected.notify_one();
        }
    }
}

/// The code of a reply's error or write concern error.
fn failure(reply: &Document) -> Option<Code> {
    let code = reply.iter().find_map(|element| match element.name {
        b"code" => element.value.as_i64(),
        b"writeConcernError" => element.value.as_doc()?.get_i64("code"),
        _ => None,
    });
    code.map(|code| Code(code as i32))
}

/// A server logs a user's connections out when the user is dropped, or replaced by one with the same keys.
fn is_logged_out(reply: &Document) -> bool {
    reply.get_str("errmsg").is_some_and(|message| message.ends_with("requires authentication"))
}

fn overflows(command: &Command) -> bool {
    let sequences: usize = command.sequences.iter().map(|sequence| sequence.name.len() + 6).sum();
    shardgate_protocol::wire::HEADER_BYTES + 5 + sequences + command.size() > MAX_MESSAGE_BYTES
}
