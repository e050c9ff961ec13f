//! What one member asks another. The config store relays questions and keeps nothing of them,
//! so any question may be asked twice.

use serde::{Deserialize, Serialize};
use shardgate_protocol::{Document, Id, Key, Namespace};

use crate::catalog::{Scope, Version};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Question {
    /// Answered with [`Answer::Passed`], however long that takes.
    Barrier(Barrier),
    /// Answered with [`Answer::Written`].
    Written,
    /// A command for the member itself, named by its first field. Answered with [`Answer::Reply`].
    Command(Document),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    /// With the notes, if the barrier asked for them.
    Passed(Option<Notes>),
    /// The bytes that this member has written to each collection since it started.
    Written(Vec<(Namespace, u64)>),
    Reply(Document),
}

/// A proxy passes once it plans by `version` and the requests that it planned by an older one,
/// and that `scopes` and `waits_for` describe, have ended on the shards.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Barrier {
    pub version: Version,
    pub scopes: Vec<Scope>,
    pub waits_for: WaitsFor,
    pub notes: Option<NotesWanted>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WaitsFor {
    /// Passes as soon as the proxy plans by the version.
    Nothing,
    /// Writes and open transactions.
    Writes,
    /// Running reads too, but not the cursors that they left open.
    Requests,
    /// Reads and cursors too. A cursor that holds this up for 10 s is spooled or ended.
    Everything,
    /// All but the reads of a whole database, such as its change streams, for a change that moves no data.
    Queries,
}

/// Asks for the notes that a proxy has taken for a move.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NotesWanted {
    pub move_id: Id,
    /// Counts up from 1. Asking for a round lets the proxy drop what it returned for earlier ones;
    /// asking for the same round again returns its notes again, with any newer ones.
    pub round: u64,
}

/// The writes to a move's range that have ended, whatever their outcome.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Notes {
    /// Documents known by `_id`, each as `{_id: value}`.
    pub ids: Vec<Document>,
    /// Keys of which any document may have changed.
    pub keys: Vec<Key>,
    /// Some write can't be described, or there were too many.
    pub anything: bool,
    /// The sessions that have sent a retryable write to the collection.
    pub sessions: Vec<Id>,
    /// There were too many of those to list.
    pub any_session: bool,
}

impl Notes {
    /// In place of notes that were not taken, or are gone.
    pub fn lost() -> Notes {
        Notes { anything: true, any_session: true, ..Notes::default() }
    }
}
