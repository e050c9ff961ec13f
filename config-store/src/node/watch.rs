//! Streams the catalog to one member: whole when it must, otherwise only the changes.

use std::sync::Arc;

use shardgate_protocol::Id;

use super::Core;
use super::relay::Session;
use crate::catalog::Version;
use crate::encoding::{blocking, encode};
use crate::raft::addresses;
use crate::rpc::{Event, FromNode};
use crate::state::State;

/// Runs until the node stops. `sent` is the version that the member has.
pub(super) async fn stream(core: &Core, session: &Arc<Session>, member: Id, mut sent: Option<Version>) {
    let _listed = core.relay.list(member, session, sent.unwrap_or_default());
    let mut states = core.state.clone();
    let mut roster = None;
    loop {
        let state = states.borrow_and_update().clone();
        if roster.replace(*state.roster.log_id()) != Some(*state.roster.log_id()) {
            session.outbox().send(FromNode::Event(Event::Nodes(addresses(&state.roster)))).await;
        }
        let version = state.catalog.version;
        catch_up(core, session, state, sent).await;
        sent = Some(version);
        session.sent(version);
        if states.changed().await.is_err() {
            return;
        }
    }
}

async fn catch_up(core: &Core, session: &Session, state: State, sent: Option<Version>) {
    if let Some(steps) = sent.and_then(|sent| state.steps_since(sent)) {
        for step in steps {
            let size = session.outbox().send(FromNode::Event(Event::Step(step))).await;
            core.metrics.change_bytes.inc_by(size as u64);
        }
    } else {
        let event =
            blocking(move || Event::Catalog { position: state.position, catalog: encode(&state.catalog) });
        let size = session.outbox().send(FromNode::Event(event.await)).await;
        core.metrics.catalog_bytes.inc_by(size as u64);
    }
}
