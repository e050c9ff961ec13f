//! `shardCollection`.
//!
//! The collection is listed first and checked afterwards: only once every proxy enforces the key, and
//! sends its DDL here, does a check stay true.

use shardgate_config_store::catalog::{
    Change, Collection, CollectionChange, IndexChange, ShardName, ZoneChange,
};
use shardgate_config_store::question::WaitsFor;
use shardgate_protocol::{Code, Error, Id, KeyPattern, Namespace, Result, doc};

use super::copies::{Copy, apply_once, check_uuid, except};
use super::key_rules::{is_same_pattern, prepare};
use super::{Job, Outcome, first_chunks, scope_of, views};
use crate::index;
use crate::mover::is_transient;

struct Wanted {
    namespace: Namespace,
    key: KeyPattern,
    unique: bool,
}

pub(super) async fn run(job: &Job) -> Result<Outcome> {
    let (cx, wanted) = (&job.cx, Wanted::read(job)?);
    let Wanted { namespace, key, unique } = &wanted;
    let sharded = || Outcome::ok(doc! { "collectionsharded" => namespace });
    let was_placed = match job.inherited() {
        Some(state) => state.flag("placed"),
        None => match cx.catalog().sharded(namespace) {
            Ok(known)
                if is_same_pattern(known.key.declared().doc(), key.declared().doc())
                    && known.unique == *unique =>
            {
                return Ok(sharded());
            }
            Ok(known) => {
                let message =
                    format!("{namespace} is already sharded by {}, with unique: {}", known.key, known.unique);
                return Err(Error::new(Code::ALREADY_INITIALIZED, message));
            }
            Err(_) => list(job, &wanted).await?,
        },
    };
    // Change streams, and cursors that were routed by another key, must be gone before any range moves.
    job.outwait(&scope_of(namespace), WaitsFor::Everything).await?;

    let collection = cx.catalog().collection(namespace)?.clone();
    // With several owners, a predecessor has got past the check.
    if let Some(owner) = collection.sole_owner() {
        let what = format!("check {namespace} on shard {owner}");
        let adopt = async {
            let is_empty =
                cx.outlast(&what, is_transient, || confirm(job, &wanted, &collection, owner)).await?;
            index::adopt(cx, namespace, key).await.map(|()| is_empty)
        };
        match adopt.await {
            Ok(true) => first_chunks::spread(cx, &collection, owner).await?,
            Ok(false) => {}
            Err(error) => return Ok(Outcome::failed(&error).and(undo(namespace, was_placed))),
        }
    }
    let details = doc! { "shardKey" => key.declared(), "unique" => unique };
    Ok(sharded().logged("shardCollection.end", namespace.as_str(), details))
}

impl Wanted {
    fn read(job: &Job) -> Result<Wanted> {
        let (namespace, key) = (job.namespace()?, KeyPattern::parse(job.document("key")?)?);
        let unique = job.command().flag("unique");
        if unique && key.fields().iter().any(|field| field.hashed) {
            let message =
                "Hashed shard keys cannot be declared unique; create a unique index on the field instead";
            return Err(Error::new(Code::INVALID_OPTIONS, message));
        }
        if job.command().has("timeseries") {
            return Err(Error::unsupported("sharding a time-series collection"));
        }
        if job.command().has("collation") && job.document("collation")?.get_str("locale") != Some("simple") {
            return Err(Error::bad_value("The collation for shardCollection must be {locale: 'simple'}"));
        }
        Ok(Wanted { namespace, key, unique })
    }
}

/// Lists the collection as sharded, with one chunk. Returns whether it had been placed by hand.
async fn list(job: &Job, Wanted { namespace, key, unique }: &Wanted) -> Result<bool> {
    let (cx, catalog) = (&job.cx, job.cx.catalog());
    let primary = catalog.primary(namespace.db())?;
    let placed = catalog.collections.get(namespace);
    let owner = placed.and_then(|collection| collection.sole_owner()).unwrap_or(primary);
    let shown = Copy::find(cx, primary, namespace).await?;
    check_uuid(job.command().get("collectionUUID"), namespace, shown.as_slice())?;

    let rule = index::unique_id(job.command())?;
    let listing = |collation| -> Vec<Change> {
        let (namespace, key, unique) = (namespace.clone(), key.clone(), *unique);
        let fit = ZoneChange::Fit(namespace.clone());
        let ids = IndexChange::SetUniqueId { namespace: namespace.clone(), rule };
        let change = match placed {
            Some(_) => CollectionChange::Rekey { namespace, key, unique, unsplittable: false },
            None => {
                let collection = Collection::new(namespace, Id::random(), key, owner.clone());
                CollectionChange::Create(Box::new(Collection { unique, collation, ..collection }))
            }
        };
        vec![change.into(), fit.into(), ids.into()]
    };
    // Whatever the catalog would refuse is refused before the collection is touched.
    catalog.apply(&listing(None).into())?;
    if shown.is_none() {
        let create = doc! { "create" => namespace.collection(), "$db" => namespace.db() };
        except(apply_once(cx, primary, &create).await, &[Code::NAMESPACE_EXISTS])?;
    }
    let copy = Copy::require(cx, owner, namespace).await?;
    check(job, &copy, key, *unique).await?;
    if owner != primary {
        super::mirror_collection(cx, namespace, owner, primary).await?;
    }
    let changes = [listing(copy.collation()), views::discover(cx, namespace.db()).await?].concat();
    job.record(doc! { "placed" => placed.is_some() }, changes).await?;
    Ok(placed.is_some())
}

/// Returns whether the collection is empty.
async fn confirm(job: &Job, wanted: &Wanted, collection: &Collection, owner: &ShardName) -> Result<bool> {
    let copy = Copy::require(&job.cx, owner, &wanted.namespace).await?;
    if copy.collation().is_some() != collection.collation.is_some() {
        let message = format!("{} was replaced while it was being sharded", wanted.namespace);
        return Err(Error::new(Code::CONFLICTING_OPERATION_IN_PROGRESS, message));
    }
    check(job, &copy, &wanted.key, wanted.unique).await?;
    copy.is_empty(&job.cx).await
}

async fn check(job: &Job, copy: &Copy, key: &KeyPattern, unique: bool) -> Result<()> {
    if let Some(kind) =
        copy.immovable_kind().or(copy.options().flag("capped").then_some("a capped collection"))
    {
        let code = if copy.is_view() { Code::COMMAND_NOT_SUPPORTED_ON_VIEW } else { Code::INVALID_OPTIONS };
        return Err(Error::new(code, format!("can't shard {}, which is {kind}", copy.namespace)));
    }
    prepare(&job.cx, copy, key, unique).await
}

fn undo(namespace: &Namespace, was_placed: bool) -> CollectionChange {
    let namespace = namespace.clone();
    if was_placed {
        CollectionChange::Rekey { namespace, key: KeyPattern::by_id(), unique: false, unsplittable: true }
    } else {
        CollectionChange::Unlist(namespace)
    }
}
