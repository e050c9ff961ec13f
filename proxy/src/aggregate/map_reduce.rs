//! `mapReduce`, which runs where its input and its output are unsharded and on one shard.

use std::sync::Arc;

use shardgate_config_store::catalog::{Catalog, ShardName};
use shardgate_protocol::{Document, Error, Namespace, Result};

use super::output::writable;
use super::query::{home, refuse_repeats};
use crate::gate::{Access, Ticket, Touch};
use crate::{Request, target};

pub(super) async fn run(request: Arc<Request>) -> Result<Document> {
    let (ticket, shard) = admit(&request).await?;
    request.send(&ticket, &shard, request.command.clone()).await
}

pub(super) async fn admit(request: &Request) -> Result<(Ticket, ShardName)> {
    let (input, output) = (request.namespace()?, output(request)?);
    let place = |catalog: &Arc<Catalog>| {
        let is_beside = |shard: &&ShardName| {
            output.as_ref().is_none_or(|output| {
                !catalog.collections.contains_key(output)
                    && target::primary(catalog, output.db()).ok() == Some(*shard)
            })
        };
        // A database that has no shard yet is given one, and this is asked again.
        let is_placed =
            output.iter().chain([&input]).all(|namespace| catalog.databases.contains_key(namespace.db()));
        let shard = home(catalog, &input).filter(|shard| is_beside(shard) || !is_placed);
        let refuse =
            || Error::unsupported("mapReduce across shards or into a sharded collection; use aggregate");
        Ok((shard.ok_or_else(refuse)?.clone(), output.iter().chain([&input]).map(Touch::whole).collect()))
    };
    let (ticket, shard) =
        request.admit(if output.is_some() { Access::Write } else { Access::Read }, place).await?;
    ticket.note_nothing();
    Ok((ticket, shard))
}

fn output(request: &Request) -> Result<Option<Namespace>> {
    refuse_repeats(request.body(), "mapReduce")?;
    let Some(out) = request.body().get_doc("out") else {
        return request.body().get_str("out").map(|name| writable(&request.db, name)).transpose();
    };
    refuse_repeats(out, "out")?;
    let name = ["replace", "merge", "reduce", "normal"].into_iter().find_map(|mode| out.get_str(mode));
    name.map(|name| writable(out.get_str("db").unwrap_or(&request.db), name)).transpose()
}
