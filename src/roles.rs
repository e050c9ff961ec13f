//! Running each role, alone or as part of `serve`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use shardgate_config_store::{Client, Node, NodeOptions};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::cli::{ConfigArgs, MigratorArgs, ProxyArgs, ShardSettings};
use crate::monitor::Monitor;
use crate::process::{listen, runtime};

pub async fn config(args: ConfigArgs) -> Result<()> {
    let security = args.security.load()?;
    let monitor = Monitor::start("config", &args.metrics).await?;
    let (listen, dir) = args.listen.zip(args.dir).context("give --listen and --dir")?;
    let options = NodeOptions { listen, peers: args.peers, dir, security };
    let node = Node::start(options, &monitor.registry).await?;
    info!(address = %node.address(), "config node started");
    let outcome = loop {
        monitor.ready.send_replace(node.is_ready());
        tokio::select! {
            () = monitor.stop.cancelled() => break Ok(()),
            error = node.failed() => break Err(error.into()),
            () = tokio::time::sleep(Duration::from_millis(100)) => {}
        }
    };
    node.stop().await;
    outcome
}

pub async fn proxy(args: ProxyArgs) -> Result<()> {
    let (store, options) = (args.store.client()?, args.proxy.options()?);
    let listener = listen("--listen", &args.listen).await?;
    let roles = Roles::new(Monitor::start("proxy", &args.metrics).await?, store, &args.shards)?;
    info!(address = %listener.local_addr()?, "proxy started");
    roles.proxy(options, args.proxy.threads(), listener).await
}

pub async fn migrator(args: MigratorArgs) -> Result<()> {
    let store = args.store.client()?;
    let roles = Roles::new(Monitor::start("migrator", &args.metrics).await?, store, &args.shards)?;
    info!("migrator started");
    roles.migrator(roles.monitor.ready.clone(), roles.monitor.stop.clone()).await
}

/// What a proxy and a migrator need, and share when they are in one process.
pub struct Roles {
    pub monitor: Monitor,
    pub store: Client,
    backend: shardgate_backend::Options,
    backend_metrics: Arc<shardgate_backend::Metrics>,
}

impl Roles {
    pub fn new(monitor: Monitor, store: Client, shards: &ShardSettings) -> Result<Roles> {
        let backend_metrics = Arc::new(shardgate_backend::Metrics::new(&monitor.registry));
        Ok(Roles { monitor, store, backend: shards.options()?, backend_metrics })
    }

    /// Serves clients until the process is asked to stop. They have threads of their own, so that
    /// neither a move nor Raft stands in a request's way.
    pub async fn proxy(
        &self,
        options: shardgate_proxy::Options,
        threads: usize,
        listener: TcpListener,
    ) -> Result<()> {
        let options = shardgate_proxy::Options {
            ready: self.monitor.ready.clone(),
            measure: self.monitor.address.is_some(),
            backend: self.backend.clone(),
            backend_metrics: self.backend_metrics.clone(),
            ..options
        };
        let (listener, store, monitor) = (listener.into_std()?, self.store.clone(), self.monitor.clone());
        let serve = move || {
            runtime("proxy", threads)?.block_on(async {
                let listener = TcpListener::from_std(listener)?;
                Ok(shardgate_proxy::run(options, listener, store, &monitor.registry, monitor.stop).await?)
            })
        };
        tokio::task::spawn_blocking(serve).await?
    }

    pub async fn migrator(&self, ready: watch::Sender<bool>, stop: CancellationToken) -> Result<()> {
        let host = nix::unistd::gethostname()?;
        let options = shardgate_migrator::Options {
            address: format!("{}, process {}", host.display(), std::process::id()),
            ready,
            backend: self.backend.clone(),
            backend_metrics: self.backend_metrics.clone(),
        };
        Ok(shardgate_migrator::run(options, self.store.clone(), &self.monitor.registry, stop).await?)
    }
}
