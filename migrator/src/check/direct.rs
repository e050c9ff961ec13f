//! Finds the applications that still talk to an adopted server and not to a proxy. Once data has left
//! that server, they would read part of it and write where nobody looks.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use shardgate_backend::{Cursor, member_named};
use shardgate_config_store::catalog::{ShardName, TopologyChange};
use shardgate_protocol::{Code, Doc, Document, Error, Result, Value, doc};

use crate::context::Context;

/// How many applications an error names.
const NAMED: usize = 10;

/// The drivers with which servers talk to each other.
const SERVERS: [&str; 2] = ["NetworkInterfaceTL", "MongoDB Internal Client"];

/// How the names of monitoring programs start, in lower case.
#[rustfmt::skip]
const MONITORS: [&str; 10] = [
    "mongostat", "mongotop", "mongodb_exporter", "mongodb-exporter", "mongodb monitoring module",
    "mongodb automation agent", "pmm-agent", "qan-mongodb", "datadog", "telegraf",
];

/// Roles that reach none of the users' data.
const HARMLESS_ROLES: [(&str, &str); 3] =
    [("clusterMonitor", "admin"), ("hostManager", "admin"), ("read", "local")];

/// The connections that one program has from one host.
#[derive(Debug, PartialEq)]
struct Application {
    /// Of one of its connections.
    address: String,
    name: String,
    connections: usize,
    /// Each as `db.name`.
    users: BTreeSet<String>,
}

/// Call this before data leaves `shard`. It fails while applications use the shard directly, until it
/// has once found none.
pub(crate) async fn ensure_gone(cx: &Context, shard: &ShardName, force: bool) -> Result<()> {
    if force || !cx.catalog().shard(shard)?.may_have_direct_clients {
        return Ok(());
    }
    let found = find(cx, shard).await?;
    if found.is_empty() {
        return cx.propose(TopologyChange::DirectClientsGone(shard.clone())).await.map(drop);
    }
    let mut names: Vec<String> =
        found.iter().take(NAMED).map(|it| format!("{:?} at {}", it.name, it.address)).collect();
    names.extend((found.len() > NAMED).then(|| format!("{} more", found.len() - NAMED)));
    let message = format!(
        "data can't leave shard {shard} while applications are connected to it directly: {}. Point them at a \
         proxy; a move by hand also takes force: true",
        names.join(", ")
    );
    Err(Error::new(Code::ILLEGAL_OPERATION, message))
}

/// The reply to `{directClients: 1}`.
pub(crate) async fn report(cx: &Context) -> Document {
    let catalog = cx.catalog();
    let adopted = catalog.shards.values().filter(|shard| shard.adopted);
    let found = join_all(adopted.map(|shard| async move { (shard, find(cx, &shard.name).await) })).await;
    let mut clients = Vec::new();
    for (shard, applications) in found {
        clients.extend(applications.unwrap_or_default().into_iter().map(|application| {
            doc! {
                "shard" => shard.name,
                "address" => application.address,
                "application" => application.name,
                "connections" => application.connections,
                "blocksMoves" => shard.may_have_direct_clients,
            }
        }));
    }
    doc! { "clients" => clients, "ok" => 1.0 }
}

