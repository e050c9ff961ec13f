//! The cursors that clients have open on this proxy.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use dashmap::{DashMap, Entry};
use parking_lot::Mutex;
use shardgate_protocol::{Code, Error, Kind, Namespace, Result};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::page::Pager;
use super::{Handle, spool};
use crate::front::SESSION_MINUTES;
use crate::gate::{Slot, Ticket};
use crate::metrics::Limit;
use crate::request::Owner;
use crate::{Proxy, Request};

/// A cursor with `noCursorTimeout` still ends with its session, as on `mongod`.
const SESSION_IDLE: Duration = Duration::from_secs(SESSION_MINUTES as u64 * 60);

#[derive(Default)]
pub(crate) struct Cursors(DashMap<i64, Arc<Cursor>>);

pub(super) struct Cursor {
    /// The request that opened it.
    pub request: Arc<Request>,
    pub owner: Owner,
    pub namespace: Namespace,
    pub killed: CancellationToken,
    /// Locked while it is being read or spooled.
    pub state: tokio::sync::Mutex<State>,
    /// The ticket that it reads by, until it is evicted.
    ticket: Mutex<Option<Ticket>>,
    idle_limit: Duration,
    tailable: bool,
}

pub(super) struct State {
    /// Why it can't go on, if it can't. The client hears that at its next `getMore`.
    pub source: Result<Source>,
    pub used: Instant,
    /// When its session was last kept alive on every shard that it reads.
    pub refreshed: Instant,
    /// What `maxTimeMS` has left. Time between batches doesn't count.
    pub budget: Option<Duration>,
}

pub(super) enum Source {
    /// One shard's cursor, whose replies pass through.
    Forward(Handle),
    Merged(Pager),
}

pub(super) fn keep(
    request: &Arc<Request>,
    ticket: Option<&Ticket>,
    id: i64,
    namespace: Namespace,
    source: Source,
) -> Result<()> {
    let (proxy, body) = (&request.proxy, request.body());
    let limits = &proxy.options.limits;
    if proxy.metrics.cursors.get() as usize >= limits.cursors {
        return Err(proxy.metrics.refuse(Limit::Cursors, limits.cursors));
    }
    let tailable = request.is_tailable();
    let now = Instant::now();
    let budget =
        request.deadline.filter(|_| !tailable).map(|deadline| deadline.saturating_duration_since(now));
    let endless = body.get("noCursorTimeout").is_some_and(|flag| flag.kind() == Kind::Bool && flag.is_true());
    let idle_limit = if endless { SESSION_IDLE.max(limits.cursor_idle) } else { limits.cursor_idle };
    if let Some(transaction) = &request.transaction {
        transaction.note_cursor();
    }
    if let Some(ticket) = ticket {
        ticket.rest();
    }
    let Entry::Vacant(place) = proxy.cursors.0.entry(id) else {
        return Err(Error::new(Code::HOST_UNREACHABLE, "two cursors drew one id; run the query again"));
    };
    proxy.metrics.cursors.inc();
    place.insert(Arc::new(Cursor {
        request: request.clone(),
        owner: request.owner(),
        namespace,
        killed: CancellationToken::new(),
        state: State { source: Ok(source), used: now, refreshed: now, budget }.into(),
        ticket: ticket.cloned().into(),
        idle_limit,
        tailable,
    }));
    Ok(())
}

impl Drop for Cursor {
    fn drop(&mut self) {
        self.request.proxy.metrics.cursors.dec();
    }
}

impl Cursors {
    pub(super) fn get(&self, id: i64) -> Option<Arc<Cursor>> {
        self.0.get(&id).map(|cursor| cursor.clone())
    }

    pub fn kill(&self, id: i64) {
        if let Some((_, cursor)) = self.0.remove(&id) {
            cursor.killed.cancel();
        }
    }

    /// Kills the cursors whose opening request and owner `doomed` picks.
    pub fn kill_where(&self, doomed: impl Fn(&Request, &Owner) -> bool) {
        self.kill_cursors(|cursor| doomed(&cursor.request, &cursor.owner));
    }

    pub fn clear(&self) {
        self.kill_cursors(|_| true);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn kill_cursors(&self, doomed: impl Fn(&Cursor) -> bool) {
        let ids: Vec<i64> =
            self.0.iter().filter(|entry| doomed(entry.value())).map(|entry| *entry.key()).collect();
        ids.into_iter().for_each(|id| self.kill(id));
    }
}

/// Closes the cursors that their clients have abandoned.
pub(crate) fn expire(proxy: &Proxy) {
    proxy.cursors.kill_cursors(|cursor| {
        cursor.state.try_lock().is_ok_and(|state| state.used.elapsed() > cursor.idle_limit)
    });
}

/// Makes the cursors that read by these tickets give them up: each is spooled or, failing that, ended.
pub(crate) fn evict(proxy: &Arc<Proxy>, tickets: &[Slot]) {
    let tickets: HashSet<_> = tickets.iter().collect();
    for entry in &proxy.cursors.0 {
        let cursor = entry.value().clone();
        // A transaction keeps its snapshot whatever its cursors do.
        if cursor.request.transaction.is_some() {
            continue;
        }
        let Some(ticket) = cursor.ticket.lock().take_if(|ticket| tickets.contains(&ticket.slot())) else {
            continue;
        };
        proxy.spawn(async move {
            cursor.killed.run_until_cancelled(cursor.spool()).await;
            drop(ticket);
        });
    }
}

impl Cursor {
    async fn spool(&self) {
        let mut state = self.state.lock().await;
        let ended = |why: &dyn std::fmt::Display| {
            let message = format!(
                "the cursor was ended because {} is being moved or changed and {why}",
                self.namespace
            );
            // A driver would resume a change stream after most other codes.
            Error::new(Code::QUERY_PLAN_KILLED, message)
        };
        let mut pager = match std::mem::replace(&mut state.source, Err(ended(&"it was killed"))) {
            Ok(_) if self.tailable => return state.source = Err(ended(&"a tailable cursor cannot follow")),
            Ok(Source::Forward(handle)) if handle.id == 0 => return,
            Ok(Source::Forward(handle)) => Pager::new(handle.into_stream(Vec::new()), false),
            Ok(Source::Merged(pager)) => pager,
            Err(earlier) => return state.source = Err(earlier),
        };
        if let Some(stream) = pager.stream.take() {
            match spool::drain(&self.request.proxy, stream).await {
                Ok(spooled) => pager.stream = Some(spooled),
                Err(error) => return state.source = Err(ended(&error)),
            }
        }
        state.source = Ok(Source::Merged(pager));
    }
}
