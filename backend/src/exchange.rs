//! One request on one connection, and what becomes of it when nobody waits for the reply.
//!
//! A server runs a write to the end even if its client has gone. So a request that was sent counts
//! as running, and keeps its pin, until its reply arrives or the server no longer lists its connection.

use std::any::Any;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardgate_protocol::{Command, Document};
use tokio::time::{sleep, timeout};

use crate::connection::Stage;
use crate::metrics::Counted;
use crate::pool::{Pooled, Turn};
use crate::{Description, Role, Server};

/// Anything whose lifetime stands for a request's.
pub type Pin = Arc<dyn Any + Send + Sync>;

/// How long an abandoned request may take before the server is told that its client has gone.
const GRACE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(100);

pub(crate) struct Exchange<'a> {
    server: &'a Server,
    pin: Option<&'a Pin>,
    held: Option<(Turn, Box<Pooled>)>,
    failed: bool,
}

impl<'a> Exchange<'a> {
    pub fn new(server: &'a Server, turn: Turn, pooled: Box<Pooled>, pin: Option<&'a Pin>) -> Self {
        server.site.metrics.busy.inc();
        Exchange { server, pin, held: Some((turn, pooled)), failed: false }
    }

    pub async fn run(&mut self, command: &Command) -> Result<Document, (Stage, io::Error)> {
        let (_, pooled) = self.held.as_mut().expect("held until the exchange is finished");
        let outcome = pooled.broken.run_until_cancelled(pooled.connection.exchange(command)).await;
        let outcome = outcome.unwrap_or_else(|| {
            let site = &self.server.site;
            let why = if site.closing.is_cancelled() {
                site.closed().message
            } else {
                "it stopped answering".into()
            };
            Err(io::Error::other(why))
        });
        self.failed = outcome.is_err();
        outcome.map_err(|cause| (pooled.connection.stage(), cause))
    }

    pub fn finish(mut self, now: Instant) {
        if let Some((turn, pooled)) = self.held.take() {
            turn.finish(pooled, now);
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        self.server.site.metrics.busy.dec();
        let Some((turn, pooled)) = self.held.take() else { return };
        let (Stage::Sent, Some(server)) = (pooled.connection.stage(), self.server.this.upgrade()) else {
            return;
        };
        let abandoned = Abandoned {
            _counted: Counted::new(&server.site.metrics.abandoned),
            greeting: pooled.greeting.clone(),
            pin: self.pin.cloned(),
            server,
        };
        let readable = (!self.failed).then_some((turn, pooled));
        // There is no runtime while one is being dropped, and then nothing is left to wait.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            self.server.site.member.tasks.spawn_on(abandoned.settle(readable), &runtime);
        }
    }
}

struct Abandoned {
    server: Arc<Server>,
    greeting: Description,
    pin: Option<Pin>,
    _counted: Counted,
}

impl Abandoned {
    async fn settle(self, readable: Option<(Turn, Box<Pooled>)>) {
        if let Some((turn, pooled)) = readable
            && let Some(reply) = drain(turn, pooled).await
        {
            if let Some(kill) = crate::cursor::kill_command(reply.doc()) {
                let _ = self.server.run(kill).await;
            }
            return;
        }
        let Some(pin) = &self.pin else { return };
        let site = &self.server.site;
        if site.closing.run_until_cancelled(self.ended()).await.is_some() {
            return;
        }
        let closed = &site.member.closed;
        if closed.is_cancelled() || closed.run_until_cancelled(self.ended_under_new_uri()).await.is_none() {
            site.member.unsettled.lock().push(Arc::clone(pin));
        }
    }

    /// A shard that is given another URI gets new connections, perhaps to the same process by another name.
    async fn ended_under_new_uri(&self) {
        let (site, id) = (&self.server.site, self.connection_id());
        while let Some(view) = site.member.shard(&site.name).map(|shard| shard.site.view.load_full()) {
            let same = view.servers.iter().find(|(_, known)| known.process_id == self.greeting.process_id);
            match same {
                Some((server, _)) if server.lists_connection(id).await == Ok(false) => return,
                None if view.primary.is_some() => return,
                _ => sleep(POLL).await,
            }
        }
    }

    fn connection_id(&self) -> i64 {
        self.greeting.hello.get_i64("connectionId").unwrap_or_default()
    }

    async fn ended(&self) {
        let id = self.connection_id();
        loop {
            match self.server.lists_connection(id).await {
                Ok(false) => return,
                // A restarted server may have given the number to another of our connections.
                Ok(true) if self.restarted() => return,
                Err(_) if self.superseded() => return,
                _ => sleep(POLL).await,
            }
        }
    }

    fn restarted(&self) -> bool {
        self.server.description().process_id.is_some_and(|now| Some(now) != self.greeting.process_id)
    }

    /// While another member is the primary, what this one still writes is rolled back: a new
    /// primary takes requests only once it has stopped fetching from its predecessor.
    fn superseded(&self) -> bool {
        let view = self.server.site.view.load();
        (view.servers.iter())
            .any(|(other, known)| known.role == Role::Primary && !Arc::ptr_eq(other, &self.server))
    }
}

/// Reads the reply that nobody is waiting for.
async fn drain(turn: Turn, mut pooled: Box<Pooled>) -> Option<Document> {
    let (broken, connection) = (&pooled.broken, &mut pooled.connection);
    if let Ok(reply) = timeout(GRACE, broken.run_until_cancelled(connection.reply())).await {
        let reply = reply?.ok()?;
        turn.finish(pooled, Instant::now());
        return Some(reply);
    }
    let last_word = async {
        connection.hang_up().await?;
        connection.reply().await
    };
    broken.run_until_cancelled(last_word).await?.ok()
}
