//! What travels between a node and whoever connects to it.
//!
//! The node speaks first, with its [`Status`]. After that, calls run concurrently and are matched
//! to their replies by number.

mod frames;
mod link;

use bytes::Bytes;
use openraft::raft::{AppendEntriesRequest, TransferLeaderRequest, VoteRequest};
use serde::{Deserialize, Serialize};
use shardgate_protocol::{Error, Id};

pub(crate) use frames::{Caller, HANDSHAKE_TIMEOUT, MAX_CALLS, Outbox, Reader, split};
pub(crate) use link::Link;

use crate::catalog::Version;
use crate::question::{Answer, Question};
use crate::raft::{NodeId, SnapshotMeta, Types, Vote};
use crate::state::{Position, Proposal, Step};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Status {
    pub id: NodeId,
    /// Its `--peers`, sorted.
    pub peers: Vec<String>,
    /// Its group's nodes. Empty until it is part of one.
    pub nodes: Vec<String>,
    /// It is the leader, and ready to serve.
    pub leads: bool,
    pub cluster: Option<Id>,
    /// The last log index and catalog version that it has applied.
    pub index: u64,
    pub version: Version,
    /// The cluster and version of the backup that it waits to found a group with.
    pub seed: Option<(Id, Version)>,
}

/// A node of the group, as the leader sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeReport {
    pub id: u64,
    pub address: String,
    pub leader: bool,
    /// False while a new node catches up.
    pub voter: bool,
    /// The catalog version that it has applied, or why it didn't say.
    pub version: Result<Version, String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ToNode {
    Call(u64, Box<Request>),
    Cancel(u64),
    /// The watching member has applied this version.
    Has(Version),
    /// `None` if the member dropped the question, which is then asked again.
    Answer(u64, Option<Answer>),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum FromNode {
    Reply(u64, Result<Bytes, Failure>),
    Event(Event),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Raft(RaftRequest),
    Leader(LeaderRequest),
}

/// Each is answered with openraft's own reply.
#[derive(Serialize, Deserialize)]
pub(crate) enum RaftRequest {
    Append(AppendEntriesRequest<Types>),
    PreVote(VoteRequest<Types>),
    Vote(VoteRequest<Types>),
    Snapshot { vote: Vote, meta: SnapshotMeta, body: Bytes },
    Transfer(TransferLeaderRequest<Types>),
}

/// Any of these may be sent twice. Each comment gives the reply.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum LeaderRequest {
    /// `(Outcome, u64)`, with the entry's log index.
    Propose(Proposal),
    /// The current `Version`.
    Sync,
    /// The current `Catalog`.
    Read,
    /// Sends [`Event`]s. Replies `()` only to say that the store doesn't descend from `from`.
    Watch { member: Id, from: Option<Position> },
    /// The member's `Answer`, whenever it connects and gives one.
    Ask { member: Id, question: Question },
    /// `Vec<(Id, Version)>`.
    Connected,
    /// `Vec<NodeReport>`.
    Nodes,
    /// `()`, once the node votes. It also takes the place of any other at its address.
    AddNode { address: String, replaces: Vec<NodeId> },
    /// `()`.
    RemoveNodes(Vec<NodeId>),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    Catalog {
        position: Position,
        catalog: Bytes,
    },
    Step(Step),
    /// The group's addresses. The first of these also says that the watch is accepted.
    Nodes(Vec<String>),
    Ask(u64, Question),
    Withdraw(u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Failure {
    /// The connection broke or the node doesn't lead. The request may have taken effect.
    Retry,
    Refused(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure::Refused(error)
    }
}
