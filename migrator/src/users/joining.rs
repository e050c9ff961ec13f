//! Giving the cluster's users and roles to a server that is becoming a shard.
//!
//! The caller holds the lock on `admin` from [`check`] until the shard is in the catalog.

use std::sync::Arc;

use futures::future::try_join_all;
use shardgate_backend::{Shard, with_account_of};
use shardgate_protocol::{Code, Error, Result};

use super::plan;
use super::stored::{Accounts, own_account};
use crate::context::Context;

/// Reaches the server at `uri`. An attempt that was cut short may already have replaced the account
/// in `uri`, so a `resumed` one tries the cluster's accounts too.
pub(crate) async fn probe(cx: &Context, uri: &str, resumed: bool) -> Arc<Shard> {
    let given = cx.backends.probe(uri);
    if resumed && given.primary().await.is_err() {
        for shard in cx.catalog().shards.values() {
            let borrowed = cx.backends.probe(&with_account_of(uri, &shard.uri));
            if borrowed.primary().await.is_ok() {
                return borrowed;
            }
        }
    }
    given
}

/// Refuses a server whose users or authentication don't fit the cluster's. Changes nothing.
pub(crate) async fn check(cx: &Context, server: &Shard) -> Result<()> {
    survey(cx, server).await.map(drop)
}

/// Returns the URI that reaches the server from now on: `server`'s own may no longer.
pub(crate) async fn copy_to(cx: &Context, server: &Shard) -> Result<String> {
    let Some(Survey { cluster, present, uri }) = survey(cx, server).await? else {
        return Ok(server.uri().into());
    };
    let mut wanted = present.clone();
    wanted.users.extend(cluster.users);
    wanted.roles.extend(cluster.roles);
    present.replace(server, &wanted).await?;
    Ok(uri)
}

struct Survey {
    cluster: Accounts,
    present: Accounts,
    uri: String,
}

/// `None` for the first shard, whose users become the cluster's.
async fn survey(cx: &Context, server: &Shard) -> Result<Option<Survey>> {
    let shards = super::living(cx).iter().map(|name| cx.shard(name)).collect::<Result<Vec<_>>>()?;
    let first = match shards.first() {
        Some(first) => first,
        None if cx.catalog().shards.is_empty() => return Ok(None),
        None => return Err(refusal("no shard is left to give it the cluster's users")),
    };
    let protected = async |shard: &Shard| shard.primary().await.map(|it| it.requires_login() == Some(true));
    match (protected(first).await?, protected(server).await?) {
        (true, false) => {
            return Err(refusal("it runs without authentication, which the cluster's shards require"));
        }
        (false, true) => return Err(refusal("it requires authentication, and the cluster's shards don't")),
        _ => {}
    }
    let cluster = plan::common(&try_join_all(shards.iter().map(|shard| Accounts::read(shard))).await?);
    let present = Accounts::read(server).await?;
    let own = own_account(server).await?;
    let strangers =
        present.users.keys().filter(|id| !cluster.users.contains_key(*id) && Some(*id) != own.as_ref());
    let users = Vec::from_iter(strangers.map(|id| id.escape_debug().to_string())).join(", ");
    if !users.is_empty() {
        return Err(refusal(&format!(
            "it has users that the cluster lacks ({users}); drop them there, or create them in the cluster first"
        )));
    }
    let replaced = own
        .is_some_and(|own| cluster.users.get(&own).is_some_and(|ours| present.users.get(&own) != Some(ours)));
    let uri = if replaced { borrow_account(server, &shards, &cluster).await? } else { server.uri().into() };
    Ok(Some(Survey { cluster, present, uri }))
}

/// The cluster's user of that name may have another password, or other roles.
async fn borrow_account(server: &Shard, shards: &[Arc<Shard>], cluster: &Accounts) -> Result<String> {
    for shard in shards {
        if own_account(shard).await?.is_some_and(|id| cluster.users.contains_key(&id)) {
            return Ok(with_account_of(server.uri(), shard.uri()));
        }
    }
    Err(refusal("the cluster's user would replace the account in its URI; use an account of another name"))
}

fn refusal(why: &str) -> Error {
    Error::new(Code::OPERATION_FAILED, format!("the server cannot become a shard: {why}"))
}
