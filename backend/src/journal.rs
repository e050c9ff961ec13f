//! Makes `w: "majority"` mean on a standalone what it means elsewhere.
//!
//! From 8.0, `mongod` leaves a majority write's wait for the journal to replication. A standalone has
//! none, so it answers at once, even with `j: true`, and a crash can lose the write.

use shardgate_protocol::{Command, Value};

/// The same command in a form that a standalone answers only once it is in the journal, if it needs one.
pub(crate) fn for_standalone(command: &Command) -> Option<Command> {
    let concern = command.body.get_doc("writeConcern")?;
    if concern.get_str("w") != Some("majority") || !concern.get("j").is_none_or(Value::is_true) {
        return None;
    }
    // `fsync` does what `j` does, and the two may not be given together.
    let journaled = concern.without(&["w", "j", "fsync"]).put("w", 1).put("j", true).finish();
    Some(Command { body: command.body.with("writeConcern", journaled), sequences: command.sequences.clone() })
}
