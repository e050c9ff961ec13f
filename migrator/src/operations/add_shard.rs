//! `addShard`.

use futures::future::join_all;
use shardgate_backend::records::identity::{self, Identity};
use shardgate_backend::{Role, Server};
use shardgate_config_store::catalog::{Catalog, Shard, ShardName, TopologyChange};
use shardgate_protocol::{Code, Error, Result, Value, doc, is_system_db};

use super::views::views_on;
use super::{Job, Outcome};
use crate::context::Context;
use crate::fence::living;
use crate::{listing, users};

const OLDEST_WIRE_VERSION: i32 = 17;
const LONGEST_NAME: usize = 100;

pub(super) async fn run(job: &Job) -> Result<Outcome> {
    let cx = &job.cx;
    let uri = shardgate_backend::normalise(job.subject()?)?;
    let given = job.command().has("name").then(|| job.text("name").and_then(check_name)).transpose()?;
    let probe = users::probe(cx, &uri, job.inherited().is_some()).await;
    let server = probe.primary().await?;
    let host = host_of(&server);
    check_plain(&server, &host).await?;

    let catalog = cx.catalog();
    let earlier = identity::read(&probe).await?;
    if let Some(listed) = recognise(&catalog, earlier.as_ref(), &host, given.as_ref())? {
        let (shard, outcome) = (listed.name.clone(), Outcome::ok(doc! { "shardAdded" => listed.name }));
        // A bare address must not wipe out the login or the options that the shard was added with.
        let uri = if job.subject()?.contains("://") { uri } else { listed.uri.clone() };
        return Ok(outcome.and(TopologyChange::SetAddress { shard, uri, host }));
    }
    let name = choose_name(&catalog, given, server.description().set_name.as_deref())?;
    let databases = user_databases(&probe).await?;
    check_unshared(cx, &catalog, &databases, &host).await?;
    users::check(cx, &probe).await?;
    let (server_version, max_wire_version) = version_of(&server).await?;
    let mut views = Vec::new();
    for db in &databases {
        views.extend(views_on(&probe, db).await?);
    }

    let wanted = Identity { cluster: catalog.cluster, shard: name.to_string() };
    // An earlier try, or a removal that couldn't reach the server, has left this behind.
    if let Some(stale) = earlier.filter(|earlier| *earlier != wanted) {
        identity::release(&probe, &stale).await?;
    }
    if identity::claim(&probe, &wanted).await? != wanted {
        return Err(illegal(format!("{host} has just been added to another cluster")));
    }

    job.record(doc! { "claimed" => true }, Vec::new()).await?;
    let uri = users::copy_to(cx, &probe).await?;

    let adopted = !databases.is_empty();
    let shard = Shard {
        server_version,
        max_wire_version,
        adopted,
        may_have_direct_clients: adopted,
        ..Shard::new(name.clone(), uri, host.clone())
    };
    let mut outcome = Outcome::ok(doc! { "shardAdded" => name }).and(TopologyChange::AddShard(shard));
    for db in databases {
        outcome = outcome.and(TopologyChange::AdoptDatabase { name: db, primary: name.clone() });
    }
    for (namespace, view) in views {
        outcome = outcome.and(TopologyChange::SetView { namespace, view: Some(view) });
    }
    Ok(outcome.logged("addShard", "", doc! { "name" => name, "host" => host }))
}

/// The server's version and its greatest wire version.
pub(crate) async fn version_of(server: &Server) -> Result<([u32; 3], i32)> {
    let build = server.run(doc! { "buildInfo" => 1, "$db" => "admin" }).await?;
    let hello = server.run(doc! { "hello" => 1, "$db" => "admin" }).await?;
    let mut parts = build.get_array("versionArray").unwrap_or_default().values().filter_map(Value::as_i64);
    let version = [(); 3].map(|()| parts.next().unwrap_or(0) as u32);
    Ok((version, hello.get_i64("maxWireVersion").map_or(OLDEST_WIRE_VERSION, |wire| wire as i32)))
}

/// As `listShards` gives it.
pub(crate) fn host_of(server: &Server) -> String {
    let description = server.description();
    let Some(set) = &description.set_name else { return server.address().into() };
    let mut members = Vec::from_iter(description.members());
    members.sort();
    format!("{set}/{}", members.join(","))
}

