//! Splitting, merging and moving chunks by hand.

use std::sync::Arc;
use std::time::SystemTime;

use shardgate_config_store::catalog::{Catalog, Change, Chunk, Collection, CollectionChange};
use shardgate_protocol::{Builder, Code, Doc, Document, Error, Key, KeyPattern, KeyRange, Result, doc, hash};

use super::store::{latest, propose, submit};
use super::{subject, text};
use crate::Request;
use crate::request::wrong_type;

/// At `middle`, which may be an array of keys, or at the median of the chunk that `find` or `bounds` names.
pub(super) async fn split(request: &Request) -> Result<Document> {
    let (_, collection) = sharded(request).await?;
    let Some(middle) = request.body().get("middle") else {
        return submit(request, order("split", &collection, &chunk(request, &collection)?.range).finish())
            .await;
    };
    if request.body().has("find") || request.body().has("bounds") {
        return Err(Error::bad_value("give only one of middle, find and bounds"));
    }
    let mut at = Vec::new();
    for value in middle.as_array().map_or(vec![middle], |several| several.values().collect()) {
        let key = collection
            .key
            .bound(value.as_doc().ok_or_else(|| wrong_type("split", "middle", "an object"))?)?;
        if key.is_max() || collection.chunks.find(key.order()).range.min == key {
            return Err(Error::bad_value(format!(
                "new split key {key:?} is a boundary key of an existing chunk"
            )));
        }
        at.push(key);
    }
    let details = doc! { "at" => at.first(), "of" => at.len() + 1 };
    let split = CollectionChange::Split { namespace: collection.namespace.clone(), at };
    propose(request, vec![split.into(), log("split", &collection, details)]).await
}

pub(super) async fn merge(request: &Request) -> Result<Document> {
    let (_, collection) = sharded(request).await?;
    let range =
        bounds(request, &collection.key)?.ok_or_else(|| Error::bad_value("no bounds were specified"))?;
    let details = doc! { "min" => range.min, "max" => range.max };
    let merge = CollectionChange::Merge { namespace: collection.namespace.clone(), range };
    propose(request, vec![merge.into(), log("merge", &collection, details)]).await
}

/// Merges each run of one shard's chunks, but not across a zone's bound or a jumbo chunk.
pub(super) async fn merge_all(request: &Request) -> Result<Document> {
    let (catalog, collection) = sharded(request).await?;
    let shard = &catalog.shard_called(text(request, "shard")?)?.name;
    let mut changes = Vec::new();
    for (segment, _) in catalog.segments(&collection) {
        let chunks =
            Vec::from_iter(collection.chunks.overlapping(&segment).filter(|it| segment.covers(&it.range)));
        for run in chunks.chunk_by(|a, b| a.owner == *shard && b.owner == *shard && !a.jumbo && !b.jumbo) {
            if let [first, .., last] = run {
                let range = KeyRange { min: first.range.min.clone(), max: last.range.max.clone() };
                changes
                    .push(CollectionChange::Merge { namespace: collection.namespace.clone(), range }.into());
            }
        }
    }
    changes.push(log("merge", &collection, doc! { "shard" => shard, "ranges" => changes.len() }));
    propose(request, changes).await
}

pub(super) async fn clear_jumbo(request: &Request) -> Result<Document> {
    let (_, collection) = sharded(request).await?;
    let range = chunk(request, &collection)?.range.clone();
    propose(
        request,
        CollectionChange::SetJumbo { namespace: collection.namespace.clone(), range, jumbo: false },
    )
    .await
}

pub(super) async fn move_chunk(request: &Request) -> Result<Document> {
    let (catalog, collection) = sharded(request).await?;
    let to = &catalog.recipient(text(request, "to")?)?.name;
    relocate(request, order("moveRange", &collection, &chunk(request, &collection)?.range).put("toShard", to))
        .await
}

