//! `renameCollection`, where more than one shard is concerned.
//!
//! Each shard renames its own copy, so no document changes shard: an unsharded collection that goes to
//! a database with another primary is listed as placed where it is.

use shardgate_config_store::catalog::{Collection, CollectionChange, Scope, ShardName, TopologyChange};
use shardgate_config_store::question::WaitsFor;
use shardgate_protocol::{Code, Document, Error, Id, Namespace, Result, doc};

use super::copies::{Copy, apply, check_uuid, except, insist, restart_history, survey};
use super::drop::{insist_on_dropping, names_in};
use super::placement::movable;
use super::{Job, Outcome, mirror_collection, views};
use crate::context::Context;

pub(super) fn locks(job: &Job) -> Result<Vec<Scope>> {
    let (from, to) = names(job)?;
    Ok(vec![Scope::Collection(from), Scope::Collection(to)])
}

pub(super) async fn run(job: &Job) -> Result<Outcome> {
    let (cx, (from, to)) = (&job.cx, names(job)?);
    let state = match job.inherited() {
        Some(state) => state.to_document(),
        None => {
            // Once to refuse without holding anyone up, and once more when nothing can change.
            plan(job, &from, &to).await?;
            job.hold(&locks(job)?, WaitsFor::Everything).await?;
            let state = plan(job, &from, &to).await?;
            let primary = cx.catalog().primary(from.db())?.clone();
            let create = TopologyChange::CreateDatabase { name: to.db().into(), primary };
            job.record(state.clone(), vec![create.into()]).await?;
            state
        }
    };
    let (sources, targets) = (names_in(state.doc(), "sources"), names_in(state.doc(), "targets"));
    let (first, others) = sources.split_first().ok_or_else(|| Error::internal("a rename has no source"))?;
    // The first shard may refuse the name. After that there is no way back.
    rename_on(cx, first, &from, &to).await?;
    let what = format!("finish renaming {from}");
    for shard in others {
        insist(cx, shard, &what, || rename_on(cx, shard, &from, &to)).await;
    }
    for shard in targets.iter().filter(|shard| !sources.contains(shard)) {
        insist_on_dropping(cx, shard, &doc! { "drop" => to.collection(), "$db" => to.db() }).await;
    }

    let catalog = cx.catalog();
    let primary = catalog.primary(to.db())?;
    if !sources.contains(primary) {
        insist(cx, primary, &what, || mirror_collection(cx, &to, first, primary)).await;
    }
    restart_history(cx, first, from.as_str()).await;
    restart_history(cx, primary, to.as_str()).await;
    let mut outcome = Outcome::done().and(CollectionChange::Rename { from: from.clone(), to: to.clone() });
    if primary != first && !catalog.collections.contains_key(&from) {
        let collation = state.get_doc("collation").map(|collation| collation.to_document());
        let collection = Collection::unsharded(to.clone(), Id::random(), first.clone(), collation);
        outcome = outcome.and(CollectionChange::Create(Box::new(collection)));
    }
    let found = cx.persist(&what, || views::discover(cx, to.db())).await;
    Ok(outcome.and(found).logged(
        "renameCollection.end",
        from.as_str(),
        doc! { "source" => from, "destination" => to },
    ))
}

/// Makes the checks that one `mongod` would, and finds the shards that have either name.
async fn plan(job: &Job, from: &Namespace, to: &Namespace) -> Result<Document> {
    let (sources, targets) = (survey(&job.cx, from).await?, survey(&job.cx, to).await?);
    let missing =
        || Error::new(Code::NAMESPACE_NOT_FOUND, format!("Source collection {from} does not exist"));
    let source = sources.first().ok_or_else(missing)?;
    check_uuid(job.command().get("collectionUUID"), from, &sources)?;
    let replace = job.command().get("dropTarget");
    check_uuid(replace.filter(|replace| replace.as_binary().is_some()), to, &targets)?;
    let catalog = job.cx.catalog();
    if let Some(other) =
        catalog.databases.keys().find(|db| *db != to.db() && db.eq_ignore_ascii_case(to.db()))
    {
        return Err(Error::new(
            Code::DATABASE_DIFFER_CASE,
            format!("db already exists with different case: {other}"),
        ));
    }
    if from == to {
        return Err(Error::new(Code::ILLEGAL_OPERATION, "Can't rename a collection to itself"));
    }
    if source.is_view() {
        return Err(Error::new(Code::COMMAND_NOT_SUPPORTED_ON_VIEW, format!("cannot rename view: {from}")));
    }
    movable(source.clone())?;
    if to.collection().starts_with("system.") {
        return Err(Error::new(
            Code::ILLEGAL_OPERATION,
            format!("cannot rename {from} to a system collection"),
        ));
    }
    if targets
        .first()
        .is_some_and(|target| target.immovable_kind().is_some() || !job.command().flag("dropTarget"))
    {
        return Err(Error::new(Code::NAMESPACE_EXISTS, "target namespace exists"));
    }
    // A rename replaces whatever has the name, which on these shards nobody has asked for.
    for source in sources.iter().filter(|source| targets.iter().all(|target| target.shard != source.shard)) {
        if let Some(stranger) = Copy::find(&job.cx, &source.shard, to).await?
            && (stranger.is_view() || !stranger.is_empty(&job.cx).await?)
        {
            let message =
                format!("shard {} has a collection {to} of its own, written past Shardgate", source.shard);
            return Err(Error::new(Code::NAMESPACE_EXISTS, message));
        }
    }
    let shards = |copies: &[Copy]| Vec::from_iter(copies.iter().map(|copy| copy.shard.clone()));
    Ok(
        doc! { "sources" => shards(&sources), "targets" => shards(&targets), "collation" => source.collation() },
    )
}

/// Under the hold, a source that is gone has been renamed.
async fn rename_on(cx: &Context, shard: &ShardName, from: &Namespace, to: &Namespace) -> Result<()> {
    let rename = doc! { "renameCollection" => from, "to" => to, "dropTarget" => true, "$db" => "admin" };
    except(apply(cx, shard, rename).await, &[Code::NAMESPACE_NOT_FOUND])
}

fn names(job: &Job) -> Result<(Namespace, Namespace)> {
    Ok((job.namespace()?, Namespace::parse(job.text("to")?)?))
}
