//! One server's connections, and the turns that bound how many are in use.
//!
//! A request takes a turn in a lane, then an idle connection of its login or a new one. Lanes keep
//! requests that wait by design, and those that others wait for, apart from the rest.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use shardgate_protocol::{Code, Command, Error, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::connection::Connection;
use crate::login::Who;
use crate::metrics::Counted;
use crate::site::Site;
use crate::{Description, Login, Reign};

/// A request that has waited this long is stuck behind slow ones, and may take an extra turn.
const STUCK: Duration = Duration::from_millis(200);
const EXTRA_TURNS_PER_TURN: usize = 3;
const URGENT_TURNS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lane {
    Ordinary,
    /// Blocks until there is data.
    Awaiting,
    /// Ends what other requests may be blocked on, so it must not queue behind them.
    Urgent,
}

impl Lane {
    pub fn of(command: &Command) -> Lane {
        match command.name() {
            "getMore" if command.body.has("maxTimeMS") => Lane::Awaiting,
            "commitTransaction" | "abortTransaction" | "killCursors" | "killOp" | "killSessions" => {
                Lane::Urgent
            }
            _ => Lane::Ordinary,
        }
    }
}

pub(crate) struct Pool {
    site: Arc<Site>,
    own: Arc<Group>,
    nobody: Arc<Group>,
    others: RwLock<HashMap<Login, Arc<Group>>>,
    awaiting: Arc<Semaphore>,
    /// A permit for each open connection.
    room: Arc<Semaphore>,
    queue: Semaphore,
    /// Cancelled, and replaced, to break every connection that is open.
    generation: Mutex<CancellationToken>,
    removed: CancellationToken,
}

/// One login's share of the pool.
pub(crate) struct Group {
    ordinary: Arc<Semaphore>,
    extra: Arc<Semaphore>,
    urgent: Arc<Semaphore>,
    /// The most recently used is last.
    idle: Mutex<VecDeque<Box<Pooled>>>,
}

/// The right to have one request on the server.
pub(crate) struct Turn {
    group: Arc<Group>,
    _permit: OwnedSemaphorePermit,
}

pub(crate) struct Pooled {
    pub connection: Connection,
    /// What the server said when this connection opened.
    pub greeting: Description,
    pub broken: CancellationToken,
    last_used: Instant,
    /// An urgent request may open a connection without room, which then isn't kept.
    room: Option<OwnedSemaphorePermit>,
    _open: Counted,
}

impl Pooled {
    pub fn is_from(&self, reign: Option<Reign>) -> bool {
        reign.is_none_or(|reign| self.greeting.reign() == reign)
    }
}

impl Pool {
    pub fn new(site: &Arc<Site>, removed: &CancellationToken) -> Pool {
        let options = &site.member.options;
        Pool {
            site: Arc::clone(site),
            own: Group::new(options.pool_size),
            nobody: Group::new(options.pool_size),
            others: RwLock::default(),
            awaiting: Semaphore::new(options.max_connections.div_ceil(2)).into(),
            room: Semaphore::new(options.max_connections).into(),
            queue: Semaphore::new(options.max_waiters),
            generation: Mutex::new(removed.child_token()),
            removed: removed.clone(),
        }
    }

    pub async fn turn(&self, login: &Login, lane: Lane) -> Result<Turn> {
        let group = self.group(login);
        let turns = match lane {
            Lane::Ordinary => &group.ordinary,
            Lane::Awaiting => &self.awaiting,
            Lane::Urgent => &group.urgent,
        };
        let permit = match Arc::clone(turns).try_acquire_owned() {
            Ok(permit) => permit,
            Err(_) => {
                let extra = (lane == Lane::Ordinary).then_some(&group.extra);
                Box::pin(self.wait(either(turns, extra))).await?
            }
        };
        Ok(Turn { group, _permit: permit })
    }

    /// Makes room for a new connection, at the expense of another login's idle one if need be.
    pub async fn room(&self, lane: Lane) -> Result<Option<OwnedSemaphorePermit>> {
        let take = || Arc::clone(&self.room).try_acquire_owned().ok().or_else(|| self.evict());
        match take() {
            None if lane != Lane::Urgent => {
                let poll = async {
                    loop {
                        sleep(STUCK / 10).await;
                        if let Some(permit) = take() {
                            return Some(permit);
                        }
                    }
                };
                self.wait(poll).await.map(Some)
            }
            room => Ok(room),
        }
    }

