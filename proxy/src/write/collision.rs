//! A shard's `_id` index covers the copies that are hidden there too. A write that collides with a
//! copy whose original is gone must not fail for it, but wait until the copy has gone as well.

use std::sync::Arc;
use std::time::Duration;

use shardgate_config_store::catalog::{Collection, ShardName};
use shardgate_protocol::{Code, Doc, Document, Error, Result, cursor, doc};
use tokio::time::sleep;

use super::outcome::Outcome;
use super::statement::{Op, same_id};
use super::{Write, effect, plan};
use crate::Request;
use crate::gate::Ticket;
use crate::transaction::TRANSIENT;

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const WAIT_LIMIT: Duration = Duration::from_secs(120);

/// Takes out of `outcome` the errors that only a hidden copy caused, and returns their statements.
/// `upserted` is the document of an upsert that we computed; no other upsert can meet such a copy.
pub(super) async fn take_blocked(
    write: Write<'_>,
    ticket: &Ticket,
    shard: &ShardName,
    outcome: &mut Outcome,
    upserted: Option<Doc<'_>>,
) -> Vec<usize> {
    let Write { request, batch, .. } = write;
    // Where `_id` is the key, a copy with this one is hidden only on shards that don't own it.
    let could_meet = |it: &&Arc<Collection>| {
        !effect::is_of_id(&it.key) && it.hidden.iter().any(|hidden| hidden.shard == *shard)
    };
    let Some(collection) = ticket.catalog().collections.get(&batch.namespace).filter(could_meet) else {
        return Vec::new();
    };
    let mut blocked = Vec::new();
    for (index, error) in std::mem::take(&mut outcome.errors) {
        let on_id = error.code == Code::DUPLICATE_KEY
            && error
                .extra
                .get_doc("keyPattern")
                .is_some_and(|key| key.iter().all(|field| field.name == b"_id"));
        let id = match batch.op {
            Op::Insert => Some(batch.statements[index].doc()),
            _ => upserted,
        };
        let verdict = match id.filter(|_| on_id) {
            Some(id) => is_taken(request, ticket, collection, shard, id).await,
            None => Ok(true),
        };
        match verdict {
            Ok(true) => outcome.errors.push((index, error)),
            Ok(false) => blocked.push(index),
            Err(error) => outcome.errors.push((index, error)),
        }
    }
    blocked
}

/// Whether a document that clients can see has the `_id` which collided on `shard`.
async fn is_taken(
    request: &Request,
    ticket: &Ticket,
    collection: &Collection,
    shard: &ShardName,
    id: Doc<'_>,
) -> Result<bool> {
    let namespace = &collection.namespace;
    let find = doc! { "find" => namespace.collection(), "filter" => same_id(id), "$db" => namespace.db() };
    let find_on = async |shard: &ShardName| -> Result<Option<Document>> {
        let reply = request.proxy.shard(ticket.catalog(), shard)?.run(find.clone()).await?;
        Ok(cursor::first(&reply).map(|found| reply.share(found)))
    };
    // A transaction's own insert can't be seen from outside it.
    let Some(met) = find_on(shard).await? else { return Ok(request.transaction.is_some()) };
    let mut order = Vec::new();
    let owner = plan::place(collection, met.doc(), &mut order)?;
    match plan::hides(collection, shard, &order, met.doc()) {
        None => Ok(true),
        Some(hidden) if hidden.stranded => Ok(true),
        Some(_) if owner == shard => Ok(false),
        Some(_) => Ok(find_on(owner).await?.is_some()),
    }
}

/// Paces a write that waits for a hidden copy to go. Hold no ticket meanwhile.
#[derive(Default)]
pub(super) struct Patience {
    waited: Duration,
}

impl Patience {
    pub async fn wait(&mut self, request: &Request) -> Result<()> {
        let message = "a move has left a copy in the way of this write, and has yet to delete it";
        if request.transaction.is_some() {
            return Err(Error::new(Code::WRITE_CONFLICT, message).with_label(TRANSIENT));
        }
        request.check_time()?;
        if self.waited > WAIT_LIMIT {
            return Err(Error::new(Code::LOCK_TIMEOUT, format!("{message}; see `shardgate status`")));
        }
        let pause = (self.waited / 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.waited += pause;
        sleep(pause).await;
        Ok(())
    }
}
