//! Keeps chunks near their size, and each collection's bytes even across the shards.
//!
//! [`policy`] and [`merging`] decide. [`rounds`] and [`splitter`] measure for them and carry out what
//! they say. Every change that they propose is refused once the balancer is stopped.

mod gauge;
mod holdings;
mod merging;
mod metrics;
mod pick;
mod policy;
mod rounds;
mod splitter;
mod upkeep;

use std::collections::HashMap;
use std::time::SystemTime;

use parking_lot::Mutex;
use prometheus::Registry;
use shardgate_config_store::catalog::{
    BALANCER_MOVE, Catalog, Change, Collection, OperationChange, SettingsChange, ShardName,
};
use shardgate_protocol::{Document, Error, Id, KeyRange, Namespace, Result, doc};
use tokio::sync::oneshot;

pub(crate) use self::gauge::{Gauge, is_up};
use self::metrics::Metrics;
use crate::context::Context;

pub(crate) struct Balancer {
    metrics: Metrics,
    /// Whoever waits for each of the balancer's moves.
    waiting: Mutex<HashMap<Id, oneshot::Sender<Result<()>>>>,
    setbacks: rounds::Setbacks,
}

pub(crate) async fn run(cx: Context) {
    cx.spawn(upkeep::run(cx.clone()));
    cx.until_verified().await;
    cx.spawn(splitter::run(cx.clone()));
    rounds::run(&cx).await;
}

/// Whether the balancer may start a move of this collection now.
pub(crate) fn may_move(catalog: &Catalog, collection: &Collection) -> bool {
    let minute = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs() / 60 % (24 * 60)) as u16;
    let is_open =
        !catalog.settings.balancer_stopped && catalog.settings.window.is_none_or(|it| it.contains(minute));
    is_open && !collection.unsplittable && !collection.balancing.off && !collection.balancing.frozen
}

/// Lists a move that `balancerStop` will wait for. The receiver gets its outcome, after its clean-up.
pub(crate) async fn start_move(
    cx: &Context,
    collection: &Collection,
    range: &KeyRange,
    to: &ShardName,
    reason: &str,
) -> Result<oneshot::Receiver<Result<()>>> {
    let command = doc! {
        BALANCER_MOVE => collection.namespace,
        "id" => collection.id,
        "min" => range.min,
        "max" => range.max,
        "fromShard" => collection.chunks.find(range.min.order()).owner,
        "toShard" => to,
        "reason" => reason,
    };
    let (id, (sender, outcome)) = (Id::random(), oneshot::channel());
    cx.balancer.waiting.lock().insert(id, sender);
    let proposed = propose(cx, vec![OperationChange::Submit { id, submitter: None, command }.into()]).await;
    proposed.inspect_err(|_| drop(cx.balancer.waiting.lock().remove(&id))).map(|()| outcome)
}

async fn propose(cx: &Context, mut changes: Vec<Change>) -> Result<()> {
    changes.insert(0, SettingsChange::ExpectBalancer.into());
    cx.propose(changes).await.map(drop)
}

impl Balancer {
    pub fn new(registry: &Registry) -> Balancer {
        Balancer { metrics: Metrics::new(registry), waiting: Mutex::default(), setbacks: Default::default() }
    }

    pub fn move_ended(&self, id: Id, outcome: Result<()>) {
        if let Some(waiting) = self.waiting.lock().remove(&id) {
            drop(waiting.send(outcome));
        }
    }

    /// Answers a proxy's question.
    pub async fn answer(&self, cx: &Context, command: Document) -> Document {
        let reply = match command.doc().first().map(|first| (first.key(), first.value.as_str())) {
            Some(("balancerStatus", _)) => {
                Ok(doc! { "numBalancerRounds" => self.metrics.rounds.get(), "ok" => 1.0 })
            }
            Some(("balancerCollectionStatus", Some(name))) => collection_status(cx, name).await,
            other => {
                Err(Error::unsupported(format_args!("the member command '{}'", other.map_or("", |it| it.0))))
            }
        };
        reply.unwrap_or_else(|error| error.to_reply())
    }
}

async fn collection_status(cx: &Context, name: &str) -> Result<Document> {
    let catalog = cx.catalog();
    let collection = catalog.sharded(&Namespace::parse(name)?)?;
    let violation = rounds::first_violation(cx, &catalog, collection).await?;
    Ok(doc! {
        "chunkSize" => (catalog.settings.chunk_bytes(collection) >> 20) as usize,
        "balancerCompliant" => violation.is_none(),
        "firstComplianceViolation" => violation,
        "ok" => 1.0,
    })
}
