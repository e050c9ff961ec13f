//! Finding the documents that a statement would write, by reading as its user.

use futures::future::try_join_all;
use shardgate_config_store::catalog::Collection;
use shardgate_protocol::index::root;
use shardgate_protocol::{Array, Builder, Doc, Document, Kind, Result, Value, doc};

use super::statement::{Statement, same_id};
use super::{Write, effect};
use crate::cursor::{self, SORT_KEY};
use crate::gate::Ticket;
use crate::target::Target;

/// The first document that the statement matches on any of `targets`: `whole`, or else its `_id`.
pub(super) async fn first<'t>(
    write: Write<'_>,
    ticket: &Ticket,
    targets: &'t [Target],
    statement: &Statement<'_>,
    whole: bool,
) -> Result<Option<(&'t Target, Document)>> {
    let sort = statement.sort();
    let rank = match sort {
        _ if targets.len() == 1 => None,
        Some(_) => Some("sortKey"),
        None => is_by_distance(statement).then_some("geoNearDistance"),
    };
    let projection =
        doc! { "_id" => (!whole).then_some(1), SORT_KEY => rank.map(|rank| doc! { "$meta" => rank }) };
    let ask = |target: &Target| {
        let mut find = find(write, target, statement);
        find.put("sort", statement.fields.get_doc("sort")).put("projection", &projection);
        find.put("limit", 1).put("singleBatch", true).finish()
    };
    let asking: Vec<_> =
        targets.iter().map(|target| write.request.run(ticket, &target.shard, ask(target))).collect();
    let replies = try_join_all(asking).await?;
    let descending = sort.map_or(vec![false], cursor::descending);
    let found =
        targets.iter().zip(&replies).filter_map(|(target, reply)| Some((target, cursor::first(reply)?)));
    let best = found.min_by_key(|(_, document)| position(*document, &descending));
    Ok(best.map(|(target, document)| (target, document.without(&[SORT_KEY]).finish())))
}

/// Whether it matters which of the documents that match is written.
pub(super) fn is_choosy(statement: &Statement<'_>) -> bool {
    statement.sort().is_some() || is_by_distance(statement)
}

fn is_by_distance(statement: &Statement<'_>) -> bool {
    fn is_near(filter: Doc<'_>) -> bool {
        filter.iter().any(|field| match field.key() {
            "$near" | "$nearSphere" | "$geoNear" => true,
            _ => field.value.children().is_some_and(is_near),
        })
    }
    is_near(statement.filter)
}

/// For each document that the statement matches, a filter for it alone.
pub(super) async fn all(
    write: Write<'_>,
    ticket: &Ticket,
    collection: &Collection,
    targets: &[Target],
    statement: &Statement<'_>,
) -> Result<Vec<Document>> {
    let fields = collection.key.fields().iter().filter(|field| !effect::overlap("_id", &field.path));
    let projection =
        doc! { "key" => fields.clone().map(|field| format!("${}", field.path)).collect::<Array>() };
    let mut filters = Vec::new();
    for target in targets {
        for found in read(write, ticket, target, find(write, target, statement), &projection).await? {
            let mut filter = same_id(found.doc()).without(&[]);
            for (field, value) in fields.clone().zip(found.get_array("key").unwrap_or_default().values()) {
                filter.put(&field.path, (value.kind() != Kind::Undefined).then(|| doc! { "$eq" => value }));
            }
            filters.push(filter.finish());
        }
    }
    Ok(filters)
}

/// The `_id` and the shard key's fields of each document that the statement matches.
pub(super) async fn keys(
    write: Write<'_>,
    ticket: &Ticket,
    collection: &Collection,
    targets: &[Target],
    statement: &Statement<'_>,
) -> Result<Vec<Document>> {
    let (mut found, projection) = (Vec::new(), key_fields(collection));
    for target in targets {
        found.extend(read(write, ticket, target, find(write, target, statement), &projection).await?);
    }
    Ok(found)
}

/// The same, of the documents on one shard that have these `_id`s.
pub(super) async fn ids(
    write: Write<'_>,
    ticket: &Ticket,
    collection: &Collection,
    target: &Target,
    ids: &[Value<'_>],
) -> Result<Vec<Document>> {
    let mut find = find_matching(write, target, doc! { "_id" => doc! { "$in" => ids } }.doc());
    find.put("batchSize", ids.len() + 1);
    read(write, ticket, target, find, &key_fields(collection)).await
}

fn key_fields(collection: &Collection) -> Document {
    let roots = collection.key.fields().iter().map(|field| root(&field.path));
    roots.fold(Document::default(), |projection, root| projection.with(root, 1))
}

async fn read(
    write: Write<'_>,
    ticket: &Ticket,
    target: &Target,
    mut find: Builder,
    projection: &Document,
) -> Result<Vec<Document>> {
    let find = find.put("projection", projection).finish();
    cursor::collect(cursor::open(write.request, ticket, &target.shard, find).await?).await
}

fn find(write: Write<'_>, target: &Target, statement: &Statement<'_>) -> Builder {
    let mut find = find_matching(write, target, statement.filter);
    find.put("collation", statement.collation).put("hint", statement.fields.get("hint"));
    find.put("let", write.batch.variables());
    find
}

fn find_matching(write: Write<'_>, target: &Target, filter: Doc<'_>) -> Builder {
    let namespace = &write.batch.namespace;
    let mut find = Builder::new();
    find.put("find", namespace.collection()).put("filter", target.filter(filter)).put("$db", namespace.db());
    // The cluster's default might be `majority`, which could miss what a write has to see.
    find.put("readConcern", doc! { "level" => "local" });
    find
}

/// Bytes that are least for the document which comes first.
fn position(document: Doc<'_>, descending: &[bool]) -> Vec<u8> {
    let mut key = Vec::new();
    if let Some(rank) = document.get(SORT_KEY) {
        cursor::encode_sort_key(rank, descending, &mut key);
    }
    key
}
