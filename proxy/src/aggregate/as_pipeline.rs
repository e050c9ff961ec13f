//! `find`, `count` and `distinct` as pipelines, which is how they run on a view.

use std::sync::Arc;

use shardgate_protocol::{Array, Code, Doc, Document, Error, MAX_DEPTH, Result, Value, doc};

use super::pipeline::{Pipeline, inherited_options};
use super::plan::is_path;
use super::query::Query;
use super::stage::parse_all;
use super::start::Admitted;
use crate::Request;
use crate::cursor::{self, Paging};
use crate::request::wrong_type;

const NOT_IN_PIPELINES: &[&str] =
    &["min", "max", "returnKey", "showRecordId", "tailable", "awaitData", "collectionUUID"];

/// Answers a `find`, `count` or `distinct` in that command's reply shape: on a view, or where the
/// shards' sort keys can't be compared. The caller holds no ticket.
pub(crate) async fn read_as_pipeline(request: Arc<Request>) -> Result<Document> {
    let admitted = Admitted::new(&request, pipeline(&request)?).await?;
    if let Some(shard) = &admitted.whole_on {
        return cursor::forward(&request, &admitted.ticket, shard, request.command.clone()).await;
    }
    refuse_options(&request)?;
    let started = admitted.start(&request).await?;
    if request.spec.name == "find" {
        let paging = Paging::from_find_options(&request)?;
        let stream = started.open(paging.first).await?;
        return cursor::reply(&request, Some(started.run.ticket()), request.namespace()?, stream, paging)
            .await;
    }
    let result = cursor::collect(started.open(None).await?).await?.pop();
    let nothing = || {
        if request.spec.name == "count" {
            doc! { "n" => 0 }
        } else {
            doc! { "values" => Array::new() }
        }
    };
    Ok(result.unwrap_or_else(nothing).with("ok", 1.0))
}

pub(super) fn pipeline(request: &Request) -> Result<Pipeline> {
    let (name, body, namespace) = (request.spec.name, request.body(), request.namespace()?);
    let given = |option| Ok::<_, Error>(request.doc_option(option)?.filter(|given| !given.is_empty()));
    let mut hint = body.get("hint").filter(|hint| hint.as_doc() != Some(Doc::EMPTY));
    let mut stages = Vec::new();
    stages.extend(
        given(if name == "find" { "filter" } else { "query" })?.map(|filter| doc! { "$match" => filter }),
    );
    match given("sort")?.filter(|_| name == "find") {
        Some(natural) if natural.has("$natural") => hint = Some(natural.as_value()),
        sort => stages.extend(sort.map(|sort| doc! { "$sort" => sort })),
    }
    // `count` takes a negative limit as a positive one.
    let limit = body
        .get_i64("limit")
        .filter(|limit| name == "count" && *limit < 0)
        .map(|limit| limit.unsigned_abs() as usize);
    let limit = limit.map_or_else(|| request.count_option("limit"), |limit| Ok(Some(limit)))?;
    stages
        .extend(request.count_option("skip")?.filter(|skip| *skip > 0).map(|skip| doc! { "$skip" => skip }));
    stages.extend(limit.filter(|limit| *limit > 0).map(|limit| doc! { "$limit" => limit }));
    match name {
        "find" => stages.extend(given("projection")?.map(|projection| {
            // On a collection, metadata alone is added to the whole document.
            let only_adds =
                projection.values().all(|value| value.as_doc().is_some_and(|value| value.has("$meta")));
            let is_view = request.proxy.gate.catalog().views.contains_key(&namespace);
            doc! { if only_adds && !is_view { "$set" } else { "$project" } => projection }
        })),
        "count" => stages.push(doc! { "$count" => "n" }),
        _ => {
            stages.extend(distinct(body.get_str("key").ok_or_else(|| wrong_type(name, "key", "a string"))?)?)
        }
    }
    Ok(Pipeline {
        query: Query { namespace: Some(namespace), stages: parse_all(&stages)? },
        output: None,
        options: inherited_options(request).put("hint", hint).finish(),
    })
}

pub(super) fn refuse_options(request: &Request) -> Result<()> {
    let body = request.body();
    let is_set = |value: Value<'_>| value.is_true() && value.as_doc() != Some(Doc::EMPTY);
    if let Some(name) = NOT_IN_PIPELINES.iter().find(|name| body.get(name).is_some_and(is_set)) {
        return Err(Error::new(
            Code::INVALID_PIPELINE_OPERATOR,
            format!("Option {name} not supported in aggregation."),
        ));
    }
    let is_position = |name: &str| name.parse::<usize>().is_ok();
    if body.get_str("key").is_some_and(|key| !is_path(key) || key.split('.').skip(1).any(is_position)) {
        return Err(Error::unsupported(
            "distinct on a view across shards by anything but a path of field names",
        ));
    }
    Ok(())
}

/// Stages that give `{values: [...]}`, sorted.
fn distinct(key: &str) -> Result<Vec<Document>> {
    if key.split('.').nth(MAX_DEPTH).is_some() {
        return Err(Error::new(Code::OVERFLOW, format!("a key may have at most {MAX_DEPTH} parts")));
    }
    let prefixes = key.match_indices('.').map(|(end, _)| &key[..end]);
    let unwind = |path: &str| doc! { "$unwind" => doc! { "path" => format!("${path}"), "preserveNullAndEmptyArrays" => true } };
    // A path doesn't go on through an array that is inside another.
    let only_documents = |path: &str| {
        let is_document =
            doc! { "$eq" => shardgate_protocol::array![doc! { "$type" => format!("${path}") }, "object"] };
        doc! { "$match" => doc! { "$expr" => is_document } }
    };
    let set = doc! { "_id" => Value::NULL, "values" => doc! { "$addToSet" => format!("${key}") } };
    let sorted = doc! { "values" => doc! { "$sortArray" => doc! { "input" => "$values", "sortBy" => 1 } } };
    let last = [unwind(key), doc! { "$group" => set }, doc! { "$replaceWith" => sorted }];
    Ok(prefixes.flat_map(|path| [unwind(path), only_documents(path)]).chain(last).collect())
}
