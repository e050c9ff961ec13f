//! Shardgate's router: the part that clients connect to.
//!
//! A request travels one way. `front` reads it and finds its entry in `commands`. The handler plans
//! it with `target`, by a snapshot from `gate`, sends it with [`Request::send`], and merges what
//! comes back with `cursor`.

mod advice;
mod aggregate;
mod auth;
mod cluster;
mod coalesce;
mod commands;
mod cursor;
mod databases;
mod front;
mod gate;
mod index;
mod inspect;
mod load;
mod member;
mod metrics;
mod options;
mod read;
mod request;
mod target;
mod transaction;
mod vetting;
mod write;

use std::sync::Arc;

use futures::future::LocalBoxFuture;
use prometheus::Registry;
use shardgate_backend::{Backends, Shard};
use shardgate_config_store::catalog::{Catalog, Role, ShardName};
use shardgate_config_store::{Client, Membership};
use shardgate_protocol::{Error, Result};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tracing::warn;

pub use options::{Limits, Options};
use request::Request;

/// Serves clients until `stop`, then drains. A proxy that finds itself fenced closes every
/// connection and registers anew.
pub fn run(
    options: Options,
    listener: TcpListener,
    store: Client,
    registry: &Registry,
    stop: CancellationToken,
) -> LocalBoxFuture<'_, Result<()>> {
    // Unboxed, everything that it awaits would be compiled again in the caller's crate.
    Box::pin(join_and_serve(options, listener, store, registry, stop))
}

async fn join_and_serve(
    options: Options,
    listener: TcpListener,
    store: Client,
    registry: &Registry,
    stop: CancellationToken,
) -> Result<()> {
    let address =
        listener.local_addr().map_err(|error| Error::internal(format!("cannot listen: {error}")))?;
    let metrics = Arc::new(metrics::Metrics::new(registry));
    let options = Arc::new(options);
    while let Some(joined) = stop.run_until_cancelled(store.join(Role::Proxy, address.to_string())).await {
        let (membership, questions) = joined?;
        let cluster = Some(membership.catalog().cluster);
        let backend_options = shardgate_backend::Options { cluster, ..options.backend.clone() };
        let proxy = Arc::new(Proxy {
            backends: Backends::new(membership.id(), backend_options, options.backend_metrics.clone()),
            gate: gate::Gate::new(membership.catalog()),
            membership,
            address: address.to_string(),
            options: options.clone(),
            metrics: metrics.clone(),
            adopting: Default::default(),
            unvetted: Default::default(),
            clients: Default::default(),
            cursors: Default::default(),
            transactions: Default::default(),
            floors: Default::default(),
            point_reads: Default::default(),
            writes: Default::default(),
            indexes: Default::default(),
            load: Default::default(),
            pipelines: Default::default(),
            auth: Default::default(),
            traffic: Default::default(),
            draining: stop.clone(),
            closed: CancellationToken::new(),
        });
        let serve_clients = async {
            if stop.run_until_cancelled(vetting::vet_shards(&proxy)).await.is_some() {
                options.ready.send_replace(true);
                front::serve(&proxy, &listener).await;
            }
        };
        let fenced = tokio::select! {
            () = serve_clients => false,
            () = member::serve(&proxy, questions) => true,
        };
        options.ready.send_replace(false);
        member::close(&proxy, fenced).await;
        if fenced {
            warn!(member = %proxy.membership.id(), "this proxy was fenced; registering anew");
        }
    }
    Ok(())
}

/// Everything that lives as long as one membership.
struct Proxy {
    membership: Membership,
    /// Where clients connect.
    address: String,
    options: Arc<Options>,
    metrics: Arc<metrics::Metrics>,
    backends: Backends,
    gate: Arc<gate::Gate>,
    /// Held while the gate and the backends are given a catalog.
    adopting: parking_lot::Mutex<()>,
    unvetted: vetting::Unvetted,
    clients: front::Clients,
    cursors: cursor::Cursors,
    transactions: transaction::Transactions,
    floors: request::Floors,
    point_reads: read::PointReads,
    writes: write::State,
    indexes: index::State,
    load: load::Sampler,
    pipelines: aggregate::State,
    auth: auth::State,
    traffic: advice::Traffic,
    /// The process was asked to stop, and is letting clients finish.
    draining: CancellationToken,
    /// This membership has ended, and so must all its work.
    closed: CancellationToken,
}

impl Proxy {
    fn shard(&self, catalog: &Catalog, name: &ShardName) -> Result<Arc<Shard>> {
        self.unvetted.check(name)?;
        self.unvetted_shard(catalog, name)
    }

    /// For a question whose answer doesn't depend on which data the shard owns.
    fn unvetted_shard(&self, catalog: &Catalog, name: &ShardName) -> Result<Arc<Shard>> {
        Ok(self.backends.shard(name.as_str(), &catalog.shard(name)?.uri))
    }

    fn unvetted_shards(&self, catalog: &Catalog) -> Result<Vec<Arc<Shard>>> {
        catalog.shards.keys().map(|name| self.unvetted_shard(catalog, name)).collect()
    }

    /// Runs `work` in the background until it ends or this membership does.
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(work));
    }
}
