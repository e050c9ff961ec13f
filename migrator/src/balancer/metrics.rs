//! The balancer's Prometheus metrics.

use prometheus::core::Collector;
use prometheus::{IntCounter, IntGauge, IntGaugeVec, Opts, Registry};

pub(super) struct Metrics {
    pub rounds: IntCounter,
    pub splits: IntCounter,
    pub merges: IntCounter,
    pub enabled: IntGauge,
    pub jumbo: IntGauge,
    pub operations: IntGauge,
    pub chunks: IntGaugeVec,
    pub bytes: IntGaugeVec,
}

impl Metrics {
    pub fn new(registry: &Registry) -> Metrics {
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("shardgate");
        let counter = |name, help| add(registry, IntCounter::with_opts(opts(name, help)));
        let gauge = |name, help| add(registry, IntGauge::with_opts(opts(name, help)));
        let by_shard = |name, help| add(registry, IntGaugeVec::new(opts(name, help), &["shard"]));
        let metrics = Metrics {
            rounds: counter(
                "balancer_rounds_total",
                "Times that the balancer has looked at every collection.",
            ),
            splits: counter("chunk_splits_total", "Bounds that automatic splits have added."),
            merges: counter("chunk_merges_total", "Chunks that automatic merges have made."),
            enabled: gauge("balancer_enabled", "1 on the active migrator unless the balancer is stopped."),
            jumbo: gauge("jumbo_chunks", "Chunks that are too large and hold one shard key value."),
            operations: gauge("cluster_operations", "Moves and DDL commands that are waiting or running."),
            chunks: by_shard("shard_chunks", "Chunks that each shard owns."),
            bytes: by_shard("shard_data_bytes", "Uncompressed bytes in the chunks that each shard owns."),
        };
        metrics.clear();
        metrics
    }

    /// A family without a sample would not be shown, so each keeps one for no shard.
    pub fn clear(&self) {
        for family in [&self.chunks, &self.bytes] {
            family.reset();
            family.with_label_values(&[""]).set(0);
        }
        [&self.enabled, &self.jumbo, &self.operations].iter().for_each(|gauge| gauge.set(0));
    }
}

fn add<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("a valid name and help text");
    registry.register(Box::new(metric.clone())).expect("one migrator for each registry");
    metric
}
