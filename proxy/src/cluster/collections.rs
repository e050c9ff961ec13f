//! Commands that say how a database or a collection is placed.

use shardgate_config_store::catalog::TopologyChange;
use shardgate_protocol::{Code, Document, Error, KeyPattern, Result};

use super::store::{hand_over, latest, propose};
use super::{check_users_db, document, subject, text};
use crate::commands::ok;
use crate::gate::Access;
use crate::{Request, advice, databases};

/// Gives a database its primary. Sharding a collection doesn't need it.
pub(super) async fn enable_sharding(request: &Request) -> Result<Document> {
    let (proxy, db) = (&request.proxy, text(request, request.spec.name)?);
    check_users_db(request, db)?;
    if !request.body().has("primaryShard") {
        return databases::place(proxy, db, Access::Write).await.map(|()| ok());
    }
    // A shard that has the database already is its primary.
    databases::place(proxy, db, Access::Read).await?;
    let catalog = latest(proxy).await?;
    let wanted = &catalog.recipient(text(request, "primaryShard")?)?.name;
    if let Some(other) = catalog.databases.keys().find(|other| *other != db && other.eq_ignore_ascii_case(db))
    {
        return Err(Error::new(
            Code::DATABASE_DIFFER_CASE,
            format!("db already exists with different case: {other}"),
        ));
    }
    propose(request, TopologyChange::CreateDatabase { name: db.into(), primary: wanted.clone() }).await?;
    match proxy.gate.catalog().primary(db)? {
        primary if primary == wanted => Ok(ok()),
        primary => {
            let message =
                format!("database already created on a primary which is different from {wanted}: {primary}");
            Err(Error::new(Code::NAMESPACE_EXISTS, message))
        }
    }
}

pub(super) async fn shard(request: &Request) -> Result<Document> {
    let namespace = subject(request)?;
    KeyPattern::parse(document(request, "key")?)?;
    advice::refuse_unless_forced(request, &namespace).await?;
    databases::place(&request.proxy, namespace.db(), Access::Write).await?;
    hand_over(request).await
}

pub(super) async fn reshard(request: &Request) -> Result<Document> {
    let (namespace, catalog) = (subject(request)?, latest(&request.proxy).await?);
    let key = KeyPattern::parse(document(request, "key")?)?;
    let collection =
        catalog.sharded(&namespace).map_err(|error| Error { code: Code::NAMESPACE_NOT_FOUND, ..error })?;
    if collection.key.fields() == key.fields() && !request.body().flag("forceRedistribution") {
        return Ok(ok());
    }
    Err(Error::unsupported(
        "reshardCollection: add fields with refineCollectionShardKey, or use unshardCollection and then \
         shardCollection, which needs one shard with room for the whole collection",
    ))
}

/// A command on one existing collection that the migrator carries out.
pub(super) async fn change(request: &Request) -> Result<Document> {
    databases::place(&request.proxy, subject(request)?.db(), Access::Read).await?;
    hand_over(request).await
}

pub(super) async fn move_primary(request: &Request) -> Result<Document> {
    let db = text(request, request.spec.name)?;
    check_users_db(request, db)?;
    databases::place(&request.proxy, db, Access::Read).await?;
    hand_over(request).await
}
