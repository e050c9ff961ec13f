//! The faults. Each is healed before [`strike`] returns.

use std::time::Duration;

use futures::future::join_all;
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use shardgate_testkit::{Cluster, Member, Process, Relay};

use crate::history::History;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Target {
    Proxy,
    Migrator,
    ConfigNode,
    Shard,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Pause,
    Cut,
    Stall,
    HoldReplies,
    /// A primary steps down. What has no secondary loses some replies instead.
    StepDown,
    /// Paused, while the shards lose all their connections. A member that stays so is fenced.
    Vanish,
}

/// Strikes one process, or now and then two of different kinds at once.
pub async fn strike(cluster: &Cluster, rng: &mut StdRng, histories: &[&History]) {
    use Fault::*;
    let count = if rng.random_bool(0.25) { 2 } else { 1 };
    let targets = [Target::Proxy, Target::Migrator, Target::ConfigNode, Target::Shard];
    let strikes = Vec::from_iter(targets.choose_multiple(rng, count).map(|&target| {
        let fault =
            *[Kill, Kill, Kill, Pause, Pause, Cut, Stall, HoldReplies, StepDown, Vanish].choose(rng).unwrap();
        let longest = if matches!(fault, Vanish) { 6000 } else { 3000 };
        (target, rng.random_range(0..6), fault, Duration::from_millis(rng.random_range(50..longest)))
    }));
    let hits_shard = strikes.iter().any(|strike| strike.0 == Target::Shard);
    let mark =
        || histories.iter().filter(|_| hits_shard).for_each(|history| history.shard_fault_begins_or_ends());
    mark();
    join_all(strikes.iter().map(async |&(target, which, fault, length)| {
        println!("{} {fault:?} {target:?} {which} for {length:?}", bson::DateTime::now());
        if matches!(fault, Vanish) {
            let servers = cluster.shards.iter().flat_map(|shard| &shard.servers);
            let lose = async {
                tokio::time::sleep(Duration::from_millis(20)).await;
                servers.for_each(|server| server.relay().drop_connections());
            };
            tokio::join!(hit(cluster, target, which, Pause, length), lose);
        } else {
            hit(cluster, target, which, fault, length).await;
        }
    }))
    .await;
    mark();
}

async fn hit(cluster: &Cluster, target: Target, which: usize, fault: Fault, length: Duration) {
    match target {
        Target::Proxy => strike_member(&cluster.proxies, which, fault, length).await,
        Target::Migrator => strike_member(&cluster.migrators, which, fault, length).await,
        Target::ConfigNode => strike_config_node(cluster, which, fault, length).await,
        Target::Shard => strike_shard(cluster, which, fault, length).await,
    }
}

async fn strike_member(members: &[Member], which: usize, fault: Fault, length: Duration) {
    let member = &members[which % members.len()];
    if inflict(member, &Vec::from_iter(&member.config_relays), fault, length).await {
        member.restart().await;
    }
}

async fn strike_config_node(cluster: &Cluster, which: usize, fault: Fault, length: Duration) {
    let which = which % cluster.config_nodes.len();
    let clients = cluster.proxies.iter().chain(&cluster.migrators);
    let relays = Vec::from_iter(clients.map(|member| &member.config_relays[which]));
    if inflict(&cluster.config_nodes[which], &relays, fault, length).await {
        cluster.config_nodes[which].restart().await;
    }
}

async fn strike_shard(cluster: &Cluster, which: usize, fault: Fault, length: Duration) {
    let shard = &cluster.shards[which % cluster.shards.len()];
    let primary = shard.primary().await;
    if matches!(fault, Fault::StepDown) && shard.servers.len() > 1 {
        shard.step_down().await;
    } else if inflict(primary, &[primary.relay()], fault, length).await {
        primary.restart().await;
    }
    shard.primary().await;
}

/// Returns whether the process needs a restart.
async fn inflict(process: &Process, relays: &[&Relay], fault: Fault, length: Duration) -> bool {
    match fault {
        Fault::Kill => process.kill(),
        Fault::Pause | Fault::Vanish => process.pause(),
        Fault::Cut => relays.iter().for_each(|relay| relay.cut()),
        Fault::Stall => relays.iter().for_each(|relay| relay.stall()),
        Fault::HoldReplies | Fault::StepDown => relays.iter().for_each(|relay| relay.hold_replies()),
    }
    tokio::time::sleep(length).await;
    // Requests have been carried out, and their replies never come.
    if matches!(fault, Fault::StepDown) {
        relays.iter().for_each(|relay| relay.drop_connections());
    }
    relays.iter().for_each(|relay| relay.mend());
    process.resume();
    matches!(fault, Fault::Kill)
}
