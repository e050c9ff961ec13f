//! What the migrator is doing and what holds it up, for `shardgate status`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shardgate_config_store::catalog::{Catalog, Member, Scope, ShardName};
use shardgate_config_store::question::{Barrier, WaitsFor};
use shardgate_protocol::{Document, Id, Namespace, doc};

use crate::context::Context;

/// A wait is worth a mention once it has lasted this long.
const NOTICEABLE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Board {
    work: List<Progress>,
    waits: List<(Instant, String)>,
    blockers: List<String>,
}

/// A move, or the clean-up behind one.
pub(crate) struct Progress {
    pub id: Id,
    pub namespace: Namespace,
    pub from: ShardName,
    /// Clean-up has none.
    pub to: Option<ShardName>,
    pub phase: &'static str,
    pub documents: u64,
    pub bytes: u64,
    /// An estimate.
    pub total_bytes: Option<u64>,
    started: Instant,
}

type List<T> = Arc<Mutex<BTreeMap<Id, T>>>;

/// Keeps an entry on the board until it is dropped.
pub(crate) struct Listed<T> {
    list: List<T>,
    key: Id,
}

impl Board {
    pub fn progress(
        &self,
        id: Id,
        namespace: &Namespace,
        from: &ShardName,
        to: Option<&ShardName>,
    ) -> Listed<Progress> {
        let progress = Progress {
            id,
            namespace: namespace.clone(),
            from: from.clone(),
            to: to.cloned(),
            phase: "starting",
            documents: 0,
            bytes: 0,
            total_bytes: None,
            started: Instant::now(),
        };
        Listed::new(&self.work, progress)
    }

    pub fn blocker(&self, words: String) -> Listed<String> {
        Listed::new(&self.blockers, words)
    }

    pub fn waiting_for(&self, proxy: &Member, barrier: &Barrier) -> Listed<(Instant, String)> {
        let place = match barrier.scopes.first() {
            Some(Scope::Database(db)) => format!(" on {db}"),
            Some(Scope::Collection(namespace) | Scope::Ranges(namespace, _)) => format!(" on {namespace}"),
            Some(Scope::Cluster) | None => String::new(),
        };
        let task = match barrier.waits_for {
            WaitsFor::Nothing => "answer".into(),
            WaitsFor::Writes => format!("finish its writes and transactions{place}"),
            WaitsFor::Requests => format!("finish its older requests{place}"),
            WaitsFor::Queries | WaitsFor::Everything => {
                format!("finish its older requests and cursors{place}")
            }
        };
        Listed::new(&self.waits, (Instant::now(), format!("waiting for proxy {} to {task}", proxy.address)))
    }

    pub fn blockers(&self) -> BTreeSet<String> {
        let mut all: BTreeSet<String> = self.blockers.lock().values().cloned().collect();
        let waits = self.waits.lock();
        all.extend(waits.values().filter(|wait| wait.0.elapsed() > NOTICEABLE).map(|wait| wait.1.clone()));
        all
    }
}

impl<T> Listed<T> {
    fn new(list: &List<T>, entry: T) -> Listed<T> {
        let key = Id::random();
        list.lock().insert(key, entry);
        Listed { list: Arc::clone(list), key }
    }

    pub fn update<R>(&self, edit: impl FnOnce(&mut T) -> R) -> R {
        edit(self.list.lock().get_mut(&self.key).expect("listed until dropped"))
    }
}

impl<T> Drop for Listed<T> {
    fn drop(&mut self) {
        self.list.lock().remove(&self.key);
    }
}

/// The reply to `{moveStatus: 1}`.
pub(crate) fn report(cx: &Context) -> Document {
    let catalog = cx.catalog();
    let moves: Vec<Document> = cx.board.work.lock().values().map(describe).collect();
    let blockers: Vec<String> = cx.board.blockers().into_iter().chain(stranded(&catalog)).collect();
    let active = catalog.migrator == Some(cx.membership.id());
    doc! { "active" => active, "moves" => moves, "blockers" => blockers, "ok" => 1.0 }
}

pub(crate) fn update_gauges(cx: &Context) {
    let catalog = cx.catalog();
    let hidden = || catalog.collections.values().flat_map(|collection| &collection.hidden);
    cx.metrics.hidden_ranges.set(hidden().count() as i64);
    cx.metrics.stranded_ranges.set(hidden().filter(|hidden| hidden.stranded).count() as i64);
    cx.metrics.moves_running.set(cx.board.work.lock().values().filter(|it| it.to.is_some()).count() as i64);
    cx.metrics.blockers.set(cx.board.blockers().len() as i64);
}

fn describe(progress: &Progress) -> Document {
    doc! {
        "id" => progress.id,
        "kind" => if progress.to.is_some() { "move" } else { "clean-up" },
        "ns" => progress.namespace,
        "from" => progress.from,
        "to" => progress.to,
        "phase" => progress.phase,
        "documents" => progress.documents,
        "bytes" => progress.bytes,
        "totalBytes" => progress.total_bytes.map(|total| total.max(progress.bytes)),
        "seconds" => progress.started.elapsed().as_secs_f64(),
    }
}

fn stranded(catalog: &Catalog) -> BTreeSet<String> {
    let hidden =
        catalog.collections.values().flat_map(|it| it.hidden.iter().map(|hidden| (&it.namespace, hidden)));
    (hidden.filter(|(_, hidden)| hidden.stranded))
        .map(|(namespace, hidden)| {
            format!(
                "shard {} holds documents of {namespace} that it does not own and no move has copied; \
                 run `shardgate check --repair`",
                hidden.shard
            )
        })
        .collect()
}
