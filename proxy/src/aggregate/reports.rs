//! Pipelines whose documents come from the servers or from the proxy, not from a collection.

use std::sync::Arc;

use shardgate_protocol::{Code, Document, Error, Result, doc};

use super::pipeline::{self, Pipeline};
use super::plan::{Partials, reorder};
use super::query::Query;
use super::stage::{Role, Stage, parse_all};
use super::start::{Admitted, Started};
use crate::cursor::{self, BoxStream, Paging};
use crate::gate::Ticket;
use crate::{Request, commands};

/// `$currentOp`, `$listLocalSessions` and `$listSessions`: what every shard reports to the client's user.
pub(super) async fn run(request: Arc<Request>, mut pipeline: Pipeline) -> Result<Document> {
    let namespace = pipeline.cursor_namespace(&request);
    let source = pipeline.query.stages.remove(0);
    if pipeline.output.is_some() || request.body().flag("explain") {
        return Err(Error::unsupported(format!("explain, $out or $merge with {}", source.name())));
    }
    let is_operations = source.name() == "$currentOp";
    if !is_operations {
        // A session is known to each shard that it has used.
        let latest = doc! { "_id" => "$_id", "session" => doc! { "$top" => doc! { "sortBy" => doc! { "lastUse" => -1 }, "output" => "$$ROOT" } } };
        pipeline
            .query
            .stages
            .splice(..0, parse_all(&[doc! { "$group" => latest }, doc! { "$replaceWith" => "$session" }])?);
    }
    let mut command =
        pipeline::command(pipeline.query.namespace.take().as_ref(), &[source.document]).without(&[]);
    let command = command.extend(pipeline.shard_options().iter()).put("cursor", doc! {}).finish();
    let started = start(&request, pipeline).await?;

    let ticket = started.run.ticket();
    let shards: Vec<_> = ticket.catalog().shards.keys().cloned().collect();
    let streams = cursor::open_all(
        &request,
        ticket,
        shards.iter().map(|shard| (shard.clone(), command.clone())).collect(),
    )
    .await?;
    let presented = streams.into_iter().zip(shards).map(|(stream, shard)| match is_operations {
        true => {
            cursor::filter_map(stream, move |operation| commands::present_operation(&shard, operation.doc()))
        }
        false => stream,
    });
    let stream = through(&started, cursor::union(presented.collect()))?;
    cursor::reply(&request, Some(ticket), namespace, stream, Paging::from_cursor_option(&request)?).await
}

/// Runs `stages` over documents that the proxy has made, under the request's collation and variables.
/// The stream reads by the ticket, which touches nothing.
pub(crate) async fn evaluate(
    request: &Arc<Request>,
    rows: Vec<Document>,
    stages: &[Document],
) -> Result<(Ticket, BoxStream)> {
    let options = pipeline::inherited_options(request).finish();
    let query = Query { namespace: None, stages: parse_all(stages)? };
    let started = start(request, Pipeline { query, output: None, options }).await?;
    Ok((started.run.ticket().clone(), through(&started, Box::new(rows))?))
}

async fn start(request: &Arc<Request>, pipeline: Pipeline) -> Result<Started> {
    let reads_elsewhere = |stage: &Stage| -> Result<bool> {
        let catalog = request.proxy.gate.catalog();
        Ok(!super::query::Reads::of_stages(&catalog, &request.db, std::slice::from_ref(stage))?
            .namespaces
            .is_empty())
    };
    for stage in &pipeline.query.stages {
        if matches!(stage.role, Role::Describes | Role::Generates | Role::Reports | Role::Local) {
            return Err(Error::new(
                Code(40602),
                format!("{} is only valid as the first stage in a pipeline", stage.name()),
            ));
        }
        if stage.role == Role::Writes || reads_elsewhere(stage)? {
            return Err(Error::unsupported(format!(
                "{} on a report or on the config database",
                stage.name()
            )));
        }
    }
    Admitted::new(request, pipeline).await?.start(request).await
}

fn through(started: &Started, input: BoxStream) -> Result<BoxStream> {
    let steps = started.run.planner(Partials::None).steps(&reorder(started.query.stages.clone()))?;
    Ok(started.run.apply(input, steps, started.run.first_shard()))
}
