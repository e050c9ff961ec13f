//! Talking to the config store from outside the group.

mod finder;
mod follower;
mod leader;
mod membership;
mod questions;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use shardgate_protocol::{Code, Error, Id, Result};

pub use membership::Membership;
pub use questions::{Asked, Questions};

use crate::catalog::{Catalog, Change, FORMAT, Member, MemberChange, Role, Version};
use crate::raft::NodeId;
use crate::rpc::LeaderRequest;
use crate::{NodeReport, Security, is_unavailable};
use finder::Finder;
use leader::Leader;

/// For calls that move the whole catalog.
const SLOW_CALL: Duration = Duration::from_secs(120);

/// Cloning is cheap, and clones share a connection.
#[derive(Clone)]
pub struct Client(Arc<Leader>);

impl Client {
    /// Any one reachable node is enough to find the others. Nothing connects until the first call.
    pub fn new(addresses: Vec<String>, security: Security) -> Client {
        Client(Arc::new(Leader::on_demand(Arc::new(Finder::new(addresses, true, security)))))
    }

    /// Uses these addresses and no others, as when the nodes are behind tunnels.
    pub fn without_discovery(addresses: Vec<String>, security: Security) -> Client {
        Client(Arc::new(Leader::on_demand(Arc::new(Finder::new(addresses, false, security)))))
    }

    /// Applies the change once, or returns the catalog's refusal. After an error that
    /// [`is_unavailable`], it may or may not be applied.
    pub async fn propose(&self, change: impl Into<Change>) -> Result<Version> {
        let change = change.into();
        self.0.in_time(self.0.propose(None, &change)).await
    }

    /// The catalog, with every change that was acknowledged before this call.
    pub async fn read(&self) -> Result<Arc<Catalog>> {
        self.0.call_slow(LeaderRequest::Read, SLOW_CALL).await
    }

    /// The members that the leader hears now, and the version that each has.
    pub async fn connected(&self) -> Result<Vec<(Id, Version)>> {
        self.0.in_time(self.0.call(LeaderRequest::Connected)).await
    }

    /// Registers a new member. Waits for the store to come up, and fails only if it refuses this process.
    pub async fn join(&self, role: Role, address: String) -> Result<(Membership, Questions)> {
        let started = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64);
        let id = Id::random();
        let join = MemberChange::Join(Member { id, role, address, started, format: FORMAT }).into();
        // The member gets a connection of its own, so this one closes when the call ends.
        let leader = Leader::on_demand(Arc::clone(&self.0.finder));
        loop {
            match leader.propose(None, &join).await {
                Ok(_) => return Membership::start(id, Arc::clone(&self.0.finder)).await,
                Err(error) if is_unavailable(&error) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// The group's nodes, by address.
    pub async fn nodes(&self) -> Result<Vec<NodeReport>> {
        self.0.call_slow(LeaderRequest::Nodes, SLOW_CALL).await
    }

    /// Copies the catalog to a running node that is part of no group, then gives it a vote.
    pub async fn add_node(&self, address: &str) -> Result<()> {
        self.admit(address, Vec::new()).await
    }

    /// Like [`Client::add_node`], and removes `old` in the step that gives `new` its vote.
    pub async fn replace_node(&self, old: &str, new: &str) -> Result<()> {
        self.admit(new, self.nodes_at(old).await?).await
    }

    /// Refused if the nodes that remain and answer would be no majority.
    pub async fn remove_node(&self, address: &str) -> Result<()> {
        self.0.call_slow(LeaderRequest::RemoveNodes(self.nodes_at(address).await?), SLOW_CALL).await
    }

    async fn admit(&self, address: &str, replaces: Vec<NodeId>) -> Result<()> {
        self.0.call_slow(LeaderRequest::AddNode { address: address.into(), replaces }, SLOW_CALL).await
    }

    async fn nodes_at(&self, address: &str) -> Result<Vec<NodeId>> {
        let nodes = self.nodes().await?;
        let ids: Vec<NodeId> =
            nodes.iter().filter(|node| node.address == address).map(|node| node.id).collect();
        if ids.is_empty() {
            let listed: Vec<&str> = nodes.iter().map(|node| node.address.as_str()).collect();
            let message = format!("the group has no node at {address}; its nodes are {}", listed.join(","));
            return Err(Error::new(Code::NO_SUCH_KEY, message));
        }
        Ok(ids)
    }
}
