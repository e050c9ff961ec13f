//! A transaction's part on one shard.

use std::sync::Arc;

use shardgate_backend::{Server, Shard};
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Code, Command, Doc, Error, Result, doc};

use super::Transaction;
use crate::Request;
use crate::gate::Ticket;
use crate::request::{Reply, translate};

pub(super) struct Participant {
    pub name: ShardName,
    pub shard: Arc<Shard>,
    /// The primary that it was started on. Locked while a command runs there, so that the start comes first.
    server: tokio::sync::Mutex<Option<Arc<Server>>>,
}

impl Transaction {
    /// Sends one of a statement's commands, and starts the transaction on the shard if it is new there.
    pub async fn exchange(
        &self,
        request: &Request,
        ticket: &Ticket,
        name: &ShardName,
        command: Command,
    ) -> Result<Reply> {
        let participant = self.participant(request, ticket, name).await?;
        let mut started_on = participant.server.lock().await;
        let mut body = request.shared_fields(command.body.doc())?;
        let server = match &*started_on {
            Some(server) => server.clone(),
            None => {
                let server = participant.shard.primary().await?;
                let concern = doc! { "readConcern" => self.read_concern };
                request.add_read_concern(ticket, name, &server, concern.doc(), &mut body).await?;
                body.put("startTransaction", true);
                started_on.insert(server).clone()
            }
        };
        let may_write = !matches!(command.name(), "find" | "aggregate" | "count" | "distinct" | "explain");
        self.state.lock().unanswered += usize::from(may_write);
        let outgoing = Command { body: body.finish(), sequences: command.sequences };
        let reply = request.transmit(&server, &outgoing, ticket).await?;
        if may_write {
            self.note_answer(name, wrote(outgoing.name(), reply.doc()))?;
        }
        Ok(Reply { server, document: translate(reply, name) })
    }

    async fn participant(
        &self,
        request: &Request,
        ticket: &Ticket,
        name: &ShardName,
    ) -> Result<Arc<Participant>> {
        let shard = request.proxy.shard(ticket.catalog(), name)?;
        if !shard.primary().await?.is_replica_set() {
            let message = format!("transactions need replica sets, and shard {name} is a standalone server");
            return Err(Error::new(Code::OPERATION_NOT_SUPPORTED_IN_TRANSACTION, message));
        }
        let participants = &mut self.state.lock().participants;
        let known = participants.iter().find(|participant| participant.name == *name).cloned();
        Ok(known.unwrap_or_else(|| {
            participants
                .push_mut(Participant { name: name.clone(), shard, server: None.into() }.into())
                .clone()
        }))
    }

    /// A write that matched nothing doesn't count, so one without the shard key may look on every shard.
    fn note_answer(&self, name: &ShardName, wrote: bool) -> Result<()> {
        let mut state = self.state.lock();
        if wrote
            && let first = state.writer.get_or_insert_with(|| name.clone())
            && first != name
        {
            // It stays unanswered, so that the transaction can't commit whatever becomes of this error.
            let message = format!(
                "the transaction was aborted because it wrote to two shards, {first} and {name}, and Shardgate commits \
                 on one. Keep what a transaction writes together: give the documents one shard key value, and put their \
                 collections' ranges in one zone, or leave the collections unsharded in one database"
            );
            return Err(Error::new(Code::OPERATION_NOT_SUPPORTED_IN_TRANSACTION, message));
        }
        state.unanswered -= 1;
        Ok(())
    }
}

/// Whether a command's reply leaves it possible that it changed anything. One that failed has aborted its part.
fn wrote(command: &str, reply: Doc<'_>) -> bool {
    let any = |counts: &[&str]| {
        counts.iter().any(|count| reply.get_path(count).is_some_and(|count| count.is_true()))
    };
    match command {
        _ if !reply.flag("ok") => false,
        "insert" | "delete" => any(&["n"]),
        "update" => any(&["nModified", "upserted"]),
        "findAndModify" | "findandmodify" => any(&["lastErrorObject.n"]),
        "bulkWrite" => any(&["nInserted", "nModified", "nUpserted", "nDeleted"]),
        _ => true,
    }
}
