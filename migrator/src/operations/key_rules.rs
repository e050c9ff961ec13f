//! What a shard key demands of a collection's indexes.

use shardgate_protocol::{Code, Doc, Document, Error, KeyField, KeyPattern, Result, doc};

use super::copies::{Copy, apply_once};
use crate::context::Context;
use crate::listing::shows_multikey;
use crate::mover::KeyIndex;

/// The index through which ranges of `key` would be scanned.
pub(super) fn key_index(key: &KeyPattern, copy: &Copy, indexes: &[Document]) -> Option<KeyIndex> {
    KeyIndex::choose(indexes, key, &copy.namespace, copy.shard.as_str()).ok()
}

/// Checks that `copy` can be placed by `key`. Builds the key's index where that is free or implied:
/// on an empty copy, or beside an index in the declared directions.
pub(super) async fn prepare(cx: &Context, copy: &Copy, key: &KeyPattern, unique: bool) -> Result<()> {
    let mut indexes = copy.indexes(cx).await?;
    for index in indexes.iter().filter(|index| !key.can_enforce(index.doc())) {
        crate::index::parse_global(index.doc())
            .map_err(|error| Error { code: Code::INVALID_OPTIONS, ..error })?;
    }
    let by_id = matches!(key.fields(), [field] if field.path == "_id" && !field.hashed);
    if by_id && copy.collation().is_some() {
        return Err(invalid(format!(
            "{} has a default collation, so its _id index is not in key order; use {{_id: \"hashed\"}}",
            copy.namespace
        )));
    }
    let lacks_unique = unique && !by_id && !indexes.iter().any(|index| makes_unique(key, index.doc()));
    if lacks_unique || key_index(key, copy, &indexes).is_none() {
        let declared = |index: &Document| {
            index.get_doc("key").is_some_and(|it| is_same_pattern(it, key.declared().doc()))
        };
        let implied = !lacks_unique && *key.declared() != key.ascending() && indexes.iter().any(declared);
        if !implied && !copy.is_empty(cx).await? {
            return Err(invalid(format!(
                "Please create an index that starts with the proposed shard key before sharding the collection: \
                 {}{}, with the simple collation, and not sparse, partial or hidden",
                key.ascending(),
                if unique { ", unique" } else { "" }
            )));
        }
        let create =
            copy.command("createIndexes").put("indexes", [index_for(key, unique, &indexes)]).finish();
        apply_once(cx, &copy.shard, &create).await?;
        indexes = copy.indexes(cx).await?;
    }
    let index = key_index(key, copy, &indexes)
        .ok_or_else(|| invalid(format!("no index supports shard key {key}")))?;
    if is_multikey(cx, copy, &index).await? {
        return Err(invalid(format!(
            "index {} of {} is multikey, so it can't support shard key {key}: no field of a shard key may be an array",
            index.name, copy.namespace
        )));
    }
    Ok(())
}

/// Whether two index patterns are equal, whatever their numbers' types.
pub(super) fn is_same_pattern(a: Doc<'_>, b: Doc<'_>) -> bool {
    fn parts(pattern: Doc<'_>) -> impl Iterator<Item = (&str, Option<f64>, Option<&str>)> {
        pattern.iter().map(|field| (field.key(), field.value.as_f64(), field.value.as_str()))
    }
    parts(a).eq(parts(b))
}

pub(super) fn makes_unique(key: &KeyPattern, index: Doc<'_>) -> bool {
    let fields = index.get_doc("key").unwrap_or_default().iter().map(|field| field.key());
    index.flag("unique")
        && !index.flag("sparse")
        && !index.has("partialFilterExpression")
        && fields.eq(key.fields().iter().map(|field| &*field.path))
}

/// Has the name that a driver would give it, unless an unsuitable index has taken that.
fn index_for(key: &KeyPattern, unique: bool, existing: &[Document]) -> Document {
    let part = |field: &KeyField| format!("{}_{}", field.path, if field.hashed { "hashed" } else { "1" });
    let mut name = Vec::from_iter(key.fields().iter().map(part)).join("_");
    while existing.iter().any(|index| index.get_str("name") == Some(&name)) {
        name += "_shardKey";
    }
    doc! {
        "key" => key.ascending(),
        "name" => name,
        "unique" => unique.then_some(true),
        "collation" => doc! { "locale" => "simple" },
    }
}

async fn is_multikey(cx: &Context, copy: &Copy, index: &KeyIndex) -> Result<bool> {
    if index.pattern.iter().map(|field| field.key()).eq(["_id"]) {
        return Ok(false);
    }
    let find = doc! { "find" => copy.namespace.collection(), "hint" => index.name, "collation" => doc! { "locale" => "simple" } };
    let explain = doc! { "explain" => find, "verbosity" => "queryPlanner", "$db" => copy.namespace.db() };
    Ok(cx.shard(&copy.shard)?.run(explain).await?.get_doc("queryPlanner").is_some_and(shows_multikey))
}

fn invalid(message: String) -> Error {
    Error::new(Code::INVALID_OPTIONS, message)
}
