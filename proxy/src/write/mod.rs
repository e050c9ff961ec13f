//! Inserts, updates and deletes.
//!
//! A command is read as a [`Batch`] of statements. `plan` cuts it into waves that shards can take as
//! they are, and `execute` sends those through `deliver`. A statement whose document must be found or
//! computed first goes through `stepwise`, unless `by_id` can find the documents of many at once.
//! `retry` sees to it that a resent statement doesn't run again.

mod attempt;
mod batch;
mod bulk;
mod by_id;
mod by_name;
mod collision;
mod deliver;
mod effect;
mod execute;
mod explain;
mod guarded;
mod key_change;
mod locate;
mod outcome;
mod plan;
mod preview;
mod retry;
mod share;
mod statement;
mod stepwise;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dashmap::DashMap;
use shardgate_protocol::{Document, Namespace, Result};

use batch::Batch;
pub(crate) use explain::explain;
use retry::Retry;

use crate::commands::{Needs, Spec};
use crate::{Request, cluster};

pub(crate) const COMMANDS: &[Spec] = &[
    Spec::new("insert", Needs::Login, |request| Box::pin(handle(request))).in_transactions(),
    Spec::new("update", Needs::Login, |request| Box::pin(handle(request))).in_transactions(),
    Spec::new("delete", Needs::Login, |request| Box::pin(handle(request))).in_transactions(),
    Spec::new("findAndModify", Needs::Login, |request| Box::pin(handle(request))).in_transactions(),
    Spec::new("findandmodify", Needs::Login, |request| Box::pin(handle(request))).in_transactions(),
    Spec::new("bulkWrite", Needs::Login, |request| Box::pin(bulk::handle(request)))
        .admin_only()
        .in_transactions(),
];

#[derive(Default)]
pub(crate) struct State {
    pub sessions: retry::Sessions,
    shared: share::Queues,
    written: DashMap<Namespace, AtomicU64>,
}

impl State {
    /// The bytes sent to each sharded collection so far.
    pub fn written(&self) -> Vec<(Namespace, u64)> {
        self.written.iter().map(|entry| (entry.key().clone(), entry.load(Relaxed))).collect()
    }

    fn count(&self, namespace: &Namespace, bytes: usize) {
        match self.written.get(namespace) {
            Some(total) => total.fetch_add(bytes as u64, Relaxed),
            None => self.written.entry(namespace.clone()).or_default().fetch_add(bytes as u64, Relaxed),
        };
    }
}

/// A batch on its way.
#[derive(Clone, Copy)]
struct Write<'a> {
    request: &'a Arc<Request>,
    batch: &'a Batch,
    /// Absent unless a driver may send the request again.
    retry: Option<&'a Retry>,
}

async fn handle(request: Arc<Request>) -> Result<Document> {
    if request.db == "config" {
        return Box::pin(cluster::config::write(request)).await;
    }
    let batch = Batch::parse(&request)?;
    let retry = Retry::of(&request);
    let outcome = execute::run(Write { request: &request, batch: &batch, retry: retry.as_ref() }).await;
    let reply = outcome.and_then(|outcome| outcome.into_reply(batch.op, &request));
    match retry {
        Some(retry) => retry.conclude(&request, reply).await,
        None => reply,
    }
}
