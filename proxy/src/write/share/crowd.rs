//! Whether enough retryable inserts meet on a replica set for sharing to repay its claims.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use parking_lot::Mutex;
use shardgate_config_store::catalog::ShardName;

/// With fewer at once, their claims and their shared command cost more than a command each.
const CROWD: usize = 12;
/// Clients that are answered together are all away for a moment.
const LINGERS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(in crate::write) struct Crowds(DashMap<ShardName, Arc<Mutex<Option<Instant>>>>);

/// Counts one insert as running until it is dropped.
pub(in crate::write) struct Presence {
    _counted: Arc<Mutex<Option<Instant>>>,
    pub is_crowded: bool,
}

impl Crowds {
    pub fn join(&self, shard: &ShardName, now: Instant) -> Presence {
        let last_seen = self.0.entry(shard.clone()).or_default().clone();
        let mut last = last_seen.lock();
        // The map holds one reference itself.
        if Arc::strong_count(&last_seen) > CROWD {
            *last = Some(now);
        }
        let is_crowded = last.is_some_and(|last| now - last < LINGERS);
        drop(last);
        Presence { _counted: last_seen, is_crowded }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_is_of_one_shard_and_outlasts_a_pause() {
        let (crowds, now) = (Crowds::default(), Instant::now());
        let join = |shard: &str, after| crowds.join(&shard.into(), now + after);
        let present = Vec::from_iter((0..CROWD).map(|_| join("a", Duration::ZERO)));
        assert_eq!(present.iter().position(|it| it.is_crowded), Some(CROWD - 1));
        assert!(!join("b", Duration::ZERO).is_crowded);
        drop(present);
        assert!(join("a", LINGERS / 2).is_crowded && !join("a", LINGERS).is_crowded);
    }
}
