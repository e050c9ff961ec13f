//! `shardgateStatus`: the whole cluster in one reply, whatever part of it is down.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use futures::{StreamExt, stream};
use shardgate_backend::Shard as Backend;
use shardgate_config_store::NodeReport;
use shardgate_config_store::catalog::{Catalog, Collection, Member, Role, Shard, ShardName, Version};
use shardgate_protocol::{Doc, Document, Id, Namespace, Result, doc, is_system_db};

use super::{ask_other_proxies, briefly, size_pipeline};
use crate::cluster::ask_migrator;
use crate::commands::Needs;
use crate::{Proxy, Request, auth};

/// Commands at once on each shard.
const AT_ONCE: usize = 8;

#[derive(Clone, Copy, Default)]
struct Size {
    documents: i64,
    bytes: i64,
}

/// What one shard holds. A size that it didn't give in time is absent.
#[derive(Default)]
struct Holdings {
    total: Option<Size>,
    collections: BTreeMap<Namespace, Size>,
}

pub(super) async fn report(request: Arc<Request>) -> Result<Document> {
    auth::require(&request, Needs::Cluster("listShards")).await?;
    let (proxy, catalog) = (&*request.proxy, request.proxy.gate.catalog());
    let surveys = Vec::from_iter(catalog.shards.keys().map(|shard| survey(proxy, &catalog, shard)));
    let (holdings, nodes, connected, mut clients, moves, direct, load) = tokio::join!(
        join_all(surveys),
        briefly(proxy.membership.nodes()),
        briefly(proxy.membership.connected()),
        ask_other_proxies(proxy, doc! { "clients" => 1 }),
        briefly(ask_migrator(proxy, doc! { "moveStatus" => 1 })),
        briefly(ask_migrator(proxy, doc! { "directClients" => 1 })),
        briefly(ask_migrator(proxy, doc! { "loadStatus" => 1 })),
    );
    clients.insert(proxy.membership.id(), proxy.clients.summary(proxy));
    let holdings: Vec<(&Arc<Shard>, Result<Holdings>)> = catalog.shards.values().zip(holdings).collect();

    let mut blockers = Vec::new();
    match (&connected, &moves) {
        (Err(_), _) => blockers.push(
            "the config store has no leader within this proxy's reach; traffic goes on, but moves and DDL wait".into(),
        ),
        (_, Err(_)) => blockers.push("no active migrator answers, so moves and DDL wait; start `shardgate migrator`".into()),
        (_, Ok(moves)) => {
            let listed = moves.get_array("blockers").unwrap_or_default().values();
            blockers.extend(listed.filter_map(|blocker| blocker.as_str().map(String::from)));
        }
    }
    let connected = connected.ok().map(BTreeMap::from_iter);
    let members =
        catalog.members.values().map(|it| member(&catalog, it, connected.as_ref(), clients.get(&it.id)));
    let users_collections = catalog.collections.values().filter(|it| !is_system_db(it.namespace.db()));
    let (moves, direct) = (moves.unwrap_or_default(), direct.unwrap_or_default());
    let listed = |reply, name| Document::get_array(reply, name).unwrap_or_default().as_array_value();
    Ok(doc! {
        "cluster" => catalog.cluster.to_string(),
        "version" => catalog.version,
        "balancer" => !catalog.settings.balancer_stopped,
        "shards" => Vec::from_iter(holdings.iter().map(|(it, holdings)| shard(&catalog, it, holdings))),
        "collections" => Vec::from_iter(users_collections.map(|it| collection(it, &holdings))),
        "members" => Vec::from_iter(members),
        "configNodes" => Vec::from_iter(nodes.iter().flatten().map(node)),
        "moves" => listed(&moves, "moves"),
        "operations" => Vec::from_iter(catalog.unfinished().map(|operation| operation.name())),
        "directClients" => listed(&direct, "clients"),
        "blockers" => blockers,
        "hotSpots" => hot_spots(&load.unwrap_or_default()),
        "ok" => 1.0,
    })
}

/// Without their keys, which are data.
fn hot_spots(load: &Document) -> Vec<Document> {
    load.get_array("findings").unwrap_or_default().docs().map(|it| it.without(&["key"]).finish()).collect()
}

