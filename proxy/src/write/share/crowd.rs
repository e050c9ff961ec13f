//! Whether enough retryable writes of one kind meet on a replica set for sharing to repay its claims.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// With fewer at once, their claims and their shared command cost more than a command each.
const CROWD: usize = 12;
/// Clients that are answered together are all away for a moment.
const LINGERS: Duration = Duration::from_secs(1);
const DISPERSED_FOR: Duration = Duration::from_secs(5);
/// How long one statement can keep the others of its command waiting.
const PATIENCE: Duration = Duration::from_millis(100);
/// The same, for a while after a write concern has taken longer than that.
const PATIENCE_WITH_LAG: Duration = Duration::from_secs(2);
const LAGS_FOR: Duration = Duration::from_secs(60);
/// Kinds that fall in one slot are counted together, which costs only speed.
const SLOTS: usize = 1024;

pub(in crate::write) struct Crowds(Vec<Mutex<Crowd>>);

/// Each state lasts until its instant.
#[derive(Default)]
struct Crowd {
    present: usize,
    gathered: Option<Instant>,
    dispersed: Option<Instant>,
    lagging: Option<Instant>,
}

/// Counts one write as running until it is dropped.
pub(in crate::write) struct Presence<'a> {
    crowd: &'a Mutex<Crowd>,
    pub is_crowded: bool,
}

impl Default for Crowds {
    fn default() -> Crowds {
        Crowds((0..SLOTS).map(|_| Mutex::default()).collect())
    }
}

impl Crowds {
    pub fn join(&self, kind: impl Hash, now: Instant) -> Presence<'_> {
        let slot = self.slot(kind);
        let mut crowd = slot.lock();
        crowd.present += 1;
        if crowd.present >= CROWD {
            crowd.gathered = Some(now + LINGERS);
        }
        Presence { crowd: slot, is_crowded: crowd.gathered > Some(now) && crowd.dispersed <= Some(now) }
    }

    /// For writes that sharing has just slowed down.
    pub fn disperse(&self, kind: impl Hash, now: Instant) {
        self.slot(kind).lock().dispersed = Some(now + DISPERSED_FOR);
    }

    /// The time limit of a shared command.
    pub fn patience(&self, kind: impl Hash, now: Instant) -> Duration {
        if self.slot(kind).lock().lagging > Some(now) { PATIENCE_WITH_LAG } else { PATIENCE }
    }

    pub fn note_lag(&self, kind: impl Hash, now: Instant) {
        self.slot(kind).lock().lagging = Some(now + LAGS_FOR);
    }

    fn slot(&self, kind: impl Hash) -> &Mutex<Crowd> {
        let mut hasher = DefaultHasher::new();
        kind.hash(&mut hasher);
        &self.0[hasher.finish() as usize % SLOTS]
    }
}

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.crowd.lock().present -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_is_of_one_kind_and_outlasts_a_pause() {
        let (crowds, now) = (Crowds::default(), Instant::now());
        let join = |kind: usize, after| crowds.join(kind, now + after);
        let present = Vec::from_iter((0..CROWD).map(|_| join(0, Duration::ZERO)));
        assert_eq!(present.iter().position(|it| it.is_crowded), Some(CROWD - 1));
        assert!(!join(1, Duration::ZERO).is_crowded);
        drop(present);
        assert!(join(0, LINGERS / 2).is_crowded && !join(0, LINGERS).is_crowded);
    }

    #[test]
    fn a_crowd_that_was_dispersed_gathers_again() {
        let (crowds, now) = (Crowds::default(), Instant::now());
        let _present = Vec::from_iter((0..CROWD).map(|_| crowds.join(0, now)));
        crowds.disperse(0, now);
        assert!(!crowds.join(0, now).is_crowded && crowds.join(0, now + DISPERSED_FOR).is_crowded);
    }
}
