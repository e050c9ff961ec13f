//! When this node serves clients: while it leads, has applied its whole log and hears a majority.

use std::collections::BTreeMap;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::{ChangeMembers, Instant, RaftMetrics, ReadPolicy, ServerState};
use shardgate_protocol::{Error, Id, Result};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::{Core, read_seed, roster};
use crate::catalog::{Catalog, Change};
use crate::encoding::{blocking, encode};
use crate::raft::{Seat, Types};
use crate::security::credentials;
use crate::state::Command;

/// A leader that is cut off for this long has probably been replaced, and sends its clients away.
const CONTACT: Duration = Duration::from_millis(1500);
const RECHECK: Duration = Duration::from_millis(250);
const HAND_OVER: Duration = Duration::from_millis(500);

/// Runs until Raft fails.
pub(super) async fn run(core: &Core) -> Result<()> {
    loop {
        let term = until(core, leads).await?;
        let reign = CancellationToken::new();
        let _ends = reign.clone().drop_guard();
        tokio::select! {
            ended = until(core, |metrics| !leads(metrics) || metrics.current_term != term) => ended?,
            Err(error) = serve(core, term, reign) => return Err(error),
        };
        info!(term, "this config node no longer leads");
    }
}

async fn serve(core: &Core, term: u64, reign: CancellationToken) -> Result<()> {
    while !prepare(core).await? {
        sleep(RECHECK).await;
    }
    if !core.security.is_protected() {
        credentials::forbid(&core.state().catalog)?;
    }
    info!(term, version = core.state().catalog.version, "this config node leads");
    core.metrics.elections.inc();
    core.reign.send_replace(Some(reign));
    roster::finish_change(core).await;
    Ok(())
}

/// False if it must be tried again.
async fn prepare(core: &Core) -> Result<bool> {
    if core.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.is_err() {
        return Ok(false);
    }
    let roster = core.roster();
    if let ([address], [(_, seat)]) = (&core.peers[..], &roster.nodes().collect::<Vec<_>>()[..])
        && seat.address != *address
    {
        let moved = ChangeMembers::SetNodes(BTreeMap::from([(core.id, Seat::at(address))]));
        if core.raft.change_membership(moved, false).await.is_err() {
            return Ok(false);
        }
    }
    if core.state().is_founded() {
        return Ok(true);
    }
    let restorer = roster.nodes().find(|(_, seat)| seat.restores).map(|(id, _)| *id);
    let catalog = match (read_seed(core.dir.clone()).await?, restorer) {
        (Some(catalog), _) => catalog,
        (None, None) => Catalog::default().apply(&Change::Initialise(Id::random()))?,
        (None, Some(restorer)) => {
            core.raft.trigger().transfer_leader(restorer).await.ok();
            return Ok(false);
        }
    };
    let found = Command::Found { lineage: Id::random(), catalog: blocking(move || encode(&catalog)).await };
    Ok(core.raft.client_write(found).await.is_ok())
}

/// Returns the term in which `condition` held.
async fn until(core: &Core, condition: impl Fn(&RaftMetrics<Types>) -> bool) -> Result<u64> {
    let stopped =
        |why: &dyn ToString| Error::internal(format!("the config node stopped: {}", why.to_string()));
    let (mut watched, mut was_alone) = (core.raft.metrics(), None);
    loop {
        let alone = {
            let metrics = watched.borrow_watched();
            metrics.running_state.as_ref().map_err(|fatal| stopped(fatal))?;
            if condition(&metrics) {
                return Ok(metrics.current_term);
            }
            metrics.membership_config.nodes().count() == 1
        };
        // A node on its own needs no timers, and so costs nothing while idle. Setting the switch wakes
        // Raft, which publishes metrics and wakes this loop, so it is set only when it changes.
        if was_alone.replace(alone) != Some(alone) {
            core.raft.runtime_config().tick(!alone);
        }
        let changed = timeout(if alone { Duration::MAX } else { RECHECK }, watched.changed()).await;
        changed.unwrap_or(Ok(())).map_err(|_| stopped(&"Raft ended"))?;
    }
}

fn leads(metrics: &RaftMetrics<Types>) -> bool {
    let sole_voter = metrics.membership_config.voter_ids().eq([metrics.id]);
    metrics.state == ServerState::Leader
        && (sole_voter || metrics.last_quorum_acked.is_some_and(|acked| acked.elapsed() < CONTACT))
}

pub(super) fn follows(metrics: &RaftMetrics<Types>) -> bool {
    metrics.state == ServerState::Follower
        && metrics.last_leader_contact.is_some_and(|heard| heard.elapsed() < CONTACT)
}

/// Spares the group an election timeout when its leader is stopped on purpose.
pub(super) async fn hand_over(core: &Core) {
    let metrics = core.raft_metrics();
    let heard = |id| metrics.heartbeat.as_ref()?.get(id).copied()?.filter(|at| at.elapsed() < RECHECK);
    let others = metrics.replication.iter().flatten().filter(|(id, _)| **id != core.id);
    let voters = others.filter(|(id, _)| metrics.membership_config.voter_ids().any(|voter| voter == **id));
    let heir = voters.filter(|(id, _)| heard(*id).is_some()).max_by_key(|(_, matched)| **matched);
    if let Some((&heir, _)) = heir
        && core.raft.trigger().transfer_leader(heir).await.is_ok()
    {
        core.raft.wait(Some(HAND_OVER)).current_leader(heir, "hand over").await.ok();
    }
}
