//! The proxy as a member of the cluster: it follows the catalog and answers other members.

use std::sync::Arc;
use std::time::Duration;

use shardgate_config_store::Questions;
use shardgate_config_store::catalog::{Catalog, ShardName};
use shardgate_config_store::question::{Answer, Barrier, Question};
use shardgate_protocol::{Doc, Document, Error, Result};
use tokio::time::{sleep, timeout};

use crate::{Proxy, aggregate, cursor, transaction};

/// How long a cursor may hold up a barrier before it is spooled.
const CURSOR_GRACE: Duration = Duration::from_secs(10);
const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// How long a stopping proxy tries to leave cleanly. One that can't is fenced like a killed one.
const LEAVE_WITHIN: Duration = Duration::from_secs(3);

/// Returns only when this member has been fenced or removed.
pub(crate) async fn serve(proxy: &Arc<Proxy>, mut questions: Questions) {
    let answer_all = async {
        while let Some(asked) = questions.next().await {
            let asker = proxy.clone();
            proxy.spawn(async move {
                let answer = tokio::select! {
                    answer = answer(&asker, &asked.question) => answer,
                    () = asked.cancelled() => return,
                };
                asked.answer(answer);
            });
        }
    };
    tokio::select! {
        () = answer_all => {}
        () = follow(proxy) => {}
        () = sweep(proxy) => {}
        () = crate::index::publish(proxy) => {}
        () = aggregate::sweep(proxy) => {}
        _ = proxy.backends.fenced() => {}
        _ = proxy.membership.removed() => {}
    }
}

pub(crate) async fn close(proxy: &Arc<Proxy>, fenced: bool) {
    let settled = async {
        transaction::abort_all(proxy).await;
        proxy.closed.cancel();
        proxy.cursors.clear();
        proxy.gate.emptied().await;
    };
    // Leaving says that nothing of ours still runs on any shard.
    let clean = !fenced && timeout(LEAVE_WITHIN, settled).await.is_ok();
    proxy.closed.cancel();
    proxy.cursors.clear();
    proxy.transactions.clear();
    // The gauge outlives this membership, and the limit on transactions is read from it.
    proxy.metrics.transactions.set(0);
    proxy.backends.close().await;
    if clean {
        let _ = timeout(LEAVE_WITHIN, proxy.membership.leave()).await;
    }
}

async fn follow(proxy: &Proxy) {
    let mut catalogs = proxy.membership.watch();
    loop {
        catalogs.mark_unchanged();
        adopt_latest(proxy);
        if catalogs.changed().await.is_err() {
            return;
        }
    }
}

/// Plans by the latest catalog that the config store has sent, and returns it.
pub(crate) fn adopt_latest(proxy: &Proxy) -> Arc<Catalog> {
    // Held throughout, so that an older catalog's shards are never applied after a newer one's.
    let _adopting = proxy.adopting.lock();
    let catalog = proxy.membership.catalog();
    proxy.backends.retain(|name| catalog.shards.contains_key(&ShardName::from(name)));
    // A shard that is known from the start sees this member's connection, and it the shard's fence.
    for shard in catalog.shards.values() {
        proxy.backends.shard(shard.name.as_str(), &shard.uri).require_election(shard.election);
    }
    proxy.gate.advance(catalog.clone());
    catalog
}

async fn sweep(proxy: &Arc<Proxy>) {
    loop {
        sleep(SWEEP_EVERY).await;
        cursor::expire(proxy);
        transaction::expire(proxy);
        proxy.writes.sessions.expire();
    }
}

async fn answer(proxy: &Arc<Proxy>, question: &Question) -> Answer {
    match question {
        Question::Barrier(barrier) => {
            pass(proxy, barrier).await;
            Answer::Passed(barrier.notes.map(|wanted| proxy.gate.notes.hand_over(wanted)))
        }
        Question::Written => Answer::Written(proxy.writes.written()),
        Question::Command(command) => {
            Answer::Reply(run(proxy, command.doc()).await.unwrap_or_else(|error| error.to_reply()))
        }
    }
}

async fn pass(proxy: &Arc<Proxy>, barrier: &Barrier) {
    let mut patience = CURSOR_GRACE;
    while timeout(patience, proxy.gate.pass(barrier)).await.is_err() {
        cursor::evict(proxy, &proxy.gate.blockers(barrier));
        patience = SWEEP_EVERY;
    }
}

/// A command from another member.
async fn run(proxy: &Arc<Proxy>, command: Doc<'_>) -> Result<Document> {
    match command.first().map_or("", |first| first.key()) {
        "runUserCommand" => crate::auth::run_for_migrator(proxy, command).await,
        "traffic" => proxy.traffic.report(command),
        "firstReply" => Ok(proxy.writes.sessions.answer(command)),
        "indexLease" | "drainIndex" => crate::index::answer(proxy, command).await,
        "loadSamples" => {
            Ok(proxy.load.report(Duration::from_millis(command.get_i64("loadSamples").unwrap_or(0) as u64)))
        }
        "clients" => Ok(proxy.clients.summary(proxy)),
        other => Err(Error::unsupported(format!("the member command '{other}'"))),
    }
}
