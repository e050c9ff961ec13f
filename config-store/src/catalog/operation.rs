//! Commands that the migrator carries out for a proxy, and resumes after a crash.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardgate_protocol::{Code, Document, Error, Id, Result};

use super::{Catalog, Version};

/// The most operations that may wait or run at once.
const MAX_OPERATIONS: usize = 1000;

/// The command that the balancer submits for each of its moves.
pub const BALANCER_MOVE: &str = "_balancerMove";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    pub id: Id,
    /// The proxy that waits for the reply.
    pub submitter: Option<Id>,
    pub submitted_at: Version,
    /// As the client sent it, with `$db` and without session fields. The proxy has checked its privileges.
    pub command: Document,
    /// How far it has come, in a form of the migrator's choosing.
    pub state: Document,
    pub reply: Option<Document>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum OperationChange {
    Submit {
        id: Id,
        submitter: Option<Id>,
        command: Document,
    },
    Record {
        id: Id,
        state: Document,
    },
    Finish {
        id: Id,
        reply: Document,
    },
    /// The reply has been read, or nobody is left to read it.
    Forget(Id),
    /// Its client has gone. It runs to its end all the same.
    Abandon(Id),
}

impl Operation {
    /// The command's name. The rest of it may hold a password or a key.
    pub fn name(&self) -> &str {
        self.command.doc().first().map_or("", |element| element.key())
    }
}

impl Catalog {
    /// The operations that have no reply yet.
    pub fn unfinished(&self) -> impl Iterator<Item = &Arc<Operation>> {
        self.operations.values().filter(|operation| operation.reply.is_none())
    }
}

impl OperationChange {
    pub(super) fn edit(&self, catalog: &mut Catalog) -> Result<()> {
        match self {
            OperationChange::Submit { id, submitter, command } => {
                if catalog.operations.len() >= MAX_OPERATIONS {
                    let message = format!("{MAX_OPERATIONS} cluster operations are already waiting");
                    return Err(Error::new(Code::TEMPORARILY_UNAVAILABLE, message));
                }
                let operation = Operation {
                    id: *id,
                    submitter: *submitter,
                    submitted_at: catalog.version,
                    command: command.clone(),
                    state: Document::default(),
                    reply: None,
                };
                catalog.operations.insert(*id, operation.into());
            }
            OperationChange::Record { id, state } => running(catalog, id)?.state = state.clone(),
            OperationChange::Finish { id, reply } => running(catalog, id)?.reply = Some(reply.clone()),
            OperationChange::Abandon(id) => {
                if let Some(operation) = catalog.operations.get_mut(id) {
                    Arc::make_mut(operation).submitter = None;
                }
            }
            OperationChange::Forget(id) => {
                catalog.operations.remove(id);
            }
        }
        Ok(())
    }
}

fn running<'a>(catalog: &'a mut Catalog, id: &Id) -> Result<&'a mut Operation> {
    let operation = catalog.operations.get_mut(id).filter(|operation| operation.reply.is_none());
    operation
        .map(Arc::make_mut)
        .ok_or_else(|| Error::new(Code::NO_SUCH_KEY, format!("operation {id} has ended")))
}
