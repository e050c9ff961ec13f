//! Putting a whole collection on one shard: `moveCollection` and `unshardCollection`.

use std::sync::Arc;

use shardgate_config_store::catalog::{Change, Collection, CollectionChange, ShardName, ZoneChange};
use shardgate_config_store::question::WaitsFor;
use shardgate_protocol::{Code, Error, Id, KeyPattern, Namespace, Result, doc};

use super::copies::Copy;
use super::ranges::let_go;
use super::{Job, Outcome, scope_of, views};
use crate::mover::MoveOptions;

pub(super) async fn move_collection(job: &Job) -> Result<Outcome> {
    let (namespace, catalog) = (job.namespace()?, job.cx.catalog());
    let to = &catalog.recipient(job.text("toShard")?)?.name;
    if catalog.sharded(&namespace).is_ok() {
        let message = format!("{namespace} is sharded; unshardCollection gathers it on one shard");
        return Err(Error::new(Code::NAMESPACE_NOT_FOUND, message));
    }
    let collection = track(job, &namespace, to).await?;
    gather(job, &collection, to).await?;
    Ok(Outcome::done().logged("moveCollection", namespace.as_str(), doc! { "to" => to }))
}

pub(super) async fn unshard(job: &Job) -> Result<Outcome> {
    let (namespace, catalog) = (job.namespace()?, job.cx.catalog());
    let not_sharded =
        || Error::new(Code::NAMESPACE_NOT_FOUND, format!("collection {namespace} is not sharded"));
    let collection = catalog.collections.get(&namespace).ok_or_else(not_sharded)?;
    let to = match job.command().get("toShard") {
        Some(_) => job.text("toShard")?,
        None => catalog.primary(namespace.db())?.as_str(),
    };
    let to = &catalog.recipient(to)?.name;
    gather(job, collection, to).await?;
    if !collection.unsplittable {
        crate::index::localise(&job.cx, &namespace).await?;
        let rekey = CollectionChange::Rekey {
            namespace: namespace.clone(),
            key: KeyPattern::by_id(),
            unique: false,
            unsplittable: true,
        };
        let unzone = catalog.zones_of(&namespace).iter().map(|zone| {
            Change::from(ZoneChange::SetRange {
                namespace: namespace.clone(),
                range: zone.range.clone(),
                zone: None,
            })
        });
        job.cx.propose(Vec::from_iter(unzone.chain([rekey.into()]))).await?;
    }
    // A later move finds the cursors that it must wait for by their keys.
    job.outwait(&scope_of(&namespace), WaitsFor::Everything).await?;
    Ok(Outcome::done().logged("unshardCollection", namespace.as_str(), doc! { "to" => to }))
}

/// Lists an unsharded collection in the catalog where it is, so that it can be moved to `to`.
pub(super) async fn track(job: &Job, namespace: &Namespace, to: &ShardName) -> Result<Arc<Collection>> {
    let (cx, catalog) = (&job.cx, job.cx.catalog());
    let primary = catalog.primary(namespace.db())?;
    let listed = |copy: &Copy| {
        Collection::unsharded(namespace.clone(), Id::random(), primary.clone(), copy.collation())
    };
    if !catalog.collections.contains_key(namespace) {
        let collection = listed(&movable(Copy::require(cx, primary, namespace).await?)?);
        let_go(job, &collection, &collection.key.whole_range(), to).await?;
        let mut changes = views::discover(cx, namespace.db()).await?;
        changes.push(CollectionChange::Create(Box::new(collection)).into());
        cx.propose(changes).await?;
    }
    // This ends change streams. And DDL that was passed straight to the shard may have replaced it meanwhile.
    job.outwait(&scope_of(namespace), WaitsFor::Everything).await?;
    let collection = cx.catalog().collection(namespace)?.clone();
    if collection.sole_owner() == Some(primary) {
        match Copy::require(cx, primary, namespace).await.and_then(movable) {
            Ok(copy) if copy.collation() == collection.collation => {}
            Ok(copy) => drop(cx.propose(CollectionChange::Create(Box::new(listed(&copy)))).await?),
            Err(error) => {
                if matches!(error.code, Code::NAMESPACE_NOT_FOUND | Code::COMMAND_NOT_SUPPORTED) {
                    cx.propose(CollectionChange::Unlist(namespace.clone())).await?;
                }
                return Err(error);
            }
        }
    }
    cx.catalog().collection(namespace).cloned()
}

pub(super) async fn gather(job: &Job, collection: &Collection, to: &ShardName) -> Result<()> {
    let whole = collection.key.whole_range();
    let_go(job, collection, &whole, to).await?;
    let options = MoveOptions { locked: true, ..MoveOptions::default() };
    job.cx.move_range(&collection.namespace, &whole, to, options).await.map(drop)
}

pub(super) fn movable(copy: Copy) -> Result<Copy> {
    match copy.immovable_kind() {
        Some(kind) => Err(Error::unsupported(format_args!("moving {}, which is {kind}", copy.namespace))),
        None => Ok(copy),
    }
}
