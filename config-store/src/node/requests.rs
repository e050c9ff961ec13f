//! Answers one call.

use std::sync::Arc;

use bytes::Bytes;
use openraft::ReadPolicy;
use openraft::raft::StreamAppendError;
use serde::Serialize;
use shardgate_protocol::{Error, Result};

use super::relay::Session;
use super::{Core, roster, watch};
use crate::catalog::Change;
use crate::encoding::{blocking, decode, encode, sized};
use crate::raft::Snapshot;
use crate::rpc::{Failure, LeaderRequest, RaftRequest, Request};
use crate::security::credentials;
use crate::state::{Command, Outcome, Proposal, State};

type Reply = Result<Bytes, Failure>;

pub(super) async fn answer(core: &Core, session: &Arc<Session>, request: Request) -> Reply {
    match request {
        Request::Raft(request) => as_peer(core, request).await,
        Request::Leader(request) => {
            let reign = core.reign().ok_or(Failure::Retry)?;
            reign.run_until_cancelled(as_leader(core, session, request)).await.ok_or(Failure::Retry)?
        }
    }
}

async fn as_peer(core: &Core, request: RaftRequest) -> Reply {
    fn reply<E>(result: Result<impl Serialize, E>) -> Reply {
        result.map(|reply| encode(&reply)).map_err(|_| Failure::Retry)
    }
    let raft = &core.raft;
    match request {
        RaftRequest::Append(request) => {
            reply(raft.append_entries(request).await.map(|result| result.map_err(StreamAppendError::from)))
        }
        RaftRequest::PreVote(request) => reply(raft.pre_vote(request).await),
        RaftRequest::Vote(request) => reply(raft.vote(request).await),
        RaftRequest::Snapshot { vote, meta, body } => {
            reply(raft.install_full_snapshot(vote, Snapshot { meta, snapshot: body }).await)
        }
        RaftRequest::Transfer(request) => reply(raft.handle_transfer_leader(request).await),
    }
}

async fn as_leader(core: &Core, session: &Arc<Session>, request: LeaderRequest) -> Reply {
    Ok(match request {
        LeaderRequest::Propose(proposal) => encode(&propose(core, proposal).await?),
        LeaderRequest::Sync => encode(&current(core).await?.catalog.version),
        LeaderRequest::Read => {
            let catalog = current(core).await?.catalog;
            blocking(move || encode(&catalog)).await
        }
        LeaderRequest::Watch { member, from } => {
            let state = current(core).await?;
            if from.is_none_or(|from| state.descends_from(from)) {
                drop(state);
                watch::stream(core, session, member, from.map(|from| from.version)).await;
                return Err(Failure::Retry);
            }
            encode(&())
        }
        LeaderRequest::Ask { member, question } => {
            encode(&core.relay.ask(member, question, core.state().catalog.version).await)
        }
        LeaderRequest::Connected => encode(&core.relay.connected(&core.state().catalog)),
        LeaderRequest::Nodes => encode(&roster::report(core).await),
        LeaderRequest::AddNode { address, replaces } => {
            encode(&roster::add(core, &address, &replaces).await?)
        }
        LeaderRequest::RemoveNodes(ids) => encode(&roster::remove(core, &ids).await?),
    })
}

/// The state with everything that any leader has acknowledged.
async fn current(core: &Core) -> Result<State, Failure> {
    core.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.map_err(|_| Failure::Retry)?;
    Ok(core.state())
}

async fn propose(core: &Core, proposal: Proposal) -> Result<(Outcome, u64), Failure> {
    let (change, protected, catalog) =
        (proposal.change.clone(), core.security.is_protected(), core.state().catalog);
    // What can't be read must stay out of the log, where it would stop every node.
    let checking = sized(change.len(), move || {
        let decoded: Change =
            decode(&change).map_err(|_| Error::bad_value("the config store can't read the change"))?;
        let added = (!protected && credentials::may_add(&change)).then(|| catalog.apply(&decoded));
        added.and_then(Result::ok).map_or(Ok(()), |next| credentials::forbid(&next))
    });
    checking.await?;
    let timer = core.metrics.proposal_seconds.start_timer();
    let written = core.raft.client_write(Command::Propose(proposal)).await.map_err(|_| Failure::Retry)?;
    timer.observe_duration();
    match written.data {
        Outcome::Decided(Ok(_)) => core.metrics.applied.inc(),
        _ => core.metrics.refused.inc(),
    }
    Ok((written.data, written.log_id.index))
}
