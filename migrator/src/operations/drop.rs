//! `drop` and `dropDatabase`. Requests wait from before the first shard drops until the catalog agrees.

use futures::future::{join_all, try_join_all};
use shardgate_config_store::catalog::{CollectionChange, Scope, ShardName, TopologyChange, in_database};
use shardgate_config_store::question::WaitsFor;
use shardgate_protocol::{Code, Doc, Document, Result, Value, doc};

use super::copies::{apply, check_uuid, except, insist, restart_history, survey};
use super::{Job, Outcome, scope_of, views};
use crate::context::Context;
use crate::fence::living;

pub(super) async fn collection(job: &Job) -> Result<Outcome> {
    let (cx, namespace) = (&job.cx, job.namespace()?);
    if cx.catalog().views.contains_key(&namespace) || namespace.collection() == views::DEFINITIONS {
        return views::alter(job).await;
    }
    let shards = match job.inherited() {
        Some(state) => names_in(state, "shards"),
        None => {
            let copies = survey(cx, &namespace).await?;
            check_uuid(job.command().get("collectionUUID"), &namespace, &copies)?;
            let shards = Vec::from_iter(copies.into_iter().map(|copy| copy.shard));
            job.record(doc! { "shards" => shards }, Vec::new()).await?;
            shards
        }
    };
    job.hold(&scope_of(&namespace), WaitsFor::Everything).await?;
    let command = doc! { "drop" => namespace.collection(), "$db" => namespace.db() };
    let reply = drop_on(cx, &shards, &command).await?;
    if let Some(primary) = shards.first() {
        restart_history(cx, primary, namespace.as_str()).await;
    }
    let outcome = Outcome::ok(reply).logged("dropCollection", namespace.as_str(), doc! {});
    Ok(outcome.and(CollectionChange::Drop(namespace)))
}

pub(super) async fn database(job: &Job) -> Result<Outcome> {
    let (cx, db, catalog) = (&job.cx, job.db(), job.cx.catalog());
    // Any shard may have an empty copy, by which the database would be found again.
    let shards = Vec::from_iter(living(&catalog).cloned());
    if !job.is_holding() {
        let ping = |shard| async move { cx.shard(shard)?.run(doc! { "ping" => 1, "$db" => "admin" }).await };
        try_join_all(Vec::from_iter(shards.iter().map(ping))).await?;
    }
    // A read of one server sees the drop as one step.
    let is_spread = in_database(&catalog.collections, db).next().is_some();
    job.hold(&[Scope::Database(db.into())], if is_spread { WaitsFor::Everything } else { WaitsFor::Writes })
        .await?;
    drop_on(cx, &shards, &doc! { "dropDatabase" => 1, "$db" => db }).await?;
    if is_spread {
        // Any of them may be its next primary.
        join_all(Vec::from_iter(shards.iter().map(|shard| restart_history(cx, shard, db)))).await;
    }
    Ok(Outcome::done().and(TopologyChange::DropDatabase(db.into())).logged("dropDatabase", db, doc! {}))
}

/// The first shard may refuse. After that there is no way back, so the others are asked until they agree.
async fn drop_on(cx: &Context, shards: &[ShardName], command: &Document) -> Result<Document> {
    let Some((first, others)) = shards.split_first() else { return Ok(doc! {}) };
    let reply = apply(cx, first, command.clone()).await;
    except(reply.clone(), &[Code::NAMESPACE_NOT_FOUND])?;
    join_all(Vec::from_iter(others.iter().map(|shard| insist_on_dropping(cx, shard, command)))).await;
    Ok(reply.unwrap_or_default())
}

pub(super) async fn insist_on_dropping(cx: &Context, shard: &ShardName, command: &Document) {
    let attempt = || async { except(apply(cx, shard, command.clone()).await, &[Code::NAMESPACE_NOT_FOUND]) };
    insist(cx, shard, "finish a drop", attempt).await;
}

pub(super) fn names_in(state: Doc<'_>, list: &str) -> Vec<ShardName> {
    state.get_array(list).unwrap_or_default().values().filter_map(Value::as_str).map(Into::into).collect()
}
