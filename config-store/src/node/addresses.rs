//! Checks a node's addresses against each other and against its directory.

use std::net::{IpAddr, SocketAddr};

use shardgate_protocol::Result;
use tokio::net::{TcpListener, lookup_host};

use crate::Security;
use crate::errors::invalid_options;
use crate::raft::{Roster, addresses};
use crate::security::credentials::REMEDY;
use crate::security::host;
use crate::storage::Identity;

pub(super) async fn bind(listen: &str, security: &Security) -> Result<TcpListener> {
    let failed = |error| invalid_options(format!("the config store can't listen on {listen}: {error}"));
    let resolved: Vec<SocketAddr> = lookup_host(listen).await.map_err(failed)?.collect();
    if !security.is_protected() && !resolved.iter().all(|address| address.ip().is_loopback()) {
        return Err(invalid_options(format!(
            "{listen} is not a loopback address, so the config store needs a key or TLS; {REMEDY}"
        )));
    }
    TcpListener::bind(&resolved[..]).await.map_err(failed)
}

/// `peers` is sorted.
pub(super) fn check_peers(listen: SocketAddr, peers: &[String]) -> Result<()> {
    peers.iter().try_for_each(|peer| check_form(peer))?;
    if let Some(pair) = peers.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(invalid_options(format!("--peers lists {} twice", pair[0])));
    }
    if !peers.is_empty() && !peers.iter().any(|peer| may_reach(peer, listen)) {
        return Err(invalid_options(format!("--peers must include this node's own address, {listen}")));
    }
    Ok(())
}

pub(super) fn check_form(address: &str) -> Result<()> {
    match address.rsplit_once(':').map(|(host, port)| (host, port.parse::<u16>())) {
        Some((host, Ok(1..))) if !host.is_empty() => Ok(()),
        _ => Err(invalid_options(format!("{address:?} is not a config node's address: expected host:port"))),
    }
}

/// Refuses a directory that belongs to another group or another node, and notes `peers` as accepted.
pub(super) fn check_directory(
    identity: &mut Identity,
    roster: &Roster,
    listen: SocketAddr,
    peers: &[String],
) -> Result<()> {
    let nodes = addresses(roster);
    if nodes.is_empty() {
        identity.peer_lists = vec![peers.to_vec()];
        return Ok(());
    }
    let seat = roster.get_node(&identity.id);
    // A node on its own has nobody to confuse, and may change its address.
    let alone = nodes.len() == 1 && seat.is_some() && peers.len() <= 1;
    let accepted_before = identity.peer_lists.iter().any(|list| list == peers);
    if !(alone || accepted_before || nodes == peers) {
        let nodes = nodes.join(",");
        return Err(invalid_options(format!(
            "the directory belongs to the group {nodes}: start it with --peers {nodes}, and change a \
             running group with `shardgate config add` or `remove`"
        )));
    }
    if let Some(seat) = seat.filter(|seat| !alone && !may_reach(&seat.address, listen)) {
        return Err(invalid_options(format!(
            "the directory belongs to the node at {seat}, but this one listens on {listen}"
        )));
    }
    if !accepted_before {
        identity.peer_lists.push(peers.to_vec());
    }
    Ok(())
}

/// False only if `address` certainly leads elsewhere.
fn may_reach(address: &str, listen: SocketAddr) -> bool {
    listen.ip().is_unspecified() || address.parse().map_or(true, |address: SocketAddr| address == listen)
}

/// Whether the address means something else on every machine.
pub(super) fn is_local(address: &str) -> bool {
    let host = host(address);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
}
