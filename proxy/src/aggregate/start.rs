//! Admits a pipeline, and settles what must be the same on every shard that runs a part of it.

use std::sync::Arc;

use shardgate_config_store::catalog::{Catalog, ShardName};
use shardgate_protocol::{Code, Doc, Document, Error, Namespace, Result, doc};

use super::constants::Constants;
use super::output::Output;
use super::pipeline::Pipeline;
use super::plan::{reorder, routing_filter};
use super::query::{Query, Reads, home};
use super::run::{self, Opening, Run, Settings};
use super::stage::Role;
use crate::cursor::{self, BoxStream};
use crate::gate::{Access, Ticket, Touch};
use crate::{Request, target};

pub(super) struct Admitted {
    pub pipeline: Pipeline,
    pub ticket: Ticket,
    /// The shard that can run the command as it came.
    pub whole_on: Option<ShardName>,
    /// What the stages read beside the pipeline's own collection, which is among these if it is a view.
    reads: Reads,
    /// A shard that the query needs anyway.
    first_shard: ShardName,
}

/// A pipeline that is ready to be opened.
pub(super) struct Started {
    pub run: Run,
    pub query: Query,
    pub output: Option<Output>,
    opening: Opening,
}

impl Admitted {
    pub async fn new(request: &Request, pipeline: Pipeline) -> Result<Admitted> {
        let collation = request.doc_option("collation")?;
        let access = if pipeline.output.is_some() { Access::Write } else { Access::Read };
        let place = |catalog: &Arc<Catalog>| place(catalog, &request.db, &pipeline, collation);
        let (ticket, (reads, first_shard, is_whole)) = request.admit(access, place).await?;
        // What it writes by this ticket is in no collection that is moving.
        if access == Access::Write {
            ticket.note_nothing();
        }
        Ok(Admitted { pipeline, ticket, whole_on: is_whole.then(|| first_shard.clone()), reads, first_shard })
    }

    pub async fn start(self, request: &Arc<Request>) -> Result<Started> {
        let Admitted { pipeline, ticket, reads, first_shard, .. } = self;
        pipeline.check_options()?;
        if request.spec.name == "aggregate" && !request.body().has("cursor") && !request.body().has("explain")
        {
            let message = "The 'cursor' option is required, except for aggregate with the explain argument";
            return Err(Error::new(Code::FAILED_TO_PARSE, message));
        }
        let deadline = request.deadline.filter(|_| pipeline.output.is_some());
        let evaluator = Arc::new(run::detached(request, deadline)?);
        let (collation, (constants, variables), ()) = tokio::try_join!(
            collation(request, &ticket, pipeline.query.namespace.as_ref(), &reads),
            Constants::evaluate(&evaluator, &ticket, &first_shard, &pipeline, &reads.view_stages),
            vet(&evaluator, &ticket, &pipeline, &reads),
        )?;
        // A view lends its reader the right to what lies beneath it, and `vet` has checked the reader's own.
        let is_lent = reads.has_views && request.owner().user.is_some() && request.transaction.is_none();
        let reader = run::reader(request, is_lent, deadline)?;
        let opening = Opening {
            request: if is_lent { reader.clone() } else { request.clone() },
            options: pipeline.shard_options(),
            first: None,
        };
        let Pipeline { query, output, options } = pipeline;
        let query =
            Query { stages: query.stages.into_iter().map(|stage| constants.fill(stage)).collect(), ..query };
        let output = output.map(|output| Output { stage: constants.fill(output.stage.clone()), ..output });
        let options = doc! { "collation" => collation, "allowDiskUse" => options.get("allowDiskUse") };
        let run =
            Run::new(Settings { reader, evaluator, ticket, options, constants, first_shard }, variables);
        Ok(Started { run, query, output, opening })
    }
}

impl Started {
    /// `first` is the size of the client's first batch, if it chose one.
    pub async fn open(&self, first: Option<usize>) -> Result<BoxStream> {
        self.run.open_as(self.query.clone(), Opening { first, ..self.opening.clone() }).await
    }

    pub fn opening(&self) -> &Opening {
        &self.opening
    }
}

/// What a pipeline reads, a shard that it starts on, and whether that one can run all of it.
type Placed = (Reads, ShardName, bool);

