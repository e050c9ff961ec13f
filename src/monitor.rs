//! `/metrics`, `/healthz` and `/readyz`.

use std::net::SocketAddr;

use anyhow::Result;
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus::{IntGauge, Opts, Registry, TEXT_FORMAT, TextEncoder};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::cli::MetricsArgs;
use crate::process::{listen, raise_open_file_limit, reachable, stop_on_signal};

const DEFAULT_ADDRESS: &str = "127.0.0.1:9217";

/// What the roles of one process share.
#[derive(Clone)]
pub struct Monitor {
    pub registry: Registry,
    pub ready: watch::Sender<bool>,
    pub stop: CancellationToken,
    /// Where the metrics are served.
    pub address: Option<SocketAddr>,
}

impl Monitor {
    pub async fn start(role: &str, args: &MetricsArgs) -> Result<Monitor> {
        raise_open_file_limit();
        let listener = match args.metrics.as_deref() {
            None if matches!(role, "dev" | "serve") => Some(default_listener().await?),
            None | Some("off") => None,
            Some(address) => Some(listen("--metrics", address).await?),
        };
        let monitor = Monitor {
            registry: Registry::new(),
            ready: watch::Sender::new(false),
            stop: stop_on_signal()?,
            address: listener.as_ref().map(TcpListener::local_addr).transpose()?.map(reachable),
        };
        let build = Opts::new("shardgate_build_info", "Always 1; the labels describe the process.");
        let build = build.const_label("version", env!("CARGO_PKG_VERSION")).const_label("role", role);
        let build = IntGauge::with_opts(build)?;
        build.set(1);
        monitor.registry.register(Box::new(build))?;

        if let Some(listener) = listener {
            let routes = Router::new()
                .route("/metrics", get(metrics))
                .route("/healthz", get("ok\n"))
                .route("/readyz", get(readiness));
            tokio::spawn(axum::serve(listener, routes.with_state(monitor.clone())).into_future());
        }
        Ok(monitor)
    }
}

/// A port that nobody asked for is no reason not to start.
async fn default_listener() -> Result<TcpListener> {
    if let Ok(listener) = listen("--metrics", DEFAULT_ADDRESS).await {
        return Ok(listener);
    }
    warn!("{DEFAULT_ADDRESS} is taken, so metrics are on another port; choose one with --metrics");
    listen("--metrics", "127.0.0.1:0").await
}

async fn metrics(State(monitor): State<Monitor>) -> impl IntoResponse {
    let text = TextEncoder::new().encode_to_string(&monitor.registry.gather());
    text.map(|text| ([(header::CONTENT_TYPE, TEXT_FORMAT)], text))
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

async fn readiness(State(monitor): State<Monitor>) -> (StatusCode, &'static str) {
    match (monitor.stop.is_cancelled(), *monitor.ready.borrow()) {
        (true, _) => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
        (false, false) => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
        (false, true) => (StatusCode::OK, "ready\n"),
    }
}
