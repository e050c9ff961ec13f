//! Dropping the entries of indexes that are gone, however they went.

use std::time::Duration;

use shardgate_backend::Shard;
use shardgate_backend::records::durable;
use shardgate_config_store::catalog::{CollectionChange, Scope, is_entries};
use shardgate_config_store::question::WaitsFor;
use shardgate_protocol::{INTERNAL_DB, Namespace, Result, doc};
use tokio::time::{sleep, timeout};
use tracing::debug;

use crate::context::Context;

/// How often the shards are searched for entries that a crash or an outage has left.
const SEARCH_EVERY: Duration = Duration::from_secs(600);
const RETRY_AFTER: Duration = Duration::from_secs(5);

pub(super) async fn run(cx: &Context) {
    loop {
        match collect(cx).await {
            Ok(()) => {
                drop(timeout(SEARCH_EVERY, cx.catalog_where(|it| !it.abandoned_entries().is_empty())).await)
            }
            Err(error) => {
                debug!(code = error.code.0, "cannot drop a global index's entries yet");
                sleep(RETRY_AFTER).await;
            }
        }
    }
}

async fn collect(cx: &Context) -> Result<()> {
    let catalog = cx.catalog();
    let abandoned = catalog.abandoned_entries();
    if !abandoned.is_empty() {
        // Writes that were planned with the index still claim their terms in it.
        cx.barrier(catalog.version, vec![Scope::Cluster], WaitsFor::Writes).await?;
    }
    for namespace in abandoned {
        let _lock = cx.lock(Scope::Collection(namespace.clone())).await;
        cx.propose(CollectionChange::Drop(namespace)).await?;
    }
    let mut outcome = Ok(());
    for name in catalog.shards.keys() {
        outcome = outcome.and(drop_unlisted(cx, &*cx.shard(name)?).await);
    }
    outcome
}

async fn drop_unlisted(cx: &Context, shard: &Shard) -> Result<()> {
    let found =
        shard.read_all(doc! { "listCollections" => 1, "nameOnly" => true, "$db" => INTERNAL_DB }).await?;
    // Entries are listed in the catalog before any shard has them.
    let catalog = cx.catalog();
    for name in found.iter().filter_map(|info| info.get_str("name")) {
        let namespace = Namespace::new(INTERNAL_DB, name);
        if is_entries(&namespace) && !catalog.collections.contains_key(&namespace) {
            // A lookup would take the empty collection for an answer.
            cx.barrier(catalog.version, vec![Scope::Collection(namespace)], WaitsFor::Everything).await?;
            shard.write(doc! { "drop" => name, "writeConcern" => durable(), "$db" => INTERNAL_DB }).await?;
        }
    }
    Ok(())
}
