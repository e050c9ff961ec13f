//! Retryable writes: however often a request is sent, and through whichever proxies, it runs once.
//!
//! A replica set recognises the statements that it has run. Where that isn't enough, each send of the
//! request first tries for the session's claim on a shard:
//!
//! - On a standalone, and where a resend might choose another shard, only the send that holds the claim
//!   may run. Another finds out what became of that one, or says that it can't.
//! - A write that may share a command runs under the name that the claim gives it (`naming`).
//!
//! A move carries word of each session to its recipient, so that a resend looks on the donor first.

mod naming;
mod recall;
mod reservation;
mod sessions;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use shardgate_backend::records::carried;
use shardgate_backend::records::claims::{self, Claim, SessionKey, Via};
use shardgate_backend::{Reign, Server, Tenure};
use shardgate_config_store::catalog::ShardName;
use shardgate_config_store::question::{Answer, Question};
use shardgate_protocol::{Code, Document, Error, Id, Result, doc};
use smallvec::SmallVec;
use tokio::time::{sleep, timeout};

pub(super) use naming::Company;
pub(super) use recall::{probe_all, recall, recall_on, unless_forgotten};
use reservation::Reservation;
pub(crate) use sessions::Sessions;

use super::share;
use crate::Request;
use crate::gate::Ticket;

/// How long a resend waits for the proxy that got the first send to answer a question.
const ASK_LIMIT: Duration = Duration::from_secs(5);
const ASK_AGAIN: Duration = Duration::from_millis(20);

/// One send of a retryable request.
pub(super) struct Retry {
    pub txn: i64,
    session: SessionKey,
    token: Id,
    /// It has sent a statement to a shard.
    sent: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Other sends may ask [`Sessions`] about this one.
    listed: bool,
    held: SmallVec<[Held; 1]>,
    /// The claim of another send, which alone may run the request.
    rival: Option<Claim>,
}

/// A claim that this send has made for itself.
struct Held {
    shard: ShardName,
    reign: Reign,
    lasting: bool,
    via: Option<Via>,
}

impl Retry {
    pub fn of(request: &Request) -> Option<Retry> {
        let txn = request.txn_number.filter(|_| request.transaction.is_none())?;
        let user = request.owner().user;
        let user =
            user.as_ref().and_then(|user| user.split_once('.')).map(|(db, name)| format!("{name}@{db}"));
        let session =
            SessionKey::new(request.session.as_ref()?.id, &Sha256::digest(user.unwrap_or_default()));
        Some(Retry { txn, session, token: Id::random(), sent: false.into(), state: Mutex::default() })
    }

    /// Whether another send has turned out to hold the claim.
    pub fn is_resend(&self) -> bool {
        self.state.lock().rival.is_some()
    }

    pub fn note_sent(&self) {
        self.sent.store(true, Relaxed);
    }

    /// The claim that this send would make.
    pub fn bid(&self, request: &Request) -> Claim {
        let member = request.proxy.membership.id();
        Claim {
            session: self.session.clone(),
            txn: self.txn,
            token: self.token,
            member,
            via: None,
            until: None,
        }
    }

    /// Lets other sends ask about this one. Must come before a claim that they could lose to.
    pub fn list(&self, request: &Request) {
        if !std::mem::replace(&mut self.state.lock().listed, true) {
            request.proxy.writes.sessions.begin(&self.session, self.txn, self.token);
        }
    }

    /// Tries for the claim, and returns the one that stands for this `txnNumber`.
    async fn claim(
        &self,
        request: &Request,
        ticket: &Ticket,
        shard: &ShardName,
        server: &Arc<Server>,
        bid: Claim,
        lasting: bool,
    ) -> Result<Claim> {
        share::prepare(request, ticket, shard);
        let standing = share::claim(request, server, bid, lasting).await?;
        if standing.txn > self.txn { Err(self.too_old()) } else { Ok(standing) }
    }

    /// Fails unless this send holds the claim on `shard`. It must be `lasting` to guard writes elsewhere,
    /// and otherwise guards those of the tenure that is returned.
    pub async fn claim_for_itself(
        &self,
        request: &Request,
        ticket: &Ticket,
        shard: &ShardName,
        lasting: bool,
    ) -> Result<Tenure> {
        let backend = request.proxy.shard(ticket.catalog(), shard)?;
        let mut tenure = Tenure::of(backend.primary().await?);
        let is_enough =
            |held: &Held| held.shard == *shard && held.reign == tenure.reign && held.lasting >= lasting;
        if self.state.lock().held.iter().any(is_enough) {
            return Ok(tenure);
        }
        self.list(request);
        if let Some(origins) = self.origins(request, ticket, shard).await? {
            for origin in &origins {
                let standing = Box::pin(self.claim_on(request, ticket, origin)).await?;
                standing.map_or(Ok(()), |standing| self.accept(standing))?;
            }
        }
        let mut tries = 0..1;
        let standing = loop {
            match self.claim(request, ticket, shard, &tenure.server, self.bid(request), lasting).await {
                // Nothing else has been sent, and a claim that was made after all is known by its token.
                Err(error) if error.code.is_retryable() && tries.next().is_some() => {
                    tenure = Tenure::of(backend.primary().await?);
                }
                standing => break standing?,
            }
        };
        let held = Held { shard: shard.clone(), reign: tenure.reign, lasting, via: standing.via };
        self.accept(standing)?;
        self.state.lock().held.push(held);
        Ok(tenure)
    }

