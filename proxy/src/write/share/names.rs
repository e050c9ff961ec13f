//! The sessions under which shared commands run on replica sets.
//!
//! A server forgets a session's statements at its next `txnNumber`. So a session keeps one number over
//! many commands, whose statement ids count on, and rests before it takes the next.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shardgate_backend::records::claims::Via;
use shardgate_protocol::Id;

/// A new primary reads all of a number's statements back from its oplog, so they are few and recent.
const MAX_STATEMENTS: usize = 10_000;
const MAX_AGE: Duration = Duration::from_secs(30);
/// For this long a resend can still get its first result.
const REST: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct Names(Mutex<Pool>);

#[derive(Default)]
struct Pool {
    ready: Vec<Name>,
    resting: VecDeque<Name>,
}

/// One command at a time runs under it.
pub(super) struct Name {
    /// The name of the next statement.
    pub next: Via,
    /// When it took its number or, if it is resting, when it was last used.
    since: Instant,
}

impl Names {
    pub fn take(&self, now: Instant) -> Name {
        let pool = &mut *self.0.lock();
        while let Some(name) = pool.ready.pop() {
            if name.next.statement < MAX_STATEMENTS && now - name.since < MAX_AGE {
                return name;
            }
            pool.resting.push_back(Name { since: now, ..name });
        }
        let next = match pool.resting.pop_front_if(|name| now - name.since >= REST) {
            Some(Name { next, .. }) => Via { txn: next.txn + 1, statement: 0, ..next },
            None => Via { session: Id::random(), txn: 1, statement: 0 },
        };
        Name { next, since: now }
    }

    /// Only for a name whose command was answered. The statements of any other may yet be sent again.
    pub fn give_back(&self, mut name: Name, statements: usize) {
        name.next.statement += statements;
        self.0.lock().ready.push(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_keeps_its_number_until_it_has_rested() {
        let (names, start) = (Names::default(), Instant::now());
        let first = names.take(start);
        let began = first.next;
        names.give_back(first, 7);
        let again = names.take(start);
        assert_eq!(again.next, Via { statement: 7, ..began });
        names.give_back(again, MAX_STATEMENTS);
        assert_ne!(names.take(start).next.session, began.session);
        assert_ne!(names.take(start + REST / 2).next.session, began.session);
        assert_eq!(names.take(start + REST).next, Via { txn: began.txn + 1, ..began });
    }
}
