//! What every task of one migrator shares. A migrator that registers anew starts with a new one.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use shardgate_backend::{Backends, Shard};
use shardgate_config_store::catalog::{Catalog, Change, Scope, ShardName, Version};
use shardgate_config_store::question::{Answer, Barrier, Notes, Question, WaitsFor};
use shardgate_config_store::{Membership, is_unavailable};
use shardgate_protocol::{Error, Result};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::warn;

use crate::balancer::Balancer;
use crate::locks::{Guard, Locks};
use crate::metrics::Metrics;
use crate::status::Board;

/// The longest pause between two tries at something that has to succeed.
const MAX_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Context(Arc<Shared>);

pub(crate) struct Shared {
    pub membership: Membership,
    pub backends: Backends,
    pub metrics: Arc<Metrics>,
    pub board: Board,
    pub locks: Locks,
    pub load: crate::load::Load,
    pub balancer: Arc<Balancer>,
    /// Whether the catalog is known to be as new as every shard. No data is touched before.
    pub verified: watch::Sender<bool>,
    tasks: TaskTracker,
    ended: CancellationToken,
}

impl Context {
    pub fn new(
        membership: Membership,
        backends: Backends,
        metrics: Arc<Metrics>,
        balancer: Arc<Balancer>,
    ) -> Context {
        Context(Arc::new(Shared {
            membership,
            backends,
            metrics,
            board: Board::default(),
            locks: Locks::default(),
            load: Default::default(),
            balancer,
            verified: watch::Sender::new(false),
            tasks: TaskTracker::new(),
            ended: CancellationToken::new(),
        }))
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.membership.catalog()
    }

    /// The first catalog, from the current one on, that meets `condition`.
    pub async fn catalog_where(&self, condition: impl Fn(&Catalog) -> bool) -> Arc<Catalog> {
        let found = self.membership.watch().wait_for(|catalog| condition(catalog)).await.map(|it| it.clone());
        match found {
            Ok(catalog) => catalog,
            // This member has left, and its tasks are about to be dropped.
            Err(_) => std::future::pending().await,
        }
    }

    pub fn shard(&self, name: &ShardName) -> Result<Arc<Shard>> {
        Ok(self.backends.shard(name.as_str(), &self.catalog().shard(name)?.uri))
    }

    /// An error is always a refusal. If the outcome is unknown, this migrator [resigns](Context::resigned)
    /// instead of returning: its successor finds the change either made or impossible.
    pub async fn propose(&self, change: impl Into<Change>) -> Result<Version> {
        match self.membership.propose(change.into()).await {
            Err(error) if is_unavailable(&error) => {
                self.ended.cancel();
                std::future::pending().await
            }
            result => result,
        }
    }

    pub async fn resigned(&self) {
        self.ended.cancelled().await;
    }

    /// Waits until every proxy plans by `version` and has ended its older requests, or has been fenced.
    pub async fn barrier(&self, version: Version, scopes: Vec<Scope>, waits_for: WaitsFor) -> Result<()> {
        self.pass(Barrier { version, scopes, waits_for, notes: None }).await.map(drop)
    }

    /// [`Context::barrier`], with the notes of each proxy that is still a member.
    pub async fn pass(&self, barrier: Barrier) -> Result<Vec<Notes>> {
        let (catalog, barrier) = (self.catalog(), &barrier);

        let answers = catalog.proxies().map(|proxy| async move {
            let _listed = self.board.waiting_for(proxy, barrier);
            match self.membership.ask(proxy.id, Question::Barrier(barrier.clone())).await? {
                None => Ok(None),
                Some(Answer::Passed(None)) => Ok(Some(Notes::lost())),
                Some(Answer::Passed(notes)) => Ok(notes),
                Some(_) => Err(Error::internal(format!("proxy {} misunderstood a barrier", proxy.address))),
            }
        });
        Ok(try_join_all(answers).await?.into_iter().flatten().collect())
    }

    /// Excludes moves, clean-up and other holders from everything that `scope` overlaps.
    pub async fn lock(&self, scope: Scope) -> Guard {
        self.lock_all(vec![scope]).await
    }

    pub async fn lock_all(&self, scopes: Vec<Scope>) -> Guard {
        self.locks.claim(scopes).ready().await
    }

    pub fn is_locked(&self, scope: &Scope) -> bool {
        self.locks.is_claimed(scope)
    }

    /// Tries until it succeeds. Meanwhile `status` shows `what` and the latest error.
    pub async fn persist<T, F>(&self, what: &str, mut attempt: impl FnMut() -> F) -> T
    where
        F: Future<Output = Result<T>>,
    {
        let mut pause = Duration::from_millis(20);
        let mut listed = None;
        loop {
            match attempt().await {
                Ok(value) => return value,
                Err(error) => {
                    let blocker = self.board.blocker(format!("cannot {what}: {error}"));
                    if listed.replace(blocker).is_none() {
                        warn!(code = error.code.0, "cannot {what}; trying again until it works");
                    }
                }
            }
            tokio::time::sleep(pause).await;
            pause = MAX_PAUSE.min(pause * 2);
        }
    }

    /// Like [`Context::persist`], but tries again only after an error that `passes`.
    pub async fn outlast<T, F>(
        &self,
        what: &str,
        passes: impl Fn(&Error) -> bool,
        attempt: impl Fn() -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let once = || async {
            match attempt().await {
                Err(error) if passes(&error) => Err(error),
                verdict => Ok(verdict),
            }
        };
        self.persist(what, once).await
    }

    /// Runs `task` until it ends or this migrator does.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.ended.clone().run_until_cancelled_owned(task));
    }

    /// Drops every task where it stands. A successor takes their work from the catalog.
    pub async fn end(&self) {
        self.ended.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

impl Deref for Context {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}
