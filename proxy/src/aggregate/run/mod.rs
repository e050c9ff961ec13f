//! Carries out plans. Each step holds a bounded number of bytes, whatever passes through it.

mod gathered;
mod graph;
mod join;
mod lookup;
mod path;
mod sample;
mod steps;
mod streams;
mod temporary;
mod totals;

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use futures::future::{BoxFuture, try_join_all};
use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use shardgate_backend::Login;
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Builder, Code, Doc, Document, Error, Namespace, Result, doc};
use tokio::time::Instant;

pub(super) use gathered::Gathered;
pub(super) use streams::{Chunks, bytes_of, chain};
pub(crate) use temporary::sweep;

use super::constants::{Constants, shadowed};
use super::pipeline;
use super::plan::{Partials, Plan, Planner, Step, reorder, routing_filter};
use super::query::Query;
use super::rewrite::literal;
use crate::Request;
use crate::cursor::{self, BoxStream, FIRST_BATCH};
use crate::gate::Ticket;

/// A first batch that holds most results whole, for a reader that will take everything.
const LARGE_BATCH: usize = 2000;
const REMEMBERED_PLANS: usize = 4096;

#[derive(Default)]
pub(crate) struct State {
    /// The temporary collections that this proxy is using.
    temporaries: Mutex<HashSet<String>>,
    /// Hashes of the plans whose totals were not exact, so that the next run doesn't try them.
    inexact: Mutex<HashSet<u64>>,
    hasher: RandomState,
}

/// What every part of one pipeline shares.
pub(super) struct Settings {
    /// Reads collections after the client's first request has been answered.
    pub reader: Arc<Request>,
    /// Runs stages that name no collection.
    pub evaluator: Arc<Request>,
    pub ticket: Ticket,
    /// `collation` and `allowDiskUse`.
    pub options: Document,
    pub constants: Constants,
    pub first_shard: ShardName,
}

/// A pipeline, or one inside it.
#[derive(Clone)]
pub(super) struct Run {
    settings: Arc<Settings>,
    /// As a command's `let`, with literal values.
    variables: Document,
}

/// How the shards' cursors are opened.
#[derive(Clone)]
pub(super) struct Opening {
    pub request: Arc<Request>,
    pub options: Document,
    /// How many documents the reader will ask for first, if that is known.
    pub first: Option<usize>,
}

impl Run {
    pub fn new(settings: Settings, variables: Document) -> Run {
        Run { settings: settings.into(), variables }
    }

    pub fn ticket(&self) -> &Ticket {
        &self.settings.ticket
    }

    pub fn first_shard(&self) -> &ShardName {
        &self.settings.first_shard
    }

