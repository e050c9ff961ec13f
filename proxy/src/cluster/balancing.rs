//! Starting, stopping, tuning and asking about the balancer.

use std::time::Duration;

use shardgate_config_store::catalog::{
    BALANCER_MOVE, BalancingChange, Catalog, Change, CollectionChange, SettingsChange, chunk_megabytes,
};
use shardgate_protocol::{Code, Document, Error, Result, doc};
use tokio::time::timeout;

use super::store::{ask_migrator, current, latest, propose, until};
use super::subject;
use crate::Request;
use crate::auth::{self, Resource};
use crate::commands::ok;
use crate::request::{missing_field, wrong_type};

const SETTINGS: Resource<'static> = Resource::Collection("config", "settings");

pub(super) async fn start(request: &Request) -> Result<Document> {
    auth::require_on(request, SETTINGS, "update").await?;
    propose(request, SettingsChange::BalancerStopped(false)).await
}

/// Replies once the balancer's moves have ended.
pub(super) async fn stop(request: &Request) -> Result<Document> {
    auth::require_on(request, SETTINGS, "update").await?;
    propose(request, SettingsChange::BalancerStopped(true)).await?;
    let at_rest = until(&request.proxy, |catalog| !is_moving(catalog) || !catalog.settings.balancer_stopped);
    request.within(at_rest).await.map(|_| ok())
}

pub(super) async fn status(request: &Request) -> Result<Document> {
    auth::require_on(request, SETTINGS, "find").await?;
    let catalog = current(&request.proxy).await;
    // The setting is worth showing without a migrator too.
    let asked =
        timeout(Duration::from_secs(2), ask_migrator(&request.proxy, doc! { "balancerStatus" => 1 })).await;
    let rounds = asked.ok().and_then(|reply| reply.ok()?.get_i64("numBalancerRounds"));
    Ok(doc! {
        "mode" => if catalog.settings.balancer_stopped { "off" } else { "full" },
        "inBalancerRound" => is_moving(&catalog),
        "numBalancerRounds" => rounds.unwrap_or(0),
        // Like an election's term, it changes whenever the count of rounds may have started again.
        "term" => catalog.migrator.and_then(|id| catalog.members.get(&id)).map_or(0, |migrator| migrator.started),
        "ok" => 1.0,
    })
}

pub(super) async fn collection_status(request: &Request) -> Result<Document> {
    let namespace = subject(request)?;
    latest(&request.proxy).await?.sharded(&namespace)?;
    ask_migrator(&request.proxy, doc! { "balancerCollectionStatus" => namespace }).await
}

pub(super) async fn configure(request: &Request) -> Result<Document> {
    if request.body().flag("defragmentCollection") {
        return Err(Error::unsupported(
            "defragmentCollection: small chunks merge by themselves, or use mergeAllChunksOnShard",
        ));
    }
    let mut changes = Vec::new();
    if let Some(size) = request.body().get("chunkSize") {
        let megabytes = chunk_megabytes(size);
        if megabytes.is_none() && size.as_i64() != Some(0) {
            return Err(Error::new(
                Code::INVALID_OPTIONS,
                "chunkSize must be from 1 to 1024 MB, or 0 for the cluster's",
            ));
        }
        changes.push(BalancingChange::ChunkMegabytes(megabytes));
    }
    changes.extend(boolean(request, "enableAutoMerger")?.map(|on| BalancingChange::AutoMergeOff(!on)));
    changes.extend(boolean(request, "enableBalancing")?.map(|on| BalancingChange::Off(!on)));
    changes.extend(boolean(request, "noBalance")?.map(BalancingChange::Off));
    set(request, changes).await
}

/// Moves that have begun run to their end.
pub(super) async fn allow_migrations(request: &Request) -> Result<Document> {
    let allowed = boolean(request, "allowMigrations")?
        .ok_or_else(|| missing_field(request.spec.name, "allowMigrations"))?;
    set(request, vec![BalancingChange::Frozen(!allowed)]).await
}

async fn set(request: &Request, changes: Vec<BalancingChange>) -> Result<Document> {
    let namespace = subject(request)?;
    latest(&request.proxy).await?.sharded(&namespace)?;
    let change =
        |change| Change::from(CollectionChange::SetBalancing { namespace: namespace.clone(), change });
    propose(request, Vec::from_iter(changes.into_iter().map(change))).await
}

fn boolean(request: &Request, field: &str) -> Result<Option<bool>> {
    let value = request.body().get(field);
    value
        .map(|value| value.as_bool().ok_or_else(|| wrong_type(request.spec.name, field, "a boolean")))
        .transpose()
}

fn is_moving(catalog: &Catalog) -> bool {
    catalog.unfinished().any(|operation| operation.name() == BALANCER_MOVE)
}
