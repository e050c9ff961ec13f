//! Deletes the copies that a move has left hidden, and then unhides their range.
//!
//! A range is unhidden only once it is empty. What no move has copied is not deleted: it stays
//! hidden, as stranded, until an operator has taken it away.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use shardgate_config_store::catalog::{Catalog, Change, Collection, Hidden, MoveChange, Scope, ShardName};
use shardgate_config_store::question::WaitsFor;
use shardgate_protocol::{Document, Id, Namespace, Result, doc};
use tracing::warn;

use super::CAPPED_POSITION_LOST;
use super::machine::Sweep;
use super::receipts::{self, Copied};
use super::side::{Requests, Side};
use crate::context::Context;
use crate::status::{Listed, Progress};

const CHECK_STRANDED_EVERY: Duration = Duration::from_secs(1);

/// Cleans up behind the move `by` as it goes, until it is `over` and nothing is left.
pub(super) async fn behind(cx: Context, namespace: Namespace, by: Id, over: impl Future) {
    let (mut over, mut is_over) = (std::pin::pin!(over.fuse()), false);
    let mut involved: Vec<ShardName> = Vec::new();
    loop {
        let catalog = cx.catalog();
        if let Some((collection, hidden)) = next_copy(&catalog, &namespace, by) {
            let owner = &collection.chunks.find(hidden.range.min.order()).owner;
            involved.extend([owner.clone(), hidden.shard.clone()]);
            let what = format!("clean up {namespace} on shard {}", hidden.shard);
            cx.persist(&what, || sweep(&cx, collection, hidden)).await;
        } else if is_over {
            break;
        } else {
            tokio::select! {
                _ = &mut over => is_over = true,
                _ = cx.catalog_where(|catalog| next_copy(catalog, &namespace, by).is_some()) => {}
            }
        }
    }
    involved.sort();
    involved.dedup();
    involved.retain(|shard| cx.catalog().shard(shard).is_ok_and(|shard| shard.adopted));
    receipts::discard(&cx, &involved, doc! { "$eq" => by }).await;
}

/// A hidden copy that the move no longer needs.
fn next_copy<'a>(
    catalog: &'a Catalog,
    namespace: &Namespace,
    by: Id,
) -> Option<(&'a Arc<Collection>, &'a Hidden)> {
    let collection = catalog.collections.get(namespace)?;
    let arriving = collection.moves.iter().find(|plan| plan.id == by).map(|plan| &plan.to);
    let is_spent = |hidden: &&Hidden| hidden.by == by && !hidden.stranded && Some(&hidden.shard) != arriving;
    Some((collection, collection.hidden.iter().find(is_spent)?))
}

async fn sweep(cx: &Context, collection: &Collection, hidden: &Hidden) -> Result<()> {
    let namespace = &collection.namespace;
    let progress = cx.board.progress(hidden.by, namespace, &hidden.shard, None);
    let (requests, mut step, mut deleted) = (Requests::new(), Some(Sweep::default()), Ok(false));
    while let Some(current) = step {
        match current {
            Sweep::AwaitReaders => {
                progress.update(|progress| progress.phase = "waiting for older requests and cursors");
                let scope = Scope::Ranges(namespace.clone(), vec![hidden.range.clone()]);
                cx.barrier(cx.catalog().version, vec![scope], WaitsFor::Everything).await?;
            }
            Sweep::Delete => {
                progress.update(|progress| progress.phase = "deleting");
                deleted = delete(cx, collection, hidden, &requests, &progress).await;
            }
            Sweep::Settle => requests.settled().await,
            Sweep::Unhide => {
                let unhide = MoveChange::Unhide { namespace: namespace.clone(), hidden: hidden.clone() };
                let stranded = Hidden { stranded: true, ..hidden.clone() };
                let strand = deleted
                    .clone()?
                    .then(|| MoveChange::Hide { namespace: namespace.clone(), hidden: stranded });
                cx.record(Vec::from_iter([unhide].into_iter().chain(strand).map(Change::from))).await;
            }
        }
        step = current.next();
    }
    Ok(())
}

/// Deletes the copy for good. Returns whether other documents are stranded in its range.
async fn delete(
    cx: &Context,
    collection: &Collection,
    hidden: &Hidden,
    requests: &Requests,
    progress: &Listed<Progress>,
) -> Result<bool> {
    let Some(side) = &Side::open(cx, &hidden.shard, collection, requests).await? else { return Ok(false) };
    let range = &hidden.range;
    // Where others may write too, only what has a receipt is a copy.
    let shared = side.adopted || hidden.document.is_some();
    let copied = &if shared { Some(Copied::load(side, hidden.by, range).await?) } else { None };
    let scan = || match &hidden.document {
        Some(id) => side.with_ids(std::slice::from_ref(id)),
        None => side.scan(range).with("projection", (!shared).then(|| doc! { "_id" => 1 })),
    };
    let delete_batch = |side: Arc<Side>, mut batch: Vec<Document>| async move {
        let count = match copied {
            Some(copied) => {
                batch.retain(|document| copied.contains(document));
                side.delete_unchanged(&batch).await?
            }
            None => side.delete_in(range, &batch).await?,
        };
        cx.metrics.cleaned_documents.inc_by(count);
        progress.update(|progress| progress.documents += count);
        Ok(())
    };
    while let Err(error) = side.write_each(scan().batches(), delete_batch).boxed().await {
        // Our own deletes do that, so a new scan starts further on.
        if error.code != CAPPED_POSITION_LOST {
            return Err(error);
        }
    }
    let stranded = hidden.document.is_none() && !side.is_empty_in(range).await?;
    // An earlier try may have deleted more than it made durable.
    side.seal().await?;
    side.confirm().await?;
    if stranded {
        let namespace = &collection.namespace;
        warn!(%namespace, shard = %hidden.shard, "documents were written past the proxy; run `shardgate check --repair`");
    }
    Ok(stranded)
}

/// Unhides each stranded range once it is empty.
pub(super) async fn watch_stranded(cx: Context) {
    loop {
        for collection in cx.catalog().collections.values() {
            for hidden in collection.hidden.iter().filter(|hidden| hidden.stranded) {
                // A shard that is down is looked at again next time.
                if is_emptied(&cx, collection, hidden).await == Ok(true) {
                    let (namespace, hidden) = (collection.namespace.clone(), hidden.clone());
                    cx.record(MoveChange::Unhide { namespace, hidden }).await;
                }
            }
        }
        tokio::time::sleep(CHECK_STRANDED_EVERY).await;
    }
}

async fn is_emptied(cx: &Context, collection: &Collection, hidden: &Hidden) -> Result<bool> {
    let Some(side) = Side::open(cx, &hidden.shard, collection, &Requests::new()).await? else {
        return Ok(true);
    };
    if !side.is_empty_in(&hidden.range).await? {
        return Ok(false);
    }
    side.seal().await?;
    side.confirm().await.map(|()| true)
}
