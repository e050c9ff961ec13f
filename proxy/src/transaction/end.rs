//! Committing and aborting, through the transaction's own proxy or any other.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use shardgate_backend::{Login, ReadPreference, Shard};
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Code, Document, Error, Result, doc};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::{Phase, TRANSIENT, Transaction, already_committed, no_such_transaction};
use crate::commands::{self, Needs, Spec};
use crate::request::translate;
use crate::{Proxy, Request};

pub(crate) const COMMANDS: &[Spec] = &[
    Spec::new("commitTransaction", Needs::Login, |request| Box::pin(commit(request))).admin_only(),
    Spec::new("abortTransaction", Needs::Login, |request| Box::pin(abort(request))).admin_only(),
];

/// How long a client waits for an abort that goes on without it.
const ABORT_PATIENCE: Duration = Duration::from_secs(1);

async fn commit(request: Arc<Request>) -> Result<Document> {
    let (number, known) = find(&request)?;
    let Some(transaction) = known else { return recover(&request, number, recovery_shard(&request)?).await };
    let _turn = transaction.turn.lock().await;
    let (phase, writer, participants) = {
        let mut state = transaction.state.lock();
        state.used = Instant::now();
        (state.phase, state.writer.clone(), state.participants.clone())
    };
    match phase {
        Phase::Aborted => return Err(no_such_transaction(number)),
        Phase::Unknown => return recover(&request, number, writer).await,
        // Never again once the writer was asked: a reader's failure would then make the client rerun what may
        // have committed.
        Phase::Open => {
            let readers =
                participants.iter().filter(|participant| Some(&participant.name) != writer.as_ref());
            let each: Vec<_> = readers.map(|reader| commit_reader(&request, &reader.name)).collect();
            if let Err(error) = try_join_all(each).await {
                transaction.abort(&request.proxy).await;
                return Err(error);
            }
            transaction.state.lock().phase = Phase::Committing;
        }
        Phase::Committing | Phase::Committed => {}
    }
    let reply = match &writer {
        Some(writer) => commit_on(&request, writer).await?,
        None => commands::ok(),
    };
    if reply.flag("ok") {
        transaction.state.lock().tickets.clear();
        transaction.end(&request.proxy, Phase::Committed);
    } else if is_final(&reply) {
        transaction.abort(&request.proxy).await;
    }
    Ok(reply)
}

/// A reader's commit writes nothing. It waits, if the client asks, until what was read is durable.
async fn commit_reader(request: &Request, shard: &ShardName) -> Result<()> {
    let committed = commit_on(request, shard).await.and_then(|reply| Error::check_write(reply.doc()));
    committed.map_err(|error| {
        let message =
            format!("the transaction was aborted because its reads on shard {shard} failed: {error}");
        Error::new(Code::NO_SUCH_TRANSACTION, message).with_label(TRANSIENT)
    })
}

/// Finds out how a transaction that this proxy isn't running has ended. One that is still open is aborted:
/// only its own proxy knows whether it may commit.
async fn recover(request: &Request, number: i64, writer: Option<ShardName>) -> Result<Document> {
    let writer = writer.ok_or_else(|| no_such_transaction(number))?;
    let shard = request.proxy.shard(&request.proxy.gate.catalog(), &writer)?;
    abort_on(&shard, &request.login, &credentials(request)).await?;
    commit_on(request, &writer).await
}

async fn abort(request: Arc<Request>) -> Result<Document> {
    let (number, known) = find(&request)?;
    let Some(transaction) = known else {
        let writer = recovery_shard(&request).ok().flatten().ok_or_else(|| no_such_transaction(number))?;
        let shard = request.proxy.shard(&request.proxy.gate.catalog(), &writer)?;
        return abort_on(&shard, &request.login, &credentials(&request)).await;
    };
    let _turn = transaction.turn.lock().await;
    match transaction.phase() {
        Phase::Open => transaction.abort(&request.proxy).await,
        Phase::Aborted => return Err(no_such_transaction(number)),
        _ => return Err(already_committed(number)),
    }
    Ok(commands::ok())
}

fn find(request: &Request) -> Result<(i64, Option<Arc<Transaction>>)> {
    let outside = || {
        Error::new(Code::COMMAND_FAILED, format!("{} must be run within a transaction", request.spec.name))
    };
    let number = request.txn_number.filter(|_| request.body().has("autocommit")).ok_or_else(outside)?;
    Ok((number, request.proxy.transactions.get(&request.owner()).filter(|latest| latest.number == number)))
}

/// The shard that the client last heard its transaction had written to.
fn recovery_shard(request: &Request) -> Result<Option<ShardName>> {
    let missing =
        || Error::new(Code(50940), "Cannot recover the transaction decision without a recoveryToken");
    Ok(request
        .doc_option("recoveryToken")?
        .ok_or_else(missing)?
        .get_str("recoveryShardId")
        .map(ShardName::from))
}

