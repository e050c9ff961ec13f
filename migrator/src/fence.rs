//! Goes on without members that have fallen silent.
//!
//! A member leaves the catalog only once no server can run anything more for it: each has its fence
//! record, which stops new connections, and after that has none of its old ones. Timers decide
//! only when to try.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use parking_lot::Mutex;
use shardgate_backend::records::fence;
use shardgate_backend::{Server, Shard};
use shardgate_config_store::catalog::{Catalog, Member, MemberChange, Role, ShardName};
use shardgate_protocol::{Code, Document, Error, Id, Result, doc};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::info;

use crate::context::Context;
use crate::status;

const LOOK_EVERY: Duration = Duration::from_millis(200);
/// Long enough for a live member to find a new leader.
const SILENT_AFTER: Duration = Duration::from_millis(1500);
/// A server that takes longer counts as unreachable, until the next try. Giving up drops a connection
/// that is half made, so with too little patience a slow server would never be reached.
const ANSWER_WITHIN: Duration = Duration::from_secs(20);
/// For a server that has been declared dead.
const SIGN_OF_LIFE_WITHIN: Duration = Duration::from_secs(5);

/// Fences silent members: any, if this migrator is the active one, and otherwise only that one.
pub(crate) async fn watch(cx: Context) {
    // Since when, and what calls its fencing off.
    let mut silent: HashMap<Id, (Instant, Option<DropGuard>)> = HashMap::new();
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        status::update_gauges(&cx);
        let (catalog, me) = (cx.catalog(), cx.membership.id());
        let Ok(heard) = cx.membership.connected().await else {
            silent.clear();
            continue;
        };
        let is_silent = |id: &Id| *id != me && !heard.iter().any(|(member, _)| member == id);
        silent.retain(|id, _| catalog.members.contains_key(id) && is_silent(id));
        for member in catalog.members.values().filter(|member| is_silent(&member.id)) {
            let (since, fencing) = silent.entry(member.id).or_insert_with(|| (Instant::now(), None));
            let ours = catalog.migrator == Some(me) || catalog.migrator == Some(member.id);
            if ours && fencing.is_none() && since.elapsed() > SILENT_AFTER {
                let heard_again = CancellationToken::new();
                *fencing = Some(heard_again.clone().drop_guard());
                let expelling = heard_again.run_until_cancelled_owned(expel(cx.clone(), Arc::clone(member)));
                cx.spawn(async { expelling.await.unwrap_or_default() });
            }
        }
    }
}

/// Withdraws each declaration of death whose server answers again.
pub(crate) async fn revive(cx: Context) {
    loop {
        let catalog = cx.catalog_where(|catalog| !catalog.marks.dead_servers.is_empty()).await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        for shard in catalog.shards.keys().filter_map(|name| cx.shard(name).ok()) {
            for server in within(SIGN_OF_LIFE_WITHIN, shard.servers()).await.unwrap_or_default() {
                let ping = server.run_urgently(doc! { "ping" => 1, "$db" => "admin" });
                if is_declared_dead(&catalog, server.address())
                    && within(SIGN_OF_LIFE_WITHIN, ping).await.is_ok()
                {
                    drop(cx.propose(MemberChange::Revive(server.address().to_lowercase())).await);
                }
            }
        }
    }
}

/// The shards that no operator has declared dead.
pub(crate) fn living(catalog: &Catalog) -> impl Iterator<Item = &ShardName> {
    catalog.shards.keys().filter(|shard| !is_dead(catalog, shard))
}

/// Whether an operator has declared every server of the shard dead.
pub(crate) fn is_dead(catalog: &Catalog, shard: &ShardName) -> bool {
    catalog.shard(shard).is_ok_and(|shard| {
        let hosts = shard.host.split_once('/').map_or(&*shard.host, |(_, hosts)| hosts);
        hosts.split(',').all(|host| is_declared_dead(catalog, host))
    })
}

fn is_declared_dead(catalog: &Catalog, address: &str) -> bool {
    catalog.marks.dead_servers.contains(&address.to_lowercase())
}

async fn expel(cx: Context, member: Arc<Member>) {
    let role = if member.role == Role::Proxy { "proxy" } else { "migrator" };
    let what = format!("fence the silent {role} {}", member.address);
    cx.persist(&what, || try_expel(&cx, member.id)).await;
    info!(role, id = %member.id, address = member.address, "fenced a silent member");
    cx.metrics.fenced_members.inc();
}

