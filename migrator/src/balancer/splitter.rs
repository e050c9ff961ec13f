//! Splits chunks that have outgrown the chunk size and merges those that have shrunk, in the catalog alone.
//!
//! Measuring a collection's chunks reads its whole key index, so it is done only when the proxies'
//! counts of written bytes, or the shards' totals, say that enough has changed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use futures::future::join_all;
use parking_lot::Mutex;
use shardgate_config_store::catalog::{Catalog, Change, Chunk, Collection, CollectionChange, Version};
use shardgate_config_store::question::{Answer, Question};
use shardgate_protocol::{Id, Key, KeyRange, Namespace, Result, doc};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::gauge::Gauge;
use super::merging::{self, Piece};
use super::propose;
use super::rounds::REST_FACTOR;
use crate::context::Context;

const TICK: Duration = Duration::from_secs(1);
/// How soon a small change is looked at, and one that no proxy made, such as a TTL index's.
const SMALL_CHANGES_AFTER: Duration = Duration::from_secs(10);
/// After this long, small neighbours merge even if they never were larger.
const OLD_AFTER: Duration = Duration::from_secs(3600);
const SCANS_AT_ONCE: usize = 4;

struct Shared {
    /// The bytes that the proxies have written to each collection.
    written: Mutex<HashMap<Namespace, u64>>,
    /// The collections that have a task.
    tended: Mutex<HashSet<(Namespace, Id)>>,
    scans: Semaphore,
}

/// What a scan's result depends on, apart from the documents.
#[derive(Clone, PartialEq)]
struct Layout {
    chunk_bytes: u64,
    chunks: usize,
    placed_at: Version,
    zone_bounds: Vec<Key>,
    merges: bool,
}

/// The state of a collection when it was last scanned.
struct Mark {
    at: Instant,
    layout: Layout,
    written: u64,
    total: u64,
}

#[derive(Clone, Copy)]
struct Seen {
    peak: u64,
    since: Instant,
}

pub(super) async fn run(cx: Context) {
    let shared = Arc::new(Shared {
        written: Mutex::default(),
        tended: Mutex::default(),
        scans: Semaphore::new(SCANS_AT_ONCE),
    });
    loop {
        let catalog =
            cx.catalog_where(|it| !it.settings.balancer_stopped && !it.collections.is_empty()).await;
        let written = ask_proxies(&cx, &catalog).await;
        *shared.written.lock() = written;
        for collection in catalog.collections.values().filter(|collection| !collection.unsplittable) {
            let (namespace, id) = (collection.namespace.clone(), collection.id);
            if shared.tended.lock().insert((namespace.clone(), id)) {
                cx.spawn(tend(cx.clone(), Arc::clone(&shared), namespace, id));
            }
        }
        sleep(TICK).await;
    }
}

async fn ask_proxies(cx: &Context, catalog: &Catalog) -> HashMap<Namespace, u64> {
    let asking = Vec::from_iter(
        catalog.proxies().map(|proxy| timeout(TICK, cx.membership.ask(proxy.id, Question::Written))),
    );
    let mut written = HashMap::new();
    for answer in join_all(asking).await {
        let Ok(Ok(Some(Answer::Written(counts)))) = answer else { continue };
        counts.into_iter().for_each(|(namespace, bytes)| *written.entry(namespace).or_default() += bytes);
    }
    written
}

/// Looks after one collection for as long as it is sharded.
async fn tend(cx: Context, shared: Arc<Shared>, namespace: Namespace, id: Id) {
    let (mut mark, mut seen, mut looked) = (None::<Mark>, BTreeMap::new(), Instant::now());
    loop {
        let catalog = cx.catalog_where(|catalog| !catalog.settings.balancer_stopped).await;
        let Some(collection) = catalog.sharded(&namespace).ok().filter(|collection| collection.id == id)
        else {
            break;
        };
        let (layout, written) =
            (Layout::of(&catalog, collection), shared.written.lock().get(&namespace).copied().unwrap_or(0));
        let is_quiet = mark.as_ref().is_some_and(|mark| (&mark.layout, mark.written) == (&layout, written));
        let mut pause = TICK;
        if !is_quiet || looked.elapsed() > SMALL_CHANGES_AFTER / 3 {
            let _turn = shared.scans.acquire().await;
            looked = Instant::now();
            let look = async {
                let now = Mark { at: looked, layout, written, total: total(&cx, collection).await? };
                if mark.as_ref().is_none_or(|mark| now.calls_for_scan_after(mark)) {
                    scan(&cx, collection, &now.layout, &mut seen).await?;
                    mark = Some(now);
                }
                Result::<()>::Ok(())
            };
            if let Err(error) = look.await {
                debug!(%namespace, code = error.code.0, "could not measure a collection's chunks");
            }
            pause = pause.max(looked.elapsed() * REST_FACTOR);
        }
        drop(catalog);
        sleep(pause).await;
    }
    shared.tended.lock().remove(&(namespace, id));
}

async fn total(cx: &Context, collection: &Collection) -> Result<u64> {
    let mut total = 0;
    for (shard, _) in Vec::from_iter(collection.chunks.owners()) {
        total += Gauge::if_up(cx, collection, shard)?.total().await?;
    }
    Ok(total)
}

