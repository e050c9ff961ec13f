//! The load as `loadStatus` and the metrics show it. The metrics name no key.

use prometheus::{GaugeVec, IntCounter, IntGaugeVec, Opts, Registry};
use shardgate_protocol::{Document, doc};

use super::findings::{Finding, KINDS};
use super::traffic::Traffic;
use crate::metrics::add;

const HOTTEST: usize = 10;

pub(crate) struct Metrics {
    shards: GaugeVec,
    hottest: GaugeVec,
    findings: IntGaugeVec,
    pub(super) moves: IntCounter,
}

impl Metrics {
    pub fn new(registry: &Registry) -> prometheus::Result<Metrics> {
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("shardgate_load");
        let shards = opts("shard_requests_per_second", "Sampled requests that go to this shard alone.");
        let hottest = opts("hottest_range_share", "The busiest chunks' shares of all requests, by rank.");
        let findings = opts("findings", "Load that no move can spread; `shardgate status` gives the remedy.");
        let metrics = Metrics {
            shards: add(registry, GaugeVec::new(shards, &["shard"])?)?,
            hottest: add(registry, GaugeVec::new(hottest, &["rank"])?)?,
            findings: add(registry, IntGaugeVec::new(findings, &["kind"])?)?,
            moves: add(registry, IntCounter::with_opts(opts("moves_total", "Moves begun to spread load."))?)?,
        };
        publish(&metrics, &Traffic::default(), &[]);
        Ok(metrics)
    }
}

pub(super) fn empty() -> Document {
    describe(&Traffic::default(), &[])
}

/// Sets the metrics, and returns the report.
pub(super) fn publish(metrics: &Metrics, traffic: &Traffic, findings: &[Finding]) -> Document {
    metrics.shards.reset();
    // A family without a series isn't listed at all.
    if traffic.shards.is_empty() {
        metrics.shards.with_label_values(&[""]);
    }
    for (shard, rate) in &traffic.shards {
        metrics.shards.with_label_values(&[shard.as_str()]).set(rate.now);
    }
    for rank in 0..HOTTEST {
        let share = traffic.chunks.get(rank).map_or(0.0, |(_, _, rate)| rate / traffic.total());
        metrics.hottest.with_label_values(&[&(rank + 1).to_string()]).set(share);
    }
    for kind in KINDS {
        metrics
            .findings
            .with_label_values(&[kind])
            .set(findings.iter().filter(|it| it.kind == kind).count() as i64);
    }
    describe(traffic, findings)
}

fn describe(traffic: &Traffic, findings: &[Finding]) -> Document {
    let ranges = traffic.chunks.iter().take(HOTTEST).map(|(namespace, chunk, rate)| {
        doc! {
            "ns" => namespace,
            "min" => chunk.range.min,
            "max" => chunk.range.max,
            "shard" => chunk.owner,
            "perSecond" => rate,
            "share" => rate / traffic.total(),
        }
    });
    let findings = findings.iter().map(|Finding { namespace, kind, key, share, message, remedy }| {
        doc! { "ns" => namespace, "kind" => kind, "key" => key, "share" => share, "message" => message, "remedy" => remedy }
    });
    let shards =
        traffic.shards.iter().map(|(shard, rate)| doc! { "shard" => shard, "perSecond" => rate.now });
    doc! {
        "ranges" => Vec::from_iter(ranges),
        "findings" => Vec::from_iter(findings),
        "shards" => Vec::from_iter(shards),
        "ok" => 1.0,
    }
}
