//! The migrator: moves, balancing and cluster-wide DDL.
//!
//! Any number may run, and the catalog names the one that is active. That place is vacant only once
//! its holder has left or been fenced, so two migrators never touch data at once.

mod balancer;
mod check;
mod context;
mod fence;
mod index;
mod listing;
mod load;
mod locks;
mod metrics;
mod mover;
mod operations;
mod status;
mod users;

use std::sync::Arc;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use prometheus::Registry;
use shardgate_backend::Backends;
use shardgate_config_store::catalog::{MemberChange, Role};
use shardgate_config_store::question::{Answer, Question};
use shardgate_config_store::{Client, Questions};
use shardgate_protocol::{Document, Result};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::balancer::Balancer;
use crate::context::Context;
use crate::metrics::Metrics;

/// How long a migrator that is stopping tries to leave. After that, its successor fences it.
const LEAVE_WITHIN: Duration = Duration::from_secs(3);

pub struct Options {
    /// Where an operator can find this migrator.
    pub address: String,
    /// Whether it is registered with the config store.
    pub ready: watch::Sender<bool>,
    pub backend: shardgate_backend::Options,
    pub backend_metrics: Arc<shardgate_backend::Metrics>,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            address: format!("process {}", std::process::id()),
            ready: watch::Sender::new(false),
            backend: shardgate_backend::Options::default(),
            backend_metrics: Arc::new(shardgate_backend::Metrics::new(&Registry::new())),
        }
    }
}

/// Runs a migrator until `stop`. One that finds itself fenced starts again under a new id.
pub fn run(
    options: Options,
    client: Client,
    registry: &Registry,
    stop: CancellationToken,
) -> LocalBoxFuture<'_, Result<()>> {
    // Unboxed, everything that it awaits would be compiled again in the caller's crate.
    Box::pin(join_and_work(options, client, registry, stop))
}

async fn join_and_work(
    options: Options,
    client: Client,
    registry: &Registry,
    stop: CancellationToken,
) -> Result<()> {
    let (metrics, balancer) = (Arc::new(Metrics::new(registry)?), Arc::new(Balancer::new(registry)));
    while let Some(joined) =
        stop.run_until_cancelled(client.join(Role::Migrator, options.address.clone())).await
    {
        let (membership, questions) = joined?;
        let id = membership.id();
        let cluster = Some(membership.catalog().cluster);
        let backend_options = shardgate_backend::Options { cluster, ..options.backend.clone() };
        let backends = Backends::new(id, backend_options, Arc::clone(&options.backend_metrics));
        let cx = Context::new(membership, backends, Arc::clone(&metrics), Arc::clone(&balancer));
        cx.spawn(answer(cx.clone(), questions));
        cx.spawn(fence::watch(cx.clone()));
        cx.spawn(take_over(cx.clone()));
        options.ready.send_replace(true);
        tokio::select! {
            () = stop.cancelled() => {}
            () = cx.resigned() => warn!(%id, "the config store did not answer; registering anew"),
            () = cx.membership.removed() => warn!(%id, "this migrator was fenced; registering anew"),
            () = cx.backends.fenced() => warn!(%id, "this migrator is being fenced; registering anew"),
        }
        options.ready.send_replace(false);
        let was_active = cx.catalog().migrator == Some(id);
        metrics.active.set(0);
        cx.end().await;
        let leave = async {
            // An operation's commands are not tracked to their end, so only a fence shows that they are over.
            if cx.backends.close().await && !(was_active && cx.catalog().unfinished().next().is_some()) {
                cx.membership.leave().await;
            }
        };
        drop(tokio::time::timeout(LEAVE_WITHIN, leave).await);
    }
    Ok(())
}

/// Waits for the place to be vacant, and starts the active migrator's work.
async fn take_over(cx: Context) {
    let id = cx.membership.id();
    while cx
        .catalog_where(|catalog| catalog.migrator.is_none_or(|active| active == id))
        .await
        .migrator
        .is_none()
    {
        if cx.propose(MemberChange::Elect(id)).await.is_err() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
    info!(%id, "this migrator is now active");
    cx.metrics.active.set(1);
    mover::recover(&cx);
    cx.spawn(fence::revive(cx.clone()));
    cx.spawn(operations::run(cx.clone()));
    cx.spawn(balancer::run(cx.clone()));
    cx.spawn(index::run(cx.clone()));
    cx.spawn(load::run(cx.clone()));
}

async fn answer(cx: Context, mut questions: Questions) {
    while let Some(asked) = questions.next().await {
        let answerer = cx.clone();
        cx.spawn(async move {
            let answer = match &asked.question {
                Question::Barrier(_) => Answer::Passed(None),
                Question::Written => Answer::Written(Vec::new()),
                Question::Command(command) => Answer::Reply(reply(&answerer, command.clone()).await),
            };
            asked.answer(answer);
        });
    }
}

async fn reply(cx: &Context, command: Document) -> Document {
    match command.doc().first().map(|name| name.key()) {
        Some("checkMetadata" | "checkDocuments") => {
            check::answer(cx, &command).await.unwrap_or_else(|error| error.to_reply())
        }
        Some("directClients") => check::direct::report(cx).await,
        Some("checkGlobalIndexes") => {
            index::check(cx, &command).await.unwrap_or_else(|error| error.to_reply())
        }
        Some("loadStatus") => cx.load.report(),
        Some("moveStatus") => status::report(cx),
        Some("changeKey") => mover::change_key(cx, &command).await.unwrap_or_else(|error| error.to_reply()),
        _ => cx.balancer.answer(cx, command).await,
    }
}
