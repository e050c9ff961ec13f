//! Splits a pipeline into what the shards run and the steps that merge their results.
//!
//! Planning is a pure function of one catalog snapshot. The proxy evaluates no expression: a step
//! either moves documents about, or hands them to a `mongod` together with some stages.

mod accumulator;
mod fields;
mod halves;
mod join;
mod metadata;
mod print;
mod reorder;
mod scatter;
mod sort;
mod steps;

use std::sync::Arc;

use shardgate_config_store::catalog::{Catalog, ShardName};
use shardgate_protocol::{Doc, Document, Error, Namespace, Result, doc};

pub(super) use fields::is_path;
pub(super) use join::{Graph, Join, Lookup, Method, Unwind};
pub(super) use reorder::reorder;

use super::query::{Query, Reads};
use super::rewrite;
use super::stage::{Role, Stage, Window, documents};
use crate::target::{self, Route, Target};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Plan {
    /// Absent if the first stage makes its own documents.
    pub namespace: Option<Namespace>,
    pub shards_part: Vec<Document>,
    /// That part as each shard runs it.
    pub reads: Vec<(ShardName, Vec<Document>)>,
    /// If the shards' streams are merged by their sort keys, which parts of those descend.
    pub order: Option<Vec<bool>>,
    pub steps: Vec<Step>,
    /// A shard's partial result may be too large to send, though the final one may not be.
    pub may_overflow: bool,
}

/// How much of a reducing stage the shards do. Each way is slower than the one before, and always
/// gives the exact answer or an error that calls for the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Partials {
    /// Each shard's plain totals, which are exact unless one is a double.
    Plain,
    /// Totals with more digits than a double has, since `mongod` adds with more too.
    Precise,
    /// The shards send the documents themselves.
    None,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Step {
    Window(Window),
    /// Adds up the shards' counts. Every field but `_id` is one.
    Total,
    /// Fails unless the plain totals at these paths can be added up exactly.
    CheckTotals(Vec<String>),
    /// Runs per-document stages on a `mongod`, a batch at a time. With a `host`, they join collections there.
    Each {
        stages: Vec<Document>,
        host: Option<ShardName>,
    },
    /// Runs stages that name no collection on a `mongod`, over the whole input at once.
    Whole {
        stages: Vec<Document>,
    },
    Join(Arc<Join>),
    Union(Query),
    /// A `$facet` that reads other collections.
    Facet(Vec<(String, Vec<Step>)>),
}

/// What a plan depends on beside its query.
#[derive(Clone, Copy)]
pub(super) struct Planner<'a> {
    pub catalog: &'a Catalog,
    pub db: &'a str,
    /// The one that the whole pipeline runs under, spelled out even if it is the simple one.
    pub collation: Doc<'a>,
    /// Whether every shard makes the same sort key of a string under that collation.
    pub keys_agree: bool,
    pub partials: Partials,
}

