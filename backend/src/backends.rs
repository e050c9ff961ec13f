//! One member's connections to all shards.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use shardgate_protocol::Id;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::warn;

use crate::protection::Tally;
use crate::{Metrics, Options, Pin, Shard};

/// The name that a member's connections show in `$currentOp`.
pub fn app_name(member: Id) -> String {
    format!("shardgate-{member}")
}

/// The reverse of [`app_name`].
pub fn member_named(app_name: &str) -> Option<Id> {
    app_name.strip_prefix("shardgate-")?.parse().ok()
}

/// Cloning is cheap.
#[derive(Clone)]
pub struct Backends(Arc<Inner>);

type Shards = ArcSwap<BTreeMap<String, Arc<Shard>>>;

struct Inner {
    member: Arc<Member>,
    shards: Arc<Shards>,
    /// Held while `shards` is replaced.
    editing: Mutex<()>,
}

/// What all of one member's shards share.
pub(crate) struct Member {
    pub id: Id,
    pub options: Options,
    pub metrics: Arc<Metrics>,
    pub closed: CancellationToken,
    pub fenced: CancellationToken,
    pub tasks: TaskTracker,
    pub protection: Arc<Tally>,
    /// The pins of requests that may still have been running when the member closed.
    pub unsettled: Mutex<Vec<Pin>>,
    shards: Weak<Shards>,
}

impl Member {
    /// The shard that goes by this name now.
    pub fn shard(&self, name: &str) -> Option<Arc<Shard>> {
        self.shards.upgrade()?.load().get(name).cloned()
    }

    pub fn fence(&self) {
        if !self.fenced.is_cancelled() {
            warn!(member = %self.id, "this member has been fenced; closing its shard connections");
        }
        self.fenced.cancel();
        self.closed.cancel();
    }
}

impl Backends {
    pub fn new(member: Id, options: Options, metrics: Arc<Metrics>) -> Backends {
        let shards = Arc::<Shards>::default();
        let member = Member {
            id: member,
            options,
            metrics,
            closed: CancellationToken::new(),
            fenced: CancellationToken::new(),
            tasks: TaskTracker::new(),
            protection: Arc::default(),
            unsettled: Mutex::default(),
            shards: Arc::downgrade(&shards),
        };
        Backends(Arc::new(Inner { member: member.into(), shards, editing: Mutex::new(()) }))
    }

    /// The first call for a name starts watching its servers.
    pub fn shard(&self, name: &str, uri: &str) -> Arc<Shard> {
        let cached = || self.0.shards.load().get(name).filter(|shard| shard.uri() == uri).cloned();
        if let Some(shard) = cached() {
            return shard;
        }
        let _editing = self.0.editing.lock();
        cached().unwrap_or_else(|| {
            let shard = Shard::start(&self.0.member, Some(name), uri);
            let mut shards = BTreeMap::clone(&self.0.shards.load());
            shard.require_election(shards.get(name).and_then(|earlier| earlier.required_election()));
            shards.insert(name.into(), Arc::clone(&shard));
            self.0.shards.store(shards.into());
            shard
        })
    }

    /// Forgets the other shards. Each closes its connections once nothing holds it.
    pub fn retain(&self, mut keep: impl FnMut(&str) -> bool) {
        let _editing = self.0.editing.lock();
        let (kept, gone): (BTreeMap<_, _>, _) =
            BTreeMap::clone(&self.0.shards.load()).into_iter().partition(|(name, _)| keep(name));
        gone.keys().for_each(|name| self.0.member.metrics.forget(name));
        self.0.shards.store(kept.into());
    }

    /// Servers that are not a shard yet, so their identity is not checked. Hold on to the result
    /// while using any of them.
    pub fn probe(&self, uri: &str) -> Arc<Shard> {
        Shard::start(&self.0.member, None, uri)
    }

    /// Whether any server of any shard requires a login. `None` until one has been heard.
    pub fn requires_login(&self) -> Option<bool> {
        self.0.member.protection.requires_login()
    }

    /// Resolves when this member has found its own fence record and closed its connections.
    pub async fn fenced(&self) {
        self.0.member.fenced.cancelled().await;
    }

    /// Closes every connection. The result is false if a pinned request may still be running on a
    /// server, in which case this member must be fenced rather than leave.
    pub async fn close(&self) -> bool {
        let member = &self.0.member;
        member.closed.cancel();
        member.tasks.close();
        member.tasks.wait().await;
        member.unsettled.lock().is_empty()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.member.unsettled.lock().clear();
    }
}
