//! A node's Prometheus metrics. Gauges are read when scraped.

use std::sync::Arc;

use openraft::LogIdOptionExt;
use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, PullingGauge, Registry};

use super::{Core, leadership};

const SECONDS: [f64; 12] = [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0];

type Gauge = (&'static str, &'static str, fn(&Core) -> u64);

const GAUGES: [Gauge; 12] = [
    ("leader", "1 while this node serves as the leader.", |core| core.reign().is_some().into()),
    ("has_leader", "1 while this node leads or hears from the leader.", |core| {
        (core.reign().is_some() || leadership::follows(&core.raft_metrics())).into()
    }),
    ("term", "Raft's term.", |core| core.raft_metrics().current_term),
    ("voters", "Nodes with a vote.", |core| core.roster().voter_ids().count() as u64),
    ("log_index", "The last entry in the log.", |core| core.raft_metrics().last_log_index.unwrap_or(0)),
    ("applied_index", "The last entry applied.", |core| core.state().index()),
    ("snapshot_index", "The last entry in the snapshot.", |core| {
        core.raft_metrics().snapshot.index().unwrap_or(0)
    }),
    ("replication_lag_entries", "On the leader, the entries that the slowest node lacks.", replication_lag),
    ("catalog_version", "The version of this node's catalog.", |core| core.state().catalog.version),
    ("members", "Proxies and migrators in the catalog.", |core| core.state().catalog.members.len() as u64),
    ("members_silent", "On the leader, members that aren't connected.", silent_members),
    (
        "member_lag_versions",
        "On the leader, the changes that the slowest connected member lacks.",
        member_lag,
    ),
];

pub(super) struct Metrics {
    pub applied: IntCounter,
    pub refused: IntCounter,
    pub proposal_seconds: Histogram,
    pub flushes: Histogram,
    pub elections: IntCounter,
    pub change_bytes: IntCounter,
    pub catalog_bytes: IntCounter,
    pub refusals: IntCounter,
    families: [IntCounterVec; 2],
}

impl Metrics {
    pub fn new() -> Metrics {
        const VALID: &str = "the names are valid";
        let counter = |name, help| IntCounter::with_opts(opts(name, help)).expect(VALID);
        let family = |name, help, label| IntCounterVec::new(opts(name, help), &[label]).expect(VALID);
        let histogram = |name, help| {
            Histogram::with_opts(HistogramOpts::from(opts(name, help)).buckets(SECONDS.into())).expect(VALID)
        };
        let proposals = family("proposals_total", "Proposals decided while leading.", "outcome");
        let watch = family("watch_bytes_total", "Bytes of catalog sent to members.", "kind");
        Metrics {
            applied: proposals.with_label_values(&["applied"]),
            refused: proposals.with_label_values(&["refused"]),
            proposal_seconds: histogram("proposal_seconds", "Time to commit and apply a proposal."),
            flushes: histogram("log_flush_seconds", "Time to write to the log durably."),
            elections: counter("elections_won_total", "Times that this node began to serve as the leader."),
            change_bytes: watch.with_label_values(&["change"]),
            catalog_bytes: watch.with_label_values(&["catalog"]),
            refusals: counter(
                "refused_connections_total",
                "Connections refused for their key, certificate or number.",
            ),
            families: [proposals, watch],
        }
    }
}

fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("shardgate").subsystem("config")
}

pub(super) fn register(core: &Arc<Core>, registry: &Registry) -> prometheus::Result<()> {
    let Metrics { proposal_seconds, flushes, elections, refusals, families: [proposals, watch], .. } =
        &core.metrics;
    let collectors: [Box<dyn Collector>; 6] = [
        Box::new(proposals.clone()),
        Box::new(watch.clone()),
        Box::new(proposal_seconds.clone()),
        Box::new(flushes.clone()),
        Box::new(elections.clone()),
        Box::new(refusals.clone()),
    ];
    collectors.into_iter().try_for_each(|collector| registry.register(collector))?;
    for (name, help, read) in GAUGES {
        let core = Arc::downgrade(core);
        let value = Box::new(move || core.upgrade().map_or(0.0, |core| read(&core) as f64));
        registry.register(Box::new(PullingGauge::new(opts(name, help).fq_name(), help, value)?))?;
    }
    Ok(())
}

fn replication_lag(core: &Core) -> u64 {
    let metrics = core.raft_metrics();
    let slowest = metrics.replication.iter().flatten().map(|(_, matched)| matched.index().unwrap_or(0)).min();
    slowest.map_or(0, |slowest| metrics.last_log_index.unwrap_or(0).saturating_sub(slowest))
}

fn silent_members(core: &Core) -> u64 {
    let catalog = core.state().catalog;
    core.reign().map_or(0, |_| catalog.members.len() - core.relay.connected(&catalog).len()) as u64
}

fn member_lag(core: &Core) -> u64 {
    let catalog = core.state().catalog;
    let slowest = core.relay.connected(&catalog).into_iter().map(|(_, has)| has).min();
    slowest.map_or(0, |slowest| catalog.version.saturating_sub(slowest))
}