/// A bound that is left out is that of the chunk which has the other.
pub(super) async fn move_range(request: &Request) -> Result<Document> {
    let (catalog, collection) = sharded(request).await?;
    let to = &catalog.recipient(text(request, "toShard")?)?.name;
    let bound = |name| request.doc_option(name)?.map(|values| collection.key.bound(values)).transpose();
    let range = match (bound("min")?, bound("max")?) {
        (Some(min), Some(max)) => KeyRange { min, max },
        (Some(min), None) => KeyRange { max: collection.chunks.find(min.order()).range.max.clone(), min },
        (None, Some(max)) => {
            let below = collection.chunks.iter().take_while(|chunk| chunk.range.min < max).last();
            KeyRange { min: below.map_or(&max, |chunk| &chunk.range.min).clone(), max }
        }
        (None, None) => {
            return Err(Error::new(Code::INVALID_OPTIONS, "moveRange needs a min, a max or both"));
        }
    };
    relocate(request, order("moveRange", &collection, &ordered(range)?).put("toShard", to)).await
}

async fn relocate(request: &Request, order: &mut Builder) -> Result<Document> {
    let body = request.body();
    order.put("waitForDelete", body.flag("waitForDelete") || body.flag("_waitForDelete"));
    submit(request, order.put("force", body.flag("force")).finish()).await
}

/// Bounds are fixed here, since a move that is resumed may find its chunk cut in two.
fn order(name: &str, collection: &Collection, range: &KeyRange) -> Builder {
    let mut order = Builder::new();
    order
        .put(name, &collection.namespace)
        .put("id", collection.id)
        .put("min", &range.min)
        .put("max", &range.max);
    order
}

async fn sharded(request: &Request) -> Result<(Arc<Catalog>, Arc<Collection>)> {
    let (namespace, catalog) = (subject(request)?, latest(&request.proxy).await?);
    let collection = catalog.sharded(&namespace)?.clone();
    Ok((catalog, collection))
}

/// The chunk that `find` or `bounds` names.
fn chunk<'a>(request: &Request, collection: &'a Collection) -> Result<&'a Chunk> {
    match (request.doc_option("find")?, bounds(request, &collection.key)?) {
        (Some(filter), None) => Ok(collection.chunks.find(key_in(&collection.key, filter)?.order())),
        (None, Some(range)) => Some(collection.chunks.find(range.min.order()))
            .filter(|chunk| chunk.range == range)
            .ok_or_else(|| {
                Error::bad_value(format!("no chunk found with the bounds [{:?}, {:?})", range.min, range.max))
            }),
        _ => Err(Error::bad_value("need to specify either a 'find' query or both 'bounds'")),
    }
}

fn bounds(request: &Request, key: &KeyPattern) -> Result<Option<KeyRange>> {
    let Some(given) = request.body().get("bounds") else { return Ok(None) };
    match Vec::from_iter(given.as_array().unwrap_or_default().values().map(|bound| bound.as_doc()))[..] {
        [Some(min), Some(max)] => ordered(KeyRange { min: key.bound(min)?, max: key.bound(max)? }).map(Some),
        _ => Err(wrong_type(request.spec.name, "bounds", "an array of two objects")),
    }
}

fn ordered(range: KeyRange) -> Result<KeyRange> {
    if range.min < range.max { Ok(range) } else { Err(Error::bad_value("min must be less than max")) }
}

/// The key that a filter gives by equalities, with dotted or nested names.
fn key_in(pattern: &KeyPattern, filter: Doc<'_>) -> Result<Key> {
    let mut values = Builder::new();
    for field in pattern.fields() {
        let given = filter.get(&field.path).or_else(|| filter.get_path(&field.path));
        let value =
            match given.and_then(|value| value.as_doc()?.first()).filter(|it| it.name.starts_with(b"$")) {
                Some(operator) => (operator.key() == "$eq").then_some(operator.value),
                None => given,
            };
        let lacking =
            || Error::new(Code::SHARD_KEY_NOT_FOUND, format!("no shard key {pattern} found in the query"));
        match value.ok_or_else(lacking)? {
            value if field.hashed => values.put(&field.path, hash::hash(value)),
            value => values.put(&field.path, value),
        };
    }
    pattern.bound(values.finish().doc())
}

fn log(what: &str, collection: &Collection, details: Document) -> Change {
    Change::log(what, collection.namespace.as_str(), details, SystemTime::now())
}
