//! A document whose new key belongs to another shard is moved there by the migrator.

use std::sync::Arc;
use std::time::Duration;

use shardgate_backend::records::decision::{self, Verdict};
use shardgate_config_store::catalog::ShardName;
use shardgate_config_store::question::{Answer, Question};
use shardgate_protocol::{Code, Document, Error, Id, Result, cursor, doc};
use tokio::time::{Instant, sleep, timeout_at};

use super::Write;
use super::outcome::Outcome;
use super::statement::{Op, Statement};
use crate::gate::Ticket;
use crate::index::Lease;

/// How long a write waits for the migrator, which may first have to finish moving one of the keys.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long it waits for a cluster that has no migrator to get one.
const ELECTION: Duration = Duration::from_secs(10);

pub(super) struct Change {
    pub from: ShardName,
    pub before: Document,
    pub after: Document,
    /// The global indexes in which `lease` has claimed the new document's terms.
    pub indexes: Vec<Id>,
    pub lease: Option<Arc<Lease>>,
    /// The statement's, if the change is committed.
    pub outcome: Outcome,
}

/// Works out the reply beforehand, so that nothing can fail once the change is made.
pub(super) async fn prepare(
    write: Write<'_>,
    ticket: &Ticket,
    from: &ShardName,
    statement: &Statement<'_>,
    before: Document,
    after: Document,
) -> Result<Change> {
    let mut outcome = Outcome { n: 1, modified: 1, began: true, ..Outcome::default() };
    if statement.op == Op::FindAndModify {
        let mut value = if statement.fields.flag("new") { after.clone() } else { before.clone() };
        if let Some(fields) = statement.fields.get_doc("fields").filter(|fields| !fields.is_empty()) {
            let project = doc! {
                "aggregate" => 1,
                "pipeline" => [doc! { "$documents" => doc! { "$literal" => [&value] } }, doc! { "$project" => fields }],
                "let" => write.batch.variables(),
                "cursor" => doc! {},
            };
            let refusal = |error: Error| {
                error.context("the projection must suit $project where the document changes its shard")
            };
            let reply = write.request.run(ticket, from, project).await.map_err(refusal)?;
            value = reply.share(cursor::first(&reply).unwrap_or_default());
        }
        let last_error = doc! { "n" => 1, "updatedExisting" => true };
        outcome.found = Some(doc! { "lastErrorObject" => last_error, "value" => value });
    }
    Ok(Change { from: from.clone(), before, after, indexes: Vec::new(), lease: None, outcome })
}

/// Whether the change was made. It isn't if the document has changed or moved since it was read.
/// Hold no ticket meanwhile: the migrator waits for those.
pub(super) async fn commit(write: Write<'_>, change: &Change) -> Result<bool> {
    let Write { request, batch, retry } = write;
    let (proxy, attempt) = (&request.proxy, Id::random());
    let question = doc! {
        "changeKey" => batch.namespace,
        "attempt" => attempt,
        "member" => proxy.membership.id(),
        "indexes" => change.indexes,
        "from" => change.from,
        "before" => change.before,
        "after" => change.after,
        "bypassDocumentValidation" => batch.options.flag("bypassDocumentValidation"),
    };
    let deadline = request.deadline.unwrap_or(Instant::now() + PATIENCE);
    let mut catalogs = proxy.membership.watch();
    let elected = async { catalogs.wait_for(|catalog| catalog.migrator.is_some()).await.ok()?.migrator };
    let Ok(Some(migrator)) = timeout_at(deadline.min(Instant::now() + ELECTION), elected).await else {
        return Err(no_migrator());
    };
    if let Some(retry) = retry {
        retry.note_sent();
    }
    let answer = timeout_at(deadline, proxy.membership.ask(migrator, Question::Command(question))).await;
    crate::member::adopt_latest(proxy);
    if let Ok(Ok(Some(Answer::Reply(reply)))) = &answer {
        return Error::check(reply.doc()).map(|()| reply.flag("committed"));
    }
    // Whatever became of the migrator, the record on the old shard decides.
    let donor = proxy.shard(&proxy.gate.catalog(), &change.from)?;
    let mut tries = 0..3;
    let verdict = loop {
        match decision::decide(&donor, attempt, Verdict::Abort, Document::default()).await {
            Ok(record) => break record.verdict,
            Err(_) if tries.next().is_some() => sleep(Duration::from_millis(500)).await,
            Err(error) => {
                // The migrator may yet commit, so the terms stay claimed until that is decided.
                let lease = change.lease.clone();
                proxy.spawn(async move {
                    while lease.is_some()
                        && decision::decide(&donor, attempt, Verdict::Abort, doc! {}).await.is_err()
                    {
                        sleep(Duration::from_secs(1)).await;
                    }
                });
                let message = format!("whether the shard key was changed is unknown: {error}");
                return Err(Error::new(Code::HOST_UNREACHABLE, message));
            }
        }
    };
    match (verdict, answer) {
        (Verdict::Commit, _) => Ok(true),
        // It has left the cluster, and its successor can be asked.
        (Verdict::Abort, Ok(Ok(None))) => Ok(false),
        (Verdict::Abort, _) => Err(no_migrator()),
    }
}

fn no_migrator() -> Error {
    let message = "the new shard key moves the document to another shard, and no migrator did that in time; \
                   nothing was changed. See `shardgate status`";
    Error::new(Code::OPERATION_FAILED, message)
}
