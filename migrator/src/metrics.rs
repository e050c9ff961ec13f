//! The migrator's Prometheus metrics.

use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry};
use shardgate_protocol::{Error, Result};

pub(crate) struct Metrics {
    pub indexes: crate::index::Metrics,
    pub load: crate::load::Metrics,
    pub active: IntGauge,
    pub fenced_members: IntCounter,
    pub blockers: IntGauge,
    pub moves_running: IntGauge,
    pub moves_done: IntCounter,
    pub moves_restarted: IntCounter,
    pub moves_failed: IntCounter,
    pub copied_bytes: IntCounter,
    pub copied_documents: IntCounter,
    pub cleaned_documents: IntCounter,
    pub comparisons: IntCounter,
    pub holds_committed: IntCounter,
    pub holds_aborted: IntCounter,
    pub hold_seconds: Histogram,
    pub key_changes: IntCounter,
    pub hidden_ranges: IntGauge,
    pub stranded_ranges: IntGauge,
}

impl Metrics {
    pub fn new(registry: &Registry) -> Result<Metrics> {
        Self::register(registry).map_err(|error| Error::internal(format!("cannot register metrics: {error}")))
    }

    fn register(registry: &Registry) -> prometheus::Result<Metrics> {
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("shardgate");
        let gauge = |name, help| add(registry, IntGauge::with_opts(opts(name, help))?);
        let counter = |name, help| add(registry, IntCounter::with_opts(opts(name, help))?);
        let by_outcome = |name, help| add(registry, IntCounterVec::new(opts(name, help), &["outcome"])?);
        let moves = by_outcome("moves_total", "Moves that have ended.")?;
        let holds = by_outcome("holds_total", "Holds that moves and key changes have ended.")?;
        let hold_seconds = HistogramOpts::from(opts("hold_duration_seconds", "How long holds stood."))
            .buckets(prometheus::exponential_buckets(0.002, 2.0, 13)?);
        Ok(Metrics {
            indexes: crate::index::Metrics::new(registry)?,
            load: crate::load::Metrics::new(registry)?,
            active: gauge("migrator_active", "1 on the migrator that may touch data, else 0.")?,
            fenced_members: counter("fenced_members_total", "Silent members that this migrator has fenced.")?,
            blockers: gauge(
                "move_blockers",
                "Things that hold up moves now; `shardgate status` names them.",
            )?,
            moves_running: gauge("moves_running", "Moves under way.")?,
            moves_done: moves.with_label_values(&["done"]),
            moves_restarted: moves.with_label_values(&["restarted"]),
            moves_failed: moves.with_label_values(&["failed"]),
            copied_bytes: counter("move_copied_bytes_total", "Bytes that moves have copied.")?,
            copied_documents: counter("move_copied_documents_total", "Documents that moves have copied.")?,
            cleaned_documents: counter(
                "move_cleaned_documents_total",
                "Documents that clean-up has deleted.",
            )?,
            comparisons: counter("move_comparisons_total", "Times that a slice was compared in full.")?,
            holds_committed: holds.with_label_values(&["commit"]),
            holds_aborted: holds.with_label_values(&["abort"]),
            hold_seconds: add(registry, Histogram::with_opts(hold_seconds)?)?,
            key_changes: counter(
                "key_changes_total",
                "Documents that a new shard key took to another shard.",
            )?,
            hidden_ranges: gauge("hidden_ranges", "Ranges that proxies filter out of a shard's answers.")?,
            stranded_ranges: gauge(
                "stranded_ranges",
                "Hidden ranges with documents written past the proxy.",
            )?,
        })
    }
}

pub(crate) fn add<M: Collector + Clone + 'static>(registry: &Registry, metric: M) -> prometheus::Result<M> {
    registry.register(Box::new(metric.clone())).map(|()| metric)
}
