//! Keeps moves, their clean-up and DDL out of each other's way. First come, first served.
//!
//! Only the active migrator touches data, so the locks live in its memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use shardgate_config_store::catalog::Scope;
use tokio::sync::watch;

#[derive(Default)]
struct Queue {
    next: u64,
    /// Holders and waiters, by arrival.
    claims: BTreeMap<u64, Arc<[Scope]>>,
}

#[derive(Clone, Default)]
pub(crate) struct Locks(watch::Sender<Queue>);

/// A place in the queue. Once it is [ready](Guard::ready) it is the lock, until it is dropped.
pub(crate) struct Guard {
    locks: Locks,
    number: u64,
    scopes: Arc<[Scope]>,
}

impl Locks {
    /// Joins the queue at once, ahead of everything that asks later.
    pub fn claim(&self, scopes: Vec<Scope>) -> Guard {
        let scopes: Arc<[Scope]> = scopes.into();
        let mut number = 0;
        self.0.send_modify(|queue| {
            number = queue.next;
            queue.next += 1;
            queue.claims.insert(number, Arc::clone(&scopes));
        });
        Guard { locks: self.clone(), number, scopes }
    }

    pub fn is_claimed(&self, scope: &Scope) -> bool {
        self.0.borrow().claims.values().any(|scopes| conflicts(scopes, scope))
    }
}

impl Guard {
    pub async fn ready(self) -> Guard {
        let is_first = |queue: &Queue| {
            let mut earlier = queue.claims.range(..self.number);
            !earlier.any(|(_, theirs)| self.scopes.iter().any(|ours| conflicts(theirs, ours)))
        };
        self.locks.0.subscribe().wait_for(is_first).await.expect("this guard keeps the queue open");
        self
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.locks.0.send_modify(|queue| drop(queue.claims.remove(&self.number)));
    }
}

fn conflicts(scopes: &[Scope], scope: &Scope) -> bool {
    scopes.iter().any(|other| other.overlaps(scope))
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use shardgate_protocol::{Key, KeyRange, Namespace, doc};

    use super::*;

    fn range(min: i32, max: i32) -> Vec<Scope> {
        let range = KeyRange { min: Key::from(doc! { "k" => min }), max: Key::from(doc! { "k" => max }) };
        vec![Scope::Ranges(Namespace::new("db", "c"), vec![range])]
    }

    #[test]
    fn disjoint_ranges_are_locked_at_once() {
        let locks = Locks::default();
        let _first = locks.claim(range(0, 10));
        assert!(locks.claim(range(10, 20)).ready().now_or_never().is_some());
        assert!(locks.claim(range(5, 20)).ready().now_or_never().is_none());
    }

    #[test]
    fn later_moves_cannot_starve_waiting_ddl() {
        let locks = Locks::default();
        let moving = locks.claim(range(0, 10));
        let ddl = locks.claim(vec![Scope::Database("db".into())]);
        assert!(locks.claim(range(10, 20)).ready().now_or_never().is_none());
        drop(moving);
        assert!(ddl.ready().now_or_never().is_some());
    }
}
