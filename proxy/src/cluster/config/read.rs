//! Reads of `config`. Each becomes a pipeline, which a shard runs over documents made from the catalog.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use shardgate_protocol::{Array, Doc, Document, Error, Namespace, Result, doc};
use tokio::time::timeout;

use super::distribution;
use super::documents::{self, Chunks};
use crate::auth::{self, Resource};
use crate::cluster::{current, text};
use crate::cursor::{self, BoxStream, Paging};
use crate::gate::Ticket;
use crate::request::wrong_type;
use crate::{Request, aggregate};

/// `find`, `count`, `distinct`, `aggregate`, `listCollections` or `listIndexes` on the `config` database,
/// or `$shardedDataDistribution`.
pub(crate) async fn read(request: Arc<Request>) -> Result<Document> {
    match request.spec.name {
        "find" => find(&request).await,
        "count" => count(&request).await,
        "distinct" => distinct(&request).await,
        "listCollections" => list_collections(&request).await,
        "listIndexes" => list_indexes(&request).await,
        _ => pipeline(&request).await,
    }
}

async fn find(request: &Arc<Request>) -> Result<Document> {
    if let Some(option) =
        ["min", "max", "tailable", "returnKey", "showRecordId"].iter().find(|it| request.body().flag(it))
    {
        return Err(Error::unsupported(format_args!("the option '{option}' on the config database")));
    }
    let mut stages = Vec::from_iter(stage("$match", request.doc_option("filter")?));
    stages.extend(stage("$sort", request.doc_option("sort")?.filter(|sort| !sort.has("$natural"))));
    let reversed = request.body().get_path("sort.$natural").and_then(|way| way.as_i64()) == Some(-1);
    stages.extend(reversed.then(|| doc! { "$sort" => doc! { "_id" => -1 } }));
    stages.extend(window(request)?);
    stages.extend(stage("$project", request.doc_option("projection")?));
    let paging = Paging::from_find_options(request)?;
    let (ticket, stream) = query(request, stages).await?;
    cursor::reply(request, ticket.as_ref(), request.namespace()?, stream, paging).await
}

async fn count(request: &Arc<Request>) -> Result<Document> {
    let mut stages = Vec::from_iter(stage("$match", request.doc_option("query")?));
    stages.extend(window(request)?);
    let (_ticket, stream) = query(request, stages).await?;
    Ok(doc! { "n" => cursor::collect(stream).await?.len(), "ok" => 1.0 })
}

async fn distinct(request: &Arc<Request>) -> Result<Document> {
    let mut stages = Vec::from_iter(stage("$match", request.doc_option("query")?));
    stages.push(doc! { "$project" => doc! { "value" => format!("${}", text(request, "key")?) } });
    stages.push(doc! { "$match" => doc! { "value" => doc! { "$exists" => true, "$ne" => Array::new() } } });
    stages.push(doc! { "$unwind" => doc! { "path" => "$value", "preserveNullAndEmptyArrays" => true } });
    stages.push(doc! { "$group" => doc! { "_id" => "$value" } });
    stages.push(doc! { "$sort" => doc! { "_id" => 1 } });
    let (_ticket, stream) = query(request, stages).await?;
    let found = cursor::collect(stream).await?;
    Ok(doc! { "values" => Array::from_iter(found.iter().map(|group| group.get("_id"))), "ok" => 1.0 })
}

async fn pipeline(request: &Arc<Request>) -> Result<Document> {
    if request.body().flag("explain") {
        return Err(Error::unsupported("explain on the config database"));
    }
    let stages = request
        .body()
        .get_array("pipeline")
        .ok_or_else(|| wrong_type("aggregate", "pipeline", "an array"))?;
    let stages = Vec::from_iter(stages.docs().map(Doc::to_document));
    let (namespace, (ticket, stream)) = match stages.split_first() {
        Some((first, rest)) if first.has("$shardedDataDistribution") => {
            let rows = distribution::report(request).await?;
            (Namespace::new("admin", "$cmd.aggregate"), evaluate(request, rows, rest).await?)
        }
        _ => {
            let mut inlined = Vec::new();
            for stage in stages {
                inlined.push(inline(request, stage).await?);
            }
            (request.namespace()?, query(request, inlined).await?)
        }
    };
    cursor::reply(request, ticket.as_ref(), namespace, stream, Paging::from_cursor_option(request)?).await
}

/// Gives a `$lookup` or `$unionWith` the documents of the collection that it names.
async fn inline(request: &Arc<Request>, stage: Document) -> Result<Document> {
    let Some(join) = stage.doc().first().filter(|_| stage.iter().count() == 1) else { return Ok(stage) };
    let (field, options) = match (join.key(), join.value.as_doc()) {
        ("$lookup", Some(options)) => ("from", options.to_document()),
        ("$unionWith", options) => {
            ("coll", options.map_or_else(|| doc! { "coll" => join.value }, Doc::to_document))
        }
        _ => return Ok(stage),
    };
    let Some(name) = options.get_str(field) else { return Ok(stage) };
    let mut stages =
        Vec::from_iter(options.get_array("pipeline").unwrap_or_default().docs().map(Doc::to_document));
    let rows = rows(request, name, &mut stages).await?;
    stages.insert(0, doc! { "$documents" => doc! { "$literal" => rows } });
    Ok(doc! { join.key() => options.without(&[field, "pipeline"]).put("pipeline", stages).finish() })
}

