//! Commands that change users and roles.
//!
//! The command stays in this process. The catalog gets only an operation that names it, and when the
//! migrator is ready to copy its effect, it tells this proxy which shard to run it on, as the client.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use shardgate_backend::records::durable;
use shardgate_backend::{Pin, ReadPreference, SendError};
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Code, Doc, Document, Error, Id, Result, doc};
use tokio::sync::{oneshot, watch};

use crate::commands::{Needs, Spec};
use crate::request::translate;
use crate::{Proxy, Request, cluster};

/// Whoever has none of these is refused before the cluster is troubled. The shard checks the rest.
#[rustfmt::skip]
const ACTIONS: &[&str] = &[
    "createUser", "dropUser", "createRole", "dropRole", "grantRole", "revokeRole", "changePassword",
    "changeOwnPassword", "changeCustomData", "changeOwnCustomData", "setAuthenticationRestriction",
];

/// Refusals that follow the shard's check of privileges: the user or role exists, or doesn't.
/// Copying after one of these lets a repeated command finish what an earlier one couldn't.
const ABOUT_EXISTENCE: [Code; 4] = [Code::USER_NOT_FOUND, Code::ROLE_NOT_FOUND, Code(51002), Code(51003)];

/// The commands that wait for the migrator, by token.
#[derive(Default)]
pub(super) struct Pending(Mutex<HashMap<Id, Waiting>>);

struct Waiting {
    start: Option<oneshot::Sender<ShardName>>,
    /// Once the command has ended, whether it may have changed anything.
    changed: watch::Receiver<Option<bool>>,
}

pub(super) const fn spec(name: &'static str) -> Spec {
    Spec::new(name, Needs::Login, |request| Box::pin(change(request)))
}

/// Such a write would reach one shard only.
pub(super) fn refuse_direct_write(request: &Request) -> Result<()> {
    let names_them = || matches!(request.argument().as_str(), Some("system.users" | "system.roles"));
    if request.db == "admin" && !request.spec.reads && request.spec.name != "killCursors" && names_them() {
        return Err(Error::unsupported(
            "writing to admin.system.users or admin.system.roles; use the user and role commands",
        ));
    }
    Ok(())
}

async fn change(request: Arc<Request>) -> Result<Document> {
    let administers =
        |user: &super::User| ACTIONS.iter().any(|action| user.record().privileges.allow_somewhere(action));
    if !super::satisfies(&request, administers).await? {
        return Err(super::unauthorized(&request));
    }
    let (token, state) = (Id::random(), &request.proxy.auth);
    let ((start, started), (ended, changed)) = (oneshot::channel(), watch::channel(None));
    state.pending.0.lock().insert(token, Waiting { start: Some(start), changed });
    let reply = coordinate(&request, token, started, ended).await;
    state.pending.0.lock().remove(&token);
    state.directory.expire();
    reply
}

async fn coordinate(
    request: &Arc<Request>,
    token: Id,
    started: oneshot::Receiver<ShardName>,
    ended: watch::Sender<Option<bool>>,
) -> Result<Document> {
    let name = request.argument().as_str().filter(|_| !request.spec.name.starts_with("dropAll"));
    if name.is_none() && !request.spec.name.starts_with("dropAll") {
        return Err(crate::request::wrong_type(request.spec.name, request.spec.name, "a string"));
    }
    let order = doc! { "_changeUsers" => token, "command" => request.spec.name, "name" => name, "$db" => &request.db };
    let mut submitted = std::pin::pin!(cluster::submit(request, order));
    let shard = tokio::select! {
        Ok(shard) = started => shard,
        early = &mut submitted => {
            Error::check(early?.doc())?;
            return Err(Error::internal("the migrator finished a user command without starting it"));
        }
    };
    let outcome = run_on(request, &shard).await;
    ended.send_replace(Some(may_have_changed(&outcome)));
    Error::check(submitted.await?.doc())?;
    Ok(translate(outcome?, &shard))
}

/// Returns only once the command has ended on the shard, even if the connection broke.
async fn run_on(request: &Request, shard: &ShardName) -> Result<Document, SendError> {
    let prepare = || {
        let body = request
            .command
            .inlined()
            .without(&["writeConcern", "txnNumber"])
            .put("writeConcern", durable())
            .finish();
        Ok((
            request.proxy.shard(&request.proxy.gate.catalog(), shard)?,
            request.shared_fields(body.doc())?.finish(),
        ))
    };
    let (shard, command) = prepare().map_err(SendError::NotSent)?;
    let (running, over) = oneshot::channel::<()>();
    let pin: Pin = Arc::new(running);
    let outcome = shard.send(&ReadPreference::PRIMARY, &request.login, &command.into(), Some(&pin)).await;
    drop(pin);
    let _ = over.await;
    outcome.map(|(_, reply)| reply.without(&["$clusterTime", "operationTime"]).finish())
}

fn may_have_changed(outcome: &Result<Document, SendError>) -> bool {
    match outcome.as_ref().map(|reply| Error::check(reply.doc())) {
        Ok(Ok(())) | Err(SendError::OutcomeUnknown(_)) => true,
        Ok(Err(error)) => {
            let interrupted = matches!(error.code, Code::MAX_TIME_MS_EXPIRED | Code::INTERRUPTED);
            interrupted || error.code.is_retryable() || ABOUT_EXISTENCE.contains(&error.code)
        }
        Err(SendError::NotSent(_)) => false,
    }
}

/// Answers `{runUserCommand: token, on: shard}`, however often it is asked. `changed` is absent if
/// the client has stopped waiting.
pub(crate) async fn run_for_migrator(proxy: &Proxy, question: Doc<'_>) -> Result<Document> {
    let token = question.first().and_then(|first| Id::from_value(first.value));
    let (token, shard) =
        token.zip(question.get_str("on")).ok_or_else(|| Error::bad_value("no token or shard"))?;
    let changed = proxy.auth.pending.0.lock().get_mut(&token).map(|waiting| {
        if let Some(start) = waiting.start.take() {
            let _ = start.send(shard.into());
        }
        waiting.changed.clone()
    });
    let changed = match changed {
        Some(mut changed) => changed.wait_for(Option::is_some).await.ok().and_then(|changed| *changed),
        None => None,
    };
    Ok(doc! { "changed" => changed, "ok" => 1.0 })
}
