//! Keeps a new proxy from routing by a catalog that is older than the shards, as a restored backup is.
//!
//! A commit is recorded on its donor, which is where an old catalog would wrongly send requests. So a
//! shard is used only once it has shown that the catalog has every commit recorded there.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use futures::future::join_all;
use shardgate_backend::records::decision;
use shardgate_config_store::catalog::{Catalog, ShardName};
use shardgate_protocol::{Code, Error, Result};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::Proxy;

/// How long a starting proxy waits for a shard before it serves from the others.
const ANSWERS_WITHIN: Duration = Duration::from_secs(5);
const ASK_AGAIN: Duration = Duration::from_millis(50);

/// The shards that can't be used yet, and why.
#[derive(Default)]
pub(crate) struct Unvetted(DashMap<ShardName, String>);

impl Unvetted {
    pub fn check(&self, shard: &ShardName) -> Result<()> {
        let Some(why) = self.0.get(shard) else { return Ok(()) };
        Err(Error::new(
            Code::HOST_UNREACHABLE,
            format!("shard {shard} is unavailable to this proxy, which has just started: {}", *why),
        ))
    }
}

/// Returns once the catalog is as new as every shard that answers. The others are vetted when they do.
pub(crate) async fn vet_shards(proxy: &Arc<Proxy>) {
    let catalog = crate::member::adopt_latest(proxy);
    let vet = async |shard: &ShardName| {
        let why = match timeout(ANSWERS_WITHIN, latest_commit(proxy, shard)).await {
            Ok(Ok(latest)) => return until_current(proxy, latest).await,
            Ok(Err(error)) => error.message,
            Err(_) => "it has not answered".into(),
        };
        proxy.unvetted.0.insert(shard.clone(), why);
        proxy.spawn(vet_later(proxy.clone(), shard.clone()));
    };
    join_all(catalog.shards.keys().map(vet)).await;
}

async fn vet_later(proxy: Arc<Proxy>, shard: ShardName) {
    while proxy.gate.catalog().shards.contains_key(&shard) {
        match latest_commit(&proxy, &shard).await {
            Ok(latest) => {
                proxy.unvetted.0.insert(shard.clone(), "the catalog is older than the shard".into());
                until_current(&proxy, latest).await;
                break;
            }
            Err(error) => drop(proxy.unvetted.0.insert(shard.clone(), error.message)),
        }
        sleep(ASK_AGAIN).await;
    }
    proxy.unvetted.0.remove(&shard);
}

/// How many holds had been placed at the shard's latest commit, or 0 if the catalog has that commit.
async fn latest_commit(proxy: &Proxy, shard: &ShardName) -> Result<u64> {
    let catalog = proxy.gate.catalog();
    let backend = proxy.unvetted_shard(&catalog, shard)?;
    decision::latest_commit(&backend, catalog.cluster, catalog.marks.holds_placed).await
}

async fn until_current(proxy: &Proxy, holds_placed: u64) {
    let is_current = |catalog: &Arc<Catalog>| catalog.marks.holds_placed >= holds_placed;
    if !is_current(&proxy.membership.catalog()) {
        warn!("the catalog is older than the shards; waiting for a migrator to bring it forward");
    }
    drop(proxy.gate.watch().wait_for(is_current).await);
}
