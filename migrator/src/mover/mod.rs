//! Moves ranges between shards while traffic runs.
//!
//! [`machine`] orders the steps, [`transfer`] carries them out for a range and [`key_change`] for one
//! document, and [`clean`] deletes the losing copy behind them. Whatever goes wrong, the answer is
//! the same: settle the hold, unlist the move, clean up, and begin a new move for what is left.

mod clean;
mod copy;
mod cutover;
mod diff;
mod index;
mod key_change;
mod machine;
#[cfg(test)]
mod model;
mod pace;
mod primacy;
mod receipts;
mod recover;
mod restore;
mod scan;
mod sessions;
mod side;
mod transfer;
mod write;

use std::sync::Arc;
use std::time::Duration;

use shardgate_config_store::catalog::{Collection, Move, Scope, ShardName};
use shardgate_protocol::{Code, Error, Id, KeyRange, Namespace, Result};
use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tracing::{info, warn};

pub(crate) use self::index::KeyIndex;
pub(crate) use self::key_change::change_key;
pub(crate) use self::primacy::follow_election;
pub(crate) use self::recover::recover;
pub(crate) use self::scan::{Scan, id_of};
pub(crate) use self::side::{Requests, Side};
use self::transfer::Transfer;
use crate::context::Context;
use crate::locks::Guard;

/// A move that faults keep from committing anything for this long fails.
const GIVE_UP_AFTER: Duration = Duration::from_secs(45);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// A scan of a capped collection ends with this if the document that it has reached is deleted.
const CAPPED_POSITION_LOST: Code = Code(136);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct MoveOptions {
    /// Return only once the donor's copy is gone.
    pub wait_for_delete: bool,
    /// The caller holds a lock that covers the range. Implies `wait_for_delete`.
    pub locked: bool,
    /// Slow down while either shard is busy with clients.
    pub background: bool,
    /// In place of the cluster's setting.
    pub bytes_per_second: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Moved {
    pub documents: u64,
    pub bytes: u64,
}

impl Context {
    /// Gives `to` every part of `range` that it doesn't own. After an error, some may have moved.
    pub async fn move_range(
        &self,
        namespace: &Namespace,
        range: &KeyRange,
        to: &ShardName,
        options: MoveOptions,
    ) -> Result<Moved> {
        let scope = Scope::Ranges(namespace.clone(), vec![range.clone()]);
        let meant = Arc::clone(self.catalog().collection(namespace)?);
        let lock = if options.locked { None } else { Some(self.lock(scope).await) };
        let found = Arc::clone(self.catalog().collection(namespace)?);
        if (found.id, &found.key, found.unsplittable) != (meant.id, &meant.key, meant.unsplittable) {
            let message = format!("{namespace} was replaced or given another key while the move waited");
            return Err(Error::new(Code::CONFLICTING_OPERATION_IN_PROGRESS, message));
        }
        let cap = self.catalog().settings.move_bytes_per_second;
        let job = Job {
            cx: self.clone(),
            namespace: namespace.clone(),
            range: range.clone(),
            to: to.clone(),
            options: MoveOptions { bytes_per_second: options.bytes_per_second.or(cap), ..options },
            lock: Arc::new(lock),
            cleaning: TaskTracker::new(),
        };
        self.detached(job.run()).await
    }

    /// Waits for the collection's moves and their clean-up.
    pub async fn cleaned(&self, namespace: &Namespace) {
        drop(self.lock(Scope::Collection(namespace.clone())).await);
    }

    /// Runs `work` to its end even if the caller loses interest, as it leaves things to undo.
    async fn detached<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (sender, result) = oneshot::channel();
        self.spawn(async move { drop(sender.send(work.await)) });
        match result.await {
            Ok(result) => result,
            // This migrator is ending. An error could be taken for the outcome, which is its successor's to give.
            Err(_) => std::future::pending().await,
        }
    }

    /// Waits until the catalog is known to be as new as every shard.
    pub async fn until_verified(&self) {
        drop(self.verified.subscribe().wait_for(|verified| *verified).await);
    }
}