/// Measures every chunk, splits as it goes, and merges at the end.
async fn scan(
    cx: &Context,
    collection: &Collection,
    layout: &Layout,
    seen: &mut BTreeMap<KeyRange, Seen>,
) -> Result<()> {
    let namespace = &collection.namespace;
    let mut inner = layout.zone_bounds.clone();
    inner.retain(|bound| collection.chunks.find(bound.order()).range.min != *bound);
    if !inner.is_empty() {
        return split(cx, namespace, inner).await;
    }
    let (mut pieces, mut remembered) = (Vec::new(), BTreeMap::new());
    for chunk in Vec::from_iter(collection.chunks.iter()) {
        let gauge = Gauge::if_up(cx, collection, &chunk.owner)?;
        let bytes = gauge.estimate(&chunk.range).await?;
        let Seen { peak, since } = seen.get(&chunk.range).copied().unwrap_or_else(|| Seen::new(0));
        let peak = peak.max(bytes);
        remembered.insert(chunk.range.clone(), Seen { peak, since });
        let parts = resize(cx, namespace, &gauge, chunk, bytes, layout.chunk_bytes).await?;
        let share = bytes / parts.len().max(1) as u64;
        remembered.extend(parts.into_iter().map(|part| (part, Seen::new(share))));
        let stands_apart = layout.zone_bounds.binary_search(&chunk.range.min).is_ok()
            || cx.load.is_pinned(collection, &chunk.range);
        pieces.push(Piece { chunk, bytes, peak, is_old: since.elapsed() > OLD_AFTER, stands_apart });
    }
    *seen = remembered;
    // A range that has moved meanwhile may have been measured where it no longer is.
    if !layout.merges
        || !cx.catalog().collection(namespace).is_ok_and(|now| now.placed_at == layout.placed_at)
    {
        return Ok(());
    }
    let merges = merging::plan(&pieces, layout.chunk_bytes);
    if !merges.is_empty() {
        let merge = |(range, _): &(KeyRange, u64)| CollectionChange::Merge {
            namespace: namespace.clone(),
            range: range.clone(),
        };
        let log =
            Change::log("merge", namespace.as_str(), doc! { "ranges" => merges.len() }, SystemTime::now());
        propose(cx, merges.iter().map(merge).map(Change::from).chain([log]).collect()).await?;
        cx.balancer.metrics.merges.inc_by(merges.len() as u64);
        seen.extend(merges.into_iter().map(|(range, peak)| (range, Seen::new(peak))));
    }
    Ok(())
}

/// Splits a chunk that is too large, or marks it as jumbo. Returns the parts, if it was split.
async fn resize(
    cx: &Context,
    namespace: &Namespace,
    gauge: &Gauge<'_>,
    chunk: &Chunk,
    bytes: u64,
    chunk_bytes: u64,
) -> Result<Vec<KeyRange>> {
    let (too_large, range) = (bytes > chunk_bytes, &chunk.range);
    let points = if too_large { gauge.split_points(range, chunk_bytes).await? } else { Vec::new() };
    if points.is_empty() {
        // The range may have left since it was measured, and then it has no points either.
        let jumbo = too_large && gauge.estimate(range).await? > chunk_bytes;
        if jumbo != chunk.jumbo {
            let mark =
                CollectionChange::SetJumbo { namespace: namespace.clone(), range: range.clone(), jumbo };
            propose(cx, vec![mark.into()]).await?;
        }
        return Ok(Vec::new());
    }
    let bounds = [std::slice::from_ref(&range.min), &points, std::slice::from_ref(&range.max)].concat();
    split(cx, namespace, points).await?;
    Ok(bounds.windows(2).map(|pair| KeyRange { min: pair[0].clone(), max: pair[1].clone() }).collect())
}

async fn split(cx: &Context, namespace: &Namespace, at: Vec<Key>) -> Result<()> {
    let count = at.len();
    let log = Change::log("multi-split", namespace.as_str(), doc! { "of" => count + 1 }, SystemTime::now());
    propose(cx, vec![CollectionChange::Split { namespace: namespace.clone(), at }.into(), log]).await?;
    cx.balancer.metrics.splits.inc_by(count as u64);
    Ok(())
}

impl Layout {
    fn of(catalog: &Catalog, collection: &Collection) -> Layout {
        Layout {
            chunk_bytes: catalog.settings.chunk_bytes(collection),
            chunks: collection.chunks.count(),
            placed_at: collection.placed_at,
            zone_bounds: catalog
                .segments(collection)
                .into_iter()
                .skip(1)
                .map(|(range, _)| range.min)
                .collect(),
            merges: !catalog.settings.auto_merge_off && !collection.balancing.auto_merge_off,
        }
    }
}

impl Mark {
    fn calls_for_scan_after(&self, last: &Mark) -> bool {
        // A proxy's count starts again when it does.
        let change = self.written.abs_diff(last.written).max(self.total.abs_diff(last.total));
        let waited = self.at - last.at;
        self.layout != last.layout
            || change >= self.layout.chunk_bytes / 4
            || (change > 0 && waited > SMALL_CHANGES_AFTER)
            || waited > OLD_AFTER
    }
}

impl Seen {
    fn new(peak: u64) -> Seen {
        Seen { peak, since: Instant::now() }
    }
}
