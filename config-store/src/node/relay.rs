//! The members that watch this leader, and the questions that it carries between them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use shardgate_protocol::Id;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::catalog::{Catalog, Version};
use crate::question::{Answer, Question};
use crate::rpc::{Caller, Event, FromNode, Outbox};

const ASK_AGAIN: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Relay {
    sessions: watch::Sender<HashMap<Id, Arc<Session>>>,
}

/// The node's end of a connection.
pub(super) struct Session {
    caller: Caller<Option<Answer>>,
    /// The last version queued for the member, and the last that it has applied.
    sent: watch::Sender<Version>,
    has: AtomicU64,
}

/// Keeps a member reachable until it is dropped.
pub(super) struct Listed<'a> {
    relay: &'a Relay,
    member: Id,
    session: &'a Arc<Session>,
}

impl Relay {
    pub fn list<'a>(&'a self, member: Id, session: &'a Arc<Session>, has: Version) -> Listed<'a> {
        session.has(has);
        self.sessions.send_modify(|sessions| {
            // Closing the old connection moves its open questions to the new one.
            if let Some(old) = sessions.insert(member, Arc::clone(session)) {
                old.outbox().closed.cancel();
            }
        });
        Listed { relay: self, member, session }
    }

    /// Waits for the member to connect and answer. It gets the question after `version`.
    pub async fn ask(&self, member: Id, question: Question, version: Version) -> Answer {
        let mut sessions = self.sessions.subscribe();
        loop {
            let found = sessions.wait_for(|sessions| sessions.contains_key(&member)).await;
            let session = found.map(|sessions| Arc::clone(&sessions[&member])).expect("self is the sender");
            let asking = session.ask(question.clone(), version);
            if let Some(Some(answer)) = session.outbox().closed.run_until_cancelled(asking).await {
                return answer;
            }
            sleep(ASK_AGAIN).await;
        }
    }

    pub fn connected(&self, catalog: &Catalog) -> Vec<(Id, Version)> {
        let sessions = self.sessions.borrow();
        let has = |member: &Id| Some((*member, sessions.get(member)?.has.load(Ordering::Relaxed)));
        catalog.members.keys().filter_map(has).collect()
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.relay.sessions.send_modify(|sessions| {
            if sessions.get(&self.member).is_some_and(|listed| Arc::ptr_eq(listed, self.session)) {
                sessions.remove(&self.member);
            }
        });
    }
}

impl Session {
    pub fn new(outbox: Outbox) -> Session {
        Session { caller: Caller::new(outbox), sent: watch::Sender::default(), has: AtomicU64::default() }
    }

    pub fn outbox(&self) -> &Outbox {
        &self.caller.outbox
    }

    pub fn sent(&self, version: Version) {
        self.sent.send_replace(version);
    }

    pub fn has(&self, version: Version) {
        self.has.store(version, Ordering::Relaxed);
    }

    pub fn answered(&self, number: u64, answer: Option<Answer>) {
        self.caller.resolve(number, answer);
    }

    async fn ask(&self, question: Question, version: Version) -> Option<Answer> {
        self.sent.subscribe().wait_for(|sent| *sent >= version).await.ok()?;
        let ask = |number| FromNode::Event(Event::Ask(number, question));
        self.caller.call(ask, |number| FromNode::Event(Event::Withdraw(number))).await?
    }
}
