//! Starts each operation that the catalog lists, and records its reply.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardgate_config_store::catalog::{
    BALANCER_MOVE, Catalog, Change, Decision, HoldChange, Operation, OperationChange,
};
use shardgate_protocol::{Error, Id, Result};
use tracing::{debug, info};

use super::{Job, KINDS, Kind, Outcome};
use crate::context::Context;
use crate::locks::Guard;

/// How long a reply is kept when no proxy is waiting for it.
const UNCLAIMED_FOR: Duration = Duration::from_secs(60);
const SWEEP_EVERY: Duration = Duration::from_secs(5);

/// Inherited operations join the lock queue before this returns, and so ahead of any new work.
pub(crate) fn run(cx: Context) -> impl Future<Output = ()> {
    let mut started = HashSet::new();
    start_new(&cx, &cx.catalog(), &mut started);
    cx.spawn(forget_unclaimed(cx.clone()));
    async move {
        loop {
            let is_new = |operation: &Arc<Operation>| !started.contains(&operation.id);
            let catalog = cx.catalog_where(|catalog| catalog.unfinished().any(is_new)).await;
            start_new(&cx, &catalog, &mut started);
        }
    }
}

fn start_new(cx: &Context, catalog: &Catalog, started: &mut HashSet<Id>) {
    started.retain(|id| catalog.operations.contains_key(id));
    let mut new: Vec<_> = catalog.unfinished().filter(|operation| started.insert(operation.id)).collect();
    // Locks are granted in this order, so whatever was halfway through gets its own back.
    new.sort_by_key(|operation| operation.submitted_at);
    for operation in new {
        let job = Job::new(cx.clone(), Arc::clone(operation));
        let claim = claim(&job);
        cx.spawn(carry_out(job, claim));
    }
}

fn claim(job: &Job) -> Result<(&'static Kind, Guard)> {
    let name = job.operation.name();
    let kind = KINDS.iter().find(|kind| kind.name == name);
    let kind =
        kind.ok_or_else(|| Error::unsupported(format_args!("the operation '{name}' in this release")))?;
    Ok((kind, job.cx.locks.claim((kind.locks)(job)?)))
}

async fn carry_out(job: Job, mut claim: Result<(&'static Kind, Guard)>) {
    // Checking the catalog needs every shard, and `addShard` is how a shard's login is mended. So that
    // doesn't wait for the check, and nothing that does may keep its lock from it.
    if job.operation.name() == "removeShard" && job.inherited().is_none() && !*job.cx.verified.borrow() {
        drop(claim);
        job.cx.until_verified().await;
        claim = self::claim(&job);
    }
    let (outcome, _lock) = match claim {
        Ok((kind, claim)) => {
            let lock = claim.ready().await;
            if kind.name != "addShard" {
                job.cx.until_verified().await;
            }
            ((kind.run)(&job).await, Some(lock))
        }
        Err(error) => (Err(error), None),
    };
    let outcome = outcome.unwrap_or_else(|error| Outcome::failed(&error));
    if let Err(refusal) = finish(&job, outcome).await {
        // This is refused only to a migrator that has been fenced, whose successor then takes over.
        drop(finish(&job, Outcome::failed(&refusal)).await);
    }
}

/// Makes the last changes, ends the hold and gives the reply, all in one version.
async fn finish(job: &Job, Outcome { reply, mut changes }: Outcome) -> Result<()> {
    let (id, name, code) = (job.operation.id, job.operation.name(), reply.get_i64("code"));
    if job.is_holding() {
        changes.push(HoldChange::Resolve { attempt: id, decision: Decision::Commit }.into());
    }
    if name == BALANCER_MOVE {
        job.cx.propose(Change::All([changes, vec![OperationChange::Forget(id).into()]].concat())).await?;
        job.cx.balancer.move_ended(id, Error::check(reply.doc()));
        debug!(code, "a balancer move has ended");
    } else {
        changes.push(OperationChange::Finish { id, reply }.into());
        job.cx.propose(changes).await?;
        info!(command = name, code, "a cluster operation has ended");
    }
    Ok(())
}

async fn forget_unclaimed(cx: Context) {
    let mut unclaimed: HashMap<Id, Instant> = HashMap::new();
    loop {
        tokio::time::sleep(SWEEP_EVERY).await;
        let catalog = cx.catalog();
        unclaimed.retain(|id, _| catalog.operations.contains_key(id));
        let mut spent = Vec::new();
        for operation in catalog.operations.values().filter(|operation| operation.reply.is_some()) {
            let awaited = operation.submitter.is_some_and(|proxy| catalog.members.contains_key(&proxy));
            if !awaited
                && unclaimed.entry(operation.id).or_insert_with(Instant::now).elapsed() > UNCLAIMED_FOR
            {
                spent.push(Change::from(OperationChange::Forget(operation.id)));
            }
        }
        if !spent.is_empty() {
            drop(cx.propose(spent).await);
        }
    }
}
