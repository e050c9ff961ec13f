//! Gives a shard a collection's options and indexes, before it is given documents.

use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Builder, Code, Doc, Document, Error, Namespace, Result, doc};

use super::copies::{Copy, apply_once, except, is_collated};
use crate::context::Context;
use crate::listing::is_built_in;

/// Makes the copy on `to` like the one on `from`. Several calls may run at once.
pub(crate) async fn mirror_collection(
    cx: &Context,
    namespace: &Namespace,
    from: &ShardName,
    to: &ShardName,
) -> Result<()> {
    let source = Copy::require(cx, from, namespace).await?;
    let in_use = || cx.catalog().collections.get(namespace).is_some_and(|collection| collection.involves(to));
    let mut found = Copy::find(cx, to, namespace).await?;
    let mut left_over = false;
    if let Some(copy) = found.as_ref().filter(|_| !in_use()) {
        // Another move may have begun to fill it since the first look.
        left_over = !copy.is_view() && copy.is_empty(cx).await?;
        if !left_over && !in_use() {
            let message = format!(
                "shard {to} has a collection {namespace} of its own, written past Shardgate; \
                 run `shardgate check --repair`, or take it away"
            );
            return Err(Error::new(Code::NAMESPACE_EXISTS, message));
        }
    }
    if let Some(copy) = found.take_if(|copy| left_over && fixed(copy.options()) != fixed(source.options())) {
        copy.drop_if_empty(cx).await?;
    }
    match found {
        None => {
            except(apply_once(cx, to, &creation(&source)).await, &[Code::NAMESPACE_EXISTS])?;
        }
        Some(copy) if left_over && changeable(copy.options()) != changeable(source.options()) => {
            let modify = copy.command("collMod").extend(changeable(source.options()).iter()).finish();
            apply_once(cx, to, &modify).await?;
        }
        Some(_) => {}
    }
    mirror_indexes(cx, &source, &Copy::require(cx, to, namespace).await?, left_over).await
}

/// The `create` command for a collection or view like `source`.
pub(super) fn creation(source: &Copy) -> Document {
    let (namespace, options) = (&source.namespace, source.options());
    let mut create = Builder::new();
    create.put("create", namespace.collection()).put("collation", collation(options));
    create.extend(options.iter().filter(|option| option.key() != "collation"));
    create.put("$db", namespace.db()).finish()
}

/// A copy that holds data only gains indexes. One that was left over may have missed a `dropIndexes`.
async fn mirror_indexes(cx: &Context, source: &Copy, copy: &Copy, left_over: bool) -> Result<()> {
    let wanted = portable_indexes(&source.indexes(cx).await?);
    let mut present = portable_indexes(&copy.indexes(cx).await?);
    for stale in present.extract_if(.., |index| left_over && !wanted.contains(index)).collect::<Vec<_>>() {
        let drop = copy.command("dropIndexes").put("index", stale.get("name")).finish();
        except(apply_once(cx, &copy.shard, &drop).await, &[Code::INDEX_NOT_FOUND])?;
    }
    let is_missing = |index: &&Document| present.iter().all(|other| other.get("name") != index.get("name"));
    let missing: Vec<&Document> = wanted.iter().filter(is_missing).collect();
    if !missing.is_empty() {
        let mut create = copy.command("createIndexes");
        create.put("indexes", missing).put("ignoreUnknownIndexOptions", true);
        apply_once(cx, &copy.shard, &create.finish()).await?;
    }
    Ok(())
}

/// The indexes that don't come with the collection, in a form that any server takes and that compares.
fn portable_indexes(listed: &[Document]) -> Vec<Document> {
    let portable = |spec: &Document| {
        let mut fields = Vec::from_iter(spec.iter().filter(|it| !matches!(it.key(), "ns" | "collation")));
        // The default of MongoDB 8.3, which older servers refuse. Each then takes its own.
        fields.retain(|field| field.key() != "2dsphereIndexVersion" || field.value.as_i64() < Some(4));
        fields.sort_by_key(|field| field.name);
        // Without a collation, an index would take the collection's.
        let collation = collation(spec.doc()).unwrap_or_else(|| doc! { "locale" => "simple" });
        Builder::new().extend(fields).put("collation", collation).finish()
    };
    listed.iter().filter(|spec| !is_built_in(spec)).map(portable).collect()
}

/// A server refuses the collation `version` of another build.
fn collation(spec: Doc<'_>) -> Option<Document> {
    spec.get_doc("collation").filter(|_| is_collated(spec)).map(|it| it.without(&["version"]).finish())
}

/// The options that only `create` can set.
fn fixed(options: Doc<'_>) -> Document {
    doc! {
        "collation" => collation(options),
        "clustered" => options.has("clusteredIndex"),
        "timeseries" => options.has("timeseries"),
        "size" => options.get_i64("size"),
        "max" => options.get_i64("max"),
    }
}

/// The other options, as `collMod` takes them.
fn changeable(options: Doc<'_>) -> Document {
    let images = options.get_path("changeStreamPreAndPostImages.enabled").is_some_and(|on| on.is_true());
    let mut fields = Builder::new();
    fields.put("validator", options.get_doc("validator").unwrap_or_default());
    fields.put("validationLevel", options.get_str("validationLevel").unwrap_or("strict"));
    fields.put("validationAction", options.get_str("validationAction").unwrap_or("error"));
    fields.put("changeStreamPreAndPostImages", doc! { "enabled" => images });
    match options.get_i64("expireAfterSeconds") {
        Some(seconds) => fields.put("expireAfterSeconds", seconds),
        None => fields.put("expireAfterSeconds", options.has("clusteredIndex").then_some("off")),
    };
    fields.finish()
}