fn place(
    catalog: &Catalog,
    db: &str,
    pipeline: &Pipeline,
    collation: Option<Doc<'_>>,
) -> Result<(Placed, Vec<Touch>)> {
    let Query { namespace, stages } = &pipeline.query;
    let mut reads = Reads::of_stages(catalog, db, stages)?;
    let (shard, mut is_whole, mut touches) = match namespace {
        Some(namespace) if !catalog.views.contains_key(namespace) => {
            // Filters that move forward may narrow the shards further when the pipeline is planned.
            let reordered =
                stages.iter().skip(1).any(|stage| stage.name() == "$match").then(|| reorder(stages.clone()));
            let filter = routing_filter(reordered.as_deref().unwrap_or(stages), Doc::EMPTY);
            let (route, touch) = target::route(catalog, namespace, filter.doc(), collation)?;
            (route.targets[0].shard.clone(), route.plain().is_some(), vec![touch])
        }
        _ => {
            namespace.iter().try_for_each(|view| reads.add(catalog, view, 0))?;
            (target::primary(catalog, db)?.clone(), true, Vec::new())
        }
    };
    // Only a database's primary has its views.
    is_whole &= !reads.describes && (!reads.has_views || shard == *target::primary(catalog, db)?);
    is_whole &= reads.namespaces.iter().all(|namespace| home(catalog, namespace) == Some(&shard));
    touches.extend(reads.namespaces.iter().map(Touch::whole));
    if let Some(output) = &pipeline.output {
        is_whole &= output.host(catalog)? == Some(&shard);
        touches.push(Touch::whole(&output.namespace));
    }
    Ok(((reads, shard, is_whole), touches))
}

/// The collation that the whole pipeline runs under. Each part is told it, since a part may run on
/// another collection, or on none.
async fn collation(
    request: &Request,
    ticket: &Ticket,
    namespace: Option<&Namespace>,
    reads: &Reads,
) -> Result<Document> {
    if let Some(given) = request.doc_option("collation")?.filter(|given| !given.is_empty()) {
        return Ok(given.to_document());
    }
    let catalog = ticket.catalog();
    let default = match namespace.filter(|_| !reads.describes || !reads.namespaces.is_empty()) {
        None => None,
        Some(namespace) => match (catalog.views.get(namespace), catalog.collections.get(namespace)) {
            (Some(view), _) => view.collation.clone(),
            (_, Some(collection)) => collection.collation.clone(),
            _ => {
                let primary = request.proxy.shard(catalog, target::primary(catalog, namespace.db())?)?;
                let filter = doc! { "name" => namespace.collection() };
                let listing = primary
                    .run(doc! { "listCollections" => 1, "filter" => filter, "$db" => namespace.db() })
                    .await?;
                let entry = cursor::first(&listing).unwrap_or_default();
                entry.get_path("options.collation").and_then(|found| found.as_doc()).map(Doc::to_document)
            }
        },
    };
    // Shards of different releases refuse each other's version.
    Ok(default
        .map_or_else(|| doc! { "locale" => "simple" }, |default| default.without(&["version"]).finish()))
}

/// Has a `mongod` check the stages and the client's right to them, where the plan could otherwise
/// leave a stage unrun, or run it with Shardgate's account.
async fn vet(evaluator: &Request, ticket: &Ticket, pipeline: &Pipeline, reads: &Reads) -> Result<()> {
    let is_plain =
        |spec: Doc<'_>| ["from", "localField", "foreignField", "as"].iter().all(|name| spec.has(name));
    let may_not_run = pipeline.query.stages.iter().any(|stage| match stage.spec("$lookup") {
        Some(spec) => !is_plain(spec) || spec.iter().count() != 4,
        None => stage.role == Role::Joins || matches!(stage.name(), "$unionWith" | "$facet"),
    });
    let compares_collations = reads.has_views
        && (reads.has_collated_views
            || pipeline.options.has("collation")
            || pipeline
                .query
                .namespace
                .as_ref()
                .is_some_and(|own| !ticket.catalog().views.contains_key(own)));
    if reads.namespaces.is_empty()
        || !(may_not_run || compares_collations || evaluator.owner().user.is_some())
    {
        return Ok(());
    }
    let primary = target::primary(ticket.catalog(), &evaluator.db)?;
    let explain = doc! { "explain" => pipeline.reading_command(), "verbosity" => "queryPlanner" };
    evaluator.run(ticket, primary, explain).await.map(drop)
}
