//! Moves filters and limits towards the start of a pipeline, as `mongod` would, so that they reach the shards.

use shardgate_protocol::{Builder, Doc, doc};

use super::fields::{keeps, reads_only};
use crate::aggregate::rewrite::mentions;
use crate::aggregate::stage::{Role, Stage};

pub(in crate::aggregate) fn reorder(stages: Vec<Stage>) -> Vec<Stage> {
    let mut out: Vec<Stage> = Vec::with_capacity(stages.len());
    for stage in stages {
        if stage.window().is_some() {
            let one_to_one = |earlier: &&Stage| matches!(earlier.role, Role::Reshapes | Role::Joins);
            out.insert(out.len() - out.iter().rev().take_while(one_to_one).count(), stage);
        } else if stage.spec("$match").is_some() && !mentions(&stage.document, &["$text"]) {
            add_filter(&mut out, stage);
        } else {
            out.push(stage);
        }
    }
    out
}

/// Appends a `$match`, with each condition as early as the fields that it reads allow.
fn add_filter(stages: &mut Vec<Stage>, filter: Stage) {
    let mut end = stages.len();
    let mut moving = filter.options().to_document();
    while !moving.is_empty() {
        // Passing other filters gains nothing unless it goes on past what precedes them.
        let Some(at) = stages[..end].iter().rposition(|stage| stage.name() != "$match") else { break };
        let earlier = &stages[at];
        let (mut passes, mut stays) = (Builder::new(), Builder::new());
        for condition in moving.iter() {
            let is_free = earlier.name() == "$sort"
                || (earlier.role.is_per_document() && reads_only(condition, &|field| keeps(earlier, field)));
            if is_free { &mut passes } else { &mut stays }.copy(condition);
        }
        let (passes, stays) = (passes.finish(), stays.finish());
        if let Some(union) = filtered_union(earlier, moving.doc()) {
            stages[at] = union;
        } else if passes.is_empty() {
            break;
        } else {
            stages.splice(end..end, (!stays.is_empty()).then(|| Stage::matching(stays.doc())));
            moving = passes;
        }
        end = at;
    }
    stages.insert(end, Stage::matching(moving.doc()));
}

/// A `$unionWith` whose own pipeline ends in `filter`.
fn filtered_union(stage: &Stage, filter: Doc<'_>) -> Option<Stage> {
    if stage.name() != "$unionWith" {
        return None;
    }
    let named = doc! { "coll" => stage.argument() };
    let spec = stage.argument().as_doc().unwrap_or(named.doc());
    let filter = Stage::matching(filter).document;
    let pipeline = spec.get("pipeline").map_or(Some(Doc::EMPTY), |pipeline| pipeline.as_array())?;
    let pipeline: Vec<_> = pipeline.values().chain([filter.doc().as_value()]).collect();
    Some(stage.with_argument(spec.with("pipeline", pipeline).doc()))
}
