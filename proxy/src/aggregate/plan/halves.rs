//! Stages that reduce their input, cut into a half that each shard runs and a half that merges.
//!
//! Anything malformed is left whole, so that `mongod` reports it in its own words.

use shardgate_protocol::{Array, Builder, Doc, Document, Kind, array, doc};

use super::accumulator::Accumulators;
use super::fields::is_name;
use super::{Needs, Partials, Planner, Step, reorder, sort};
use crate::aggregate::query::refuse_repeats;
use crate::aggregate::rewrite::mentions;
use crate::aggregate::stage::{Stage, Window, documents, parse_pipeline};

pub(super) struct Halves {
    pub partial: Vec<Document>,
    pub merge: Vec<Step>,
    pub may_overflow: bool,
}

/// Splits the reducing stage that `stages` begins with, after any `$sort`, and returns the stages after it.
pub(super) fn of_reducer<'a>(planner: &Planner<'_>, stages: &'a [Stage]) -> Option<(Halves, &'a [Stage])> {
    let (sort, reducer, after) = sort_and_next(stages)?;
    if let Some(partial) = counting(reducer) {
        return Some((
            Halves { partial: vec![partial], merge: vec![Step::Total], may_overflow: false },
            after,
        ));
    }
    let parts = match reducer.spec("$facet") {
        Some(facets) if planner.needs(reducer).ok()? == Needs::Nothing => {
            of_facets(reducer, facets, sort, planner.partials)?
        }
        _ => of_group(reducer, sort, Accumulators::new(planner.partials, ""))?,
    };
    let check = (!parts.sums.is_empty()).then_some(Step::CheckTotals(parts.sums));
    let merge = check.into_iter().chain([Step::Whole { stages: parts.merge }]).collect();
    Some((Halves { partial: parts.partial, merge, may_overflow: parts.grows }, after))
}

#[derive(Default)]
struct Parts {
    partial: Vec<Document>,
    merge: Vec<Document>,
    sums: Vec<String>,
    grows: bool,
}

fn sort_and_next(stages: &[Stage]) -> Option<(Option<&Stage>, &Stage, &[Stage])> {
    match stages {
        [first, next, after @ ..] if sort::by_fields(first).is_some() => Some((Some(first), next, after)),
        [next, after @ ..] => Some((None, next, after)),
        [] => None,
    }
}

/// The stage itself, if it gives at most one document and that holds only counts.
fn counting(stage: &Stage) -> Option<Document> {
    let is_count = |spec: Doc<'_>| spec.get("$sum").is_some_and(|one| one.kind() == Kind::Int32);
    let counts = match stage.spec("$group") {
        Some(spec) => spec.iter().all(|field| match (field.key(), field.value.kind()) {
            ("_id", Kind::String) => !field.value.text().starts_with(b"$"),
            ("_id", kind) => !matches!(kind, Kind::Document | Kind::Array),
            _ => field.value.as_doc().is_some_and(is_count),
        }),
        None => stage.document.get_str("$count").is_some_and(|name| name != "_id"),
    };
    counts.then(|| stage.document.clone())
}

fn of_group(stage: &Stage, sort: Option<&Stage>, mut split: Accumulators) -> Option<Parts> {
    let argument = stage.argument();
    let spec = argument.as_doc().unwrap_or_default();
    let count = |name: &str| doc! { name => doc! { "$sum" => 1 } };
    // The grouping stage less its accumulators, the accumulators, and what follows.
    let (grouping, outputs, then) = match stage.name() {
        "$group" => (doc! { "_id" => spec.get("_id")? }, spec.without(&["_id"]).finish(), None),
        "$bucket" => {
            let outputs =
                spec.get("output").map_or(Some(count("count")), |o| o.as_doc().map(Doc::to_document))?;
            (spec.without(&["output"]).finish(), outputs, Some(doc! { "$sort" => doc! { "_id" => 1 } }))
        }
        "$sortByCount" => {
            let name = spec.first().map(|first| first.key()).or(argument.as_str());
            let id = name?.starts_with('$').then(|| doc! { "_id" => argument })?;
            (id, count("count"), Some(doc! { "$sort" => doc! { "count" => -1 } }))
        }
        "$count" => {
            let id = doc! { "_id" => shardgate_protocol::Value::NULL };
            (id, count(argument.as_str()?), Some(doc! { "$unset" => "_id" }))
        }
        _ => return None,
    };
    refuse_repeats(spec, "").and(refuse_repeats(outputs.doc(), "")).ok()?;

    split.merging.put("_id", "$_id");
    split.finishing.put("_id", "$_id");
    for output in outputs.iter() {
        let name = Some(output.key()).filter(|name| is_name(name) && *name != "_id")?;
        split.add(name, output.value.as_doc()?, sort.and_then(sort::by_fields))?;
    }
    let partials = split.partial.finish();
    let grouping = match stage.name() {
        "$bucket" => doc! { "$bucket" => grouping.with("output", partials) },
        _ => doc! { "$group" => grouping.without(&[]).extend(partials.iter()).finish() },
    };
    let sort = sort.filter(|_| split.is_ordered).map(|sort| sort.document.clone());
    let mut merge = spreading(&split.spread);
    merge.push(doc! { "$group" => split.merging.finish() });
    merge.push(doc! { "$replaceWith" => split.finishing.finish() });
    merge.extend(then);
    let partial = sort.into_iter().chain([grouping]).collect();
    Some(Parts { partial, merge, sums: split.sums, grows: split.grows })
}

