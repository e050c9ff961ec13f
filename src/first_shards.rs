//! Adding the shards that the command line names, once.
//!
//! A restart with the same command line neither waits for a shard that is down nor brings back one
//! that has been removed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use shardgate_config_store::catalog::{Catalog, OperationChange, ShardName};
use shardgate_config_store::{Client, is_unavailable};
use shardgate_protocol::{Code, Document, Error, Id, doc};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::state_dir::StateDir;

/// Maps the hosts of each shard added so far to its name.
const ADDED: &str = "added-shards.json";

pub struct FirstShard {
    uri: String,
    name: Option<String>,
}

impl FirstShard {
    pub fn new(address: &str, name: Option<String>) -> Result<FirstShard> {
        Ok(FirstShard { uri: shardgate_backend::normalise(address).context("--shard")?, name })
    }

    /// The URI without its credentials and options.
    fn hosts(&self) -> &str {
        let authority = self.uri.split('/').nth(2).unwrap_or_default();
        authority.split('?').next().unwrap_or_default().rsplit('@').next().unwrap_or_default()
    }
}

/// Returns the catalog that has them.
pub async fn add(store: &Client, dir: &StateDir, shards: &[FirstShard]) -> Result<Arc<Catalog>> {
    let mut added: BTreeMap<String, ShardName> = dir.load(ADDED)?.unwrap_or_default();
    let catalog = read(store).await?;
    // A cluster keeps its last shard, so the list is of a catalog that is no longer here.
    if catalog.shards.is_empty() {
        added.clear();
    }
    for shard in shards {
        let hosts = shard.hosts();
        match added.get(hosts).map(|name| catalog.shards.get(name)) {
            Some(Some(listed)) if listed.uri == shard.uri => {}
            Some(None) => warn!(hosts, "this shard has been removed; use addShard to bring it back"),
            _ => {
                let name = add_when_reachable(store, shard).await.with_context(|| {
                    format!("cannot add {hosts} to the cluster whose catalog is in {}", dir.path().display())
                })?;
                info!(shard = %name, hosts, "shard added");
                added.insert(hosts.into(), name);
                dir.save(ADDED, &added)?;
            }
        }
    }
    read(store).await
}

async fn add_when_reachable(store: &Client, shard: &FirstShard) -> Result<ShardName> {
    let command = doc! { "addShard" => shard.uri, "name" => shard.name, "$db" => "admin" };
    loop {
        let reply = operate(store, command.clone()).await?;
        match Error::check(reply.doc()) {
            Ok(()) => return Ok(reply.get_str("shardAdded").context("the reply names no shard")?.into()),
            Err(error)
                if matches!(error.code, Code::HOST_UNREACHABLE | Code::FAILED_TO_SATISFY_READ_PREFERENCE) =>
            {
                warn!(hosts = shard.hosts(), %error, "waiting for this shard");
                sleep(Duration::from_secs(1)).await;
            }
            Err(error) => return Err(error.into()),
        }
    }
}

/// Hands `command` to the migrator, as a proxy would, and waits for its reply.
async fn operate(store: &Client, command: Document) -> Result<Document> {
    let id = Id::random();
    store.propose(OperationChange::Submit { id, submitter: None, command }).await?;
    loop {
        let catalog = read(store).await?;
        if let Some(reply) = &catalog.operations.get(&id).context("its reply was lost; start again")?.reply {
            store.propose(OperationChange::Forget(id)).await?;
            return Ok(reply.clone());
        }
        sleep(Duration::from_millis(20)).await;
    }
}

/// Waits for the config store, whose other nodes may not be up yet.
async fn read(store: &Client) -> Result<Arc<Catalog>> {
    loop {
        match store.read().await {
            Err(error) if is_unavailable(&error) => warn!(%error, "waiting for the config store"),
            outcome => return Ok(outcome?),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_leave_out_the_password() {
        for uri in
            ["mongodb://u:p%40ss@a:1,b:2/?replicaSet=rs", "mongodb://a:1,b:2", "mongodb://u:p@a:1,b:2?x=@"]
        {
            assert_eq!(FirstShard { uri: uri.into(), name: None }.hosts(), "a:1,b:2");
        }
    }
}