async fn list_collections(request: &Arc<Request>) -> Result<Document> {
    let mut rows = Vec::new();
    let only_allowed = request.body().flag("authorizedCollections") && request.body().flag("nameOnly");
    if !only_allowed {
        auth::require_on(request, Resource::Database("config"), "listCollections").await?;
    }
    for name in documents::NAMES {
        if !only_allowed || auth::allows(request, Resource::Collection("config", name), "find").await? {
            let info = doc! { "readOnly" => false };
            rows.push(doc! { "name" => name, "type" => "collection", "options" => doc! {}, "info" => info, "idIndex" => id_index() });
        }
    }
    let (ticket, stream) =
        evaluate(request, rows, stage("$match", request.doc_option("filter")?).as_slice()).await?;
    let namespace = Namespace::new("config", "$cmd.listCollections");
    cursor::reply(request, ticket.as_ref(), namespace, stream, Paging::from_cursor_option(request)?).await
}

async fn list_indexes(request: &Arc<Request>) -> Result<Document> {
    let namespace = request.namespace()?;
    auth::require_on(request, Resource::Collection("config", namespace.collection()), "listIndexes").await?;
    Ok(cursor::whole_reply(request, &namespace, &[id_index()]))
}

/// Runs `stages` over the collection that the request names.
async fn query(request: &Arc<Request>, mut stages: Vec<Document>) -> Result<(Option<Ticket>, BoxStream)> {
    let rows = rows(request, request.namespace()?.collection(), &mut stages).await?;
    evaluate(request, rows, &stages).await
}

/// A collection's documents. Leading stages that have been applied already are taken from `stages`.
async fn rows(request: &Request, collection: &str, stages: &mut Vec<Document>) -> Result<Vec<Document>> {
    auth::require_on(request, Resource::Collection("config", collection), "find").await?;
    let (proxy, catalog) = (&request.proxy, current(&request.proxy).await);
    Ok(match collection {
        "chunks" if request.body().has("collation") => Chunks::default().documents(&catalog, usize::MAX),
        "chunks" => {
            let filter = take(stages, |stage| stage.get_doc("$match").is_some()).unwrap_or_default();
            let (chunks, rest) = Chunks::of(filter.get_doc("$match").unwrap_or_default());
            if chunks.uuid.is_some() || chunks.namespace.is_some() {
                take(stages, |stage| stage.get_doc("$sort").is_some_and(is_by_min));
            }
            stages.splice(..0, stage("$match", Some(rest.doc())));
            let limit = |stage: &Document| stage.get_i64("$limit").filter(|limit| *limit > 0);
            let at_most = take(stages, |stage| limit(stage).is_some()).as_ref().and_then(limit);
            chunks.documents(&catalog, at_most.map_or(usize::MAX, |limit| limit as usize))
        }
        "mongos" => {
            let heard =
                timeout(Duration::from_secs(1), proxy.membership.connected()).await.ok().and_then(Result::ok);
            let heard = heard.into_iter().flatten().map(|(id, _)| id).chain([proxy.membership.id()]);
            documents::proxies(&catalog, &Vec::from_iter(heard), SystemTime::now())
        }
        name => documents::of(&catalog, name),
    })
}

async fn evaluate(
    request: &Arc<Request>,
    rows: Vec<Document>,
    stages: &[Document],
) -> Result<(Option<Ticket>, BoxStream)> {
    if stages.is_empty() {
        return Ok((None, Box::new(rows)));
    }
    aggregate::evaluate(request, rows, stages).await.map(|(ticket, stream)| (Some(ticket), stream))
}

/// Removes the first stage, if it is of this kind.
fn take(stages: &mut Vec<Document>, is_wanted: impl Fn(&Document) -> bool) -> Option<Document> {
    stages
        .first()
        .is_some_and(|first| first.iter().count() == 1 && is_wanted(first))
        .then(|| stages.remove(0))
}

fn is_by_min(sort: Doc<'_>) -> bool {
    sort.iter().count() == 1 && sort.get_i64("min") == Some(1)
}

fn stage(name: &str, argument: Option<Doc<'_>>) -> Option<Document> {
    argument.filter(|argument| !argument.is_empty()).map(|argument| doc! { name => argument })
}

fn window(request: &Request) -> Result<Vec<Document>> {
    let stage = |name: &str| {
        Ok(request.count_option(&name[1..])?.filter(|count| *count > 0).map(|count| doc! { name => count }))
    };
    ["$skip", "$limit"].into_iter().map(stage).filter_map(Result::transpose).collect()
}

fn id_index() -> Document {
    doc! { "v" => 2, "key" => doc! { "_id" => 1 }, "name" => "_id_" }
}
