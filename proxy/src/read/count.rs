//! `count`.

use std::sync::Arc;

use shardgate_protocol::{Document, Result, doc};

use super::Read;
use crate::Request;
use crate::request::wrong_type;

pub(super) async fn run(request: Arc<Request>) -> Result<Document> {
    super::answer(&request, merge).await
}

async fn merge(read: Read<'_>) -> Result<Document> {
    let request = read.request;
    let (command, skip, limit) = for_shards(request)?;
    let counts = read.run_on_each(&command).await?;
    let total: usize = counts.iter().filter_map(|reply| reply.get_i64("n")).map(|count| count as usize).sum();
    Ok(doc! { "n" => total.saturating_sub(skip).min(limit.unwrap_or(usize::MAX)), "ok" => 1.0 })
}

/// The command for each of several shards, with the skip and the limit that are left to the proxy.
pub(super) fn for_shards(request: &Request) -> Result<(Document, usize, Option<usize>)> {
    let skip = request.count_option("skip")?.unwrap_or(0);
    // Here alone a negative limit means its size.
    let limit = request.body().get("limit").filter(|limit| limit.is_true());
    let limit = limit
        .map(|limit| limit.as_f64().ok_or_else(|| wrong_type("count", "limit", "a number")))
        .transpose()?;
    let limit = limit.map(|limit| limit.abs() as usize).filter(|&limit| limit > 0);
    let mut command = request.body().without(&["skip", "limit"]);
    Ok((command.put("limit", limit.map(|limit| limit.saturating_add(skip))).finish(), skip, limit))
}
