//! `listDatabases`, `listCollections` and `listIndexes`.

use std::collections::BTreeMap;
use std::sync::Arc;

use shardgate_config_store::catalog::GlobalIndex;
use shardgate_protocol::{Builder, Document, INTERNAL_DB, Result, doc};

use super::passthrough::{Replies, ask_each};
use super::{Needs, Spec};
use crate::{Request, cluster, cursor, read};

pub(super) const COMMANDS: &[Spec] = &[
    Spec::new("listDatabases", Needs::Login, |request| Box::pin(list_databases(request)))
        .reads()
        .admin_only(),
    Spec::new("listCollections", Needs::Login, |request| Box::pin(list_collections(request))).reads(),
    Spec::new("listIndexes", Needs::Login, |request| Box::pin(list_indexes(request))).reads(),
];

async fn list_databases(request: Arc<Request>) -> Result<Document> {
    let ticket = request.admit_nothing().await?;
    let shards = &ticket.catalog().shards;
    let command = request.body().without(&["filter"]).finish();
    let replies = if shards.is_empty() {
        Vec::new()
    } else {
        ask_each(&request, &ticket, shards.keys(), &command).await?
    };
    let names_only = request.body().flag("nameOnly");
    let mut databases = merge_databases(&replies, names_only);
    if let Some(filter) =
        request.doc_option("filter")?.filter(|filter| !filter.is_empty() && !databases.is_empty())
    {
        databases =
            read::evaluate(&request, &ticket, &databases, &[doc! { "$match" => filter }], None).await?;
    }
    let total = (!names_only)
        .then(|| databases.iter().filter_map(|database| database.get_i64("sizeOnDisk")).sum::<i64>());
    Ok(
        doc! { "databases" => databases, "totalSize" => total, "totalSizeMb" => total.map(|bytes| bytes >> 20), "ok" => 1.0 },
    )
}

fn merge_databases(replies: &Replies, names_only: bool) -> Vec<Document> {
    let mut merged = BTreeMap::<&str, (i64, bool, Builder)>::new();
    for (shard, reply) in replies {
        for database in reply.get_array("databases").unwrap_or_default().docs() {
            // A shard's `config` is not the one that clients see, and a dump that holds one can't be restored.
            let Some(name) =
                database.get_str("name").filter(|name| !matches!(*name, INTERNAL_DB | "local" | "config"))
            else {
                continue;
            };
            let (total, has_data, shards) = merged.entry(name).or_default();
            let size = database.get_i64("sizeOnDisk").unwrap_or(0);
            (*total, *has_data) = (*total + size, *has_data || !database.flag("empty"));
            shards.put(shard.as_str(), size);
        }
    }
    let entry = |(name, (size, has_data, mut shards)): (_, (i64, bool, Builder))| match names_only {
        true => doc! { "name" => name },
        false => {
            doc! { "name" => name, "sizeOnDisk" => size, "empty" => !has_data, "shards" => shards.finish() }
        }
    };
    merged.into_iter().map(entry).collect()
}

/// A database's primary has every one of its collections, even one of which it owns no chunk.
async fn list_collections(request: Arc<Request>) -> Result<Document> {
    if request.db == "config" {
        return cluster::config::read(request).await;
    }
    let (ticket, primary) = request.route_database().await?;
    cursor::forward(&request, &ticket, &primary, request.command.clone()).await
}

async fn list_indexes(request: Arc<Request>) -> Result<Document> {
    if request.db == "config" {
        return cluster::config::read(request).await;
    }
    let (ticket, route) = request.route(&request.namespace()?, Default::default(), None).await?;
    let shard = &route.targets[0].shard;
    let is_shown = |index: &GlobalIndex| !index.spec.is_id();
    let Some(collection) = route.collection.clone().filter(|it| it.indexes.iter().any(is_shown)) else {
        return cursor::forward(&request, &ticket, shard, request.command.clone()).await;
    };
    let first =
        request.doc_option("cursor")?.and_then(|it| it.get_i64("batchSize")).map(|size| size as usize);
    let listed = cursor::open(&request, &ticket, shard, request.command.body.clone()).await?;
    let shown = cursor::filter_map(listed, move |index| Some(crate::index::present(&collection, index)));
    let paging = cursor::Paging { first, single: false, partial: false };
    cursor::reply(&request, Some(&ticket), request.namespace()?, shown, paging).await
}
