//! How a node with an empty directory becomes part of a group.
//!
//! A group forms only when every one of its peers answers and none has been in a group. A majority
//! would not do: two emptied directories could then found a second cluster beside the real one.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use futures::future::join_all;
use shardgate_protocol::Result;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::Core;
use crate::Client;
use crate::errors::{at_path, invalid_options};
use crate::raft::{NodeId, Seat};
use crate::rpc::{Link, Status};
use crate::storage::{SEED, file};

const POLL: Duration = Duration::from_millis(100);
/// Peers that start together shouldn't complain about each other.
const QUIET: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
enum Next {
    Found(BTreeMap<NodeId, Seat>),
    /// The group lists another node at this one's address: the one whose directory was lost.
    Rejoin(String),
    Wait(String),
}

pub(super) async fn run(core: &Core) -> Result<()> {
    let (started, mut said) = (Instant::now(), String::new());
    while core.roster().nodes().next().is_none() {
        let waiting = match decide(&core.status(), &survey(core).await)? {
            // This fails only if a leader has reached the node meanwhile, or Raft has stopped.
            Next::Found(seats) => core.raft.initialize(seats).await.err().map(|error| error.to_string()),
            Next::Rejoin(address) => {
                warn!("this node's directory is empty but its group exists; copying the catalog from it");
                let client = Client::new(core.peers.clone(), core.security.clone());
                client.add_node(&address).await.err().map(|error| error.message)
            }
            Next::Wait(why) => Some(why),
        };
        if let Some(why) = waiting.filter(|why| *why != said && started.elapsed() > QUIET) {
            info!("waiting to join a group: {why}");
            said = why;
        }
        sleep(POLL).await;
    }
    if core.seed.is_some() && core.state.clone().wait_for(|state| state.is_founded()).await.is_ok() {
        file::remove(&core.dir.join(SEED)).map_err(|error| at_path(&core.dir, error))?;
    }
    Ok(())
}

/// Each peer's status, in order.
async fn survey(core: &Core) -> Vec<io::Result<Status>> {
    if core.peers.len() == 1 {
        return vec![Ok(core.status())];
    }
    join_all(core.peers.iter().map(|peer| Link::probe(peer, &core.security))).await
}

fn decide(own: &Status, survey: &[io::Result<Status>]) -> Result<Next> {
    let answers =
        || own.peers.iter().zip(survey).filter_map(|(peer, status)| Some((peer, status.as_ref().ok()?)));
    let address = answers().find(|(_, status)| status.id == own.id).map(|(address, _)| address);
    let formed = answers().filter(|(_, status)| !status.nodes.is_empty());
    if let Some((peer, status)) = formed.max_by_key(|(_, status)| (status.leads, status.index)) {
        return match address {
            // Peers that formed with this node, backup and all, are about to send it the log.
            Some(address) if status.nodes.contains(address) && status.cluster.is_none() => {
                Ok(Next::Wait(format!("the group of {peer} has no leader yet")))
            }
            _ if own.seed.is_some() && own.seed != status.seed => Err(invalid_options(format!(
                "this directory holds a restored backup, but {peer} is already part of a group; restore \
                 into a group whose directories are all new"
            ))),
            Some(address) if status.nodes.contains(address) => Ok(Next::Rejoin(address.clone())),
            _ => Ok(Next::Wait(format!("{peer} is part of one; add this node with `shardgate config add`"))),
        };
    }
    for (peer, status) in own.peers.iter().zip(survey) {
        match status {
            Err(error) => return Ok(Next::Wait(format!("{peer}: {error}"))),
            Ok(status) if status.peers != own.peers => {
                return Ok(Next::Wait(format!("{peer} has other --peers: {}", status.peers.join(","))));
            }
            Ok(_) => {}
        }
    }
    let seat = |address: &String, status: &Status| Seat {
        address: address.clone(),
        restores: status.seed.is_some(),
    };
    let seats: BTreeMap<NodeId, Seat> =
        answers().map(|(peer, status)| (status.id, seat(peer, status))).collect();
    if address.is_none() || seats.len() != own.peers.len() {
        return Err(invalid_options("--peers must list each node exactly once, this one included"));
    }
    let mut seeded = answers().filter(|(_, status)| status.seed.is_some());
    let (founder, status) = seeded.next().or(answers().next()).expect("this node answered");
    if let Some((other, _)) = seeded.find(|(_, other)| other.seed != status.seed) {
        return Err(invalid_options(format!("{founder} and {other} were restored from different backups")));
    }
    Ok(if status.id == own.id { Next::Found(seats) } else { Next::Wait(format!("{founder} will form it")) })
}

#[cfg(test)]
mod tests {
    use shardgate_protocol::Id;

    use super::*;

    const PEERS: [&str; 3] = ["a:1", "b:1", "c:1"];

    fn blank(id: NodeId) -> Status {
        let peers = PEERS.map(String::from).into();
        Status { id, peers, nodes: vec![], leads: false, cluster: None, index: 0, version: 0, seed: None }
    }

    fn formed(id: NodeId, nodes: &[&str]) -> Status {
        let nodes = nodes.iter().map(|node| node.to_string()).collect();
        Status { nodes, cluster: Some(Id::default()), ..blank(id) }
    }

    fn restored(id: NodeId, version: u64) -> Status {
        Status { seed: Some((Id::default(), version)), ..blank(id) }
    }

    /// What each node that is up and has no group does.
    fn steps(nodes: [Option<Status>; 3]) -> Vec<&'static str> {
        let survey = nodes.clone().map(|node| node.ok_or(io::ErrorKind::ConnectionRefused.into()));
        let step = |own| match decide(own, &survey) {
            Ok(Next::Found(_)) => "found",
            Ok(Next::Rejoin(_)) => "rejoin",
            Ok(Next::Wait(_)) => "wait",
            Err(_) => "fail",
        };
        nodes.iter().flatten().filter(|node| node.nodes.is_empty()).map(step).collect()
    }

    #[test]
    fn one_node_founds_the_group_once_all_agree() {
        assert_eq!(steps([1, 2, 3].map(blank).map(Some)), ["found", "wait", "wait"]);
        assert_eq!(steps([Some(blank(1)), Some(blank(2)), None]), ["wait"; 2]);
        let other = Status { peers: vec!["c:1".into(), "d:1".into()], ..blank(3) };
        assert_eq!(steps([blank(1), blank(2), other].map(Some))[..2], ["wait"; 2]);
        assert_eq!(steps([1, 1, 3].map(blank).map(Some)), ["fail"; 3]);
    }

    #[test]
    fn an_empty_node_joins_a_group_unasked_only_in_its_own_place() {
        assert_eq!(steps([blank(1), blank(2), formed(3, &PEERS)].map(Some)), ["rejoin"; 2]);
        assert_eq!(steps([blank(1), blank(2), formed(3, &["c:1"])].map(Some)), ["wait"; 2]);
    }

    #[test]
    fn a_backup_founds_the_group_or_stops_its_node() {
        assert_eq!(steps([blank(1), restored(2, 5), restored(3, 5)].map(Some)), ["wait", "found", "wait"]);
        assert_eq!(steps([blank(1), restored(2, 5), restored(3, 6)].map(Some)), ["fail"; 3]);
        assert_eq!(steps([restored(1, 5), formed(2, &PEERS), formed(3, &PEERS)].map(Some)), ["fail"]);
    }
}
