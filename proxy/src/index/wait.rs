//! Waiting for another write's claim to end.
//!
//! Hold no ticket meanwhile. That write may be a key change, which waits for the migrator, which
//! may be waiting for tickets.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use shardgate_backend::records::entries::Claimant;
use shardgate_backend::records::leases::{self, Ended};
use shardgate_config_store::question::{Answer, Question};
use shardgate_protocol::{Code, Error, Id, Result, doc};
use tokio::sync::mpsc;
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

/// Brings what [`has_ended`] knows of these writes up to date.
pub(super) async fn inquire(proxy: &Arc<Proxy>, writes: Vec<Claimant>) {
    let mut latest = HashMap::new();
    for write in writes.into_iter().filter(|it| it.member != proxy.membership.id() && !has_ended(proxy, *it))
    {
        latest
            .entry(write.member)
            .and_modify(|known: &mut i64| *known = write.number.max(*known))
            .or_insert(write.number);
    }
    let each = latest.into_iter().map(|(member, number)| async move {
        let other = Claimant { member, number };
        // One that has left won't write its record again.
        if !read_about(proxy, other).await && !proxy.gate.catalog().members.contains_key(&member) {
            ask_about(proxy, other).await;
        }
    });
    join_all(Vec::from_iter(each)).await;
}

/// Any shard may have the member's latest record. What a slow one says is in time for the next attempt.
async fn read_about(proxy: &Arc<Proxy>, other: Claimant) -> bool {
    let servers = lease::primaries(proxy);
    let (sender, mut answers) = mpsc::channel(servers.len().max(1));
    for server in servers {
        let (learner, sender) = (proxy.clone(), sender.clone());
        proxy.spawn(async move {
            if let Ok(Ok(ended)) = timeout(ASK_WITHIN, leases::read(&server, other.member)).await {
                learn(&learner, other.member, &ended);
                let _ = sender.try_send(());
            }
        });
    }
    drop(sender);
    let until = Instant::now() + ASK_AFTER;
    while let Ok(Some(())) = timeout_at(until, answers.recv()).await {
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
