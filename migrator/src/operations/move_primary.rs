//! `movePrimary`: moves a database's unsharded collections one by one, then its views and its name.
//!
//! Each collection is listed in the catalog for its move, so the database is whole at every step.

use shardgate_config_store::catalog::{
    Change, CollectionChange, Scope, ShardName, TopologyChange, in_database,
};
use shardgate_config_store::question::WaitsFor;
use shardgate_protocol::{Code, Error, Namespace, Result, doc};

use super::copies::{Copy, apply, apply_once, except, insist, restart_history};
use super::mirror::creation;
use super::placement::{gather, movable, track};
use super::{Job, Outcome, mirror_collection, views};
use crate::check::direct;
use crate::context::Context;

/// How often it goes back for collections that clients have created meanwhile.
const ROUNDS: usize = 20;
/// Each server has its own.
const LOCAL: [&str; 2] = ["system.profile", views::DEFINITIONS];

pub(super) fn locks(job: &Job) -> Result<Vec<Scope>> {
    Ok(vec![Scope::Database(job.subject()?.into())])
}

pub(super) async fn run(job: &Job) -> Result<Outcome> {
    let (cx, db, catalog) = (&job.cx, job.subject()?, job.cx.catalog());
    let primary = catalog.primary(db)?;
    let from =
        job.inherited().and_then(|state| state.get_str("from")).map_or_else(|| primary.clone(), Into::into);
    let to = &catalog.shard_called(job.text("to")?)?.name;
    if primary != to {
        catalog.recipient(to.as_str())?;
        unlisted(cx, &from, db).await?;
        direct::ensure_gone(cx, &from, job.command().flag("force")).await?;
        clear(cx, to, db).await?;
        job.record(doc! { "from" => from }, Vec::new()).await?;
        if let Err(error) = hand_over(job, db, &from, to).await {
            // If this fails too, the next try clears the shard.
            drop(tidy(cx, to, db).await);
            return Err(error);
        }
    } else if from == *to {
        return Ok(Outcome::done());
    }
    job.outwait(&locks(job)?, WaitsFor::Everything).await?;
    insist(cx, &from, &format!("drop what is left of {db}"), || tidy(cx, &from, db)).await;
    Ok(Outcome::done().logged("movePrimary.end", db, doc! { "from" => from, "to" => to }))
}

async fn hand_over(job: &Job, db: &str, from: &ShardName, to: &ShardName) -> Result<()> {
    let cx = &job.cx;
    for _ in 0..ROUNDS {
        let catalog = cx.catalog();
        let placed =
            in_database(&catalog.collections, db).filter(|(_, it)| it.unsplittable && it.involves(from));
        let mut names = Vec::from_iter(placed.map(|(namespace, _)| namespace.clone()));
        names.extend(unlisted(cx, from, db).await?);
        for namespace in &names {
            match track(job, namespace, to).await {
                Ok(collection) => gather(job, &collection, to).await?,
                Err(error) => except::<()>(Err(error), &[Code::NAMESPACE_NOT_FOUND])?,
            }
        }
        let change = furnish(cx, db, from, to).await?;
        let is_ready = || async { Ok(unlisted(cx, from, db).await?.is_empty()) };
        if job.switch(&Scope::Database(db.into()), from, change, is_ready).await? {
            return Ok(());
        }
    }
    let message = format!("collections keep being created in {db}; those moved so far stay on shard {to}");
    Err(Error::new(Code::CONFLICTING_OPERATION_IN_PROGRESS, message))
}

/// Gives `to` the views and a copy of each collection. Returns the change that makes it the primary.
async fn furnish(cx: &Context, db: &str, from: &ShardName, to: &ShardName) -> Result<Change> {
    let catalog = cx.catalog();
    let mut changes = vec![TopologyChange::SetPrimary { name: db.into(), primary: to.clone() }.into()];
    let collections = Vec::from_iter(in_database(&catalog.collections, db));
    for (namespace, collection) in collections {
        if collection.unsplittable && collection.is_at_rest() && collection.sole_owner() == Some(to) {
            changes.push(CollectionChange::Unlist(namespace.clone()).into());
        } else {
            mirror_collection(cx, namespace, from, to).await?;
        }
    }
    for view in Copy::list(cx, from, db, doc! { "type" => "view" }).await? {
        except(apply_once(cx, to, &creation(&view)).await, &[Code::NAMESPACE_EXISTS])?;
    }
    restart_history(cx, to, db).await;
    Ok(Change::All(changes))
}

/// The collections that live on the primary just because it is the primary. Fails if one can't be moved.
async fn unlisted(cx: &Context, primary: &ShardName, db: &str) -> Result<Vec<Namespace>> {
    let (mut copies, catalog) = (Copy::list(cx, primary, db, doc! {}).await?, cx.catalog());
    copies.retain(|copy| {
        !copy.is_view() && !is_local(copy) && !catalog.collections.contains_key(&copy.namespace)
    });
    copies.into_iter().map(|copy| movable(copy).map(|copy| copy.namespace)).collect()
}

/// Whatever the new primary has of its own would become part of the database.
async fn clear(cx: &Context, shard: &ShardName, db: &str) -> Result<()> {
    tidy(cx, shard, db).await?;
    let (copies, catalog) = (Copy::list(cx, shard, db, doc! {}).await?, cx.catalog());
    match copies.iter().find(|copy| !is_local(copy) && !catalog.collections.contains_key(&copy.namespace)) {
        Some(copy) => Err(Error::new(
            Code::NAMESPACE_EXISTS,
            format!("shard {shard} has a collection {} of its own, written past Shardgate", copy.namespace),
        )),
        None => Ok(()),
    }
}

/// Drops the views and the empty, unlisted collections of a shard that is not the primary.
async fn tidy(cx: &Context, shard: &ShardName, db: &str) -> Result<()> {
    let catalog = cx.catalog();
    for copy in Copy::list(cx, shard, db, doc! { "type" => "view" }).await? {
        let drop = doc! { "drop" => copy.namespace.collection(), "$db" => db };
        except(apply(cx, shard, drop).await, &[Code::NAMESPACE_NOT_FOUND])?;
    }
    for copy in Copy::list(cx, shard, db, doc! { "type" => "collection" }).await? {
        if copy.immovable_kind().is_none() && !catalog.collections.contains_key(&copy.namespace) {
            copy.drop_if_empty(cx).await?;
        }
    }
    Ok(())
}

fn is_local(copy: &Copy) -> bool {
    LOCAL.contains(&copy.namespace.collection())
}
