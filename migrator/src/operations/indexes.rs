//! `createIndexes`, `dropIndexes` and `collMod` on every copy of a collection.

use futures::future::join_all;
use shardgate_config_store::question::WaitsFor;
use shardgate_protocol::{Builder, Code, Doc, Document, Error, KeyPattern, Namespace, Result, Value, doc};

use super::copies::{Copy, apply, check_uuid, except, insist, not_found, survey};
use super::key_rules::{is_same_pattern, key_index, makes_unique};
use super::{Job, Outcome, scope_of, views};
use crate::context::Context;
use crate::index::{self, Requested};
use crate::listing::is_built_in;

/// Builds the indexes everywhere or, as one `mongod` would, not at all.
pub(super) async fn create(job: &Job) -> Result<Outcome> {
    let (cx, namespace, catalog) = (&job.cx, job.namespace()?, job.cx.catalog());
    let copies = copies_of(job, &namespace).await?;
    let sharded = catalog.sharded(&namespace).ok();
    let requested = Requested::read(sharded.map(|it| &**it), &job.operation.command)?;
    let Some(first) = copies.first() else {
        // It was dropped while this waited for its lock, so the command creates it anew.
        return apply(cx, catalog.primary(namespace.db())?, requested.local).await.map(Outcome::ok);
    };
    let before = match job.inherited() {
        Some(state) => state.to_document(),
        None => {
            let mut before = Builder::new();
            for copy in &copies {
                before.put(copy.shard.as_str(), names(&copy.indexes(cx).await?));
            }
            let before = before.finish();
            job.record(before.clone(), Vec::new()).await?;
            before
        }
    };
    let had = before.get_array(first.shard.as_str()).unwrap_or_default();
    let is_local = |name: &str| sharded.is_none_or(|collection| collection.index_named(name).is_none());
    requested.check_against(|name| is_local(name) && had.values().any(|had| had.as_str() == Some(name)))?;
    let mut verdicts = on_each(job, &copies, &requested.local).await;
    if let Some(collection) = sharded.filter(|_| verdicts.iter().all(Result::is_ok)) {
        let build = async {
            let listed =
                cx.persist(&format!("list indexes on shard {}", first.shard), || first.indexes(cx)).await;
            index::complete(cx, &namespace, requested.additions(collection, &listed)?).await
        };
        if let Err(error) = build.await {
            verdicts.fill(Err(error));
        }
    }
    if verdicts.iter().any(Result::is_err) {
        for copy in &copies {
            let Some(kept) = before.get_array(copy.shard.as_str()) else { continue };
            let is_new = |name: &str| kept.values().all(|kept| kept.as_str() != Some(name));
            insist(cx, &copy.shard, "undo an index build", || drop_where(cx, copy, is_new)).await;
        }
    }
    Ok(combine(job, &copies, verdicts))
}

pub(super) async fn drop(job: &Job) -> Result<Outcome> {
    let (cx, namespace) = (&job.cx, job.namespace()?);
    let copies = copies_of(job, &namespace).await?;
    let first = copies.first().ok_or_else(|| not_found(&namespace))?;
    let state = match job.inherited() {
        Some(state) => state.to_document(),
        None => {
            let indexes = first.indexes(cx).await?;
            let state = doc! { "names" => choose(job, first, &indexes)?, "nIndexesWas" => indexes.len() };
            job.record(state.clone(), Vec::new()).await?;
            state
        }
    };
    let doomed = state.get_array("names").unwrap_or_default();
    let is_doomed = |name: &str| doomed.values().any(|doomed| doomed.as_str() == Some(name));
    let removal =
        cx.catalog().collections.get(&namespace).map(|collection| index::removal(collection, is_doomed));
    if let Some(removal) = removal.filter(|changes| !changes.is_empty()) {
        cx.propose(removal).await?;
        job.outwait(&scope_of(&namespace), WaitsFor::Nothing).await?;
    }
    for copy in &copies {
        insist(cx, &copy.shard, "drop an index", || drop_where(cx, copy, is_doomed)).await;
    }
    let verdicts = vec![Ok(doc! { "nIndexesWas" => state.get("nIndexesWas") }); copies.len()];
    Ok(combine(job, &copies, verdicts))
}

/// `collMod`.
pub(super) async fn modify(job: &Job) -> Result<Outcome> {
    let (cx, namespace, catalog) = (&job.cx, job.namespace()?, job.cx.catalog());
    if catalog.views.contains_key(&namespace) || job.command().has("viewOn") || job.command().has("pipeline")
    {
        return views::alter(job).await;
    }
    let copies = copies_of(job, &namespace).await?;
    let (first, others) = copies.split_first().ok_or_else(|| not_found(&namespace))?;
    let (command, change) = (&job.operation.command, job.command().get_doc("index").unwrap_or_default());
    if let (Ok(collection), Some(which)) =
        (catalog.sharded(&namespace), change.get("name").or(change.get("keyPattern")))
    {
        let mut indexes = first.indexes(cx).await?;
        if let Some(place) = indexes.iter().position(|index| is_called(index.doc(), which)) {
            let index = indexes.remove(place);
            let unique = change.flag("unique") || change.flag("prepareUnique");
            let is_global = index.get_str("name").and_then(|name| collection.index_named(name));
            let is_global = is_global.is_some_and(|global| global.spec.unique);
            if !collection.key.can_enforce(index.with("unique", unique).doc())
                || (is_global && change.has("forceNonUnique"))
            {
                let what = "changing whether an index is unique across shards; drop it and create it again";
                return Err(Error { code: Code::INVALID_OPTIONS, ..Error::unsupported(what) });
            }
            if change.flag("hidden") && key_index(&collection.key, first, &indexes).is_none() {
                return Err(Error::new(
                    Code::INVALID_OPTIONS,
                    "Can't hide the only index that supports the shard key",
                ));
            }
        }
    }
    // Only this change depends on the documents, so only it could work on some shards and not on others.
    if change.flag("unique") {
        let verdicts = on_each(job, &copies, &command.with("dryRun", true)).await;
        if job.command().flag("dryRun") || verdicts.iter().any(Result::is_err) {
            return Ok(combine(job, &copies, verdicts));
        }
    }
    job.record(doc! { "begun" => true }, Vec::new()).await?;
    let mut verdicts = vec![Ok(apply(cx, &first.shard, addressed(first, command)).await?)];
    verdicts.extend(on_each(job, others, command).await);
    Ok(combine(job, &copies, verdicts))
}

