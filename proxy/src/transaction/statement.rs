//! Running one request inside its transaction.

use std::sync::Arc;

use shardgate_protocol::{Code, Document, Error, Result, doc};
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

use super::{Phase, TRANSIENT, Transaction, already_committed, no_such_transaction, too_old};
use crate::Request;
use crate::request::is_unreachable;

/// A request's turn in its transaction.
pub(crate) struct Statement {
    transaction: Arc<Transaction>,
    _turn: OwnedMutexGuard<()>,
}

/// Finds or begins the transaction of a request that has a `txnNumber`, unless it is a retryable write.
/// A commit or an abort is left to its handler.
pub(crate) async fn join(request: &mut Request) -> Result<Option<Statement>> {
    let (body, number) = (request.body(), request.txn_number.unwrap_or_default());
    let invalid = |message| Err(Error::new(Code::INVALID_OPTIONS, message));
    let starts = match (body.get("autocommit").map(|flag| flag.as_bool()), body.get("startTransaction")) {
        (None, None) => return Ok(None),
        (Some(Some(false)), _) if ends_one(request) => return Ok(None),
        (Some(Some(false)), None) if body.has("readConcern") => {
            return invalid("Only the first command in a transaction may specify a readConcern");
        }
        (Some(Some(false)), None) => false,
        (Some(Some(false)), Some(start)) if start.as_bool() == Some(true) => true,
        _ => {
            return invalid(
                "a transaction's commands need autocommit: false, and its first startTransaction: true",
            );
        }
    };
    let transaction = match request.proxy.transactions.get(&request.owner()) {
        _ if starts => Transaction::begin(request, number)?,
        Some(latest) if latest.number == number => latest,
        Some(latest) if latest.number > number => return Err(too_old(number)),
        _ => return Err(no_such_transaction(number)),
    };
    let turn = transaction.turn.clone().lock_owned().await;
    match transaction.phase() {
        Phase::Open => request.transaction = Some(transaction.clone()),
        Phase::Aborted => return Err(no_such_transaction(number)),
        _ => return Err(already_committed(number)),
    }
    Ok(Some(Statement { transaction, _turn: turn }))
}

/// Whether a driver may send this request, which has a `txnNumber`, a second time.
pub(crate) fn may_be_resent(request: &Request) -> bool {
    ends_one(request) || !request.body().has("autocommit")
}

fn ends_one(request: &Request) -> bool {
    matches!(request.spec.name, "commitTransaction" | "abortTransaction")
}

impl Statement {
    /// Runs the handler to its end. As on `mongod`, any error aborts the transaction.
    pub async fn run(self, request: &Arc<Request>) -> Result<Document> {
        let outcome = match check(request) {
            Ok(()) => (request.spec.handler)(request.clone()).await,
            Err(error) => Err(error),
        };
        let outcome = outcome.and_then(|reply| Error::check(reply.doc()).map(|()| reply));
        let (writer, in_doubt) = {
            let mut state = self.transaction.state.lock();
            state.used = Instant::now();
            (state.writer.clone(), state.unanswered > 0)
        };
        let succeeded = |reply: &Document| !reply.has("writeErrors") && !reply.flag("nErrors");
        if in_doubt || !outcome.as_ref().is_ok_and(succeeded) {
            self.transaction.abort(&request.proxy).await;
        }
        let token = doc! { "recoveryShardId" => writer };
        outcome.map(|reply| reply.with("recoveryToken", &token)).map_err(|error| {
            let error = Error { extra: error.extra.with("recoveryToken", &token), ..error };
            if is_unreachable(&error) { error.with_label(TRANSIENT) } else { error }
        })
    }
}

fn check(request: &Request) -> Result<()> {
    let refusal = match request.spec.name {
        _ if !request.read_preference.is_primary() => {
            "Read preference in a transaction must be primary".into()
        }
        name if !request.spec.in_transactions => {
            format!("Cannot run '{name}' in a multi-document transaction.")
        }
        _ if request.db == "config" => {
            "Cannot run a command against the 'config' database in a transaction.".into()
        }
        _ => return Ok(()),
    };
    Err(Error::new(Code::OPERATION_NOT_SUPPORTED_IN_TRANSACTION, refusal))
}
