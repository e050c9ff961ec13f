//! Spreading busy ranges over the shards, and saying where that can't help.
//!
//! The proxies sample; [`policy`] and [`findings`] decide; this asks and carries out. Samples name
//! keys, not shards, so they stay true when a range moves and no move needs a wait to be judged.

mod findings;
mod policy;
mod report;
mod traffic;

use std::time::{Duration, Instant};

use futures::future::join_all;
use parking_lot::Mutex;
use shardgate_config_store::catalog::{BALANCER_MOVE, Catalog, Collection};
use shardgate_config_store::question::{Answer, Question};
use shardgate_protocol::{Document, Id, KeyRange, doc};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

pub(crate) use report::Metrics;

use self::policy::Shift;
use self::traffic::{Traffic, WINDOW};
use crate::balancer::{is_up, may_move, start_move};
use crate::context::Context;

const PAUSE: Duration = Duration::from_secs(2);
/// A proxy that takes longer to hand over its samples is left out of a round.
const ASK_WITHIN: Duration = Duration::from_secs(2);
/// How long bytes are evened out with other ranges than one that was moved for its load.
const PINNED_FOR: Duration = Duration::from_secs(600);
/// How long a range that could not be moved is left alone.
const SETBACK: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Load {
    report: Mutex<Option<Document>>,
    marks: Mutex<Vec<Mark>>,
}

struct Mark {
    collection: Id,
    range: KeyRange,
    until: Instant,
    failed: bool,
}

pub(crate) async fn run(cx: Context) {
    cx.until_verified().await;
    loop {
        sleep(PAUSE).await;
        let answers = samples(&cx).await;
        let catalog = cx.catalog();
        let traffic = Traffic::read(&catalog, &answers);
        let findings = findings::find(&catalog, &traffic);
        *cx.load.report.lock() = Some(report::publish(&cx.metrics.load, &traffic, &findings));
        cx.load.marks.lock().retain(|mark| mark.until > Instant::now());

        let is_busy = catalog.unfinished().any(|operation| operation.name() == BALANCER_MOVE);
        if is_busy || catalog.settings.balance_by_load_off {
            continue;
        }
        let movable = |collection: &Collection, range: &KeyRange| {
            may_move(&catalog, collection)
                && collection.moves.is_empty()
                && !collection.hidden.iter().any(|hidden| hidden.range.overlaps(range))
                && !collection.is_building_index()
                && !cx.load.is_marked(collection, range, true)
        };
        if let Some(shift) = policy::plan(&catalog, &traffic, movable, |shard| is_up(&cx, shard)) {
            carry_out(&cx, &catalog, shift).await;
        }
    }
}

impl Load {
    /// The answer to `loadStatus`.
    pub fn report(&self) -> Document {
        self.report.lock().clone().unwrap_or_else(report::empty)
    }

    /// Whether part of `range` was put where it is for its load, so that moving it would undo that.
    pub fn is_pinned(&self, collection: &Collection, range: &KeyRange) -> bool {
        self.is_marked(collection, range, false)
    }

    fn is_marked(&self, collection: &Collection, range: &KeyRange, failed: bool) -> bool {
        let marks = self.marks.lock();
        marks
            .iter()
            .any(|it| it.failed == failed && it.collection == collection.id && it.range.overlaps(range))
    }

    fn mark(&self, collection: Id, range: KeyRange, failed: bool) {
        let until = Instant::now() + if failed { SETBACK } else { PINNED_FOR };
        let mut marks = self.marks.lock();
        // A range whose move has failed is no longer pinned.
        marks.retain(|earlier| (earlier.collection, &earlier.range) != (collection, &range));
        marks.push(Mark { collection, range, until, failed });
    }
}

async fn samples(cx: &Context) -> Vec<Document> {
    let (catalog, question) = (cx.catalog(), doc! { "loadSamples" => 2 * WINDOW.as_millis() as i64 });
    let ask = |proxy: Id| timeout(ASK_WITHIN, cx.membership.ask(proxy, Question::Command(question.clone())));

    let answers = join_all(catalog.proxies().map(|proxy| ask(proxy.id)).collect::<Vec<_>>()).await;
    let reply = |answer| if let Ok(Ok(Some(Answer::Reply(reply)))) = answer { Some(reply) } else { None };
    answers.into_iter().filter_map(reply).collect()
}

async fn carry_out(cx: &Context, catalog: &Catalog, Shift { namespace, range, to, why }: Shift) {
    let Ok(collection) = catalog.collection(&namespace) else { return };
    // The move splits the chunk at the range's bounds.
    let Ok(outcome) = start_move(cx, collection, &range, &to, &why).await else { return };
    info!(%namespace, %to, why, "moving a busy range");
    cx.metrics.load.moves.inc();
    let (watcher, collection) = (cx.clone(), collection.id);
    cx.load.mark(collection, range.clone(), false);
    cx.spawn(async move {
        if let Ok(Err(error)) = outcome.await {
            warn!(%namespace, code = error.code.0, "could not move a busy range");
            watcher.load.mark(collection, range, true);
        }
    });
}
