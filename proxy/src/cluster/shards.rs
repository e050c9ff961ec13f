//! Commands about shards and zones that change only the catalog.

use shardgate_backend::ReadPreference;
use shardgate_config_store::catalog::{MemberChange, ShardName, TopologyChange, ZoneChange};
use shardgate_protocol::{Code, Document, Error, Key, KeyRange, Kind, Result, doc};

use super::config::shard_documents;
use super::store::{current, latest, propose};
use super::{document, subject, text};
use crate::Request;
use crate::auth::{self, Resource};

pub(super) async fn list(request: &Request) -> Result<Document> {
    let mut shards = shard_documents(&*current(&request.proxy).await);
    if let Some(filter) = request.doc_option("filter")?.filter(|filter| !filter.is_empty()) {
        let draining = filter.get_bool("draining").filter(|_| filter.iter().count() == 1);
        let draining =
            draining.ok_or_else(|| Error::bad_value("listShards filters only by {draining: <boolean>}"))?;
        shards.retain(|shard| shard.flag("draining") == draining);
    }
    Ok(doc! { "shards" => shards, "ok" => 1.0 })
}

pub(super) async fn stop_draining(request: &Request) -> Result<Document> {
    propose(request, TopologyChange::SetDraining { shard: shard(request).await?, draining: false }).await
}

/// Lets fencing go on without a server, on an operator's word that it is off.
pub(super) async fn declare_dead(request: &Request) -> Result<Document> {
    let (address, catalog) = (text(request, request.spec.name)?, latest(&request.proxy).await?);
    let mut known = false;
    for shard in catalog.shards.values() {
        let hosts = shard.host.split_once('/').map_or(&*shard.host, |(_, hosts)| hosts);
        known |= hosts.split(',').any(|host| host.eq_ignore_ascii_case(address));
        let backend = request.proxy.unvetted_shard(&catalog, &shard.name)?;
        let member = backend.selected(&ReadPreference::PRIMARY_PREFERRED);
        known |= member
            .is_some_and(|it| it.description().members().any(|host| host.eq_ignore_ascii_case(address)));
    }
    if !known {
        return Err(Error::new(
            Code::HOST_NOT_FOUND,
            format!("no shard has a server {address}; give it as host:port"),
        ));
    }
    propose(request, MemberChange::DeclareDead(address.into())).await
}

pub(super) async fn add_to_zone(request: &Request) -> Result<Document> {
    may_change_zones(request, "shards").await?;
    propose(request, ZoneChange::AddShard { shard: shard(request).await?, zone: zone(request)? }).await
}

pub(super) async fn remove_from_zone(request: &Request) -> Result<Document> {
    may_change_zones(request, "shards").await?;
    propose(request, ZoneChange::RemoveShard { shard: shard(request).await?, zone: zone(request)? }).await
}

pub(super) async fn update_zone_range(request: &Request) -> Result<Document> {
    may_change_zones(request, "tags").await?;
    let bound = |name| document(request, name).map(|values| Key::from(values.to_document()));
    let range = KeyRange { min: bound("min")?, max: bound("max")? };
    let removes = request.body().get("zone").is_some_and(|zone| zone.kind() == Kind::Null);
    let zone = if removes { None } else { Some(zone(request)?) };
    propose(request, ZoneChange::SetRange { namespace: subject(request)?, range, zone }).await
}

async fn may_change_zones(request: &Request, collection: &str) -> Result<()> {
    if auth::allows(request, Resource::Cluster, "enableSharding").await? {
        return Ok(());
    }
    auth::require_on(request, Resource::Collection("config", collection), "update").await
}

async fn shard(request: &Request) -> Result<ShardName> {
    Ok(latest(&request.proxy).await?.shard_called(text(request, request.spec.name)?)?.name.clone())
}

fn zone(request: &Request) -> Result<String> {
    match text(request, "zone")? {
        "" => Err(Error::bad_value("zone name cannot be empty")),
        zone => Ok(zone.into()),
    }
}
