//! The proxy's Prometheus families. Handles are looked up once, so a request takes no lock for them.

use std::collections::HashMap;

use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry,
};

use crate::commands::{self, Spec};

const SECONDS: &[f64] = &[0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0];

/// Commands that get a label of their own; all others count as `other`.
#[rustfmt::skip]
const LABELLED: &[&str] = &[
    "find", "getMore", "aggregate", "count", "distinct", "insert", "update", "delete", "findAndModify",
    "bulkWrite", "commitTransaction", "abortTransaction",
];

pub(crate) struct Metrics {
    commands: HashMap<&'static str, CommandMetrics>,
    pub targeted: IntCounter,
    pub broadcast: IntCounter,
    pub connections: IntGauge,
    pub cursors: IntGauge,
    pub transactions: IntGauge,
    pub buffered_bytes: IntGauge,
    pub spooled_bytes: IntGauge,
    pub held_seconds: Histogram,
    pub coalesced: IntCounter,
    pub logins: IntCounter,
    pub failed_logins: IntCounter,
    pub indexes: crate::index::Metrics,
    refused: IntCounterVec,
}

#[derive(Clone)]
pub(crate) struct CommandMetrics {
    pub requests: IntCounter,
    pub errors: IntCounter,
    pub seconds: Histogram,
}

/// A limit that a refusal can name.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    Connections,
    Cursors,
    Transactions,
    BufferedBytes,
}

const LIMITS: [&str; 4] = ["connections", "cursors", "transactions", "buffered_bytes"];

impl Metrics {
    pub fn new(registry: &Registry) -> Metrics {
        let counters =
            |name, help, label| register(registry, IntCounterVec::new(Opts::new(name, help), &[label]));
        let gauge = |name, help| register(registry, IntGauge::new(name, help));
        let timing = |name, help| HistogramOpts::new(name, help).buckets(SECONDS.to_vec());

        let requests = counters("shardgate_requests_total", "Client requests.", "command");
        let errors =
            counters("shardgate_request_errors_total", "Client requests answered with ok: 0.", "command");
        let seconds = timing("shardgate_request_duration_seconds", "Time from a request to its reply.");
        let seconds = register(registry, HistogramVec::new(seconds, &["command"]));
        let handles = |spec: &Spec| {
            let label =
                [LABELLED.iter().find(|name| name.eq_ignore_ascii_case(spec.name)).unwrap_or(&"other")];
            CommandMetrics {
                requests: requests.with_label_values(&label),
                errors: errors.with_label_values(&label),
                seconds: seconds.with_label_values(&label),
            }
        };
        let routed = counters(
            "shardgate_routed_total",
            "Requests for data, by how many shards they reached.",
            "route",
        );
        let refused =
            counters("shardgate_refused_total", "Requests and connections refused at a limit.", "limit");
        for limit in LIMITS {
            refused.with_label_values(&[limit]);
        }
        let held = timing("shardgate_held_duration_seconds", "Time that a request waited for a hold to end.");
        let logins = counters("shardgate_logins_total", "Clients' logins.", "outcome");
        let coalesced = "Requests that shared a backend command with others.";
        Metrics {
            commands: commands::all().map(|spec| (spec.name, handles(spec))).collect(),
            targeted: routed.with_label_values(&["targeted"]),
            broadcast: routed.with_label_values(&["broadcast"]),
            connections: gauge("shardgate_client_connections", "Open client connections."),
            cursors: gauge("shardgate_open_cursors", "Open client cursors."),
            transactions: gauge("shardgate_open_transactions", "Open transactions."),
            buffered_bytes: gauge("shardgate_buffered_bytes", "Large requests and replies held in memory."),
            spooled_bytes: gauge(
                "shardgate_spooled_bytes",
                "Cursors drained to disk so that a move can go on.",
            ),
            held_seconds: register(registry, Histogram::with_opts(held)),
            logins: logins.with_label_values(&["accepted"]),
            failed_logins: logins.with_label_values(&["refused"]),
            coalesced: register(registry, IntCounter::new("shardgate_coalesced_requests_total", coalesced)),
            indexes: crate::index::Metrics::new(registry),
            refused,
        }
    }

    pub fn command(&self, name: &str) -> Option<&CommandMetrics> {
        self.commands.get(name)
    }

    /// Counts a refusal and words it. The labels tell a driver to back off and try again.
    pub fn refuse(&self, limit: Limit, value: usize) -> shardgate_protocol::Error {
        let name = LIMITS[limit as usize];
        self.refused.with_label_values(&[name]).inc();
        let message =
            format!("this proxy is at its limit of {value} {}; try again later", name.replace('_', " "));
        shardgate_protocol::Error::new(shardgate_protocol::Code::TEMPORARILY_UNAVAILABLE, message)
            .with_label("SystemOverloadedError")
    }
}

pub(crate) fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    family: prometheus::Result<C>,
) -> C {
    let family = family.expect("the name and labels are constants");
    registry.register(Box::new(family.clone())).expect("each family is registered once");
    family
}
