//! Which servers make up a shard, worked out from what each says. No I/O.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use crate::error::misconfigured;
use crate::{Description, Role};

#[derive(Default)]
pub(crate) struct Topology {
    /// At most one is writable.
    pub servers: BTreeMap<String, Arc<Description>>,
    /// From the URI, or else from the first member to answer.
    pub set: Option<String>,
    /// Known from elsewhere: the primary of an earlier election is deposed.
    pub least_election: Option<[u8; 12]>,
    direct: bool,
    latest_election: Option<[u8; 12]>,
}

impl Topology {
    /// Lists the seeds, at the start or when no known server answers any more.
    pub fn seed(&mut self, seeds: &[String], set: Option<&str>, direct: bool) {
        self.set = self.set.take().or(set.map(String::from));
        self.direct = direct;
        // The set may have been made anew meanwhile, and count its elections from the start.
        self.latest_election = None;
        for seed in seeds {
            self.servers.entry(seed.clone()).or_default();
        }
    }

    pub fn observe(&mut self, address: &str, description: Description) {
        if !self.servers.contains_key(address) {
            return;
        }
        let description = Arc::new(self.vet(description));
        self.servers.insert(address.into(), Arc::clone(&description));
        self.set = self.set.take().or_else(|| description.set_name.clone());
        let members: Vec<String> =
            if self.direct { vec![address.into()] } else { description.members().collect() };
        if description.role == Role::Primary {
            self.latest_election = description.election_id;
            self.servers.retain(|listed, _| members.contains(listed));
            for (_, deposed) in
                self.servers.iter_mut().filter(|(at, server)| server.is_writable() && *at != address)
            {
                *deposed = Arc::default();
            }
        } else if self.servers.values().any(|server| server.is_writable()) {
            return;
        }
        for member in members {
            self.servers.entry(member).or_default();
        }
    }

    fn vet(&self, description: Description) -> Description {
        let began = description.checked.unwrap_or_else(Instant::now);
        let refuse = |why: String| Description::failed(misconfigured(why), began);
        let alone = matches!(description.role, Role::Standalone | Role::Mongos);
        match (&self.set, &description.set_name) {
            (Some(ours), Some(theirs)) if ours != theirs => {
                refuse(format!("it belongs to replica set {theirs}, not {ours}"))
            }
            (Some(ours), None) if alone => refuse(format!("it is not a member of replica set {ours}")),
            (None, None) if alone && self.servers.len() > 1 => {
                refuse("it is a standalone, but the address lists several servers".into())
            }
            _ if self.is_deposed(&description) => Description { role: Role::Other, ..description },
            _ => description,
        }
    }

    pub fn is_deposed(&self, server: &Description) -> bool {
        server.role == Role::Primary && server.election_id < self.latest_election.max(self.least_election)
    }
}

#[cfg(test)]
mod tests {
    use shardgate_protocol::{Kind, Value, doc};

    use super::*;

    fn member(set: &str, election: Option<u8>, hosts: &[&str]) -> Description {
        let id = election.map(|term| [term; 12]);
        Description::read(doc! {
            "setName" => set,
            "isWritablePrimary" => election.is_some(),
            "secondary" => election.is_none(),
            "electionId" => id.as_ref().and_then(|id| Value::new(Kind::ObjectId, id)),
            "hosts" => hosts,
        })
    }

    fn seeded(seed: &str, direct: bool) -> Topology {
        let mut topology = Topology::default();
        topology.seed(&[seed.into()], None, direct);
        topology
    }

    fn roles(topology: &Topology) -> Vec<(&str, Role)> {
        topology.servers.iter().map(|(address, server)| (address.as_str(), server.role)).collect()
    }

    #[test]
    fn a_secondary_adds_members_and_only_the_primary_removes_them() {
        let mut topology = seeded("alias", false);
        topology.observe("alias", member("rs", None, &["a", "b", "gone"]));
        assert_eq!(topology.servers.len(), 4);
        topology.observe("a", member("rs", Some(1), &["a", "b"]));
        topology.observe("b", member("rs", None, &["a", "b", "gone"]));
        assert_eq!(roles(&topology), [("a", Role::Primary), ("b", Role::Secondary)]);
    }

    #[test]
    fn the_latest_election_wins_in_either_order() {
        let mut topology = seeded("a", false);
        topology.observe("a", member("rs", Some(1), &["a", "b"]));
        topology.observe("b", member("rs", Some(2), &["a", "b"]));
        assert_eq!(roles(&topology), [("a", Role::Unknown), ("b", Role::Primary)]);
        topology.observe("a", member("rs", Some(1), &["a"]));
        assert_eq!(roles(&topology), [("a", Role::Other), ("b", Role::Primary)]);
    }

    #[test]
    fn a_primary_from_before_a_known_election_is_not_used() {
        let mut topology = Topology { least_election: Some([2; 12]), ..seeded("a", false) };
        topology.observe("a", member("rs", Some(1), &["a", "b"]));
        assert_eq!(roles(&topology), [("a", Role::Other), ("b", Role::Unknown)]);
        topology.observe("b", member("rs", Some(2), &["a", "b"]));
        assert_eq!(roles(&topology), [("a", Role::Other), ("b", Role::Primary)]);
    }

    #[test]
    fn a_set_that_was_all_down_may_come_back_with_an_earlier_election() {
        let mut topology = seeded("a", false);
        topology.observe("a", member("rs", Some(9), &["a"]));
        topology.seed(&["a".into()], None, false);
        topology.observe("a", member("rs", Some(1), &["a"]));
        assert_eq!(roles(&topology), [("a", Role::Primary)]);
    }

    #[test]
    fn a_stranger_at_a_members_address_is_not_used() {
        let mut topology = seeded("a", false);
        topology.observe("a", member("rs", None, &["a"]));
        for stranger in
            [member("other", Some(9), &["a"]), Description::read(doc! { "isWritablePrimary" => true })]
        {
            topology.observe("a", stranger);
            assert!(topology.servers["a"].is_misconfigured());
        }
    }

    #[test]
    fn a_direct_connection_discovers_nothing() {
        let mut topology = seeded("tunnel", true);
        topology.observe("tunnel", member("rs", Some(1), &["a", "b"]));
        assert_eq!(roles(&topology), [("tunnel", Role::Primary)]);
    }
}
