//! The loop that measures each collection and starts the moves that the policy asks for.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rand::seq::SliceRandom;
use shardgate_config_store::catalog::{BALANCER_MOVE, Catalog, Collection, ShardName};
use shardgate_protocol::{Code, Document, Error, Id, KeyRange, Result};
use tokio::sync::Notify;
use tracing::{debug, warn};

use super::gauge::is_up;
use super::holdings::{Zone, measure};
use super::pick::pick;
use super::policy::{Transfer, plan};
use super::{may_move, start_move};
use crate::check::direct;
use crate::context::Context;
use crate::status::Listed;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// Measuring takes at most one part in this many of the time.
pub(super) const REST_FACTOR: u32 = 10;
const LONGEST_SETBACK: Duration = Duration::from_secs(60);

/// The donors that a collection's rounds leave alone for a while.
#[derive(Default)]
pub(super) struct Setbacks(Mutex<HashMap<(Id, ShardName), Setback>>);

struct Setback {
    since: Instant,
    lasts: Duration,
    /// It has nothing small enough to give, so the collection is as even as it can be.
    is_harmless: bool,
    _shown: Option<Listed<String>>,
}

pub(super) async fn run(cx: &Context) {
    let move_ended = Arc::new(Notify::new());
    loop {
        if cx.catalog().settings.balancer_stopped {
            cx.balancer.setbacks.0.lock().clear();
        }
        let catalog = cx.catalog_where(|catalog| !catalog.settings.balancer_stopped).await;
        let started = Instant::now();
        cx.balancer
            .setbacks
            .0
            .lock()
            .retain(|_, setback| setback.since.elapsed() < 2 * setback.lasts + SHORTEST_PAUSE);
        let mut names = Vec::from_iter(catalog.collections.keys());
        names.shuffle(&mut rand::rng());
        for namespace in names {
            let catalog = cx.catalog();
            let Some(collection) = catalog.collections.get(namespace).filter(|it| may_move(&catalog, it))
            else {
                continue;
            };
            if let Err(error) = balance(cx, &catalog, collection, &move_ended).await {
                debug!(%namespace, code = error.code.0, "could not measure a collection");
            }
        }
        cx.balancer.metrics.rounds.inc();
        let pause = (started.elapsed() * REST_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_SETBACK / 6);
        drop(tokio::time::timeout(pause, move_ended.notified()).await);
    }
}

/// Why the collection isn't placed as it should be, in the words of `balancerCollectionStatus`.
pub(super) async fn first_violation(
    cx: &Context,
    catalog: &Catalog,
    collection: &Collection,
) -> Result<Option<&'static str>> {
    let mut reasons = Vec::new();
    for Zone { mut holdings, .. } in measure(cx, catalog, collection).await? {
        let setbacks = cx.balancer.setbacks.0.lock();
        for holding in holdings.iter_mut().filter(|holding| holding.allowed) {
            holding.can_give =
                !setbacks.get(&(collection.id, holding.shard.clone())).is_some_and(|it| it.is_harmless);
        }
        reasons.extend(
            plan(&holdings, catalog.settings.chunk_bytes(collection)).iter().map(|it| reason(catalog, it)),
        );
    }
    // While a range is on its way, neither shard's size says where things will stand.
    let is_ours = |command: &Document| command.get_str(BALANCER_MOVE) == Some(collection.namespace.as_str());
    let now = cx.catalog();
    let running =
        catalog.unfinished().chain(now.unfinished()).filter(|operation| is_ours(&operation.command));
    let running = Vec::from_iter(running.filter_map(|operation| operation.command.get_str("reason")));
    let by_urgency = ["draining", "zoneViolation", "chunksImbalance"];
    Ok(by_urgency.into_iter().find(|reason| reasons.contains(reason) || running.contains(reason)))
}