    pub fn adopt(
        &self,
        connection: Connection,
        greeting: Description,
        room: Option<OwnedSemaphorePermit>,
    ) -> Box<Pooled> {
        self.site.metrics.opened.inc();
        Box::new(Pooled {
            connection,
            greeting,
            broken: self.generation.lock().child_token(),
            last_used: Instant::now(),
            room,
            _open: Counted::new(&self.site.metrics.connections),
        })
    }

    /// Closes the idle connections.
    pub fn clear(&self) {
        self.groups().iter().for_each(|group| group.idle.lock().clear());
    }

    /// Closes one login's idle connections.
    pub fn forget(&self, login: &Login) {
        self.group(login).idle.lock().clear();
    }

    /// Breaks the exchanges under way, for a server that has stopped answering.
    pub fn interrupt(&self) {
        std::mem::replace(&mut *self.generation.lock(), self.removed.child_token()).cancel();
    }

    /// Closes connections that have been idle for too long, and forgets logins that have none.
    pub fn expire(&self) {
        let limit = self.site.member.options.idle_timeout;
        for group in self.groups() {
            group.idle.lock().retain(|pooled| pooled.last_used.elapsed() < limit);
        }
        self.others.write().retain(|_, group| Arc::strong_count(group) > 1 || !group.idle.lock().is_empty());
    }

    fn group(&self, login: &Login) -> Arc<Group> {
        let known = match login.0 {
            Who::Own => return Arc::clone(&self.own),
            Who::Nobody => return Arc::clone(&self.nobody),
            Who::User(_) => self.others.read().get(login).cloned(),
        };
        known.unwrap_or_else(|| {
            let new = || Group::new(self.site.member.options.pool_size);
            Arc::clone(self.others.write().entry(login.clone()).or_insert_with(new))
        })
    }

    fn groups(&self) -> Vec<Arc<Group>> {
        self.others.read().values().chain([&self.own, &self.nobody]).cloned().collect()
    }

    fn evict(&self) -> Option<OwnedSemaphorePermit> {
        let groups = self.groups();
        let oldest = groups.iter().filter_map(|group| Some((group.idle.lock().front()?.last_used, group)));
        let (_, group) = oldest.min_by_key(|(last_used, _)| *last_used)?;
        group.idle.lock().pop_front()?.room
    }

    async fn wait(
        &self,
        permit: impl Future<Output = Option<OwnedSemaphorePermit>>,
    ) -> Result<OwnedSemaphorePermit> {
        let options = &self.site.member.options;
        let overloaded = |why: String| {
            self.site.metrics.overloaded.inc();
            Error::new(
                Code::TEMPORARILY_UNAVAILABLE,
                format!("shard {} is overloaded: {why}", self.site.name),
            )
        };
        let Ok(_place) = self.queue.try_acquire() else {
            return Err(overloaded(format!(
                "{} requests are already waiting for a connection",
                options.max_waiters
            )));
        };
        let _waiting = Counted::new(&self.site.metrics.waiting);
        let permit = timeout(options.wait_timeout, permit).await.ok().flatten();
        permit.ok_or_else(|| overloaded(format!("no connection came free within {:?}", options.wait_timeout)))
    }
}

async fn either(turns: &Arc<Semaphore>, extra: Option<&Arc<Semaphore>>) -> Option<OwnedSemaphorePermit> {
    let when_stuck = async {
        sleep(STUCK).await;
        Arc::clone(extra?).acquire_owned().await.ok()
    };
    tokio::select! {
        biased;
        permit = Arc::clone(turns).acquire_owned() => permit.ok(),
        Some(permit) = when_stuck => Some(permit),
    }
}

impl Group {
    fn new(size: usize) -> Arc<Group> {
        Arc::new(Group {
            ordinary: Semaphore::new(size).into(),
            extra: Semaphore::new(size * EXTRA_TURNS_PER_TURN).into(),
            urgent: Semaphore::new(URGENT_TURNS).into(),
            idle: Mutex::default(),
        })
    }
}

impl Turn {
    /// Closes those that it finds to be dead, or not from `reign`.
    pub fn idle_connection(&self, reign: Option<Reign>) -> Option<Box<Pooled>> {
        let take = || self.group.idle.lock().pop_back();
        std::iter::from_fn(take).find(|pooled| {
            pooled.is_from(reign) && !pooled.broken.is_cancelled() && pooled.connection.is_quiet()
        })
    }

    /// Ends the turn with a connection whose exchange is complete.
    pub fn finish(self, mut pooled: Box<Pooled>, now: Instant) {
        pooled.last_used = now;
        // Checked under the lock, so that nothing slips in after the pool has been cleared for good.
        let mut idle = self.group.idle.lock();
        if pooled.room.is_some() && !pooled.broken.is_cancelled() {
            idle.push_back(pooled);
        }
    }
}
