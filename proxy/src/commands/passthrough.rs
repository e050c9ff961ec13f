//! Commands that the shards answer, as the client and as they came.

use std::sync::Arc;

use futures::future::join_all;
use shardgate_config_store::catalog::{Catalog, ShardName};
use shardgate_protocol::{Builder, Document, Error, Namespace, Result, doc};

use super::{Needs, Spec};
use crate::gate::{Access, Ticket, Touch};
use crate::{Request, target};

pub(super) const COMMANDS: &[Spec] = &[
    any_shard("hostInfo"),
    any_shard("getDefaultRWConcern"),
    any_shard("getClusterParameter"),
    Spec::new("profile", Needs::Login, |request| Box::pin(profile(request))),
    Spec::new("filemd5", Needs::Login, |request| Box::pin(filemd5(request))).reads(),
    every_shard("fsync"),
    every_shard("fsyncUnlock"),
    owners("compact"),
    owners("planCacheClear"),
    owners("planCacheClearFilters"),
    owners("planCacheSetFilter"),
    owners("planCacheListFilters"),
];

const fn any_shard(name: &'static str) -> Spec {
    Spec::new(name, Needs::Login, |request| {
        Box::pin(async move { on_any_shard(&request, request.command.body.clone()).await })
    })
    .reads()
}

const fn every_shard(name: &'static str) -> Spec {
    Spec::new(name, Needs::Login, |request| {
        Box::pin(async move {
            let ticket = request.admit_nothing().await?;
            let replies = ask_all(&request, &ticket).await?;
            Ok(first_with_raw(&ticket, &replies))
        })
    })
    .admin_only()
}

const fn owners(name: &'static str) -> Spec {
    Spec::new(name, Needs::Login, |request| {
        Box::pin(async move {
            let (ticket, replies) = ask_owners(&request, &request.namespace()?).await?;
            Ok(first_with_raw(&ticket, &replies))
        })
    })
}

pub(super) type Replies = Vec<(ShardName, Document)>;

/// The reply of the first shard that can be reached, for a command that any of them can answer.
pub(crate) async fn on_any_shard(request: &Request, command: Document) -> Result<Document> {
    let ticket = request.admit_nothing().await?;
    let catalog = ticket.catalog();
    let is_up = |name: &&ShardName| {
        request
            .proxy
            .shard(catalog, name)
            .is_ok_and(|shard| shard.selected(&request.read_preference).is_some())
    };
    let shard = catalog.shards.keys().find(is_up).map_or_else(|| target::any_shard(catalog), Ok)?;
    request.send(&ticket, shard, command).await
}

/// Runs `command` on each shard, of which there must be one. One that fails doesn't stop the others.
pub(super) async fn ask_each(
    request: &Request,
    ticket: &Ticket,
    shards: impl IntoIterator<Item = &ShardName>,
    command: &Document,
) -> Result<Replies> {
    target::any_shard(ticket.catalog())?;
    let shards: Vec<_> = shards.into_iter().cloned().collect();
    let each: Vec<_> = shards.iter().map(|shard| request.run(ticket, shard, command.clone())).collect();
    let replies = join_all(each).await;
    shards.into_iter().zip(replies).map(|(shard, reply)| Ok((shard, reply?))).collect()
}

/// Runs the request on every shard.
pub(super) async fn ask_all(request: &Request, ticket: &Ticket) -> Result<Replies> {
    ask_each(request, ticket, ticket.catalog().shards.keys(), &request.command.body).await
}

/// Runs the request on each shard that owns any of a collection.
pub(super) async fn ask_owners(request: &Request, namespace: &Namespace) -> Result<(Ticket, Replies)> {
    let (ticket, route) = request.route(namespace, Default::default(), None).await?;
    let owners = route.targets.iter().map(|target| &target.shard).collect::<Vec<_>>();
    let replies = ask_each(request, &ticket, owners, &request.command.body).await?;
    Ok((ticket, replies))
}

/// Ends `summary` with each shard's own reply, by its address.
pub(super) fn with_raw(ticket: &Ticket, mut summary: Builder, replies: &Replies) -> Document {
    let each = |raw: &mut Builder| {
        for (shard, reply) in replies {
            let host = ticket.catalog().shards.get(shard).map_or(shard.as_str(), |shard| &shard.host);
            raw.put(host, reply.without(&["$clusterTime", "operationTime"]).finish());
        }
    };
    summary.nest("raw", each).put("ok", 1.0).finish()
}

/// [`with_raw`], where the first shard's reply stands for all.
fn first_with_raw(ticket: &Ticket, replies: &Replies) -> Document {
    with_raw(ticket, replies[0].1.without(&["ok", "$clusterTime", "operationTime"]), replies)
}

async fn profile(request: Arc<Request>) -> Result<Document> {
    if request.argument().as_i64().is_none_or(|level| level > 0) {
        return Err(Error::unsupported(
            "the profiler: turn it on in a shard itself, or read the slow-request log",
        ));
    }
    let ticket = request.admit_nothing().await?;
    Ok(ask_all(&request, &ticket).await?.remove(0).1)
}

async fn filemd5(request: Arc<Request>) -> Result<Document> {
    let chunks = Namespace::checked(
        &request.db,
        &format!("{}.chunks", request.body().get_str("root").unwrap_or("fs")),
    )?;
    let file = doc! { "files_id" => doc! { "$eq" => request.argument() } };
    let plan = |catalog: &Arc<Catalog>| {
        let (route, _) = target::route(catalog, &chunks, file.doc(), None)?;
        Ok((route, vec![Touch::whole(&chunks)]))
    };
    let (ticket, route) = request.admit(Access::Read, plan).await?;
    let shard = route
        .plain()
        .ok_or_else(|| Error::unsupported("filemd5 of a file that is spread over shards or moving"))?;
    request.send(&ticket, shard, request.command.clone()).await
}