async fn balance(
    cx: &Context,
    catalog: &Catalog,
    collection: &Collection,
    ended: &Arc<Notify>,
) -> Result<()> {
    // Found before measuring, so that the sizes of the other shards are steady.
    let mut busy = busy_shards(cx, catalog, collection);
    if catalog.shards.len() < busy.len() + 2 {
        return Ok(());
    }
    for Zone { ranges, mut holdings } in measure(cx, catalog, collection).await? {
        for holding in &mut holdings {
            holding.can_take = !busy.contains(&holding.shard);
            holding.can_give =
                holding.can_take && !cx.balancer.setbacks.holds_back(collection.id, &holding.shard);
        }
        for transfer in plan(&holdings, catalog.settings.chunk_bytes(collection)) {
            match begin(cx, collection, &ranges, &transfer, ended).await {
                Ok(true) => busy.extend([transfer.from, transfer.to]),
                Ok(false) => set_back(cx, collection, &transfer.from, None),
                Err(error)
                    if matches!(error.code, Code::LOCK_BUSY | Code::CONFLICTING_OPERATION_IN_PROGRESS) => {}
                Err(error) => set_back(cx, collection, &transfer.from, Some(&error)),
            }
        }
    }
    Ok(())
}

/// Returns whether the donor had a range to give.
async fn begin(
    cx: &Context,
    collection: &Collection,
    zone: &[KeyRange],
    transfer: &Transfer,
    ended: &Arc<Notify>,
) -> Result<bool> {
    direct::ensure_gone(cx, &transfer.from, false).await?;
    let Some(range) = pick(cx, collection, zone, transfer).await? else { return Ok(false) };
    let outcome = start_move(cx, collection, &range, &transfer.to, reason(&cx.catalog(), transfer)).await?;
    // Whatever held this donor up no longer does.
    if let Some(setback) = cx.balancer.setbacks.0.lock().get_mut(&(collection.id, transfer.from.clone())) {
        setback._shown = None;
    }
    let (watcher, collection, from, ended) =
        (cx.clone(), collection.clone(), transfer.from.clone(), ended.clone());
    cx.spawn(async move {
        match outcome.await {
            Ok(Err(error)) => set_back(&watcher, &collection, &from, Some(&error)),
            _ => drop(watcher.balancer.setbacks.0.lock().remove(&(collection.id, from))),
        }
        ended.notify_one();
    });
    Ok(true)
}

/// The shards that are down, in one of the balancer's moves, or in any move of this collection.
fn busy_shards(cx: &Context, catalog: &Catalog, collection: &Collection) -> HashSet<ShardName> {
    let ours = catalog.unfinished().filter(|operation| operation.name() == BALANCER_MOVE);
    let named =
        ours.flat_map(|operation| ["fromShard", "toShard"].map(|side| operation.command.get_str(side)));
    let mut busy: HashSet<ShardName> = named.flatten().map(Into::into).collect();
    let passing = collection.hidden.iter().filter(|hidden| !hidden.stranded && hidden.document.is_none());
    busy.extend(passing.map(|hidden| hidden.shard.clone()));
    busy.extend(collection.moves.iter().map(|plan| plan.from.clone()));
    busy.extend(catalog.shards.keys().filter(|shard| !is_up(cx, shard)).cloned());
    busy
}

fn reason(catalog: &Catalog, transfer: &Transfer) -> &'static str {
    match transfer.limit {
        Some(_) => "chunksImbalance",
        None if catalog.shard(&transfer.from).is_ok_and(|shard| shard.draining) => "draining",
        None => "zoneViolation",
    }
}

/// Each setback in a row lasts twice as long as the one before.
fn set_back(cx: &Context, collection: &Collection, donor: &ShardName, error: Option<&Error>) {
    let namespace = &collection.namespace;
    let shown = error.map(|error| {
        warn!(%namespace, shard = %donor, code = error.code.0, "the balancer could not move data off a shard");
        cx.board.blocker(format!("the balancer cannot move {namespace} off shard {donor}: {error}"))
    });
    let (key, mut setbacks) = ((collection.id, donor.clone()), cx.balancer.setbacks.0.lock());
    let lasts =
        setbacks.get(&key).map_or(2 * SHORTEST_PAUSE, |earlier| LONGEST_SETBACK.min(2 * earlier.lasts));
    setbacks
        .insert(key, Setback { since: Instant::now(), lasts, is_harmless: error.is_none(), _shown: shown });
}

impl Setbacks {
    fn holds_back(&self, collection: Id, donor: &ShardName) -> bool {
        self.0
            .lock()
            .get(&(collection, donor.clone()))
            .is_some_and(|setback| setback.since.elapsed() < setback.lasts)
    }
}
