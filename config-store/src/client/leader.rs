//! Calls to whichever node leads, sent again across broken connections and elections.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use shardgate_protocol::{Code, Error, Id, Result};
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;

use super::finder::Finder;
use crate::catalog::{Change, Version};
use crate::encoding::encode;
use crate::errors::unavailable;
use crate::rpc::{Failure, LeaderRequest, Link, Request};
use crate::state::{Outcome, Proposal};

/// How long a call waits for the store.
pub(super) const DEADLINE: Duration = Duration::from_secs(10);
const MAX_CHANGE_BYTES: usize = 64 << 20;

pub(super) struct Leader {
    pub finder: Arc<Finder>,
    source: Source,
}

enum Source {
    /// Connects when a call needs it.
    OnDemand(Mutex<Option<Link>>),
    /// A member uses only the connection that carries its watch, so it never changes or reads a
    /// store that its own catalog doesn't come from.
    Watched(watch::Receiver<Option<Link>>),
}

impl Leader {
    pub fn on_demand(finder: Arc<Finder>) -> Leader {
        Leader { finder, source: Source::OnDemand(Mutex::default()) }
    }

    pub fn watched(finder: Arc<Finder>, links: watch::Receiver<Option<Link>>) -> Leader {
        Leader { finder, source: Source::Watched(links) }
    }

    /// Gives `call` until [`DEADLINE`].
    pub async fn in_time<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        timeout(DEADLINE, call).await.unwrap_or_else(|_| Err(self.finder.unavailable()))
    }

    /// For a request whose work may take up to `limit`. A store that is down still fails it by [`DEADLINE`].
    pub async fn call_slow<T>(&self, request: LeaderRequest, limit: Duration) -> Result<T>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let calling = async {
            loop {
                match self.in_time(self.link()).await?.call(Request::Leader(request.clone())).await {
                    Ok(reply) => return Ok(reply),
                    Err(Failure::Refused(error)) => return Err(error),
                    Err(Failure::Retry) => {}
                }
            }
        };
        timeout(limit, calling).await.unwrap_or_else(|_| Err(self.finder.unavailable()))
    }

    /// Has no deadline.
    pub async fn call<T: DeserializeOwned + Send + 'static>(&self, request: LeaderRequest) -> Result<T> {
        loop {
            match self.link().await?.call(Request::Leader(request.clone())).await {
                Ok(reply) => return Ok(reply),
                Err(Failure::Refused(error)) => return Err(error),
                Err(Failure::Retry) => {}
            }
        }
    }

    /// Applies `change` at most once. Has no deadline.
    pub async fn propose(&self, member: Option<Id>, change: &Change) -> Result<Version> {
        let change = encode(change);
        if change.len() > MAX_CHANGE_BYTES {
            let message = format!("a change to the catalog may take at most {MAX_CHANGE_BYTES} bytes");
            return Err(Error::new(Code::EXCEEDED_MEMORY_LIMIT, message));
        }
        let mut link = self.link().await?;
        let mut proposal = Proposal { id: Id::random(), after: link.index(), member, change };
        let mut in_doubt = false;
        loop {
            match link.call(Request::Leader(LeaderRequest::Propose(proposal.clone()))).await {
                Ok((Outcome::Decided(result), index)) => {
                    link.saw_index(index);
                    return result;
                }
                Ok((Outcome::Forgotten, _)) if in_doubt => {
                    return Err(unavailable("it can no longer tell whether the change was made"));
                }
                // The only copy was turned away, because this link had been idle and `after` was old.
                Ok((Outcome::Forgotten, index)) => proposal.after = index,
                Err(Failure::Refused(error)) if in_doubt => return Err(unavailable(error)),
                Err(Failure::Refused(error)) => return Err(error),
                Err(Failure::Retry) => {
                    in_doubt = true;
                    link = self.link().await.map_err(unavailable)?;
                }
            }
        }
    }

    async fn link(&self) -> Result<Link> {
        match &self.source {
            Source::OnDemand(cached) => {
                let mut cached = cached.lock().await;
                match cached.clone().filter(Link::is_open) {
                    Some(link) => Ok(link),
                    None => Ok(cached.insert(self.finder.find().await?.0).clone()),
                }
            }
            Source::Watched(links) => {
                let mut links = links.clone();
                let open = links.wait_for(|link| link.as_ref().is_some_and(Link::is_open)).await;
                let link = open.ok().and_then(|link| link.clone());
                link.ok_or_else(|| {
                    unavailable("it was restored from an older state, and this member must join again")
                })
            }
        }
    }
}