struct Job {
    cx: Context,
    namespace: Namespace,
    range: KeyRange,
    to: ShardName,
    options: MoveOptions,
    /// Shared with clean-up, which may outlast the job.
    lock: Arc<Option<Guard>>,
    cleaning: TaskTracker,
}

impl Job {
    async fn run(self) -> Result<Moved> {
        self.cx.until_verified().await;
        self.cleaning.close();
        let result = self.move_all().await;
        if self.options.locked || (self.options.wait_for_delete && result.is_ok()) {
            self.cleaning.wait().await;
        }
        result
    }

    async fn move_all(&self) -> Result<Moved> {
        let Job { cx, namespace, .. } = self;
        let (mut total, mut failing_since) = (Moved::default(), None);
        loop {
            let collection = Arc::clone(cx.catalog().collection(namespace)?);
            let Some(plan) = next_move(&collection, &self.range, &self.to) else { return Ok(total) };
            let (id, from, to) = (plan.id, plan.from.clone(), &self.to);
            // Dropped when the move is over, which is how its clean-up knows that no more is coming.
            let (running, over) = oneshot::channel::<()>();
            let (cleaner, lock) =
                (clean::behind(cx.clone(), namespace.clone(), id, over), Arc::clone(&self.lock));
            cx.spawn(self.cleaning.track_future(async move {
                cleaner.await;
                drop(lock);
            }));
            let mut transfer = Transfer::new(cx, collection, plan, self.options);
            let result = transfer.run().await;
            drop(running);
            let Moved { documents, bytes } = transfer.moved;
            total = Moved { documents: total.documents + documents, bytes: total.bytes + bytes };
            if transfer.has_committed() {
                failing_since = None;
            }
            drop(transfer);
            let Err(error) = result else {
                info!(%namespace, %from, %to, documents, bytes, "moved a range");
                cx.metrics.moves_done.inc();
                continue;
            };
            let deadline = *failing_since.get_or_insert_with(Instant::now) + GIVE_UP_AFTER;
            let undone = async {
                tokio::time::sleep(RETRY_PAUSE).await;
                self.cleaning.wait().await;
            };
            if !is_transient(&error) || tokio::time::timeout_at(deadline, undone).await.is_err() {
                warn!(%namespace, %from, %to, code = error.code.0, "a move has failed");
                cx.metrics.moves_failed.inc();
                // A driver would take "not primary" to be about the proxy.
                let code = if error.code.is_state_change() { Code::HOST_UNREACHABLE } else { error.code };
                return Err(Error { code, ..error }
                    .context(format_args!("cannot move {namespace} from shard {from} to {to}")));
            }
            info!(%namespace, %from, %to, code = error.code.0, "starting a move again");
            cx.metrics.moves_restarted.inc();
        }
    }
}

/// The first stretch of `range` that one shard other than `to` owns.
fn next_move(collection: &Collection, range: &KeyRange, to: &ShardName) -> Option<Move> {
    let mut chunks = collection.chunks.overlapping(range).skip_while(|chunk| chunk.owner == *to);
    let first = chunks.next()?;
    let last = chunks.take_while(|chunk| chunk.owner == first.owner).last().unwrap_or(first);
    let stretch = KeyRange { min: first.range.min.clone(), max: last.range.max.clone() };
    Some(Move {
        id: Id::random(),
        range: stretch.intersection(range)?,
        from: first.owner.clone(),
        to: to.clone(),
    })
}

/// Whether a restart, an election, a broken connection or a race with clients explains `error`.
pub(crate) fn is_transient(error: &Error) -> bool {
    const PASSING: [Code; 9] = [
        CAPPED_POSITION_LOST,
        Code::CURSOR_NOT_FOUND,
        Code::WRITE_CONCERN_FAILED,
        Code::WRITE_CONFLICT,
        Code::FAILED_TO_SATISFY_READ_PREFERENCE,
        Code::QUERY_PLAN_KILLED,
        Code::CURSOR_KILLED,
        Code::TEMPORARILY_UNAVAILABLE,
        Code::LOCK_TIMEOUT,
    ];
    error.code.is_retryable() || PASSING.contains(&error.code)
}