impl Planner<'_> {
    /// The shards that `query` starts on. If it makes its own documents, that is `anywhere` unless
    /// another shard has all that it goes on to read.
    pub fn route(&self, query: &Query, filter: Doc<'_>, anywhere: &ShardName) -> Result<Route> {
        if let Some(namespace) = &query.namespace {
            return Ok(target::route(self.catalog, namespace, filter, Some(self.collation))?.0);
        }
        let reads = Reads::of_stages(self.catalog, self.db, &query.stages)?;
        let shard = reads.home(self.catalog).unwrap_or(anywhere).clone();
        Ok(Route { targets: vec![Target { shard, hidden: None }], collection: None })
    }

    /// `query` must be [reordered](reorder), on a collection rather than a view, and must not write.
    pub fn plan(&self, query: &Query, route: &Route) -> Result<Plan> {
        let Query { namespace, stages } = query;
        if let Some(local) = stages.iter().find(|stage| stage.role == Role::Local) {
            return Err(Error::unsupported(format!("{} in a pipeline that spans shards", local.name())));
        }
        let split = match &route.targets[..] {
            [only] => self.split_at_one(&only.shard, stages)?,
            _ => scatter::split(self, route.collection.as_ref().map(|collection| &collection.key), stages)?,
        };
        let leading = split.shard.first().and_then(|first| first.get_doc("$match"));
        let mut dealt =
            leading.and_then(|filter| route.deal(filter, Some(self.collation))).into_iter().flatten();
        let read = |to: &Target| {
            let mut stages = split.shard.clone();
            if let Some(filter) = dealt.next() {
                stages[0] = doc! { "$match" => filter };
            }
            (to.shard.clone(), on_shard(stages, to))
        };
        Ok(Plan {
            namespace: namespace.clone(),
            reads: route.targets.iter().map(read).collect(),
            shards_part: split.shard,
            order: split.order,
            steps: split.steps,
            may_overflow: split.may_overflow,
        })
    }

    /// One shard runs everything up to the first stage that reads from another.
    fn split_at_one(&self, shard: &ShardName, stages: &[Stage]) -> Result<scatter::Split> {
        let mut local = 0;
        while let Some(stage) = stages.get(local) {
            match self.needs(stage)? {
                Needs::Nothing => local += 1,
                Needs::Shard(home) if home == *shard => local += 1,
                Needs::Shard(_) | Needs::Several => break,
            }
        }
        let mut pushed = documents(&stages[..local]);
        let rest = metadata::carry(&mut pushed, &stages[local..])?;
        Ok(scatter::Split { shard: pushed, order: None, steps: self.steps(&rest)?, may_overflow: false })
    }

    /// Where the collections that a stage names are.
    fn needs(&self, stage: &Stage) -> Result<Needs> {
        let reads = Reads::of_stages(self.catalog, self.db, std::slice::from_ref(stage))?;
        if reads.namespaces.is_empty() {
            return Ok(Needs::Nothing);
        }
        // A view is expanded here even when its shard could do it, since its stages may use variables.
        let home = reads.home(self.catalog).filter(|_| !reads.has_views);
        Ok(home.cloned().map_or(Needs::Several, Needs::Shard))
    }

    fn is_collated(&self) -> bool {
        self.collation.get_str("locale") != Some("simple")
    }
}

#[derive(Debug, PartialEq)]
enum Needs {
    Nothing,
    Shard(ShardName),
    Several,
}

/// The filter that every document read must pass, with the `{$literal}` values of `variables` put in.
pub(super) fn routing_filter(stages: &[Stage], variables: Doc<'_>) -> Document {
    let near = stages.first().and_then(|first| first.spec("$geoNear")?.get_doc("query"));
    let filters: Vec<Doc<'_>> =
        near.into_iter().chain(stages.iter().map_while(|s| s.spec("$match"))).collect();
    let filter = match filters[..] {
        [] => return Document::default(),
        [only] => only.to_document(),
        _ => doc! { "$and" => filters },
    };
    if variables.is_empty() {
        return filter;
    }
    let filled = rewrite::expressions(doc! { "$match" => filter }.doc(), &|value| {
        let (name, "") = rewrite::variable(value)? else { return None };
        rewrite::replacement(variables.get_doc(&name[2..]).filter(|value| value.has("$literal"))?)
    });
    filled.share(filled.get_doc("$match").unwrap_or_default())
}

/// `stages` as one shard must run them: without the documents that it doesn't own.
fn on_shard(mut stages: Vec<Document>, target: &Target) -> Vec<Document> {
    let first = stages.first().and_then(|first| Stage::parse(first.clone()).ok());
    if first.as_ref().is_some_and(|first| first.role == Role::Describes) {
        stages.insert(1, doc! { "$set" => doc! { "shard" => rewrite::literal(&target.shard) } });
        return stages;
    }
    let Some(hidden) = &target.hidden else {
        // The proxy gives a sample of a whole collection its keys.
        if stages.len() > 1 && stages[0].has("$sample") && stages[1] == sort::metadata_key("randVal") {
            stages.remove(1);
        }
        return stages;
    };
    // `$text` and `$geoNear` must stay first.
    if let Some(filter) = first.as_ref().and_then(|first| first.spec("$match")) {
        stages[0] = doc! { "$match" => target.filter(filter) };
    } else if let Some(near) = first.as_ref().and_then(|first| first.spec("$geoNear")) {
        if near.get("query").is_none_or(|query| query.as_doc().is_some()) {
            let query = target.filter(near.get_doc("query").unwrap_or_default());
            stages[0] = doc! { "$geoNear" => near.with("query", query) };
        }
    } else {
        stages.insert(0, doc! { "$match" => hidden });
    }
    stages
}