/// What names the request's transaction in a commit or an abort.
pub(super) fn credentials(request: &Request) -> Document {
    let mut fields = request.api_parameters().without(&["comment"]);
    fields.put("lsid", request.session.as_ref().map(|session| &session.lsid));
    fields.put("txnNumber", request.txn_number).put("autocommit", false).put("$db", "admin").finish()
}

async fn commit_on(request: &Request, name: &ShardName) -> Result<Document> {
    let mut command = doc! { "commitTransaction" => 1 }.without(&[]);
    for option in ["writeConcern", "maxTimeMS"] {
        command.put(option, request.body().get(option));
    }
    let command = command.extend(credentials(request).iter()).finish().into();
    let shard = request.proxy.shard(&request.proxy.gate.catalog(), name)?;
    request.note_reached(name);
    // A driver takes any other code to mean that the commit failed.
    let unknown =
        |error| Error::new(Code::HOST_UNREACHABLE, format!("the commit's outcome is unknown: {error}"));
    let (_, reply) =
        shard.send(&ReadPreference::PRIMARY, &request.login, &command, None).await.map_err(unknown)?;
    request.note_time(reply.doc());
    Ok(translate(reply, name))
}

/// Succeeds only if the transaction is no longer open on the shard, whichever way it ended.
async fn abort_on(shard: &Shard, login: &Login, credentials: &Document) -> Result<Document> {
    let command = doc! { "abortTransaction" => 1 }.without(&[]).extend(credentials.iter()).finish().into();
    let (_, reply) = shard.send(&ReadPreference::PRIMARY, login, &command, None).await?;
    let reply = translate(reply, &shard.name().into());
    if reply.flag("ok") || is_final(&reply) { Ok(reply) } else { Err(Error::from_doc(reply.doc())) }
}

fn is_final(reply: &Document) -> bool {
    let code = Error::from_doc(reply.doc()).code;
    matches!(code, Code::NO_SUCH_TRANSACTION | Code::TRANSACTION_COMMITTED | Code::TRANSACTION_TOO_OLD)
}

impl Transaction {
    /// The caller has the turn.
    pub(super) async fn abort(self: &Arc<Self>, proxy: &Arc<Proxy>) {
        let phase = match self.phase() {
            Phase::Open => Phase::Aborted,
            Phase::Committing => Phase::Unknown,
            _ => return,
        };
        self.end(proxy, phase);
        let (transaction, (done, aborted)) = (self.clone(), oneshot::channel::<()>());
        let (participants, tickets) = {
            let mut state = self.state.lock();
            (std::mem::take(&mut state.participants), std::mem::take(&mut state.tickets))
        };
        proxy.spawn(async move {
            let Transaction { login, credentials, .. } = &*transaction;
            // Only a commit that is on its way could still change data, so only that is worth waiting out.
            let insist = |shard| async move {
                while abort_on(shard, login, credentials)
                    .await
                    .is_err_and(|error| phase == Phase::Unknown && may_pass(&error))
                {
                    sleep(ABORT_PATIENCE).await;
                }
            };
            let each: Vec<_> = participants.iter().map(|participant| insist(&participant.shard)).collect();
            join_all(each).await;
            drop((tickets, done));
        });
        let _ = timeout(ABORT_PATIENCE, aborted).await;
    }

    pub(super) fn abort_later(self: &Arc<Self>, proxy: &Arc<Proxy>) {
        if !self.phase().has_ended() {
            proxy.spawn(self.clone().abort_in_turn(proxy.clone()));
        }
    }

    async fn abort_in_turn(self: Arc<Self>, proxy: Arc<Proxy>) {
        let _turn = self.turn.lock().await;
        self.abort(&proxy).await;
    }

    fn end(self: &Arc<Self>, proxy: &Proxy, phase: Phase) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.phase, phase).has_ended() {
            proxy.metrics.transactions.dec();
        }
        (state.snapshot, state.used) = (None, Instant::now());
        let had_cursors = state.had_cursors;
        drop(state);
        if had_cursors {
            proxy.cursors.kill_where(|request, _| {
                request.transaction.as_ref().is_some_and(|its| Arc::ptr_eq(its, self))
            });
        }
    }

    /// Its cursors end when it does.
    pub fn note_cursor(&self) {
        self.state.lock().had_cursors = true;
    }
}

fn may_pass(error: &Error) -> bool {
    !matches!(error.code, Code::AUTHENTICATION_FAILED | Code::UNAUTHORIZED | Code::SHARD_NOT_FOUND)
}

pub(crate) fn abort_where(proxy: &Arc<Proxy>, doomed: impl Fn(&Transaction) -> bool) {
    proxy
        .transactions
        .all()
        .iter()
        .filter(|it| doomed(it))
        .for_each(|transaction| transaction.abort_later(proxy));
}

pub(crate) async fn abort_all(proxy: &Arc<Proxy>) {
    join_all(
        proxy.transactions.all().into_iter().map(|transaction| transaction.abort_in_turn(proxy.clone())),
    )
    .await;
}
