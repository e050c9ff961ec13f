//! Pool, latency and error metrics, by shard.

use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    exponential_buckets,
};

/// The label of servers that are being examined before they become a shard.
pub(crate) const NO_SHARD: &str = "";

#[derive(Debug)]
pub struct Metrics {
    seconds: HistogramVec,
    errors: IntCounterVec,
    opened: IntCounterVec,
    primary_changes: IntCounterVec,
    connections: IntGaugeVec,
    busy: IntGaugeVec,
    waiting: IntGaugeVec,
    abandoned: IntGaugeVec,
    up: IntGaugeVec,
}

pub(crate) struct ShardMetrics {
    pub seconds: Histogram,
    pub unreachable: IntCounter,
    pub broken: IntCounter,
    pub overloaded: IntCounter,
    pub state_changes: IntCounter,
    pub opened: IntCounter,
    pub primary_changes: IntCounter,
    pub connections: IntGauge,
    pub busy: IntGauge,
    pub waiting: IntGauge,
    pub abandoned: IntGauge,
    pub up: IntGauge,
}

impl Metrics {
    /// Call it once for a registry.
    pub fn new(registry: &Registry) -> Metrics {
        let opts = |name: &str, help: &str| Opts::new(format!("shardgate_backend_{name}"), help);
        let counter = |name, help, labels| register(registry, IntCounterVec::new(opts(name, help), labels));
        let gauge = |name, help| register(registry, IntGaugeVec::new(opts(name, help), &["shard"]));
        let seconds =
            HistogramOpts::from(opts("request_seconds", "Time from sending a request to its reply."))
                .buckets(exponential_buckets(0.000_1, 2.0, 18).expect("the buckets increase"));
        let metrics = Metrics {
            seconds: register(registry, HistogramVec::new(seconds, &["shard"])),
            errors: counter("errors_total", "Requests that a shard failed to serve.", &["shard", "kind"]),
            opened: counter("connections_opened_total", "Pooled connections opened.", &["shard"]),
            primary_changes: counter(
                "primary_changes_total",
                "Times a primary was found or lost.",
                &["shard"],
            ),
            connections: gauge("connections", "Pooled connections, busy or idle."),
            busy: gauge("busy_connections", "Pooled connections that carry a request."),
            waiting: gauge("waiting_requests", "Requests waiting for a connection."),
            abandoned: gauge(
                "abandoned_requests",
                "Requests that nobody awaits but that may still be running.",
            ),
            up: gauge("up", "1 while the shard has a primary."),
        };
        metrics.shard(NO_SHARD);
        metrics
    }

    pub(crate) fn shard(&self, name: &str) -> ShardMetrics {
        let error = |kind| self.errors.with_label_values(&[name, kind]);
        ShardMetrics {
            seconds: self.seconds.with_label_values(&[name]),
            unreachable: error("unreachable"),
            broken: error("broken"),
            overloaded: error("overloaded"),
            state_changes: error("state_change"),
            opened: self.opened.with_label_values(&[name]),
            primary_changes: self.primary_changes.with_label_values(&[name]),
            connections: self.connections.with_label_values(&[name]),
            busy: self.busy.with_label_values(&[name]),
            waiting: self.waiting.with_label_values(&[name]),
            abandoned: self.abandoned.with_label_values(&[name]),
            up: self.up.with_label_values(&[name]),
        }
    }

    /// A removed shard must not look like one that is down.
    pub(crate) fn forget(&self, name: &str) {
        let _ = self.up.remove_label_values(&[name]);
    }
}

fn register<C: Collector + Clone + 'static>(registry: &Registry, family: prometheus::Result<C>) -> C {
    let family = family.expect("the name and labels are valid");
    registry.register(Box::new(family.clone())).expect("the backend's metrics are registered once");
    family
}

/// Adds one to a gauge for as long as it lives.
pub struct Counted(IntGauge);

impl Counted {
    pub fn new(gauge: &IntGauge) -> Counted {
        gauge.inc();
        Counted(gauge.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}
