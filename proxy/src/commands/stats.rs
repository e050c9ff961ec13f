//! Sizes and checks, added up over the shards. As on `mongos`, they include copies that a move has yet to delete.

use std::collections::BTreeMap;
use std::sync::Arc;

use shardgate_protocol::{Builder, Document, Error, Namespace, Result};

use super::passthrough::{Replies, ask_all, ask_owners, with_raw};
use super::{Needs, Spec};
use crate::Request;
use crate::request::check_db;

pub(super) const COMMANDS: &[Spec] = &[
    Spec::new("dbStats", Needs::Login, |request| Box::pin(db_stats(request))).reads(),
    Spec::new("dbstats", Needs::Login, |request| Box::pin(db_stats(request))).reads(),
    Spec::new("collStats", Needs::Login, |request| Box::pin(coll_stats(request))).reads(),
    Spec::new("collstats", Needs::Login, |request| Box::pin(coll_stats(request))).reads(),
    Spec::new("dataSize", Needs::Login, |request| Box::pin(data_size(request))).reads(),
    Spec::new("validate", Needs::Login, |request| Box::pin(validate(request))),
];

async fn db_stats(request: Arc<Request>) -> Result<Document> {
    let (ticket, primary) = request.route_database().await?;
    let mut replies = ask_all(&request, &ticket).await?;
    // The primary has every collection, view and index once.
    replies.sort_by_key(|(shard, _)| *shard != primary);
    #[rustfmt::skip]
    let sizes = [
        "objects", "dataSize", "storageSize", "freeStorageSize", "indexSize", "indexFreeStorageSize", "totalSize",
        "totalFreeStorageSize", "fsUsedSize", "fsTotalSize",
    ];
    Ok(with_raw(&ticket, add_up(&replies, &sizes, "objects"), &replies))
}

async fn coll_stats(request: Arc<Request>) -> Result<Document> {
    let namespace = request.namespace()?;
    let (ticket, replies) = ask_owners(&request, &namespace).await?;
    let sharded = ticket.catalog().sharded(&namespace).ok();
    let sizes =
        ["size", "count", "storageSize", "freeStorageSize", "totalIndexSize", "totalSize", "numOrphanDocs"];
    let mut index_sizes = BTreeMap::<_, i64>::new();
    for index in replies.iter().filter_map(|(_, reply)| reply.get_doc("indexSizes")).flatten() {
        *index_sizes.entry(index.name).or_default() += index.value.as_i64().unwrap_or(0);
    }
    let mut stats = add_up(&replies, &sizes, "count").finish().without(&["indexSizes", "sharded"]);
    stats.nest("indexSizes", |sizes| {
        index_sizes.iter().for_each(|(name, size)| _ = sizes.put(name, *size as usize))
    });
    stats.put("sharded", sharded.is_some()).put("primary", sharded.is_none().then_some(&replies[0].0));
    stats.put("nchunks", sharded.map_or(1, |collection| collection.chunks.count()));
    stats.nest("shards", |shards| {
        replies.iter().for_each(|(shard, reply)| _ = shards.put(shard.as_str(), reply))
    });
    Ok(stats.put("ok", 1.0).finish())
}

async fn data_size(request: Arc<Request>) -> Result<Document> {
    let full_name =
        request.argument().as_str().ok_or_else(|| Error::bad_value("dataSize takes \"db.collection\""))?;
    let namespace = Namespace::parse(full_name)?;
    check_db(namespace.db())?;
    let (_, replies) = ask_owners(&request, &namespace).await?;
    Ok(add_up(&replies, &["size", "numObjects", "millis"], "numObjects").put("ok", 1.0).finish())
}

async fn validate(request: Arc<Request>) -> Result<Document> {
    let (ticket, replies) = ask_owners(&request, &request.namespace()?).await?;
    let mut summary =
        add_up(&replies, &["nrecords", "nInvalidDocuments", "nNonCompliantDocuments"], "nrecords").finish();
    if replies.len() > 1 {
        let shared = ["ns", "nrecords", "nInvalidDocuments", "nNonCompliantDocuments", "nIndexes"];
        summary =
            Builder::new().extend(summary.iter().filter(|field| shared.contains(&field.key()))).finish();
    }
    let valid = replies.iter().all(|(_, reply)| reply.flag("valid"));
    Ok(with_raw(&ticket, summary.with("valid", valid).without(&[]), &replies))
}

/// The first reply without its `ok`, with `sums` added up over all of them and `avgObjSize` weighted by `count`.
fn add_up(replies: &Replies, sums: &[&str], count: &str) -> Builder {
    let total = |of: &dyn Fn(&Document) -> Option<f64>| {
        replies.iter().filter_map(|(_, reply)| of(reply)).sum::<f64>()
    };
    let mut added = Builder::new();
    for field in replies[0].1.iter() {
        let name = field.key();
        let sum = match name {
            "ok" | "$clusterTime" | "operationTime" => continue,
            "avgObjSize" => {
                total(&|reply| Some(reply.get_f64(name)? * reply.get_f64(count)?))
                    / total(&|it| it.get_f64(count)).max(1.0)
            }
            _ if sums.contains(&name) => total(&|reply| reply.get_f64(name)),
            _ => {
                added.copy(field);
                continue;
            }
        };
        match field.value.kind() {
            shardgate_protocol::Kind::Double => added.put(name, sum),
            shardgate_protocol::Kind::Int64 => added.put(name, sum as i64),
            _ => added.put(name, sum as usize),
        };
    }
    added
}
