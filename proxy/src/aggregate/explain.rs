//! `explain` of a pipeline, in `mongos`'s shape: the two halves, and each shard's plan for its own.

use std::sync::Arc;

use futures::future::try_join_all;
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Builder, Document, Error, Result, Value, doc};

use super::pipeline::Pipeline;
use super::plan::Partials;
use super::stage::Role;
use super::start::Admitted;
use super::{as_pipeline, map_reduce};
use crate::gate::Ticket;
use crate::read::{explain_on, wrap_in_explain};
use crate::{Request, commands};

/// `request` is the explained command: `aggregate`, `mapReduce`, or a read that runs as a pipeline.
pub(crate) async fn explain(request: Arc<Request>, verbosity: String) -> Result<Document> {
    let as_given = request.body().without(&["explain"]).finish();
    let pipeline = match request.spec.name {
        "aggregate" => Pipeline::parse(&request)?,
        "find" | "count" | "distinct" => as_pipeline::pipeline(&request)?,
        _ => {
            let (ticket, shard) = map_reduce::admit(&request).await?;
            return explain_on(&request, &ticket, "SINGLE_SHARD", vec![(shard, as_given)], &verbosity).await;
        }
    };
    let first = pipeline.query.stages.first();
    if let Some(first) = first.filter(|first| first.role == Role::Reports || first.name() == "$changeStream")
    {
        return Err(Error::unsupported(format!("explain of {}", first.name())));
    }
    let is_tracked = pipeline
        .query
        .namespace
        .as_ref()
        .is_some_and(|it| request.proxy.gate.catalog().collections.contains_key(it));
    let admitted = Admitted::new(&request, pipeline).await?;
    if let Some(shard) = &admitted.whole_on {
        let commands = vec![(
            shard.clone(),
            as_given.with("cursor", request.body().get("cursor").or(cursor_for(&request))),
        )];
        if !is_tracked {
            return request
                .send(&admitted.ticket, shard, wrap_in_explain(commands[0].1.doc(), &verbosity))
                .await;
        }
        let shards = on_shards(&request, &admitted.ticket, commands, &verbosity).await?;
        return Ok(reply(&request, doc! { "splitPipeline" => Value::NULL }, shards));
    }
    if request.spec.name != "aggregate" {
        as_pipeline::refuse_options(&request)?;
    }

    let started = admitted.start(&request).await?;
    let (run, opening) = (&started.run, started.opening());
    let plan = run.plan(started.query.clone(), Partials::Plain).await?;
    let shards =
        on_shards(&opening.request, run.ticket(), run.shard_commands(&plan, opening), &verbosity).await?;
    let output = started.output.as_ref().map(|output| output.stage.document.clone());
    if plan.reads.len() == 1 && plan.steps.is_empty() && output.is_none() {
        return Ok(reply(&request, doc! { "splitPipeline" => Value::NULL }, shards));
    }
    let merge_type = if plan.merges_in_proxy() && output.is_none() { "mongos" } else { "anyShard" };
    let merger: Vec<Document> = plan.merger_part().into_iter().chain(output).collect();
    let split = doc! { "shardsPart" => plan.shards_part, "mergerPart" => merger };
    Ok(reply(&request, doc! { "mergeType" => merge_type, "splitPipeline" => split }, shards))
}

/// `explain: true` lets an `aggregate` leave out its cursor option, but the `explain` command doesn't.
fn cursor_for(request: &Request) -> Option<Value<'static>> {
    (request.spec.name == "aggregate").then(|| shardgate_protocol::Doc::EMPTY.as_value())
}

async fn on_shards(
    request: &Request,
    ticket: &Ticket,
    commands: Vec<(ShardName, Document)>,
    verbosity: &str,
) -> Result<Document> {
    let each = commands
        .iter()
        .map(|(shard, command)| request.run(ticket, shard, wrap_in_explain(command.doc(), verbosity)));
    let replies = try_join_all(each.collect::<Vec<_>>()).await?;
    let mut shards = Builder::new();
    for ((shard, _), reply) in commands.iter().zip(&replies) {
        let is_plan =
            |name: &str| matches!(name, "explainVersion" | "stages" | "queryPlanner" | "executionStats");
        let mut plan = Builder::new();
        plan.put("host", &ticket.catalog().shard(shard)?.host)
            .extend(reply.iter().filter(|field| is_plan(field.key())));
        shards.put(shard.as_str(), plan.finish());
    }
    Ok(shards.finish())
}

fn reply(request: &Request, split: Document, shards: Document) -> Document {
    let mut reply = Builder::new();
    reply.put("serverInfo", commands::server_info(request)).extend(split.iter()).put("shards", shards);
    reply.put("command", request.body().without(&["lsid", "$clusterTime"]).finish()).put("ok", 1.0).finish()
}