async fn check_plain(server: &Server, host: &str) -> Result<()> {
    if server.description().role == Role::Mongos {
        return Err(illegal(format!("{host} is a mongos; a shard must be a plain mongod")));
    }
    let options = server.run(doc! { "getCmdLineOpts" => 1, "$db" => "admin" }).await?;
    match options.get_path("parsed.sharding.clusterRole") {
        Some(role) => Err(illegal(format!(
            "{host} runs with the cluster role {role}; a shard must be a plain mongod, without --shardsvr or --configsvr"
        ))),
        None => Ok(()),
    }
}

/// The shard that the server already is, if this command only repeats its addition.
fn recognise<'a>(
    catalog: &'a Catalog,
    identity: Option<&Identity>,
    host: &str,
    name: Option<&ShardName>,
) -> Result<Option<&'a Shard>> {
    if let Some(other) = identity.filter(|identity| identity.cluster != catalog.cluster) {
        return Err(illegal(format!(
            "{host} is shard {} of another cluster ({}), and may hold only part of its data; if this should be \
             that cluster, start it with the directory that holds its catalog",
            other.shard, other.cluster
        )));
    }
    let Some(listed) = identity.and_then(|identity| catalog.shards.get(&ShardName::from(&*identity.shard)))
    else {
        return match catalog.shards.values().find(|shard| shard.host == host) {
            Some(shard) => Err(illegal(format!(
                "{host} is the address of shard {}, but the server there is another or has lost its data",
                shard.name
            ))),
            None => Ok(None),
        };
    };
    if !is_same_place(&listed.host, host) || name.is_some_and(|name| *name != listed.name) {
        return Err(illegal(format!("{host} is already shard {}, at {}", listed.name, listed.host)));
    }
    Ok(Some(listed))
}

/// A replica set may gain and lose members.
fn is_same_place(listed: &str, host: &str) -> bool {
    match (listed.split_once('/'), host.split_once('/')) {
        (Some((set, members)), Some((other, hosts))) => {
            set == other && hosts.split(',').any(|host| members.split(',').any(|member| member == host))
        }
        // A standalone may have become a replica set.
        (None, Some((_, hosts))) => hosts.split(',').any(|host| host == listed),
        _ => listed == host,
    }
}

fn check_name(name: &str) -> Result<ShardName> {
    if name.is_empty() || name.len() > LONGEST_NAME || name == "config" || name.contains(char::is_control) {
        let message =
            format!("a shard's name has 1 to {LONGEST_NAME} printable characters and is not 'config'");
        return Err(Error::bad_value(message));
    }
    Ok(name.into())
}

fn choose_name(catalog: &Catalog, given: Option<ShardName>, set: Option<&str>) -> Result<ShardName> {
    let is_free = |name: &ShardName| !catalog.shards.contains_key(name);
    match given {
        Some(name) if is_free(&name) => Ok(name),
        Some(name) => Err(illegal(format!("a shard named {name} already exists"))),
        None => {
            let numbered = (0..).map(|number: u32| ShardName::from(&*format!("shard{number:04}")));
            let mut names = set.and_then(|set| check_name(set).ok()).into_iter().chain(numbered);
            Ok(names.find(is_free).expect("numbers outlast shards"))
        }
    }
}

async fn user_databases(shard: &shardgate_backend::Shard) -> Result<Vec<String>> {
    Ok(listing::databases(shard).await?.into_iter().filter(|name| !is_system_db(name)).collect())
}

/// Refuses a database that the catalog lists, or that has been made directly on one of its shards.
async fn check_unshared(cx: &Context, catalog: &Catalog, databases: &[String], host: &str) -> Result<()> {
    if databases.is_empty() {
        return Ok(());
    }
    let list = |shard| async move { user_databases(&*cx.shard(shard)?).await };
    let listing: Vec<_> = living(catalog).map(list).collect();
    let mut taken = Vec::from_iter(catalog.databases.keys().cloned());
    for names in join_all(listing).await {
        taken.extend(names.map_err(|error| error.context("cannot list the cluster's databases"))?);
    }
    match databases.iter().find(|db| taken.iter().any(|other| other.eq_ignore_ascii_case(db))) {
        Some(db) => Err(Error::new(
            Code::OPERATION_FAILED,
            format!("can't add shard '{host}' because a local database '{db}' exists in the cluster too"),
        )),
        None => Ok(()),
    }
}

fn illegal(message: String) -> Error {
    Error::new(Code::ILLEGAL_OPERATION, message)
}