async fn survey(proxy: &Proxy, catalog: &Catalog, name: &ShardName) -> Result<Holdings> {
    let backend = proxy.unvetted_shard(catalog, name)?;
    let listing =
        briefly(backend.run(doc! { "listDatabases" => 1, "nameOnly" => true, "$db" => "admin" })).await?;
    let names = listing.get_array("databases").unwrap_or_default().docs().filter_map(|it| it.get_str("name"));
    let totals = Vec::from_iter(names.filter(|db| !is_system_db(db)).map(|db| database_size(&backend, db)));
    let present = catalog.collections.values().filter(|collection| collection.involves(name));
    let parts = Vec::from_iter(present.map(|collection| collection_size(&backend, &collection.namespace)));

    let mut holdings = Holdings::default();
    let measuring = async {
        let totals: Vec<Option<Size>> = stream::iter(totals).buffer_unordered(AT_ONCE).collect().await;
        holdings.total = totals.into_iter().try_fold(Size::default(), |sum, size| {
            size.map(|size| Size { documents: sum.documents + size.documents, bytes: sum.bytes + size.bytes })
        });
        let mut parts = stream::iter(parts).buffer_unordered(AT_ONCE);
        while let Some(part) = parts.next().await {
            holdings.collections.extend(part);
        }
        Ok(())
    };
    briefly(measuring).await.ok();
    Ok(holdings)
}

async fn database_size(backend: &Backend, db: &str) -> Option<Size> {
    Some(Size::read(
        backend.run(doc! { "dbStats" => 1, "$db" => db }).await.ok()?.doc(),
        "objects",
        "dataSize",
    ))
}

async fn collection_size(backend: &Backend, namespace: &Namespace) -> Option<(Namespace, Size)> {
    let (collection, db) = (namespace.collection(), namespace.db());
    let command =
        doc! { "aggregate" => collection, "pipeline" => size_pipeline(), "cursor" => doc! {}, "$db" => db };
    Some((namespace.clone(), Size::read(backend.read_all(command).await.ok()?.pop()?.doc(), "count", "size")))
}

impl Size {
    fn read(stats: Doc<'_>, documents: &str, bytes: &str) -> Size {
        let number = |name| stats.get_f64(name).unwrap_or(0.0).max(0.0) as i64;
        Size { documents: number(documents), bytes: number(bytes) }
    }
}

fn shard(catalog: &Catalog, shard: &Shard, holdings: &Result<Holdings>) -> Document {
    let owned = catalog
        .collections
        .values()
        .filter(|it| !it.is_entries())
        .flat_map(|collection| collection.chunks.owners());
    let size = holdings.as_ref().ok().and_then(|holdings| holdings.total);
    doc! {
        "name" => shard.name,
        "host" => shard.host,
        "version" => shard.server_version.map(|part| part.to_string()).join("."),
        "error" => holdings.as_ref().err().map(|error| &error.message),
        "adopted" => shard.adopted,
        "draining" => shard.draining,
        "zones" => shard.zones,
        "databases" => catalog.databases.values().filter(|database| database.primary == shard.name).count(),
        "chunks" => owned.filter(|(owner, _)| **owner == shard.name).map(|(_, chunks)| chunks).sum::<usize>(),
        "documents" => size.map(|size| size.documents),
        "bytes" => size.map(|size| size.bytes),
    }
}

fn collection(collection: &Collection, holdings: &[(&Arc<Shard>, Result<Holdings>)]) -> Document {
    let parts = collection.chunks.owners().map(|(owner, chunks)| {
        let held =
            holdings.iter().find(|(shard, _)| shard.name == *owner).and_then(|(_, it)| it.as_ref().ok());
        let size = held.and_then(|held| held.collections.get(&collection.namespace));
        doc! {
            "name" => owner,
            "chunks" => chunks,
            "documents" => size.map(|size| size.documents),
            "bytes" => size.map(|size| size.bytes),
        }
    });
    doc! {
        "ns" => collection.namespace,
        "key" => (!collection.unsplittable).then(|| collection.key.declared()),
        "balanced" => !collection.balancing.off && !collection.balancing.frozen,
        "buildingIndex" => collection.is_building_index(),
        "jumboChunks" => collection.chunks.iter().filter(|chunk| chunk.jumbo).count(),
        "shards" => Vec::from_iter(parts),
    }
}

fn member(
    catalog: &Catalog,
    member: &Member,
    connected: Option<&BTreeMap<Id, Version>>,
    clients: Option<&Document>,
) -> Document {
    let has = connected.map(|connected| connected.get(&member.id));
    doc! {
        "id" => member.id.to_string(),
        "role" => if member.role == Role::Proxy { "proxy" } else { "migrator" },
        "address" => member.address,
        "active" => member.role == Role::Proxy || catalog.migrator == Some(member.id),
        "connected" => has.map(|version| version.is_some()),
        "versionsBehind" => has.flatten().map(|version| catalog.version.saturating_sub(*version)),
        "connections" => clients.and_then(|clients| clients.get("connections")),
    }
}

fn node(node: &NodeReport) -> Document {
    doc! {
        "address" => node.address,
        "leader" => node.leader,
        "voter" => node.voter,
        "error" => node.version.as_ref().err(),
    }
}
