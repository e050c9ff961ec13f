//! `getMore` and `killCursors`.

use std::sync::Arc;
use std::time::Duration;

use shardgate_backend::ReadPreference;
use shardgate_protocol::{Builder, Code, Document, Error, Kind, Namespace, Result, doc};
use tokio::time::{Instant, timeout};

use super::page;
use super::registry::{Cursor, Source};
use crate::commands::{Needs, Spec};
use crate::request::{out_of_time, wrong_type};
use crate::{Request, auth};

pub(crate) const COMMANDS: &[Spec] = &[
    Spec::new("getMore", Needs::Login, |request| Box::pin(get_more(request))).reads().in_transactions(),
    Spec::new("killCursors", Needs::Login, |request| Box::pin(kill_cursors(request))).in_transactions(),
];

const REFRESH_EVERY: Duration = Duration::from_secs(5 * 60);

async fn get_more(request: Arc<Request>) -> Result<Document> {
    let id = Some(request.argument()).filter(|id| id.kind() == Kind::Int64).and_then(|id| id.as_i64());
    let id = id.ok_or_else(|| wrong_type("getMore", "getMore", "a long"))?;
    let size = request.count_option("batchSize")?.filter(|&size| size > 0);
    let missing = || Error::new(Code::CURSOR_NOT_FOUND, format!("cursor id {id} not found"));
    let cursor = request.proxy.cursors.get(id).ok_or_else(missing)?;
    check_owner(&request, &cursor)?;

    // A batch that was read but never delivered would leave a gap, so anything but success ends the cursor.
    let mut guard = KillUnlessKept { request: &request, id: Some(id) };
    let read = cursor.killed.run_until_cancelled(next_batch(&request, &cursor, id, size)).await;
    let (reply, more) =
        read.ok_or_else(|| Error::new(Code::CURSOR_KILLED, format!("cursor id {id} was killed")))??;
    guard.id.take_if(|_| more);
    Ok(reply)
}

async fn next_batch(
    request: &Request,
    cursor: &Cursor,
    id: i64,
    size: Option<usize>,
) -> Result<(Document, bool)> {
    let state = &mut *cursor.state.lock().await;
    let source = state.source.as_mut().map_err(|error| error.clone())?;
    let read = async {
        match source {
            Source::Forward(handle) => {
                let options = doc! { "batchSize" => size, "maxTimeMS" => request.body().get("maxTimeMS") };
                let reply = handle.get_more(options.doc()).await?;
                Ok((reply, handle.id != 0))
            }
            Source::Merged(pager) => {
                let documents = pager.page(size).await?;
                let id = if pager.is_done() { 0 } else { id };
                Ok((
                    page::reply(
                        &cursor.request,
                        "nextBatch",
                        id,
                        &cursor.namespace,
                        &documents,
                        pager.partial,
                    ),
                    id != 0,
                ))
            }
        }
    };
    let started = Instant::now();
    if started - state.refreshed > REFRESH_EVERY {
        state.refreshed = started;
        refresh_session(&cursor.request);
    }
    let result = match state.budget {
        Some(budget) => timeout(budget, read).await.unwrap_or_else(|_| Err(out_of_time())),
        None => read.await,
    };
    state.used = Instant::now();
    state.budget = state.budget.map(|budget| budget.saturating_sub(state.used - started));
    result
}

/// A sorted merge may leave one shard alone for longer than a session lasts, which would end its cursor there.
fn refresh_session(opener: &Arc<Request>) {
    let Some(session) = &opener.session else { return };
    let (proxy, command) = (&opener.proxy, doc! { "refreshSessions" => [&session.lsid], "$db" => "admin" });
    for shard in opener.reached().iter().filter_map(|name| proxy.shard(&proxy.gate.catalog(), name).ok()) {
        let (login, command) = (opener.login.clone(), command.clone().into());
        proxy.spawn(async move { drop(shard.send(&ReadPreference::PRIMARY, &login, &command, None).await) });
    }
}

fn check_owner(request: &Request, cursor: &Cursor) -> Result<()> {
    let owner = request.owner();
    if owner.user != cursor.owner.user {
        return Err(Error::new(Code::UNAUTHORIZED, "the cursor was not created by the authenticated user"));
    }
    let collection = request
        .body()
        .get_str("collection")
        .ok_or_else(|| wrong_type("getMore", "collection", "a string"))?;
    if (&request.db[..], collection) != (cursor.namespace.db(), cursor.namespace.collection()) {
        let message =
            format!("getMore on {}.{collection}, but the cursor belongs to {}", request.db, cursor.namespace);
        return Err(Error::new(Code::UNAUTHORIZED, message));
    }
    let mismatch = |code, what| {
        Err(Error::new(Code(code), format!("getMore must run in the {what} that opened the cursor")))
    };
    let transaction = |request: &Request| request.transaction.as_ref().and(request.txn_number);
    match (cursor.owner.session, owner.session) {
        (None, Some(_)) => mismatch(50736, "session"),
        (Some(_), None) => mismatch(50737, "session"),
        (opened, now) if opened != now => mismatch(50738, "session"),
        _ if transaction(request) != transaction(&cursor.request) => mismatch(50741, "transaction"),
        _ => Ok(()),
    }
}

struct KillUnlessKept<'a> {
    request: &'a Request,
    id: Option<i64>,
}

impl Drop for KillUnlessKept<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.request.proxy.cursors.kill(id);
        }
    }
}

async fn kill_cursors(request: Arc<Request>) -> Result<Document> {
    let namespace: Namespace = request.namespace()?;
    let ids = request
        .body()
        .get_array("cursors")
        .ok_or_else(|| wrong_type("killCursors", "cursors", "an array"))?;
    let (mut killed, mut not_found) = (Vec::new(), Vec::new());
    for id in ids.values().filter_map(|id| id.as_i64()) {
        let Some(cursor) = request.proxy.cursors.get(id).filter(|cursor| cursor.namespace == namespace)
        else {
            not_found.push(id);
            continue;
        };
        if cursor.owner.user != request.owner().user {
            auth::require(&request, Needs::Collection("killAnyCursor")).await?;
        }
        request.proxy.cursors.kill(id);
        killed.push(id);
    }
    let none: [i64; 0] = [];
    let mut reply = Builder::new();
    reply.put("cursorsKilled", killed).put("cursorsNotFound", not_found);
    Ok(reply.put("cursorsAlive", none).put("cursorsUnknown", none).put("ok", 1.0).finish())
}
