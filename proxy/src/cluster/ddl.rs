//! Index, collection and database commands.
//!
//! One that concerns only a database's primary is passed to it, as the client and under a ticket, so
//! that `shardCollection` and the like wait for it. Any other is the migrator's.

use std::sync::Arc;

use shardgate_config_store::catalog::Catalog;
use shardgate_protocol::{Code, Document, Error, Namespace, Result, doc};

use super::store::hand_over;
use super::{check_users_db, existing_indexes, named, text};
use crate::auth::{self, Resource};
use crate::commands::{ok, on_any_shard};
use crate::gate::{Access, Touch};
use crate::{Request, databases, target};

/// The collection in which a server keeps a database's views.
const VIEWS: &str = "system.views";

pub(super) async fn create(request: &Request) -> Result<Document> {
    let namespace = namespace(request)?;
    let is_view = request.body().has("viewOn");
    if is_view {
        auth::require_on(request, Resource::of(&namespace), "createCollection").await?;
        check_view_sources(request, &namespace).await?;
    }
    // The primary has a copy of a sharded collection too, and so knows what to say about one that exists.
    pass_unless(request, &[namespace], |_| is_view).await
}

pub(super) async fn create_indexes(request: &Request) -> Result<Document> {
    let namespace = namespace(request)?;
    match existing_indexes::reply(request, &namespace).await {
        Some(reply) => Ok(reply),
        None => change_indexes(request, &namespace).await,
    }
}

pub(super) async fn drop_indexes(request: &Request) -> Result<Document> {
    let namespace = namespace(request)?;
    if exists(request).await? {
        change_indexes(request, &namespace).await
    } else {
        Err(not_found(&namespace))
    }
}

async fn change_indexes(request: &Request, namespace: &Namespace) -> Result<Document> {
    let is_placed = |catalog: &Catalog| catalog.collections.contains_key(namespace);
    pass_unless(request, std::slice::from_ref(namespace), is_placed).await
}

/// `collMod`.
pub(super) async fn modify(request: &Request) -> Result<Document> {
    let namespace = namespace(request)?;
    if !exists(request).await? {
        return Err(not_found(&namespace));
    }
    let redefines = request.body().has("viewOn") || request.body().has("pipeline");
    if redefines {
        check_view_sources(request, &namespace).await?;
    }
    pass_unless(request, std::slice::from_ref(&namespace), |catalog| {
        redefines || is_listed(catalog, &namespace)
    })
    .await
}

pub(super) async fn drop_collection(request: &Request) -> Result<Document> {
    let namespace = namespace(request)?;
    if !exists(request).await? {
        return Ok(ok());
    }
    let is_ours = |catalog: &Catalog| is_listed(catalog, &namespace) || namespace.collection() == VIEWS;
    pass_unless(request, std::slice::from_ref(&namespace), is_ours).await
}

pub(super) async fn drop_database(request: &Request) -> Result<Document> {
    check_users_db(request, &request.db)?;
    if request.argument().as_i64() != Some(1) {
        return Err(Error::new(Code::ILLEGAL_OPERATION, "invalid parameter: expected {dropDatabase: 1}"));
    }
    if exists(request).await? { hand_over(request).await } else { Ok(ok()) }
}

pub(super) async fn rename(request: &Request) -> Result<Document> {
    let (from, to) = (named(request, request.spec.name)?, named(request, "to")?);
    check_rename(request, &from, &to).await?;
    for db in [from.db(), to.db()] {
        if !request.proxy.gate.catalog().databases.contains_key(db) {
            databases::place(&request.proxy, db, Access::Read).await?;
        }
    }
    let catalog = request.proxy.gate.catalog();
    catalog.primary(from.db())?;
    if catalog.primary(to.db()).is_err() {
        // The migrator gives the new database the same primary.
        return hand_over(request).await;
    }
    let is_ours = |catalog: &Catalog| {
        is_listed(catalog, &from)
            || is_listed(catalog, &to)
            || catalog.primary(from.db()) != catalog.primary(to.db())
    };
    pass_unless(request, &[from.clone(), to.clone()], is_ours).await
}