async fn try_expel(cx: &Context, member: Id) -> Result<()> {
    let catalog = cx.catalog();
    let fenced_on = Vec::from_iter(catalog.shards.keys().cloned());
    let shards = living_shards(cx, &catalog)?;
    // A member that only the config store has lost is still serving clients, and may go on.
    on_every_server(&catalog, &shards, |server| async move { check_gone(&server, member).await.map(drop) })
        .await?;
    fence_everywhere(&catalog, &shards, member).await?;
    cx.propose(MemberChange::Expel { member, fenced_on }).await.map(drop)
}

/// Fences members that joined after the catalog's backup was taken, for no barrier would wait for them.
pub(crate) async fn shut_out_strangers(cx: &Context) -> Result<()> {
    let catalog = cx.catalog();
    let (shards, seen) = (living_shards(cx, &catalog)?, &Mutex::new(BTreeSet::new()));
    let look = |server: Arc<Server>| async move { server.members().await.map(|ids| seen.lock().extend(ids)) };
    on_every_server(&catalog, &shards, look).await?;
    // Read afterwards, since a member joins before it connects.
    let listed = cx.membership.sync().await?;
    let seen = std::mem::take(&mut *seen.lock());
    for member in seen.into_iter().filter(|member| !listed.members.contains_key(member)) {
        fence_everywhere(&catalog, &shards, member).await.map_err(|error| error.context(member))?;
    }
    Ok(())
}

fn living_shards(cx: &Context, catalog: &Catalog) -> Result<Vec<Arc<Shard>>> {
    living(catalog).map(|name| cx.shard(name)).collect()
}

async fn fence_everywhere(catalog: &Catalog, shards: &[Arc<Shard>], member: Id) -> Result<()> {
    try_join_all(shards.iter().map(|shard| in_time(fence::write(shard, member)))).await?;
    on_every_server(catalog, shards, |server| shut_out(server, member)).await
}

async fn shut_out(server: Arc<Server>, member: Id) -> Result<()> {
    // In this order: a connection that opens after the record is visible never carries a request.
    while !fence::is_visible(&server, member).await? {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    loop {
        let transactions = check_gone(&server, member).await?;
        if transactions.is_empty() {
            return Ok(());
        }
        server.abort_transactions(&transactions).await?;
    }
}

/// Fails if the member has a connection to the server. Returns the transactions that it has left open.
async fn check_gone(server: &Server, member: Id) -> Result<Vec<Document>> {
    let presence = server.presence(member).await?;
    if presence.connections == 0 {
        return Ok(presence.transactions);
    }
    // A dead member's last requests may be waiting for its own transactions. A live one has a monitor too.
    if presence.blocked == presence.connections {
        server.abort_transactions(&presence.transactions).await?;
    }
    let message = format!(
        "server {} of shard {} still has connections from it; if it is paused or cut off, resume or kill it",
        server.address(),
        server.shard_name()
    );
    Err(Error::new(Code::LOCK_BUSY, message))
}

/// Excuses a server only if it has been declared dead and can't be reached.
async fn on_every_server<F>(
    catalog: &Catalog,
    shards: &[Arc<Shard>],
    act: impl Fn(Arc<Server>) -> F,
) -> Result<()>
where
    F: Future<Output = Result<()>>,
{
    let unreachable = |what: String, error: Error| {
        error.context(format_args!("{what} can't be reached; if it is gone for good, run declareServerDead"))
    };
    let servers = shards.iter().map(|shard| async {
        in_time(shard.servers()).await.map_err(|error| unreachable(format!("shard {}", shard.name()), error))
    });
    let servers = try_join_all(servers).await?.concat();
    let ask = |server: &Arc<Server>| {
        let dead = is_declared_dead(catalog, server.address());
        within(if dead { SIGN_OF_LIFE_WITHIN } else { ANSWER_WITHIN }, act(Arc::clone(server)))
    };
    let results = join_all(servers.iter().map(ask)).await;
    servers.iter().zip(results).try_for_each(|(server, result)| match result {
        Err(error) if error.code.is_retryable() && is_declared_dead(catalog, server.address()) => Ok(()),
        Err(error) if error.code.is_retryable() => {
            Err(unreachable(format!("server {}", server.address()), error))
        }
        result => result,
    })
}

async fn in_time<T>(request: impl Future<Output = Result<T>>) -> Result<T> {
    within(ANSWER_WITHIN, request).await
}

async fn within<T>(limit: Duration, request: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Error::new(Code::NETWORK_TIMEOUT, format!("no answer in {} s", limit.as_secs()));
    tokio::time::timeout(limit, request).await.map_err(late)?
}
