//! Cluster commands, DDL and the `config` database.
//!
//! What changes only the catalog is proposed from here. What must also change shards is [submitted](submit)
//! to the migrator, which uses Shardgate's own account: the client's privileges are checked first.

mod balancing;
mod chunks;
mod collections;
pub(crate) mod config;
mod ddl;
mod existing_indexes;
mod shards;
mod store;

use shardgate_protocol::{Code, Doc, Error, Namespace, Result, is_system_db};

pub(crate) use store::{ask_any_migrator, ask_migrator, current, submit};

use crate::Request;
use crate::commands::{Needs, Spec};
use crate::request::{check_db, missing_field, wrong_type};

macro_rules! command {
    ($name:literal, $needs:expr, $handler:path) => {
        Spec::new($name, $needs, |request| Box::pin(async move { $handler(&request).await }))
    };
}

#[rustfmt::skip]
pub(crate) const COMMANDS: &[Spec] = &[
    command!("addShard", Needs::Cluster("addShard"), store::hand_over).admin_only(),
    command!("removeShard", Needs::Cluster("removeShard"), store::hand_over).admin_only(),
    command!("stopShardDraining", Needs::Cluster("removeShard"), shards::stop_draining).admin_only(),
    command!("declareServerDead", Needs::Cluster("removeShard"), shards::declare_dead).admin_only(),
    command!("listShards", Needs::Cluster("listShards"), shards::list).admin_only().reads(),
    command!("flushRouterConfig", Needs::Cluster("flushRouterConfig"), store::flush).admin_only(),
    command!("addShardToZone", Needs::Login, shards::add_to_zone).admin_only(),
    command!("removeShardFromZone", Needs::Login, shards::remove_from_zone).admin_only(),
    command!("updateZoneKeyRange", Needs::Login, shards::update_zone_range).admin_only(),

    command!("enableSharding", Needs::Namespace("enableSharding"), collections::enable_sharding).admin_only(),
    command!("shardCollection", Needs::Namespace("enableSharding"), collections::shard).admin_only(),
    command!("reshardCollection", Needs::Namespace("reshardCollection"), collections::reshard).admin_only(),
    command!("refineCollectionShardKey", Needs::Namespace("refineCollectionShardKey"), collections::change).admin_only(),
    command!("moveCollection", Needs::Namespace("moveChunk"), collections::change).admin_only(),
    command!("unshardCollection", Needs::Namespace("moveChunk"), collections::change).admin_only(),
    command!("movePrimary", Needs::Namespace("moveChunk"), collections::move_primary).admin_only(),

    command!("split", Needs::Namespace("splitChunk"), chunks::split).admin_only(),
    command!("mergeChunks", Needs::Namespace("splitChunk"), chunks::merge).admin_only(),
    command!("mergeAllChunksOnShard", Needs::Namespace("splitChunk"), chunks::merge_all).admin_only(),
    command!("clearJumboFlag", Needs::Namespace("clearJumboFlag"), chunks::clear_jumbo).admin_only(),
    command!("moveChunk", Needs::Namespace("moveChunk"), chunks::move_chunk).admin_only(),
    command!("moveRange", Needs::Namespace("moveChunk"), chunks::move_range).admin_only(),

    command!("balancerStart", Needs::Login, balancing::start).admin_only(),
    command!("balancerStop", Needs::Login, balancing::stop).admin_only(),
    command!("balancerStatus", Needs::Login, balancing::status).admin_only().reads(),
    command!("balancerCollectionStatus", Needs::Namespace("enableSharding"), balancing::collection_status).admin_only().reads(),
    command!("configureCollectionBalancing", Needs::Namespace("enableSharding"), balancing::configure).admin_only(),
    command!("setAllowMigrations", Needs::Namespace("moveChunk"), balancing::allow_migrations).admin_only(),

    command!("create", Needs::Login, ddl::create).in_transactions(),
    command!("createIndexes", Needs::Collection("createIndex"), ddl::create_indexes).in_transactions(),
    command!("dropIndexes", Needs::Collection("dropIndex"), ddl::drop_indexes),
    command!("collMod", Needs::Collection("collMod"), ddl::modify),
    command!("drop", Needs::Collection("dropCollection"), ddl::drop_collection),
    command!("dropDatabase", Needs::Database("dropDatabase"), ddl::drop_database),
    command!("renameCollection", Needs::Login, ddl::rename).admin_only(),
];

/// The collection that a field names in full, which must be a client's own.
fn named(request: &Request, field: &str) -> Result<Namespace> {
    let namespace = Namespace::parse(text(request, field)?)?;
    check_users_db(request, namespace.db()).map(|()| namespace)
}

/// The collection that the command's first field names in full.
fn subject(request: &Request) -> Result<Namespace> {
    named(request, request.spec.name)
}

fn check_users_db(request: &Request, db: &str) -> Result<()> {
    check_db(db)?;
    if is_system_db(db) {
        return Err(Error::new(
            Code::ILLEGAL_OPERATION,
            format!("{} can't be used on database {db}", request.spec.name),
        ));
    }
    Ok(())
}

fn text<'a>(request: &'a Request, field: &str) -> Result<&'a str> {
    let value = request.body().get(field).ok_or_else(|| missing_field(request.spec.name, field))?;
    value.as_str().ok_or_else(|| wrong_type(request.spec.name, field, "a string"))
}

fn document<'a>(request: &'a Request, field: &str) -> Result<Doc<'a>> {
    request.doc_option(field)?.ok_or_else(|| missing_field(request.spec.name, field))
}
