//! Reaching the config store and, through it, the migrator.

use std::sync::Arc;
use std::time::Duration;

use shardgate_config_store::catalog::{Catalog, Change, OperationChange, Role};
use shardgate_config_store::question::{Answer, Question};
use shardgate_protocol::{Code, Document, Error, Id, Result};
use tokio::time::{Instant, sleep, timeout};

use crate::commands::ok;
use crate::member::adopt_latest;
use crate::{Proxy, Request};

/// How long a read waits for the config store before it makes do with the proxy's own catalog.
const READ_PATIENCE: Duration = Duration::from_secs(3);
/// How long a command waits for a migrator to start or come back.
const MIGRATOR_PATIENCE: Duration = Duration::from_secs(30);

/// The catalog with every change acknowledged so far or, without the config store, as last heard.
pub(crate) async fn current(proxy: &Proxy) -> Arc<Catalog> {
    drop(timeout(READ_PATIENCE, proxy.membership.sync()).await);
    adopt_latest(proxy)
}

/// The catalog with every change acknowledged so far.
pub(super) async fn latest(proxy: &Proxy) -> Result<Arc<Catalog>> {
    proxy.membership.sync().await.map(|_| adopt_latest(proxy))
}

pub(super) async fn flush(request: &Request) -> Result<Document> {
    latest(&request.proxy).await.map(|_| ok())
}

/// Replies once the client's next request would be planned by the change.
pub(super) async fn propose(request: &Request, change: impl Into<Change>) -> Result<Document> {
    request.proxy.membership.propose(change).await?;
    adopt_latest(&request.proxy);
    Ok(ok())
}

/// Submits the client's command as it came, less what concerns only its session.
pub(super) async fn hand_over(request: &Request) -> Result<Document> {
    const OF_THE_SESSION: &[&str] = &[
        "lsid",
        "txnNumber",
        "$clusterTime",
        "$readPreference",
        "readConcern",
        "writeConcern",
        "maxTimeMS",
        "comment",
    ];
    // The migrator runs it with Shardgate's account, so it must read the fields that were checked.
    let mut seen = std::collections::HashSet::new();
    if let Some(repeated) = request.body().iter().find(|field| !seen.insert(field.name)) {
        return Err(crate::request::duplicate_field(request.spec.name, repeated.key()));
    }
    submit(request, request.command.inlined().without(OF_THE_SESSION).finish()).await
}

/// Has the migrator carry out `command`, and returns its reply, `ok: 0` included. The caller must hold
/// no ticket. Once listed, the operation runs to its end even if the request's time runs out.
pub(crate) async fn submit(request: &Request, command: Document) -> Result<Document> {
    let (proxy, id) = (&request.proxy, Id::random());
    request.within(await_migrator(proxy)).await?;
    let waiting = async {
        proxy
            .membership
            .propose(OperationChange::Submit { id, submitter: Some(proxy.membership.id()), command })
            .await?;
        let ended =
            until(proxy, |catalog| catalog.operations.get(&id).is_none_or(|it| it.reply.is_some())).await?;
        let reply = ended.operations.get(&id).and_then(|operation| operation.reply.clone());
        reply.ok_or_else(|| {
            Error::new(Code::INTERRUPTED, "the operation's reply was lost; it may have been carried out")
        })
    };
    let reply = request.within(waiting).await;
    let release = if reply.is_ok() { OperationChange::Forget(id) } else { OperationChange::Abandon(id) };
    let membership = proxy.membership.clone();
    proxy.spawn(async move {
        while membership.propose(release.clone()).await.is_err() {
            sleep(Duration::from_secs(1)).await;
        }
    });
    reply
}

/// Asks the active migrator. `ok: 0` is an error.
pub(crate) async fn ask_migrator(proxy: &Proxy, command: Document) -> Result<Document> {
    timeout(MIGRATOR_PATIENCE, ask_any_migrator(proxy, command)).await.unwrap_or_else(|_| Err(no_migrator()))
}

/// [`ask_migrator`] without a deadline. If the migrator leaves, its successor is asked.
pub(crate) async fn ask_any_migrator(proxy: &Proxy, command: Document) -> Result<Document> {
    loop {
        let migrator = until(proxy, |catalog| catalog.migrator.is_some()).await?.migrator.unwrap_or_default();
        let answer = proxy.membership.ask(migrator, Question::Command(command.clone())).await?;
        if let Some(Answer::Reply(reply)) = answer {
            return Error::check(reply.doc()).map(|()| reply);
        }
    }
}

/// The first catalog that meets `condition`, by which this proxy then plans.
pub(super) async fn until(proxy: &Proxy, condition: impl Fn(&Catalog) -> bool) -> Result<Arc<Catalog>> {
    let mut catalogs = proxy.membership.watch();
    let found =
        async { catalogs.wait_for(|catalog| condition(catalog)).await.map(|catalog| catalog.clone()).ok() };
    let found = proxy.closed.run_until_cancelled(found).await.flatten();
    adopt_latest(proxy);
    found.ok_or_else(|| {
        Error::new(Code::INTERRUPTED, "this proxy is stopping; the command may still be carried out")
    })
}

/// A command that was listed while no migrator runs could strike long after its client gave up.
async fn await_migrator(proxy: &Proxy) -> Result<()> {
    let started = Instant::now();
    while started.elapsed() < MIGRATOR_PATIENCE {
        let (heard, catalog) = (proxy.membership.connected().await?, proxy.membership.catalog());
        if heard
            .iter()
            .filter_map(|(id, _)| catalog.members.get(id))
            .any(|member| member.role == Role::Migrator)
        {
            return Ok(());
        }
        sleep(Duration::from_millis(50)).await;
    }
    Err(no_migrator())
}

fn no_migrator() -> Error {
    Error::new(Code::TEMPORARILY_UNAVAILABLE, "no migrator answers; start one with `shardgate migrator`")
}