/// An operation that a predecessor may have half done can't give up on a shard that is down.
async fn copies_of(job: &Job, namespace: &Namespace) -> Result<Vec<Copy>> {
    if job.inherited().is_some() {
        return Ok(job
            .cx
            .persist(&format!("finish changing {namespace}"), || survey(&job.cx, namespace))
            .await);
    }
    let copies = survey(&job.cx, namespace).await?;
    check_uuid(job.command().get("collectionUUID"), namespace, &copies).map(|()| copies)
}

/// The names of the indexes that `dropIndexes` means.
fn choose(job: &Job, copy: &Copy, indexes: &[Document]) -> Result<Vec<String>> {
    let catalog = job.cx.catalog();
    let key = catalog.sharded(&copy.namespace).ok().map(|collection| &collection.key);
    let which =
        job.command().get("index").ok_or_else(|| Error::new(Code(40414), "dropIndexes needs an 'index'"))?;
    if which.as_str() == Some("*") {
        let kept = key.and_then(|key| key_index(key, copy, indexes)).map(|index| index.name);
        let mut all = names(indexes.iter().filter(|index| !is_built_in(index)));
        all.retain(|name| Some(name) != kept.as_ref());
        return Ok(all);
    }
    let mut chosen = Vec::new();
    for which in which.as_array().map_or(vec![which], |several| several.values().collect()) {
        match Vec::from_iter(indexes.iter().filter(|index| is_called(index.doc(), which)))[..] {
            [] => {
                return Err(Error::new(
                    Code::INDEX_NOT_FOUND,
                    format!("index not found with name or key {which}"),
                ));
            }
            [index] if is_built_in(index) => {
                return Err(Error::new(Code::INVALID_OPTIONS, "cannot drop _id index"));
            }
            [index] => chosen.push(index),
            _ => {
                return Err(Error::new(Code(181), format!("several indexes have the key {which}; name one")));
            }
        }
    }
    let left = Vec::from_iter(indexes.iter().filter(|index| !chosen.contains(index)).cloned());
    let unique = catalog.sharded(&copy.namespace).is_ok_and(|collection| collection.unique);
    let loses_unique = |key: &&KeyPattern| {
        let enforces = |index: &Document| makes_unique(key, index.doc());
        unique && chosen.iter().any(|index| enforces(index)) && !left.iter().any(enforces)
    };
    if key.iter().any(|key| key_index(key, copy, &left).is_none() || loses_unique(key)) {
        let message = "Cannot drop the only index that supports the shard key";
        return Err(Error::new(Code::CANNOT_DROP_SHARD_KEY_INDEX, message));
    }
    Ok(names(chosen))
}

fn is_called(index: Doc<'_>, which: Value<'_>) -> bool {
    match (which.as_doc(), index.get_doc("key")) {
        (Some(pattern), Some(key)) => is_same_pattern(pattern, key),
        _ => index.get("name") == Some(which),
    }
}

fn names<'a>(indexes: impl IntoIterator<Item = &'a Document>) -> Vec<String> {
    indexes.into_iter().filter_map(|index| index.get_str("name")).map(String::from).collect()
}

async fn drop_where(cx: &Context, copy: &Copy, is_doomed: impl Fn(&str) -> bool) -> Result<()> {
    let mut doomed = match copy.indexes(cx).await {
        Err(error) if error.code == Code::NAMESPACE_NOT_FOUND => return Ok(()),
        listed => names(&listed?),
    };
    doomed.retain(|name| is_doomed(name));
    for name in doomed {
        let drop = copy.command("dropIndexes").put("index", name).finish();
        except(apply(cx, &copy.shard, drop).await, &[Code::INDEX_NOT_FOUND])?;
    }
    Ok(())
}

async fn on_each(job: &Job, copies: &[Copy], command: &Document) -> Vec<Result<Document>> {
    join_all(Vec::from_iter(copies.iter().map(|copy| apply(&job.cx, &copy.shard, addressed(copy, command)))))
        .await
}

/// Each copy has a UUID of its own.
fn addressed(copy: &Copy, command: &Document) -> Document {
    command.with("collectionUUID", copy.uuid())
}

/// The first refusal or else the first reply, with each shard's under `raw`.
fn combine(job: &Job, copies: &[Copy], verdicts: Vec<Result<Document>>) -> Outcome {
    let outcome = |verdict: &Result<Document>| {
        verdict.clone().map_or_else(|error| Outcome::failed(&error), Outcome::ok)
    };
    let (catalog, mut raw) = (job.cx.catalog(), Builder::new());
    for (copy, verdict) in copies.iter().zip(&verdicts) {
        raw.put(
            catalog.shard(&copy.shard).map_or(copy.shard.as_str(), |shard| &shard.host),
            outcome(verdict).reply,
        );
    }
    let telling = verdicts.iter().find(|verdict| verdict.is_err()).or(verdicts.first());
    Outcome {
        reply: telling.map_or_else(Outcome::done, outcome).reply.with("raw", raw.finish()),
        changes: Vec::new(),
    }
}
