//! `explain`, in the shapes that `mongos` gives it.

use std::sync::Arc;

use futures::future::try_join_all;
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Builder, Code, Doc, Document, Error, Result, doc};

use super::find::Scatter;
use super::{Read, count};
use crate::gate::Ticket;
use crate::request::wrong_type;
use crate::{Request, aggregate, auth, commands, write};

/// They belong to the `explain` itself, wherever the client put them.
const OUTER: &[&str] =
    &["$db", "lsid", "$readPreference", "$clusterTime", "apiVersion", "apiStrict", "apiDeprecationErrors"];

pub(super) async fn run(outer: Arc<Request>) -> Result<Document> {
    let explained = outer.argument().as_doc().ok_or_else(|| wrong_type("explain", "explain", "an object"))?;
    if explained.get("$db").is_some_and(|db| db.as_str() != Some(&outer.db)) {
        return Err(Error::new(Code::INVALID_NAMESPACE, "the explained command names another database"));
    }
    let verbosity = outer.body().get_str("verbosity").unwrap_or("allPlansExecution").to_owned();
    let is_shared =
        |name| OUTER.contains(&name) || (matches!(name, "maxTimeMS" | "comment") && !explained.has(name));
    let body =
        explained.without(OUTER).extend(outer.body().iter().filter(|field| is_shared(field.key()))).finish();
    let spec = commands::find(explained.first().map_or("", |first| first.key()))?;
    let request = Arc::new(outer.derive(spec, body.without(&["txnNumber"]).finish())?);
    auth::authorize(&request).await?;
    match spec.name {
        _ if request.db == "config" => Err(Error::unsupported("explain on the config database")),
        "find" | "count" | "distinct" => read(request, verbosity).await,
        "aggregate" | "mapReduce" | "mapreduce" => aggregate::explain(request, verbosity).await,
        "update" | "delete" | "findAndModify" | "findandmodify" | "bulkWrite" => {
            write::explain(request, verbosity).await
        }
        other => Err(Error::new(Code::ILLEGAL_OPERATION, format!("Cannot explain cmd: {other}"))),
    }
}

async fn read(request: Arc<Request>, verbosity: String) -> Result<Document> {
    let Some(read) = Read::admit(&request).await? else {
        return aggregate::explain(request.clone(), verbosity).await;
    };
    let (stage, commands) = match request.spec.name {
        _ if read.route.targets.len() == 1 => ("SINGLE_SHARD", read.for_each_target(&request.command.body)),
        "find" => {
            let plan = Scatter::plan(&read)?;
            (if plan.descending.is_some() { "SHARD_MERGE_SORT" } else { "SHARD_MERGE" }, plan.commands)
        }
        "count" => ("SHARD_MERGE", read.for_each_target(&count::for_shards(&request)?.0)),
        _ => ("SHARD_MERGE", read.for_each_target(&request.command.body)),
    };
    let reply = explain_on(&request, &read.ticket, stage, commands, &verbosity).await?;
    let reply = crate::index::explained(reply, read.global_index.as_deref());
    let Some(stats) =
        reply.get_doc("executionStats").filter(|_| request.spec.name == "find" && stage != "SINGLE_SHARD")
    else {
        return Ok(reply);
    };
    let sent = stats.get_i64("nReturned").unwrap_or(0) as usize;
    let limit = request.count_option("limit")?.filter(|&limit| limit > 0).unwrap_or(usize::MAX);
    let returned = sent.saturating_sub(request.count_option("skip")?.unwrap_or(0)).min(limit);
    Ok(reply.with("executionStats", stats.with("nReturned", returned)))
}

/// The `explain` command for one shard's `command`.
pub(crate) fn wrap_in_explain(command: Doc<'_>, verbosity: &str) -> Document {
    let explained = command.without(OUTER).finish().without(&["maxTimeMS", "readConcern"]).finish();
    doc! { "explain" => explained, "verbosity" => verbosity, "$db" => command.get("$db") }
}

/// Explains each shard's command, and puts the plans under one `stage`.
pub(crate) async fn explain_on(
    request: &Request,
    ticket: &Ticket,
    stage: &str,
    commands: Vec<(ShardName, Document)>,
    verbosity: &str,
) -> Result<Document> {
    let ask = |(shard, command): &'_ (ShardName, Document)| {
        let (shard, command) = (shard.clone(), wrap_in_explain(command.doc(), verbosity));
        async move { request.run(ticket, &shard, command).await.map(|reply| (shard, reply)) }
    };
    let replies = try_join_all(commands.iter().map(ask).collect::<Vec<_>>()).await?;

    let plan = |(shard, reply): &(ShardName, Document)| {
        let mut plan = Builder::new();
        plan.put("shardName", shard)
            .put("connectionString", ticket.catalog().shards.get(shard).map(|it| &it.host));
        plan.put("serverInfo", reply.get("serverInfo")).put("stages", reply.get("stages"));
        plan.extend(reply.get_doc("queryPlanner").unwrap_or_default()).finish()
    };
    let winning = doc! { "stage" => stage, "shards" => replies.iter().map(plan).collect::<Vec<_>>() };
    Ok(doc! {
        "queryPlanner" => doc! { "mongosPlannerVersion" => 1, "winningPlan" => winning },
        "executionStats" => execution_stats(stage, &replies, request.received.elapsed().as_millis() as usize),
        "serverInfo" => commands::server_info(request),
        "command" => request.body().without(OUTER).put("$db", &request.db).finish(),
        "ok" => 1.0,
    })
}

fn execution_stats(stage: &str, replies: &[(ShardName, Document)], millis: usize) -> Option<Document> {
    let each: Option<Vec<_>> =
        replies.iter().map(|(shard, reply)| Some((shard, reply.get_doc("executionStats")?))).collect();
    let each = each?;
    let total = |name| each.iter().filter_map(|(_, stats)| stats.get_i64(name)).sum::<i64>() as usize;
    let totals = doc! {
        "nReturned" => total("nReturned"),
        "executionTimeMillis" => millis,
        "totalKeysExamined" => total("totalKeysExamined"),
        "totalDocsExamined" => total("totalDocsExamined"),
    };
    let (mut shards, mut all_plans) = (Vec::new(), Vec::new());
    for (shard, stats) in &each {
        let own = stats.iter().filter(|field| field.name != b"allPlansExecution");
        shards.push(Builder::new().put("shardName", shard).extend(own).finish());
        all_plans.extend(
            stats.get("allPlansExecution").map(|plans| doc! { "shardName" => shard, "allPlans" => plans }),
        );
    }
    let mut stages = Builder::new();
    stages.put("stage", stage).extend(totals.iter()).put("totalChildMillis", total("executionTimeMillis"));
    let mut stats = totals.without(&[]);
    stats.put("executionStages", stages.put("shards", shards).finish());
    Some(stats.put("allPlansExecution", Some(all_plans).filter(|plans| !plans.is_empty())).finish())
}