/// Passes the command to the primary of the first collection's database, or hands it to the migrator.
async fn pass_unless(
    request: &Request,
    collections: &[Namespace],
    needs_migrator: impl Fn(&Catalog) -> bool,
) -> Result<Document> {
    let plan = |catalog: &Arc<Catalog>| {
        let primary = target::primary(catalog, collections[0].db())?;
        Ok((
            (!needs_migrator(catalog)).then(|| primary.clone()),
            collections.iter().map(Touch::whole).collect(),
        ))
    };
    let (ticket, primary) = request.admit(Access::Write, plan).await?;
    ticket.note_nothing();
    if let Some(primary) = primary {
        return request.send(&ticket, &primary, crate::index::on_one_shard(&request.command)).await;
    }
    drop(ticket);
    if request.transaction.is_some() {
        let message =
            format!("Cannot run '{}' on a view or a sharded collection in a transaction", request.spec.name);
        return Err(Error::new(Code::OPERATION_NOT_SUPPORTED_IN_TRANSACTION, message));
    }
    check_users_db(request, collections[0].db())?;
    hand_over(request).await
}

fn namespace(request: &Request) -> Result<Namespace> {
    if request.db == "config" {
        return Err(Error::unsupported(format_args!("{} on the config database", request.spec.name)));
    }
    request.namespace()
}

/// Whether the request's database exists. Asking doesn't make it.
async fn exists(request: &Request) -> Result<bool> {
    let is_known =
        || request.db == "admin" || request.proxy.gate.catalog().databases.contains_key(&request.db);
    if !is_known() {
        databases::place(&request.proxy, &request.db, Access::Read).await?;
    }
    Ok(is_known())
}

fn is_listed(catalog: &Catalog, namespace: &Namespace) -> bool {
    catalog.collections.contains_key(namespace)
        || catalog.views.contains_key(namespace)
        || catalog.zones.contains_key(namespace)
}

/// As on `mongod`, nobody may make a view that lets them read what they otherwise couldn't.
async fn check_view_sources(request: &Request, view: &Namespace) -> Result<()> {
    let is_open = request.proxy.backends.requires_login() == Some(false);
    if is_open || !auth::allows(request, Resource::of(view), "find").await? {
        return Ok(());
    }
    let explain = doc! {
        "explain" => doc! {
            "aggregate" => text(request, "viewOn")?,
            "pipeline" => request.body().get_array("pipeline").unwrap_or_default().as_array_value(),
            "cursor" => doc! {},
            "collation" => request.body().get("collation"),
        },
        "verbosity" => "queryPlanner",
    };
    // A shard checks the client's privileges before it explains. Any other refusal may have come
    // before that check, so it counts too.
    Error::check(on_any_shard(request, explain).await?.doc())
}

/// `mongod`'s two ways to be allowed a rename.
async fn check_rename(request: &Request, from: &Namespace, to: &Namespace) -> Result<()> {
    let (source, target) = (Resource::of(from), Resource::of(to));
    if request.body().flag("dropTarget") {
        auth::require_on(request, target, "dropCollection").await?;
    }
    let are_normal = [from, to].iter().all(|name| !name.collection().starts_with("system."));
    if from.db() == to.db()
        && are_normal
        && auth::allows(request, Resource::Database(from.db()), "renameCollectionSameDB").await?
        && (auth::allows(request, source, "find").await? || !auth::allows(request, target, "find").await?)
    {
        return Ok(());
    }
    for (resource, action) in
        [(source, "find"), (source, "dropCollection"), (target, "insert"), (target, "createIndex")]
    {
        auth::require_on(request, resource, action).await?;
    }
    Ok(())
}

fn not_found(namespace: &Namespace) -> Error {
    Error::new(Code::NAMESPACE_NOT_FOUND, format!("ns does not exist: {namespace}"))
}
