//! Finding a shard for a database that the catalog doesn't list.

use std::time::Duration;

use futures::future::join_all;
use shardgate_config_store::catalog::{Catalog, ShardName, TopologyChange};
use shardgate_protocol::{Code, Document, Error, Namespace, Result, doc, is_system_db};
use tokio::time::timeout;

use crate::gate::Access;
use crate::{Proxy, target};

/// How long a request waits for the config store when the shards can answer without it.
const STORE_PATIENCE: Duration = Duration::from_secs(1);

/// Lists `db` on the shard that has it or, for a write, on the one with least data.
/// A read of a database that exists nowhere changes nothing.
pub(crate) async fn place(proxy: &Proxy, db: &str, access: Access) -> Result<()> {
    let synced = timeout(STORE_PATIENCE, proxy.membership.sync()).await.ok().and_then(Result::ok);
    crate::member::adopt_latest(proxy);
    let catalog = proxy.gate.catalog();
    if catalog.databases.contains_key(db) {
        return Ok(());
    }
    if let Some(other) = catalog.databases.keys().find(|other| other.eq_ignore_ascii_case(db)) {
        let message =
            format!("db already exists with different case already have: [{other}] trying to create [{db}]");
        return if access == Access::Write {
            Err(Error::new(Code::DATABASE_DIFFER_CASE, message))
        } else {
            Ok(())
        };
    }
    target::any_shard(&catalog)?;

    let mut holders = Vec::new();
    let mut sizes = Vec::new();
    let mut failure = Error::new(Code::SHARD_NOT_FOUND, "every shard is being removed");
    for (shard, listing) in list_on_each(proxy, &catalog, access).await {
        match listing {
            Ok(listing) => {
                let all = listing.get_array("databases").unwrap_or_default();
                let mut users = all.docs().filter(|entry| !entry.get_str("name").is_some_and(is_system_db));
                holders.extend(users.clone().any(|entry| entry.get_str("name") == Some(db)).then_some(shard));
                sizes.push((
                    users.by_ref().filter_map(|entry| entry.get_i64("sizeOnDisk")).sum::<i64>(),
                    shard,
                ));
            }
            // With a current catalog, only a server that applications used directly can have it.
            Err(error) if synced.is_some() && !catalog.shards[shard].adopted => failure = error,
            Err(error) => return Err(error.context(format!("cannot tell which shard has database {db}"))),
        }
    }
    let create =
        |primary: &ShardName| TopologyChange::CreateDatabase { name: db.into(), primary: primary.clone() };
    match holders[..] {
        [] if access == Access::Read => return Ok(()),
        [] => {
            let open = sizes.iter().filter(|(_, shard)| !catalog.shards[*shard].draining);
            let none = || failure.context(format!("no shard can take database {db}"));
            proxy.membership.propose(create(open.min().ok_or_else(none)?.1)).await?;
        }
        // Moving or sharding it would need this proxy at a barrier, so what the shard says stays true.
        [holder] if synced.is_none() => proxy.gate.assume(create(holder).into()),
        [holder] => drop(proxy.membership.propose(create(holder)).await?),
        _ => {
            let message = format!("database {db} was created past Shardgate on several shards: {holders:?}");
            return Err(Error::new(Code::OPERATION_FAILED, message));
        }
    }
    crate::member::adopt_latest(proxy);
    Ok(())
}

/// Each server has an `admin` of its own, so nothing there would follow a move or outlive its shard.
/// `mongorestore` passes users and roles through two collections there.
pub(crate) fn check_writable(namespace: &Namespace) -> Result<()> {
    if namespace.db() == "admin" && !matches!(namespace.collection(), "tempusers" | "temproles") {
        return Err(Error::unsupported(format!(
            "writing to {namespace}: keep data in another database than admin"
        )));
    }
    Ok(())
}

async fn list_on_each<'a>(
    proxy: &Proxy,
    catalog: &'a Catalog,
    access: Access,
) -> Vec<(&'a ShardName, Result<Document>)> {
    let list = doc! { "listDatabases" => 1, "nameOnly" => access == Access::Read, "$db" => "admin" };
    let ask = async |name| (name, async { proxy.shard(catalog, name)?.run(list.clone()).await }.await);
    join_all(catalog.shards.keys().map(ask)).await
}