    pub fn collation(&self) -> Doc<'_> {
        self.settings.options.get_doc("collation").unwrap_or_default()
    }

    pub fn variables(&self) -> Doc<'_> {
        self.variables.doc()
    }

    pub fn planner(&self, partials: Partials) -> Planner<'_> {
        let catalog = self.ticket().catalog();
        let mut versions = catalog.shards.values().map(|shard| shard.server_version);
        let first = versions.next();
        Planner {
            catalog,
            db: &self.settings.reader.db,
            collation: self.collation(),
            keys_agree: versions.all(|version| Some(version) == first),
            partials,
        }
    }

    pub async fn plan(&self, query: Query, partials: Partials) -> Result<Plan> {
        let query = query.resolved(self.ticket().catalog(), |stage| self.settings.constants.fill(stage))?;
        let query = Query { stages: reorder(query.stages), ..query };
        let filter = routing_filter(&query.stages, self.variables());
        let planner = self.planner(partials);
        let mut route = planner.route(&query, filter.doc(), &self.settings.first_shard)?;
        if let Some(collection) = &route.collection {
            let (reader, collation) = (&self.settings.reader, Some(self.collation()));
            crate::index::narrow(
                reader,
                self.ticket(),
                collection,
                &mut route.targets,
                filter.doc(),
                collation,
            )
            .await;
        }
        planner.plan(&query, &route)
    }

    /// Opens a pipeline inside this one.
    fn open(&self, query: Query, first: Option<usize>) -> BoxFuture<'static, Result<BoxStream>> {
        let (run, request) = (self.clone(), self.settings.reader.clone());
        Box::pin(
            async move { run.open_as(query, Opening { request, options: Document::default(), first }).await },
        )
    }

    pub async fn open_as(&self, query: Query, opening: Opening) -> Result<BoxStream> {
        let state = &opening.request.proxy.pipelines;
        let mut partials = Partials::Plain;
        loop {
            let plan = self.plan(query.clone(), partials).await?;
            let is_guess = matches!(plan.steps.first(), Some(Step::CheckTotals(_)));
            if !is_guess && !plan.may_overflow {
                return self.start(plan, &opening).await;
            }
            let unfiltered: Vec<_> = plan.shards_part.iter().filter(|stage| !stage.has("$match")).collect();
            let hash = state.hasher.hash_one((&plan.namespace, unfiltered));
            if is_guess && state.inexact.lock().contains(&hash) {
                partials = Partials::Precise;
                continue;
            }
            // An error on a shard ends a transaction.
            let may_retry = plan.may_overflow && opening.request.transaction.is_none();
            // These plans read all that the shards send before they give anything.
            match async { streams::primed(self.start(plan, &opening).await?, opening.first).await }.await {
                Err(error) if error.code == totals::INEXACT && is_guess => {
                    let mut inexact = state.inexact.lock();
                    if inexact.len() == REMEMBERED_PLANS {
                        inexact.clear();
                    }
                    inexact.insert(hash);
                    partials = Partials::Precise;
                }
                Err(error) if may_retry && is_too_large(&error) => partials = Partials::None,
                outcome => return outcome,
            }
        }
    }

    pub fn shard_commands(&self, plan: &Plan, opening: &Opening) -> Vec<(ShardName, Document)> {
        let first = opening.first.unwrap_or(FIRST_BATCH);
        let size = match plan.steps.first() {
            // One more than is needed lets the shard see the end, and keep no cursor.
            Some(Step::Window(window)) => window.reach().unwrap_or(first).saturating_add(1).min(LARGE_BATCH),
            Some(Step::CheckTotals(_) | Step::Whole { .. }) => LARGE_BATCH,
            Some(_) => first.clamp(FIRST_BATCH, LARGE_BATCH),
            None => first.min(LARGE_BATCH),
        };
        let commands = plan.reads.iter().map(|(shard, stages)| {
            let mut command = self.command(plan.namespace.as_ref(), stages, size);
            (shard.clone(), command.extend(opening.options.iter()).finish())
        });
        commands.collect()
    }

    async fn start(&self, plan: Plan, opening: &Opening) -> Result<BoxStream> {
        let streams =
            cursor::open_all(&opening.request, self.ticket(), self.shard_commands(&plan, opening)).await?;
        let merged = match plan.order {
            Some(descending) => {
                let keyed = streams.into_iter().zip(&plan.reads).map(|(stream, (shard, stages))| async {
                    match plan.namespace.as_ref().filter(|_| stages[0].has("$sample")) {
                        Some(namespace) => {
                            sample::with_keys(stream, &opening.request, self.ticket(), shard, namespace).await
                        }
                        None => Ok(stream),
                    }
                });
                cursor::merge_sorted(
                    try_join_all(keyed.collect::<Vec<_>>()).await?,
                    cursor::SortKeys::Sent,
                    descending,
                )
            }
            None => cursor::union(streams),
        };
        let merger =
            plan.reads.choose(&mut rand::rng()).map_or(&self.settings.first_shard, |(shard, _)| shard);
        Ok(self.apply(merged, plan.steps, merger))
    }

    /// An `aggregate` command under this pipeline's collation and variables, open for more options.
    fn command(&self, namespace: Option<&Namespace>, stages: &[Document], batch_size: usize) -> Builder {
        let mut command = pipeline::command(namespace, stages).without(&[]);
        command.extend(self.settings.options.iter()).put("cursor", doc! { "batchSize" => batch_size });
        command.put("let", Some(&self.variables).filter(|variables| !variables.is_empty()));
        command
    }

    /// A command that runs `stages` over `rows`, open for more options.
    pub fn over(&self, rows: &[Document], stages: &[Document]) -> Builder {
        let source = doc! { "$documents" => literal(rows) };
        self.command(None, &[&[source], stages].concat(), LARGE_BATCH.max(rows.len() + 1))
    }

    /// Runs stages that name no collection over `rows`.
    async fn evaluate(&self, shard: &ShardName, rows: &[Document], stages: &[Document]) -> Result<BoxStream> {
        cursor::open(&self.settings.evaluator, self.ticket(), shard, self.over(rows, stages).finish()).await
    }

    /// The same pipeline with these variables added, or replaced.
    fn with_variables(&self, variables: Doc<'_>) -> Run {
        Run { settings: self.settings.clone(), variables: shadowed(self.variables(), variables) }
    }
}

/// The request by which a pipeline reads once its cursor is open, with Shardgate's own account if `is_lent`.
/// A cursor keeps its own time, so only a pipeline that writes has a `deadline` here.
pub(super) fn reader(
    request: &Arc<Request>,
    is_lent: bool,
    deadline: Option<Instant>,
) -> Result<Arc<Request>> {
    if request.deadline == deadline && !is_lent {
        return Ok(request.clone());
    }
    let mut reader = request.derive(request.spec, request.command.body.clone())?;
    (reader.transaction, reader.deadline) = (request.transaction.clone(), deadline);
    if is_lent {
        (reader.login, reader.session) = (Login::own(), None);
    }
    Ok(reader.into())
}

/// A request for work on documents that have been read already: outside the client's session and
/// transaction, and with no read concern.
pub(super) fn detached(request: &Request, deadline: Option<Instant>) -> Result<Request> {
    let mut detached = request
        .derive(request.spec, request.body().without(&["lsid", "txnNumber", "readConcern"]).finish())?;
    detached.deadline = deadline;
    Ok(detached)
}

fn is_too_large(error: &Error) -> bool {
    // The last two are a result past the reply's size, and a `$facet` past its own limit.
    [Code::BSON_OBJECT_TOO_LARGE, Code::EXCEEDED_MEMORY_LIMIT, Code(17419), Code(4031700)]
        .contains(&error.code)
}
