//! Raft's messages to other nodes.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendResult, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tracing::{info, warn};

use crate::Security;
use crate::raft::{NodeId, Seat, Snapshot, Types, Vote};
use crate::rpc::{Link, RaftRequest, Request};

/// A link notices a dead peer by itself, so this bounds only a live one that is stuck. Raft's own
/// deadline, one heartbeat, would never let a large entry through.
pub(super) const TRANSFER_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(super) struct Network {
    security: Security,
    /// So that an outage is logged once.
    unreachable: Arc<Mutex<HashSet<NodeId>>>,
}

impl Network {
    pub fn new(security: Security) -> Network {
        Network { security, unreachable: Arc::default() }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, id: NodeId, seat: &Seat) -> Peer {
        Peer { network: self.clone(), id, address: seat.address.clone(), link: None }
    }
}

pub(super) struct Peer {
    network: Network,
    id: NodeId,
    address: String,
    link: Option<Link>,
}

impl Peer {
    async fn call<T>(&mut self, request: RaftRequest) -> Result<T, Unreachable<Types>>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let link = self.link().await.map_err(Unreachable::from_string)?;
        let reply = timeout(TRANSFER_TIMEOUT, link.call(Request::Raft(request))).await;
        reply.ok().and_then(Result::ok).ok_or_else(|| Unreachable::from_string("no reply"))
    }

    async fn link(&mut self) -> Result<Link, String> {
        if let Some(link) = self.link.clone().filter(Link::is_open) {
            return Ok(link);
        }
        let opened = match Link::open(&self.address, &self.network.security).await {
            Ok((link, _)) if link.status().id == self.id => Ok(link),
            Ok(_) => Err("the node there has a new or a different directory".to_owned()),
            Err(error) => Err(error.to_string()),
        };
        let (mut unreachable, node) = (self.network.unreachable.lock(), &self.address);
        match &opened {
            Ok(_) if unreachable.remove(&self.id) => info!(%node, "config node is back"),
            Err(error) if unreachable.insert(self.id) => warn!(%node, %error, "config node is unreachable"),
            _ => {}
        }
        self.link = opened.clone().ok();
        opened
    }
}

type Reply<T> = Result<T, RPCError<Types>>;

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = Bytes;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Reply<AppendResult<Types>> {
        let result: StreamAppendResult<Types> = self.call(RaftRequest::Append(request)).await?;
        Ok(result.map_err(Into::into))
    }

    async fn vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Reply<VoteResponse<Types>> {
        Ok(self.call(RaftRequest::Vote(request)).await?)
    }

    async fn pre_vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Reply<VoteResponse<Types>> {
        Ok(self.call(RaftRequest::PreVote(request)).await?)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Reply<TransferLeaderResponse<Types>> {
        Ok(self.call(RaftRequest::Transfer(request)).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        Snapshot { meta, snapshot: body }: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            reply = self.call(RaftRequest::Snapshot { vote, meta, body }) => Ok(reply?),
            closed = cancel => Err(closed.into()),
        }
    }
}
