//! Cluster commands and DDL that must finish even if a process dies halfway.
//!
//! A proxy lists the command in the catalog, and the active migrator runs it under a lock. Its
//! successor runs it again from the start, so each step here either can be repeated or is guarded by
//! what the operation has [recorded](Job::record).

mod add_shard;
mod copies;
mod drop;
mod first_chunks;
mod indexes;
mod job;
mod key_rules;
mod mirror;
mod move_primary;
mod placement;
mod ranges;
mod refine;
mod remove_shard;
mod rename;
mod runner;
mod shard_collection;
mod views;

use futures::future::BoxFuture;
use shardgate_config_store::catalog::{BALANCER_MOVE, Scope};
use shardgate_protocol::{Namespace, Result};

pub(crate) use self::add_shard::{host_of, version_of};
pub(crate) use self::job::{Job, Outcome};
pub(crate) use self::mirror::mirror_collection;
pub(crate) use self::runner::run;

struct Kind {
    name: &'static str,
    /// What it locks from its start to its end.
    locks: fn(&Job) -> Result<Vec<Scope>>,
    run: fn(&Job) -> BoxFuture<'_, Result<Outcome>>,
}

#[rustfmt::skip]
const KINDS: &[Kind] = &[
    Kind { name: "addShard", locks: topology, run: |job| Box::pin(add_shard::run(job)) },
    Kind { name: "removeShard", locks: topology, run: |job| Box::pin(remove_shard::run(job)) },
    Kind { name: "shardCollection", locks: collection, run: |job| Box::pin(shard_collection::run(job)) },
    Kind { name: "refineCollectionShardKey", locks: collection, run: |job| Box::pin(refine::run(job)) },
    Kind { name: "split", locks: nothing, run: |job| Box::pin(ranges::halve(job)) },
    Kind { name: "moveRange", locks: nothing, run: |job| Box::pin(ranges::move_by_hand(job)) },
    Kind { name: BALANCER_MOVE, locks: nothing, run: |job| Box::pin(ranges::move_for_balancer(job)) },
    Kind { name: "moveCollection", locks: collection, run: |job| Box::pin(placement::move_collection(job)) },
    Kind { name: "unshardCollection", locks: collection, run: |job| Box::pin(placement::unshard(job)) },
    Kind { name: "movePrimary", locks: move_primary::locks, run: |job| Box::pin(move_primary::run(job)) },
    Kind { name: "create", locks: collection, run: |job| Box::pin(views::alter(job)) },
    Kind { name: "collMod", locks: collection, run: |job| Box::pin(indexes::modify(job)) },
    Kind { name: "createIndexes", locks: collection, run: |job| Box::pin(indexes::create(job)) },
    Kind { name: "dropIndexes", locks: collection, run: |job| Box::pin(indexes::drop(job)) },
    Kind { name: "drop", locks: collection, run: |job| Box::pin(drop::collection(job)) },
    Kind { name: "dropDatabase", locks: database, run: |job| Box::pin(drop::database(job)) },
    Kind { name: "renameCollection", locks: rename::locks, run: |job| Box::pin(rename::run(job)) },
    Kind { name: "_changeUsers", locks: nothing, run: |job| Box::pin(change_users(job)) },
];

async fn change_users(job: &Job) -> Result<Outcome> {
    crate::users::run(&job.cx, &job.operation).await.map(Outcome::ok)
}

/// For an operation that takes its own locks.
fn nothing(_: &Job) -> Result<Vec<Scope>> {
    Ok(Vec::new())
}

/// Nothing in `admin` is ever placed, so its lock stands for the list of shards.
fn topology(_: &Job) -> Result<Vec<Scope>> {
    Ok(vec![Scope::Database("admin".into())])
}

fn database(job: &Job) -> Result<Vec<Scope>> {
    Ok(vec![Scope::Database(job.db().into())])
}

fn collection(job: &Job) -> Result<Vec<Scope>> {
    Ok(scope_of(&job.namespace()?))
}

/// `system.views` stands for every view of its database.
fn scope_of(namespace: &Namespace) -> Vec<Scope> {
    match namespace.collection() {
        views::DEFINITIONS => vec![Scope::Database(namespace.db().into())],
        _ => vec![Scope::Collection(namespace.clone())],
    }
}
