//! Sessions live on the shards. The proxy has only their cursors and transactions to end.

use std::collections::HashSet;
use std::sync::Arc;

use shardgate_protocol::{Document, Id, Result, doc};

use super::passthrough::ask_all;
use super::{Needs, Spec, ok};
use crate::request::{Owner, wrong_type};
use crate::{Request, front, transaction};

pub(super) const COMMANDS: &[Spec] = &[
    Spec::new("startSession", Needs::Login, |_| Box::pin(async { Ok(start()) })),
    Spec::new("refreshSessions", Needs::Login, |request| {
        Box::pin(async move { on_every_shard(&request).await })
    }),
    Spec::new("endSessions", Needs::Login, |request| Box::pin(async move { end(request) })),
    Spec::new("killSessions", Needs::Login, |request| Box::pin(kill(request))),
    Spec::new("killAllSessions", Needs::Cluster("killAnySession"), |request| Box::pin(kill_all(request))),
    Spec::new("killAllSessionsByPattern", Needs::Cluster("killAnySession"), |request| {
        Box::pin(kill_all(request))
    }),
];

fn start() -> Document {
    doc! { "id" => doc! { "id" => Id::random() }, "timeoutMinutes" => front::SESSION_MINUTES, "ok" => 1.0 }
}

/// A driver sends this as it closes, and must not wait for a shard that is down.
fn end(request: Arc<Request>) -> Result<Document> {
    let ids = listed(&request)?;
    end_own(&request, |session| ids.contains(&session));
    request.proxy.clone().spawn(async move { drop(on_every_shard(&request).await) });
    Ok(ok())
}

async fn kill(request: Arc<Request>) -> Result<Document> {
    let (ids, own) = (listed(&request)?, request.owner().session);
    end_own(&request, |session| if ids.is_empty() { Some(session) != own } else { ids.contains(&session) });
    on_every_shard(&request).await
}

/// Where users or patterns are named, the shards match them, and what they kill fails here at its next use.
async fn kill_all(request: Arc<Request>) -> Result<Document> {
    if request.argument().as_array().is_some_and(|chosen| chosen.is_empty()) {
        end_where(&request, |owner| owner.session.is_some());
    }
    on_every_shard(&request).await
}

fn listed(request: &Request) -> Result<HashSet<Id>> {
    let invalid = || wrong_type(request.spec.name, request.spec.name, "an array of {id: UUID}");
    let each = request.argument().as_array().ok_or_else(invalid)?.values();
    each.map(|session| session.as_doc().and_then(|it| Id::from_value(it.get("id")?)).ok_or_else(invalid))
        .collect()
}

fn end_own(request: &Request, chosen: impl Fn(Id) -> bool) {
    let user = request.owner().user;
    end_where(request, |owner| owner.user == user && owner.session.is_some_and(&chosen));
}

fn end_where(request: &Request, doomed: impl Fn(&Owner) -> bool) {
    request.proxy.cursors.kill_where(|_, owner| doomed(owner));
    transaction::abort_where(&request.proxy, |transaction| doomed(&transaction.owner));
}

/// Sent outside the request's session, which the command may itself kill.
async fn on_every_shard(request: &Request) -> Result<Document> {
    let outside =
        request.derive(request.spec, request.body().without(&["lsid", "$readPreference"]).finish())?;
    let ticket = outside.admit_nothing().await?;
    ask_all(&outside, &ticket).await.map(|_| ok())
}
