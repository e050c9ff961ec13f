//! Claims and single writes that are waiting for one shard share a command.

mod bulk;
mod counts;
mod crowd;
mod group;
mod key;
mod named;
mod names;
mod singles;

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashSet;
use shardgate_backend::Server;
use shardgate_backend::records::claims::{self, Claim};
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Error, Result};
use tracing::warn;

pub(super) use key::{Key, suits};
pub(super) use named::Late;
pub(super) use singles::{Shared, offer};

use crate::Request;
use crate::coalesce::{Item, Queue, Turn};
use crate::gate::Ticket;

#[derive(Default)]
pub(super) struct Queues {
    claims: Queue<Bid>,
    singles: Queue<singles::Single>,
    names: names::Names,
    pub crowds: crowd::Crowds,
    /// The shards whose claims have been set to expire.
    prepared: DashSet<ShardName>,
    /// Those that have `bulkWrite` but refuse it, as they do until an upgrade is finished.
    without_bulk: DashSet<ShardName>,
}

struct Bid {
    server: Arc<Server>,
    claim: Claim,
    lasting: bool,
}

impl Item for Bid {
    /// The server's address in memory, which the waiting bids keep from being reused, and `lasting`.
    type Key = (usize, bool);
    type Outcome = Result<Claim>;
    const SLOW: Duration = Duration::from_millis(20);

    fn bytes(&self) -> usize {
        256
    }

    async fn run(bids: Vec<Bid>) -> Vec<Result<Claim>> {
        let all: Vec<_> = bids.iter().map(|bid| bid.claim.clone()).collect();
        match claims::claim(&bids[0].server, &all, bids[0].lasting).await {
            Ok(standing) => standing.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error); bids.len()],
        }
    }
}

/// Tries for a claim, and returns the one that stands.
pub(super) async fn claim(
    request: &Request,
    server: &Arc<Server>,
    claim: Claim,
    lasting: bool,
) -> Result<Claim> {
    let bid = || Bid { server: server.clone(), claim: claim.clone(), lasting };
    let lost = || Error::internal("a claim got no answer");

    match request.proxy.writes.shared.claims.enter((Arc::as_ptr(server) as usize, lasting), bid).await {
        Turn::Alone(_flight) => claims::claim(server, std::slice::from_ref(&claim), lasting)
            .await
            .and_then(|mut all| all.pop().ok_or_else(lost)),
        Turn::Shared(standing) => standing,
        Turn::Lost => Err(lost()),
    }
}

/// Sees to it, in the background, that a shard's claims expire.
pub(super) fn prepare(request: &Request, ticket: &Ticket, shard: &ShardName) {
    let prepared = &request.proxy.writes.shared.prepared;
    if prepared.contains(shard) || !prepared.insert(shard.clone()) {
        return;
    }
    let (proxy, catalog, shard) = (request.proxy.clone(), ticket.catalog().clone(), shard.clone());
    request.proxy.spawn(async move {
        if let Err(error) = async { claims::prepare(&*proxy.shard(&catalog, &shard)?).await }.await {
            warn!(%shard, code = error.code.0, "cannot set claims to expire; will try again");
            tokio::time::sleep(Duration::from_secs(60)).await;
            proxy.writes.shared.prepared.remove(&shard);
        }
    });
}
