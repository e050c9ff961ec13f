//! `find`, `count`, `distinct` and `explain`.

mod count;
mod distinct;
mod explain;
mod fields;
mod find;
mod point;

use std::sync::Arc;

use shardgate_config_store::catalog::{Catalog, ShardName};
use shardgate_protocol::{Doc, Document, Namespace, Result, doc};

pub(crate) use explain::{explain_on, wrap_in_explain};
pub(crate) use point::PointReads;

use crate::commands::{Needs, Spec};
use crate::gate::{Access, Ticket, Touch};
use crate::target::{self, Route, Target};
use crate::{Request, aggregate, cluster, index};

pub(crate) const COMMANDS: &[Spec] = &[
    Spec::new("find", Needs::Login, |request| Box::pin(find::run(request))).reads().in_transactions(),
    Spec::new("count", Needs::Login, |request| Box::pin(count::run(request))).reads(),
    Spec::new("distinct", Needs::Login, |request| Box::pin(distinct::run(request))).reads().in_transactions(),
    Spec::new("explain", Needs::Login, |request| Box::pin(explain::run(request))).reads(),
];

/// A read of one collection, admitted and routed.
struct Read<'a> {
    request: &'a Arc<Request>,
    ticket: Ticket,
    namespace: Namespace,
    route: Route,
    /// The command's name for its filter.
    filter_field: &'static str,
    filter: Doc<'a>,
    collated: bool,
    /// The one that chose its shards.
    global_index: Option<String>,
}

/// Answers `count` or `distinct`. `merge` is called only if several shards must be asked.
async fn answer(
    request: &Arc<Request>,
    merge: impl AsyncFnOnce(Read<'_>) -> Result<Document>,
) -> Result<Document> {
    if request.db == "config" {
        return cluster::config::read(request.clone()).await;
    }
    let Some(read) = Read::admit(request).await? else {
        return aggregate::read_as_pipeline(request.clone()).await;
    };
    match &read.route.targets[..] {
        [target] => {
            request.send(&read.ticket, &target.shard, read.for_target(&request.command.body, target)).await
        }
        _ => merge(read).await,
    }
}

impl<'a> Read<'a> {
    /// `None` if it has to run as a pipeline: it is on a view, or the shards' sort keys can't be compared.
    async fn admit(request: &'a Arc<Request>) -> Result<Option<Read<'a>>> {
        let namespace = request.namespace()?;
        let filter_field = if request.spec.name == "find" { "filter" } else { "query" };
        let filter = request.doc_option(filter_field)?.unwrap_or_default();
        let collation = request.doc_option("collation")?;
        let plan = |catalog: &Arc<Catalog>| {
            if catalog.views.contains_key(&namespace) {
                return Ok((None, vec![Touch::whole(&namespace)]));
            }
            target::route(catalog, &namespace, filter, collation)
                .map(|(route, touch)| (Some(route), vec![touch]))
        };
        let (ticket, Some(mut route)) = request.admit(Access::Read, plan).await? else { return Ok(None) };
        let mut global_index = None;
        if let Some(collection) = &route.collection {
            let used =
                index::narrow(request, &ticket, collection, &mut route.targets, filter, collation).await;
            global_index = used.map(String::from);
        }
        let collated =
            route.collection.as_ref().is_some_and(|collection| target::is_collated(collection, collation));
        if collated && request.body().has("sort") && !collate_alike(ticket.catalog(), &route) {
            return Ok(None);
        }
        Ok(Some(Read { request, ticket, namespace, route, filter_field, filter, collated, global_index }))
    }

    /// `command` for one shard, with that shard's hidden documents left out.
    fn for_target(&self, command: &Document, target: &Target) -> Document {
        match target.hidden {
            Some(_) => command.with(self.filter_field, target.filter(self.filter)),
            None => command.clone(),
        }
    }

    fn for_each_target(&self, command: &Document) -> Vec<(ShardName, Document)> {
        let targets = self.route.targets.iter();
        let Some(filters) = self.route.deal(self.filter, self.request.body().get_doc("collation")) else {
            return targets.map(|target| (target.shard.clone(), self.for_target(command, target))).collect();
        };
        let each = targets.zip(filters).map(|(target, filter)| (target, target.filter(filter.doc())));
        each.map(|(target, filter)| (target.shard.clone(), command.with(self.filter_field, filter))).collect()
    }

    async fn run_on_each(&self, command: &Document) -> Result<Vec<Document>> {
        let commands = self.for_each_target(command);
        let each: Vec<_> =
            commands.iter().map(|(shard, it)| self.request.run(&self.ticket, shard, it.clone())).collect();
        futures::future::try_join_all(each).await
    }
}

/// Releases may be built with different ICU versions, whose sort keys differ for the same text.
fn collate_alike(catalog: &Catalog, route: &Route) -> bool {
    let mut versions =
        route.targets.iter().map(|target| catalog.shards.get(&target.shard).map(|it| it.server_version));
    let first = versions.next();
    versions.all(|version| Some(version) == first)
}

/// Has a shard run `stages` over documents that the proxy holds. They and the result must fit one message.
pub(crate) async fn evaluate(
    request: &Request,
    ticket: &Ticket,
    documents: &[Document],
    stages: &[Document],
    collation: Option<Doc<'_>>,
) -> Result<Vec<Document>> {
    let source = doc! { "$documents" => doc! { "$literal" => documents } };
    let pipeline: Vec<_> = std::iter::once(&source).chain(stages).collect();
    let cursor = doc! { "batchSize" => i32::MAX };
    let command =
        doc! { "aggregate" => 1, "pipeline" => pipeline, "collation" => collation, "cursor" => cursor };
    let shard = request
        .reached()
        .first()
        .cloned()
        .map_or_else(|| target::any_shard(ticket.catalog()).cloned(), Ok)?;
    crate::cursor::batch_in(&request.send(ticket, &shard, command).await?)
}