/// Follows each partial row with a row for each item of these fields.
fn spreading(fields: &[String]) -> Vec<Document> {
    if fields.is_empty() {
        return Vec::new();
    }
    let mut rows = array![["$$ROOT"]];
    for field in fields {
        let row = doc! { "_id" => "$_id", format!("{field}Item") => "$$this" };
        rows.push(doc! { "$map" => doc! { "input" => format!("${field}"), "in" => row } });
    }
    let rows = doc! { "$replaceWith" => doc! { "rows" => doc! { "$concatArrays" => rows } } };
    vec![rows, doc! { "$unwind" => "$rows" }, doc! { "$replaceWith" => "$rows" }]
}

/// Each shard runs every facet's partial half over one reading of its documents, so that the facets
/// agree with each other, and sends the results as rows `{k: facet, v: document}`.
fn of_facets(stage: &Stage, facets: Doc<'_>, sort: Option<&Stage>, partials: Partials) -> Option<Parts> {
    let (mut partial, mut merge, mut sums) = (Builder::new(), Builder::new(), Vec::new());
    for (index, facet) in facets.iter().enumerate() {
        let own = parse_pipeline(&stage.document, facet.value).ok().filter(|stages| !stages.is_empty())?;
        let tag = format!("f{index}");
        let parts = of_facet(
            &reorder(sort.cloned().into_iter().chain(own).collect()),
            Accumulators::new(partials, &tag),
        )?;
        sums.extend(parts.sums.iter().map(|field| format!("v.{field}")));
        let pick = [doc! { "$match" => doc! { "k" => tag } }, doc! { "$replaceWith" => "$v" }];
        partial.put(&tag, parts.partial);
        merge.put(facet.name, pick.into_iter().chain(parts.merge).collect::<Array>());
    }
    let partial = vec![
        doc! { "$facet" => partial.finish() },
        doc! { "$replaceWith" => doc! { "row" => doc! { "$objectToArray" => "$$ROOT" } } },
        doc! { "$unwind" => "$row" },
        doc! { "$replaceWith" => "$row" },
        doc! { "$unwind" => "$v" },
    ];
    Some(Parts { partial, merge: vec![doc! { "$facet" => merge.finish() }], sums, grows: true })
}

fn of_facet(stages: &[Stage], split: Accumulators) -> Option<Parts> {
    if stages.iter().any(|stage| mentions(&stage.document, &["$meta"])) {
        return None;
    }
    let (prefix, rest) =
        stages.split_at(stages.iter().take_while(|stage| stage.role.is_per_document()).count());
    let (sort, next, after) = sort_and_next(rest)?;
    let mut parts = match Window::leading(&rest[usize::from(sort.is_some())..]).0.reach() {
        Some(reach) => {
            let partial =
                sort.map(|sort| sort.document.clone()).into_iter().chain([doc! { "$limit" => reach }]);
            Parts { partial: partial.collect(), merge: documents(rest), ..Parts::default() }
        }
        None => {
            let mut parts = of_group(next, sort, split)?;
            parts.merge.extend(documents(after));
            parts
        }
    };
    parts.partial.splice(..0, documents(prefix));
    Some(parts)
}
