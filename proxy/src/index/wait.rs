//! Waiting for another write's claim to end.
//!
//! Hold no ticket meanwhile. That write may be a key change, which waits for the migrator, which
//! may be waiting for tickets.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use shardgate_backend::records::entries::Claimant;
use shardgate_backend::records::leases::{self, Ended};
use shardgate_config_store::question::{Answer, Question};
use shardgate_protocol::{Code, Error, Id, Result, doc};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::lease;
use crate::transaction::TRANSIENT;
use crate::{Proxy, Request};

/// After this long, the record of a write's end may have been lost, so its member is asked.
const ASK_AFTER: Duration = Duration::from_millis(100);
const ASK_WITHIN: Duration = Duration::from_secs(1);
/// Longer than a transaction may stay open by default.
const WAIT_LIMIT: Duration = Duration::from_secs(90);
/// Bounds what a proxy remembers of other writes. What it forgets costs one more attempt.
pub(super) const REMEMBERED: usize = 4096;

/// Paces one statement's attempts.
#[derive(Default)]
pub(crate) struct Wait {
    since: Option<Instant>,
}

impl Wait {
    pub async fn pause(&mut self, request: &Request, other: Claimant) -> Result<()> {
        let (proxy, waited) = (&request.proxy, self.since.get_or_insert_with(Instant::now).elapsed());
        proxy.metrics.indexes.waits.inc();
        request.check_time()?;
        if read_about(proxy, other).await {
            return Ok(());
        }
        if waited >= ASK_AFTER {
            if ask_about(proxy, other).await {
                return Ok(());
            }
            // It can give up neither its claims nor its tickets.
            if request.transaction.is_some() {
                let message = "another write is claiming the same value in a unique index";
                return Err(Error::new(Code::WRITE_CONFLICT, message).with_label(TRANSIENT));
            }
        }
        if waited >= WAIT_LIMIT {
            let message = format!(
                "a write through proxy {} is claiming the same value in a unique index and has not ended; \
                 see `shardgate status`",
                other.member
            );
            return Err(Error::new(Code::LOCK_TIMEOUT, message));
        }
        let pause = (waited / 2).clamp(Duration::from_millis(2), ASK_AFTER);
        sleep(pause.mul_f64(rand::random_range(0.5..1.5))).await;
        Ok(())
    }
}

/// Whether the write is known to have ended, without asking.
pub(super) fn has_ended(proxy: &Proxy, other: Claimant) -> bool {
    if other.member == proxy.membership.id() {
        return !proxy.indexes.leases.is_running(other.number);
    }
    proxy.indexes.ended.lock().get(&other.member).is_some_and(|ended| ended.includes(other.number))
        || proxy.indexes.answered.lock().contains(&other)
}

/// Looks for news of the write on every shard, since any may have its member's latest record.
async fn read_about(proxy: &Proxy, other: Claimant) -> bool {
    if other.member == proxy.membership.id() {
        return false;
    }
    let servers = lease::primaries(proxy);
    let mut reads: FuturesUnordered<_> =
        servers.iter().map(|server| leases::read(server, other.member)).collect();
    let until = Instant::now() + ASK_WITHIN;
    while let Ok(Some(read)) = timeout_at(until, reads.next()).await {
        read.into_iter().for_each(|ended| learn(proxy, other.member, &ended));
        if has_ended(proxy, other) {
            return true;
        }
    }
    false
}

/// A member that has left has nothing running.
async fn ask_about(proxy: &Proxy, other: Claimant) -> bool {
    if other.member == proxy.membership.id() {
        return has_ended(proxy, other);
    }
    let question = Question::Command(doc! { "indexLease" => other.number });
    match timeout(ASK_WITHIN, proxy.membership.ask(other.member, question)).await {
        Ok(Ok(Some(Answer::Reply(reply)))) if reply.flag("ended") => {
            let mut answered = proxy.indexes.answered.lock();
            if answered.len() == REMEMBERED {
                answered.clear();
            }
            answered.insert(other);
        }
        Ok(Ok(None)) => {
            // What it left to the migrator shows as a hold in the catalog that it left.
            crate::member::adopt_latest(proxy);
            learn(proxy, other.member, &Ended::ALL);
        }
        _ => return false,
    }
    true
}

fn learn(proxy: &Proxy, member: Id, news: &Ended) {
    let mut ended = proxy.indexes.ended.lock();
    if ended.len() == REMEMBERED {
        ended.clear();
    }
    ended.entry(member).or_default().merge(news);
}
