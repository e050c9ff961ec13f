//! Pipelines.
//!
//! One that lies whole on one shard is forwarded. For any other, `plan` cuts it into what the shards
//! run and the steps that merge, and `run` carries that out.

mod as_pipeline;
mod change_stream;
mod constants;
mod explain;
mod map_reduce;
mod output;
mod pipeline;
mod plan;
mod query;
mod reports;
mod rewrite;
mod run;
mod stage;
mod start;

use std::sync::Arc;

use shardgate_protocol::{Document, Result};

pub(crate) use as_pipeline::read_as_pipeline;
pub(crate) use explain::explain;
pub(crate) use reports::evaluate;
pub(crate) use run::{State, sweep};

use crate::commands::{Needs, Spec};
use crate::cursor::{self, Paging};
use crate::{Request, cluster};
use pipeline::Pipeline;
use stage::Role;
use start::Admitted;

pub(crate) const COMMANDS: &[Spec] = &[
    Spec::new("aggregate", Needs::Login, |request| Box::pin(aggregate(request))).reads().in_transactions(),
    Spec::new("mapReduce", Needs::Login, |request| Box::pin(map_reduce::run(request))),
    Spec::new("mapreduce", Needs::Login, |request| Box::pin(map_reduce::run(request))),
];

async fn aggregate(request: Arc<Request>) -> Result<Document> {
    let pipeline = Pipeline::parse(&request)?;
    match pipeline.query.stages.first().map(|first| (first.name(), first.role)) {
        Some(("$shardedDataDistribution", _)) => return Box::pin(cluster::config::read(request)).await,
        Some((_, Role::Reports)) => return Box::pin(reports::run(request, pipeline)).await,
        Some(("$changeStream", _)) => return Box::pin(change_stream::open(request, pipeline)).await,
        _ if request.db == "config" => return Box::pin(cluster::config::read(request)).await,
        _ if request.body().get_bool("explain") == Some(true) => {
            return Box::pin(explain(request, "queryPlanner".into())).await;
        }
        _ => {}
    }
    let admitted = Admitted::new(&request, pipeline).await?;
    match &admitted.whole_on {
        Some(shard) => cursor::forward(&request, &admitted.ticket, shard, request.command.clone()).await,
        None => Box::pin(across_shards(request, admitted)).await,
    }
}

async fn across_shards(request: Arc<Request>, admitted: Admitted) -> Result<Document> {
    let paging = Paging::from_cursor_option(&request)?;
    let namespace = admitted.pipeline.cursor_namespace(&request);
    let started = admitted.start(&request).await?;
    if started.output.is_some() {
        return output::write(&request, started, &namespace).await;
    }
    let stream = started.open(paging.first).await?;
    cursor::reply(&request, Some(started.run.ticket()), namespace, stream, paging).await
}