async fn find(cx: &Context, shard: &ShardName) -> Result<Vec<Application>> {
    let backend = cx.shard(shard)?;
    let fields = doc! {
        "client" => 1,
        "effectiveUsers" => 1,
        "clientMetadata.application" => 1,
        "clientMetadata.driver" => 1,
        "active" => 1,
        "heartbeat" => doc! { "$or" => ["$command.hello", "$command.isMaster", "$command.ismaster"] },
    };
    let pipeline = [
        doc! { "$currentOp" => doc! { "allUsers" => true, "idleConnections" => true } },
        doc! { "$project" => fields },
    ];
    let list = doc! { "aggregate" => 1, "pipeline" => pipeline, "cursor" => doc! {}, "$db" => "admin" };
    let mut connections = Vec::new();
    // A member that is down has no clients.
    for server in backend.servers().await?.into_iter().filter(|server| server.description().is_readable()) {
        connections.extend(Cursor::open(server, list.clone()).await?.collect().await?);
    }
    let mut found = applications(&connections);
    if found.iter().any(|application| !application.users.is_empty()) {
        let users =
            doc! { "find" => "system.users", "projection" => doc! { "roles" => 1 }, "$db" => "admin" };
        let users = backend.read_all(users).await?;
        let harmless = |name: &String| {
            name == "local.__system"
                || users.iter().any(|it| it.get_str("_id") == Some(name) && only_monitors(it.doc()))
        };
        found.retain(|application| application.users.is_empty() || !application.users.iter().all(harmless));
    }
    Ok(found)
}

fn applications(connections: &[Document]) -> Vec<Application> {
    let mut found = BTreeMap::new();
    for connection in connections.iter().filter(|connection| !connection.flag("heartbeat")) {
        let text = |path| connection.get_path(path).and_then(Value::as_str);
        let (Some(address), driver) = (text("client"), text("clientMetadata.driver.name")) else { continue };
        let name = text("clientMetadata.application.name").or(driver).unwrap_or("unnamed");
        // A connection that has said nothing may be Shardgate's own, just opened, or a port check.
        if (driver.is_none() && !connection.flag("active"))
            || member_named(name).is_some()
            || SERVERS.iter().any(|server| driver.is_some_and(|driver| driver.starts_with(server)))
            || MONITORS.iter().any(|monitor| name.to_lowercase().starts_with(monitor))
        {
            continue;
        }
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let application = found.entry((host, name, driver)).or_insert_with(|| Application {
            address: address.into(),
            name: name.into(),
            connections: 0,
            users: BTreeSet::new(),
        });
        application.connections += 1;
        let users = connection.get_array("effectiveUsers").unwrap_or_default().docs();
        application
            .users
            .extend(users.filter_map(|it| Some(format!("{}.{}", it.get_str("db")?, it.get_str("user")?))));
    }
    found.into_values().collect()
}

fn only_monitors(user: Doc<'_>) -> bool {
    let mut roles = user.get_array("roles").unwrap_or_default().docs();
    roles.all(|role| {
        role.get_str("role").zip(role.get_str("db")).is_some_and(|role| HARMLESS_ROLES.contains(&role))
    })
}

#[cfg(test)]
mod tests {
    use shardgate_backend::app_name;
    use shardgate_protocol::Id;

    use super::*;

    fn connection(address: &str, application: Option<&str>, driver: &str) -> Document {
        let metadata =
            doc! { "application" => doc! { "name" => application }, "driver" => doc! { "name" => driver } };
        doc! { "client" => address, "clientMetadata" => metadata }
    }

    #[test]
    fn replication_monitoring_and_our_own_connections_do_not_count() {
        let found = applications(&[
            connection("10.0.0.1:1", Some("shop"), "nodejs"),
            connection("10.0.0.1:2", Some("shop"), "nodejs"),
            connection("10.0.0.2:1", None, "PyMongo"),
            connection("10.0.0.3:1", Some("OplogFetcher"), "MongoDB Internal Client"),
            connection("10.0.0.3:2", None, "NetworkInterfaceTL-ReplNetwork"),
            connection("10.0.0.4:1", Some("mongodb_exporter"), "mongo-go-driver"),
            connection("10.0.0.5:1", Some(&app_name(Id::random())), "shardgate"),
            connection("10.0.0.6:1", Some("idle"), "nodejs").with("heartbeat", true),
            doc! { "client" => "10.0.0.7:1" },
            doc! { "active" => true },
        ]);
        let found: Vec<_> = found.iter().map(|it| (&*it.address, &*it.name, it.connections)).collect();
        assert_eq!(found, [("10.0.0.1:1", "shop", 2), ("10.0.0.2:1", "PyMongo", 1)]);
    }
}
