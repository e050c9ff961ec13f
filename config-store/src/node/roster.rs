//! Adding and removing nodes while the group runs. Each request can be repeated, to finish one
//! that an election interrupted.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use openraft::ChangeMembers;
use shardgate_protocol::{Code, Error};
use tokio::time::timeout;
use tracing::info;

use super::Core;
use super::addresses::{check_form, is_local};
use crate::errors::illegal;
use crate::raft::{NodeId, Seat, addresses};
use crate::rpc::{Failure, Link, NodeReport, Status};

const CATCH_UP: Duration = Duration::from_secs(90);
const PROBE: Duration = Duration::from_secs(2);

pub(super) async fn report(core: &Core) -> Vec<NodeReport> {
    let roster = core.roster();
    let seats: Vec<(NodeId, String)> = roster.nodes().map(|(id, seat)| (*id, seat.address.clone())).collect();
    let voters = voters(core);
    let reports = seats.into_iter().map(|(id, address)| report_on(core, id, address, voters.contains(&id)));
    let mut reports = join_all(reports).await;
    reports.sort_by(|a, b| a.address.cmp(&b.address));
    reports
}

async fn report_on(core: &Core, id: NodeId, address: String, voter: bool) -> NodeReport {
    let leader = id == core.id;
    let version = match if leader { Ok(core.status()) } else { probe(core, &address).await } {
        Ok(status) if status.id == id => Ok(status.version),
        Ok(_) => Err("the node there has a new or a different directory".into()),
        Err(why) => Err(why),
    };
    NodeReport { id, address, leader, voter, version }
}

pub(super) async fn add(core: &Core, address: &str, replaces: &[NodeId]) -> Result<(), Failure> {
    check_form(address)?;
    let _one_at_a_time = core.roster_change.lock().await;
    let roster = core.roster();
    if let Some(local) = addresses(&roster).iter().find(|node| is_local(node) && !is_local(address)) {
        let remedy = "restart that node with its address on the network as --peers or --config-listen";
        return Err(illegal(format!("{address} could not reach the node listed as {local}; {remedy}")).into());
    }
    let unreachable = |why| Error::new(Code::HOST_UNREACHABLE, format!("can't add {address}: {why}"));
    let status = probe(core, address).await.map_err(unreachable)?;
    let id = status.id;
    match roster.get_node(&id) {
        Some(seat) if seat.address != address => {
            return Err(illegal(format!("{address} is already in the group, as {seat}")).into());
        }
        Some(_) => {}
        None if !status.nodes.is_empty() || status.seed.is_some() => {
            let message = format!("{address} already holds a catalog; start it with an empty directory");
            return Err(illegal(message).into());
        }
        None => drop(core.raft.add_learner(id, Seat::at(address), false).await.map_err(|_| Failure::Retry)?),
    }
    // It votes only once it has the log, so that the group never waits for it to catch up.
    let goal = core.state().applied;
    let wait = core.raft.wait(Some(CATCH_UP));
    let copied = wait.metrics(|now| now.replication.as_ref().and_then(|all| *all.get(&id)?) >= goal, "copy");
    if copied.await.is_err() {
        let remedy = "run the command again, or remove the node";
        return Err(unreachable(format!("it has not caught up, and has no vote yet; {remedy}")).into());
    }
    let displaced = roster.nodes().filter(|(_, seat)| seat.address == address).map(|(id, _)| id);
    let leaving: BTreeSet<NodeId> = displaced.chain(replaces).copied().filter(|old| *old != id).collect();
    let mut voters = &voters(core) - &leaving;
    voters.insert(id);
    change(core, voters, leaving).await?;
    info!(node = %address, "added a config node");
    Ok(())
}

pub(super) async fn remove(core: &Core, ids: &[NodeId]) -> Result<(), Failure> {
    let _one_at_a_time = core.roster_change.lock().await;
    let leaving = ids.iter().copied().collect();
    let voters = &voters(core) - &leaving;
    if voters.is_empty() {
        return Err(illegal("the group's last node can't be removed").into());
    }
    change(core, voters, leaving).await?;
    info!("removed a config node");
    Ok(())
}

/// Raft changes its voters in two steps. This takes the second if a leader died between them.
pub(super) async fn finish_change(core: &Core) {
    let _one_at_a_time = core.roster_change.lock().await;
    if core.roster().get_joint_config().len() > 1 {
        core.raft.change_membership(voters(core), false).await.ok();
    }
}

async fn change(core: &Core, voters: BTreeSet<NodeId>, leaving: BTreeSet<NodeId>) -> Result<(), Failure> {
    // Raft would accept such a change and then be unable to commit it, or anything after it.
    let mut down = report(core).await;
    down.retain(|node| voters.contains(&node.id) && node.version.is_err());
    if 2 * down.len() >= voters.len() {
        let down: Vec<String> = down.into_iter().map(|node| node.address).collect();
        let message =
            format!("that would leave the group without a majority while {} is down", down.join(", "));
        return Err(illegal(message).into());
    }
    let edit = ChangeMembers::Batch(vec![
        ChangeMembers::ReplaceAllVoters(voters),
        ChangeMembers::RemoveNodes(leaving),
    ]);
    // On a task of its own, so that a client who gives up can't stop it between its two steps.
    let raft = core.raft.clone();
    let changed = tokio::spawn(async move { raft.change_membership(edit, false).await.is_ok() }).await;
    if matches!(changed, Ok(true)) { Ok(()) } else { Err(Failure::Retry) }
}

/// Those of the latest step, if a change is under way.
fn voters(core: &Core) -> BTreeSet<NodeId> {
    core.roster().get_joint_config().last().cloned().unwrap_or_default()
}

async fn probe(core: &Core, address: &str) -> Result<Status, String> {
    let probed = timeout(PROBE, Link::probe(address, &core.security)).await;
    probed.map_err(|_| "it does not answer")?.map_err(|error| error.to_string())
}
