//! Moving and halving one range. Whoever submits these has already worked out its bounds.

use std::sync::Arc;
use std::time::Instant;

use shardgate_config_store::catalog::{Collection, CollectionChange, ShardName};
use shardgate_protocol::{Code, Error, Id, KeyRange, Result, doc};

use super::{Job, Outcome};
use crate::balancer::{Gauge, may_move};
use crate::check::direct;
use crate::mover::MoveOptions;

/// `{split, id, min, max}`: cuts a chunk at its median.
pub(super) async fn halve(job: &Job) -> Result<Outcome> {
    let (collection, range) = subject(job)?;
    let owner = &collection.chunks.find(range.min.order()).owner;
    let Some(median) = Gauge::new(&job.cx, &collection, owner)?.median(&range).await? else {
        let message = "Unable to find a split point: the chunk is empty or holds only one shard key value";
        return Err(Error::new(Code::INVALID_OPTIONS, message));
    };
    let (namespace, details) = (collection.namespace.clone(), doc! { "at" => [&median] });
    let outcome = Outcome::done().logged("split", namespace.as_str(), details);
    Ok(outcome.and(CollectionChange::Split { namespace, at: vec![median] }))
}

/// `{moveRange, id, min, max, toShard, waitForDelete, force}`.
pub(super) async fn move_by_hand(job: &Job) -> Result<Outcome> {
    let options =
        MoveOptions { wait_for_delete: job.command().flag("waitForDelete"), ..MoveOptions::default() };
    relocate(job, options).await
}

/// The same fields. It lasts until its clean-up has ended, so that the shards' sizes are true again.
pub(super) async fn move_for_balancer(job: &Job) -> Result<Outcome> {
    if !may_move(&job.cx.catalog(), &subject(job)?.0) {
        return Ok(Outcome::done());
    }
    relocate(job, MoveOptions { wait_for_delete: true, background: true, ..MoveOptions::default() }).await
}

async fn relocate(job: &Job, options: MoveOptions) -> Result<Outcome> {
    let (started, (collection, range)) = (Instant::now(), subject(job)?);
    let (namespace, to) =
        (&collection.namespace, job.cx.catalog().recipient(job.text("toShard")?)?.name.clone());
    let donors = let_go(job, &collection, &range, &to).await?;
    let Some(from) = donors.first() else {
        if options.wait_for_delete {
            job.cx.cleaned(namespace).await;
        }
        return Ok(Outcome::ok(doc! { "millis" => 0 }));
    };
    let moved = job.cx.move_range(namespace, &range, &to, options).await;
    let millis = started.elapsed().as_millis() as usize;
    let details = doc! {
        "min" => range.min,
        "max" => range.max,
        "from" => from,
        "to" => to,
        "reason" => job.command().get("reason"),
        "millis" => millis,
        "documents" => moved.as_ref().ok().map(|moved| moved.documents),
        "bytes" => moved.as_ref().ok().map(|moved| moved.bytes),
        "note" => if moved.is_ok() { "success" } else { "aborted" },
        // The message may quote a document.
        "errmsg" => moved.as_ref().err().map(|error| error.code.name().map_or_else(|| error.code.0.to_string(), Into::into)),
    };
    let outcome =
        moved.map_or_else(|error| Outcome::failed(&error), |_| Outcome::ok(doc! { "millis" => millis }));
    Ok(outcome.logged("moveChunk.from", namespace.as_str(), details))
}

/// Checks that the parts of `range` which `to` lacks may leave their shards, and returns those shards.
pub(super) async fn let_go(
    job: &Job,
    collection: &Collection,
    range: &KeyRange,
    to: &ShardName,
) -> Result<Vec<ShardName>> {
    let mut donors = Vec::from_iter(collection.chunks.overlapping(range).map(|chunk| chunk.owner.clone()));
    donors.sort();
    donors.dedup();
    donors.retain(|donor| donor != to);
    if collection.balancing.frozen && !donors.is_empty() {
        let message =
            format!("migrations of {} are disallowed; see setAllowMigrations", collection.namespace);
        return Err(Error::new(Code::CONFLICTING_OPERATION_IN_PROGRESS, message));
    }
    for donor in &donors {
        direct::ensure_gone(&job.cx, donor, job.command().flag("force")).await?;
    }
    Ok(donors)
}

fn subject(job: &Job) -> Result<(Arc<Collection>, KeyRange)> {
    let collection = job.cx.catalog().sharded(&job.namespace()?)?.clone();
    if job.command().get("id").and_then(Id::from_value) != Some(collection.id) {
        let message = format!("{} has been dropped and sharded again", collection.namespace);
        return Err(Error::new(Code::CONFLICTING_OPERATION_IN_PROGRESS, message));
    }
    let range = KeyRange {
        min: collection.key.bound(job.document("min")?)?,
        max: collection.key.bound(job.document("max")?)?,
    };
    Ok((collection, range))
}
