//! One operation while it runs: its arguments, its record of progress, and its holds.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use shardgate_config_store::catalog::{
    Change, Decision, Hold, HoldChange, Operation, OperationChange, Scope, ShardName,
};
use shardgate_config_store::question::WaitsFor;
use shardgate_protocol::{Code, Doc, Document, Error, Id, Namespace, Result, doc};

use crate::context::Context;

/// How long proxies let a request wait for the first try at a [switch](Job::switch).
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
const SWITCH_TRIES: u32 = 10;

pub(crate) struct Job {
    pub cx: Context,
    /// As it was when this migrator started it.
    pub operation: Arc<Operation>,
}

/// A reply, and the changes that take effect with it.
pub(crate) struct Outcome {
    pub reply: Document,
    pub changes: Vec<Change>,
}

impl Outcome {
    /// Success, with these fields in the reply.
    pub fn ok(fields: Document) -> Outcome {
        let fields = fields.without(&["$clusterTime", "operationTime", "electionId", "opTime"]).finish();
        Outcome { reply: fields.with("ok", 1.0), changes: Vec::new() }
    }

    pub fn done() -> Outcome {
        Outcome::ok(doc! {})
    }

    pub fn failed(error: &Error) -> Outcome {
        Outcome { reply: error.to_reply(), changes: Vec::new() }
    }

    pub fn and(mut self, change: impl Into<Change>) -> Outcome {
        self.changes.push(change.into());
        self
    }

    /// Adds an entry to `config.changelog`.
    pub fn logged(self, what: &str, subject: &str, details: Document) -> Outcome {
        self.and(Change::log(what, subject, details, SystemTime::now()))
    }
}

impl Job {
    pub fn new(cx: Context, operation: Arc<Operation>) -> Job {
        Job { cx, operation }
    }

    pub fn command(&self) -> Doc<'_> {
        self.operation.command.doc()
    }

    pub fn db(&self) -> &str {
        self.command().get_str("$db").unwrap_or("admin")
    }

    /// The value of the command's first field.
    pub fn subject(&self) -> Result<&str> {
        self.text(self.operation.name())
    }

    /// The collection that the first field names: in full on `admin`, else within the command's database.
    pub fn namespace(&self) -> Result<Namespace> {
        match self.db() {
            "admin" => Namespace::parse(self.subject()?),
            db => Namespace::checked(db, self.subject()?),
        }
    }

    pub fn text(&self, field: &str) -> Result<&str> {
        self.command().get_str(field).ok_or_else(|| self.lacks(field, "a string"))
    }

    pub fn document(&self, field: &str) -> Result<Doc<'_>> {
        self.command().get_doc(field).ok_or_else(|| self.lacks(field, "an object"))
    }

    /// What a predecessor has recorded, if it came that far.
    pub fn inherited(&self) -> Option<Doc<'_>> {
        Some(self.operation.state.doc()).filter(|state| !state.is_empty())
    }

    /// Leaves `state` for a successor, in the same version as `changes`.
    pub async fn record(&self, state: Document, mut changes: Vec<Change>) -> Result<()> {
        changes.push(OperationChange::Record { id: self.operation.id, state }.into());
        self.cx.propose(changes).await.map(drop)
    }

    /// Waits for the requests in `scopes` that were planned by an older catalog than this migrator's.
    pub async fn outwait(&self, scopes: &[Scope], waits_for: WaitsFor) -> Result<()> {
        self.cx.barrier(self.cx.catalog().version, scopes.to_vec(), waits_for).await
    }

    /// Keeps requests out of `scopes` until the operation ends. For changes that the shards can't make
    /// as one, so no proxy can end this hold.
    pub async fn hold(&self, scopes: &[Scope], waits_for: WaitsFor) -> Result<()> {
        if !self.is_holding() {
            // Idle cursors, transactions and silent proxies are outwaited while traffic still flows.
            self.outwait(scopes, waits_for).await?;
            let (attempt, on_commit) = (self.operation.id, Change::All(Vec::new()));
            let hold = Hold { attempt, scopes: scopes.to_vec(), arbiter: None, patience_ms: 0, on_commit };
            self.cx.propose(HoldChange::Place(Box::new(hold))).await?;
        }
        self.outwait(scopes, waits_for).await
    }

    pub fn is_holding(&self) -> bool {
        self.cx.catalog().holds.contains_key(&self.operation.id)
    }

    /// Makes `change` if `is_ready` says so while nothing writes to `scope`, and returns whether it did.
    /// Proxies can end this hold without the migrator, by way of `arbiter`.
    pub async fn switch<F>(
        &self,
        scope: &Scope,
        arbiter: &ShardName,
        change: Change,
        is_ready: impl Fn() -> F,
    ) -> Result<bool>
    where
        F: Future<Output = Result<bool>>,
    {
        let scopes = std::slice::from_ref(scope);
        for attempt in 1..=SWITCH_TRIES {
            self.outwait(scopes, WaitsFor::Writes).await?;
            let hold = Hold {
                attempt: Id::random(),
                scopes: scopes.to_vec(),
                arbiter: Some(arbiter.clone()),
                patience_ms: (FIRST_PATIENCE * attempt).as_millis() as u64,
                on_commit: change.clone(),
            };
            self.cx.propose(HoldChange::Place(Box::new(hold.clone()))).await?;
            self.outwait(scopes, WaitsFor::Writes).await?;
            let ready = is_ready().await;
            let proposal = if ready == Ok(true) { Decision::Commit } else { Decision::Abort };
            if self.cx.settle(&hold, proposal).await? == proposal {
                return ready;
            }
        }
        let message = format!("long writes or transactions outlasted {SWITCH_TRIES} holds; try again later");
        Err(Error::new(Code::LOCK_BUSY, message))
    }

    fn lacks(&self, field: &str, wanted: &str) -> Error {
        let name = self.operation.name();
        match self.command().get(field) {
            None => Error::new(
                Code(40414),
                format!("BSON field '{name}.{field}' is missing but a required field"),
            ),
            Some(_) => {
                Error::new(Code::TYPE_MISMATCH, format!("BSON field '{name}.{field}' must be {wanted}"))
            }
        }
    }
}
