//! Choosing a server of one shard.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use shardgate_protocol::{Code, Command, Document, Error, Result};
use tokio::time::timeout_at;

use crate::address::Target;
use crate::backends::Member;
use crate::records::carried::Delivered;
use crate::site::{Site, View};
use crate::{Cursor, Login, Pin, ReadPreference, SendError, Server};

/// How long a request waits to learn whether a standalone that was down is back.
const SECOND_LOOK: Duration = Duration::from_secs(2);

/// A standalone or a replica set. Dropping it closes its connections.
pub struct Shard {
    uri: String,
    pub(crate) site: Arc<Site>,
    pub(crate) delivered: Mutex<Delivered>,
}

impl Shard {
    pub(crate) fn start(member: &Arc<Member>, name: Option<&str>, uri: &str) -> Arc<Shard> {
        Arc::new(Shard { uri: uri.into(), site: Site::start(member, name, uri), delivered: Mutex::default() })
    }

    pub fn name(&self) -> &str {
        &self.site.name
    }

    /// It may hold a password.
    pub fn uri(&self) -> &str {
        &self.uri
    }

    /// The database and name of Shardgate's account here, if it has one. The servers may be down.
    pub async fn account(&self) -> Result<Option<(String, String)>> {
        let target = Target::resolve(&self.uri, &self.site.member.options).await?;
        Ok(target.account.password().await?.map(|own| (own.db, own.user)))
    }

    /// From now on, takes no server for the primary on the strength of an election before `least`.
    pub fn require_election(&self, least: Option<[u8; 12]>) {
        self.site.require_election(least);
    }

    pub(crate) fn required_election(&self) -> Option<[u8; 12]> {
        self.site.required_election()
    }

    pub async fn primary(&self) -> Result<Arc<Server>> {
        self.select(&ReadPreference::PRIMARY).await
    }

    /// Waits out an election, but not a standalone that is down.
    pub async fn select(&self, preference: &ReadPreference) -> Result<Arc<Server>> {
        match self.selected(preference) {
            Some(server) => Ok(server),
            None => Box::pin(self.wait_for(preference)).await,
        }
    }

    /// A server that suits right now.
    pub fn selected(&self, preference: &ReadPreference) -> Option<Arc<Server>> {
        let view = self.site.view.load();
        if preference.is_primary() {
            return view.primary.clone();
        }
        let descriptions: Vec<_> = view.servers.iter().map(|(_, description)| &**description).collect();
        preference.suitable(&descriptions).choose(&mut rand::rng()).map(|&at| Arc::clone(&view.servers[at].0))
    }

    /// Every member that the primary lists as able to serve requests, reachable or not.
    pub async fn servers(&self) -> Result<Vec<Arc<Server>>> {
        self.primary().await?;
        Ok(self.site.view.load().servers.iter().map(|(server, _)| Arc::clone(server)).collect())
    }

    /// Selects a server and sends to it. If that one turns out to be gone before anything was
    /// sent, selects again.
    pub async fn send(
        &self,
        preference: &ReadPreference,
        login: &Login,
        command: &Command,
        pin: Option<&Pin>,
    ) -> Result<(Arc<Server>, Document), SendError> {
        let mut attempts_left = 3;
        loop {
            let server = self.select(preference).await.map_err(SendError::NotSent)?;
            attempts_left -= 1;
            match server.send(login, command, pin).await {
                Err(SendError::NotSent(error))
                    if error.code == Code::HOST_UNREACHABLE && attempts_left > 0 => {}
                outcome => return outcome.map(|reply| (server, reply)),
            }
        }
    }

    /// Runs a command on the primary with Shardgate's account. `ok: 0` is an error; write errors
    /// are left in the reply.
    pub async fn run(&self, command: impl Into<Command>) -> Result<Document> {
        let (_, reply) = self.send(&ReadPreference::PRIMARY, &Login::own(), &command.into(), None).await?;
        Error::check(reply.doc())?;
        Ok(reply)
    }

    /// Like [`Shard::run`], and write errors and write concern errors are errors too.
    pub async fn write(&self, command: impl Into<Command>) -> Result<Document> {
        let reply = self.run(command).await?;
        Error::check_write(reply.doc())?;
        Ok(reply)
    }

    /// Every document of a cursor command, read from the primary with Shardgate's account.
    pub async fn read_all(&self, command: Document) -> Result<Vec<Document>> {
        Cursor::open(self.primary().await?, command).await?.collect().await
    }

    async fn wait_for(&self, preference: &ReadPreference) -> Result<Arc<Server>> {
        let (site, began) = (&self.site, Instant::now());
        let patience = site.member.options.selection_timeout;
        let mut changes = site.changes.subscribe();
        loop {
            if let Some(server) = self.selected(preference) {
                return Ok(server);
            }
            if site.closing.is_cancelled() {
                return Err(site.closed());
            }
            let view = site.view.load_full();
            let failed_at = view.hopeless_since();
            if failed_at.is_some_and(|at| at >= began) {
                return Err(self.no_server(preference, &view));
            }
            site.hurry();
            let deadline = began + if failed_at.is_some() { SECOND_LOOK.min(patience) } else { patience };
            let changed = site.closing.run_until_cancelled(changes.changed());
            if timeout_at(deadline.into(), changed).await.is_err() {
                return Err(self.no_server(preference, &view));
            }
        }
    }

    fn no_server(&self, preference: &ReadPreference, view: &View) -> Error {
        self.site.metrics.unreachable.inc();
        let states = view.servers.iter().map(|(server, description)| match &description.error {
            Some(error) => format!("{}: {error}", server.address()),
            None => format!("{}: {:?}", server.address(), description.role).to_lowercase(),
        });
        let states: Vec<_> =
            view.unresolved.iter().map(|(error, _)| error.to_string()).chain(states).collect();
        let (code, what) = match (view.is_replica_set, preference.is_primary()) {
            (false, _) => (Code::HOST_UNREACHABLE, "is unavailable".into()),
            (true, true) => (Code::FAILED_TO_SATISFY_READ_PREFERENCE, "has no primary".into()),
            (true, false) => (
                Code::FAILED_TO_SATISFY_READ_PREFERENCE,
                format!("has no member for read preference {}", preference.to_document()),
            ),
        };
        Error::new(code, format!("shard {} {what} ({})", self.name(), states.join("; ")))
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        self.site.closing.cancel();
    }
}
