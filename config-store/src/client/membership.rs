//! A proxy's or migrator's place in the cluster.

use std::sync::Arc;
use std::time::Duration;

use shardgate_protocol::{Id, Result};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use super::finder::Finder;
use super::follower::Follower;
use super::leader::Leader;
use super::questions::{self, Questions};
use crate::NodeReport;
use crate::catalog::{Catalog, Change, MemberChange, Version};
use crate::errors::{not_a_member, unavailable};
use crate::question::{Answer, Question};
use crate::rpc::LeaderRequest;

/// Long enough for an election. A member that can't leave is fenced later instead.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(3);

/// Cloning is cheap. The watch stops with the last clone, but only [`Membership::leave`] unlists the member.
#[derive(Clone)]
pub struct Membership(Arc<Inner>);

struct Inner {
    id: Id,
    leader: Leader,
    catalog: watch::Sender<Arc<Catalog>>,
    removed: CancellationToken,
    _follower: AbortOnDropHandle<()>,
}

impl Membership {
    /// Returns once the member, which is already listed, has its first catalog.
    pub(super) async fn start(id: Id, finder: Arc<Finder>) -> Result<(Membership, Questions)> {
        let (links, watched) = watch::channel(None);
        let (catalog, mut first) = watch::channel(Arc::default());
        let (asker, questions) = questions::channel();
        let removed = CancellationToken::new();
        let follower = Follower {
            member: id,
            finder: Arc::clone(&finder),
            catalog: catalog.clone(),
            links,
            asker,
            removed: removed.clone(),
            position: None,
        };
        let _follower = AbortOnDropHandle::new(tokio::spawn(follower.run()));
        first.changed().await.ok();
        let inner = Inner { id, leader: Leader::watched(finder, watched), catalog, removed, _follower };
        Ok((Membership(Arc::new(inner)), questions))
    }

    pub fn id(&self) -> Id {
        self.0.id
    }

    /// The latest that this member has heard of. It stays for as long as the store is down.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.0.catalog.borrow().clone()
    }

    /// Versions only go up. A slow receiver skips some.
    pub fn watch(&self) -> watch::Receiver<Arc<Catalog>> {
        self.0.catalog.subscribe()
    }

    /// Applies the change once, and returns when [`Membership::catalog`] has it. Refused if this is no
    /// longer a member. After an error that [`crate::is_unavailable`], it may or may not be applied.
    pub async fn propose(&self, change: impl Into<Change>) -> Result<Version> {
        let change = change.into();
        if self.0.removed.is_cancelled() {
            return Err(not_a_member(self.id()));
        }
        let proposing = async {
            let version = self.0.leader.propose(Some(self.id()), &change).await?;
            self.until(|catalog| catalog.version >= version).await;
            Ok(version)
        };
        self.0.leader.in_time(proposing).await
    }

    /// Brings [`Membership::catalog`] up to every change that was acknowledged before this call.
    pub async fn sync(&self) -> Result<Arc<Catalog>> {
        let syncing = async {
            let version: Version = self.0.leader.call(LeaderRequest::Sync).await?;
            self.until(|catalog| catalog.version >= version).await;
            Ok(self.catalog())
        };
        self.0.leader.in_time(syncing).await
    }

    /// Asks until `member` answers, or has left (`None`). Dropping the future withdraws the question.
    pub async fn ask(&self, member: Id, question: Question) -> Result<Option<Answer>> {
        if !self.catalog().members.contains_key(&member) {
            // It may have joined a moment ago.
            self.sync().await?;
        }
        tokio::select! {
            biased;
            () = self.removed() => Err(not_a_member(self.id())),
            () = self.until(|catalog| !catalog.members.contains_key(&member)) => Ok(None),
            answer = self.0.leader.call(LeaderRequest::Ask { member, question }) => answer.map(Some),
        }
    }

    /// The members that the leader hears now, and the version that each has. Just after an election,
    /// live members are missing for a moment.
    pub async fn connected(&self) -> Result<Vec<(Id, Version)>> {
        self.0.leader.in_time(self.0.leader.call(LeaderRequest::Connected)).await
    }

    /// The config store's nodes, by address.
    pub async fn nodes(&self) -> Result<Vec<NodeReport>> {
        self.0.leader.in_time(self.0.leader.call(LeaderRequest::Nodes)).await
    }

    /// Resolves once the catalog no longer lists this member, or the store turns out to have gone
    /// back to an older state. Either way its holder must stop using the shards and join again.
    pub async fn removed(&self) {
        self.0.removed.cancelled().await;
    }

    /// Call this only when nothing is running on any shard and nothing will start.
    pub async fn leave(&self) {
        let leaving = timeout(LEAVE_TIMEOUT, self.propose(MemberChange::Leave(self.id())));
        let left = leaving.await.unwrap_or_else(|_| Err(unavailable("it did not answer in time")));
        if let Some(error) = left.err().filter(|_| !self.0.removed.is_cancelled()) {
            warn!(%error, "could not leave the cluster; a migrator will fence this member");
        }
    }

    async fn until(&self, condition: impl Fn(&Catalog) -> bool) {
        // This holds a sender, so the channel can't close.
        self.watch().wait_for(|catalog| condition(catalog)).await.ok();
    }
}