    /// The shards where this request may have run before its data moved to `shard`, if there are any.
    pub async fn origins(
        &self,
        request: &Request,
        ticket: &Ticket,
        shard: &ShardName,
    ) -> Result<Option<Vec<ShardName>>> {
        let (catalog, sessions) = (ticket.catalog(), &request.proxy.writes.sessions);
        let received_at = catalog.shard(shard)?.received_at;
        if received_at == 0 {
            return Ok(None);
        }
        let carried = match sessions.carried(&self.session, shard, received_at) {
            Some(carried) => carried,
            None => {
                let backend = request.proxy.shard(catalog, shard)?;
                let read = || Box::pin(carried::find(&backend, &self.session));
                let carried: Arc<[_]> = match read().await {
                    Err(error) if error.code.is_retryable() => read().await?.into(),
                    carried => carried?.into(),
                };
                sessions.keep_carried(&self.session, shard, received_at, carried.clone());
                carried
            }
        };
        if carried.iter().any(|carried| carried.txn > self.txn) {
            return Err(self.too_old());
        }
        let origins = carried.iter().filter(|carried| carried.txn == self.txn);
        Ok(Some(origins.map(|carried| carried.origin.as_str().into()).collect())
            .filter(|all: &Vec<_>| !all.is_empty()))
    }

    /// The claim for this `txnNumber` on a shard that data has moved from.
    async fn claim_on(
        &self,
        request: &Request,
        ticket: &Ticket,
        origin: &ShardName,
    ) -> Result<Option<Claim>> {
        let backend = request.proxy.shard(ticket.catalog(), origin).map_err(|_| outcome_unknown())?;
        match claims::find(&*backend.primary().await?, &self.session).await? {
            Some(claim) if claim.txn > self.txn => Err(self.too_old()),
            claim => Ok(claim.filter(|claim| claim.txn == self.txn)),
        }
    }

    /// Fails if `standing` is another send's.
    fn accept(&self, standing: Claim) -> Result<()> {
        if standing.token == self.token {
            return Ok(());
        }
        self.state.lock().rival = Some(standing);
        Err(outcome_unknown())
    }

    /// Keeps the reply for a later send or, if this send lost the claim, fetches the winner's.
    pub async fn conclude(self, request: &Request, reply: Result<Document>) -> Result<Document> {
        let State { listed, rival, .. } = self.state.into_inner();
        let sent = self.sent.into_inner();
        if listed {
            let kept = match &reply {
                Ok(reply) => Some(reply.clone()),
                // A failure on the way to a shard says nothing of a statement that had been sent.
                Err(error) => {
                    (rival.is_none() && !(sent && error.code.is_retryable())).then(|| error.to_reply())
                }
            };
            request.proxy.writes.sessions.end(&self.session, self.token, kept);
        }
        let Some(rival) = rival.filter(|_| reply.is_err()) else { return reply };
        // What failed for the first send may have worked for this one.
        let is_whole =
            |first: &Document| first.flag("ok") && !first.has("writeErrors") && !first.flag("nErrors");
        Box::pin(outlast(request, &rival))
            .await
            .unwrap_or(None)
            .filter(|first| !sent || is_whole(first))
            .map_or(reply, Ok)
    }

    fn too_old(&self) -> Error {
        let message =
            format!("Cannot start transaction {} on this session because a newer one has started", self.txn);
        Error::new(Code::TRANSACTION_TOO_OLD, message)
    }
}

/// Waits for the send that made `claim` to end, and returns its reply if its proxy still has that.
pub(super) async fn outlast(request: &Request, claim: &Claim) -> Result<Option<Document>> {
    let proxy = &request.proxy;
    let question = doc! { "firstReply" => claim.session.0, "token" => claim.token };
    loop {
        let answer = if claim.member == proxy.membership.id() {
            proxy.writes.sessions.answer(question.doc())
        } else {
            let asked = proxy.membership.ask(claim.member, Question::Command(question.clone()));
            match timeout(ASK_LIMIT, asked).await {
                Ok(Ok(Some(Answer::Reply(answer)))) => answer,
                // A member that has left has nothing running.
                Ok(Ok(None)) => return Ok(None),
                _ => return Err(outcome_unknown()),
            }
        };
        if !answer.flag("running") {
            return Ok(answer.get_doc("reply").map(|reply| answer.share(reply)));
        }
        request.check_time()?;
        sleep(ASK_AGAIN).await;
    }
}

pub(super) fn outcome_unknown() -> Error {
    let message = "this write was sent before and its result is lost, so whether it was applied is unknown; \
                   it has not been run again";
    Error::new(Code::INCOMPLETE_TRANSACTION_HISTORY, message)
}
