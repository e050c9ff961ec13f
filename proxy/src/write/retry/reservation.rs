//! A run of a session's `txnNumber`s that no send, through any proxy, may share a command with.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use shardgate_backend::Reign;

/// One claim's cost is spread over this many writes. But so many may miss a crowd that gathers, as it
/// does after any pause, so a session starts with few.
const NUMBERS: RangeInclusive<i64> = 2..=1024;
/// Its record must outlive the session of the last write that relies on it.
const TRUSTED_FOR: Duration = Duration::from_secs(60);

pub(super) struct Reservation {
    numbers: RangeInclusive<i64>,
    /// Its claim isn't durable, so a restart or an election may undo it.
    reign: Reign,
    made: Instant,
}

impl Reservation {
    /// Call it before the claim is sent, and keep it only if that wins. It is longer than the
    /// session's `previous` one if it follows close on that.
    pub fn new(reign: Reign, txn: i64, previous: Option<&Reservation>) -> Reservation {
        let grown = previous
            .filter(|it| it.made.elapsed() < TRUSTED_FOR && txn - it.until() <= it.length())
            .map_or(0, |it| 2 * it.length());
        Reservation::of(reign, txn..=txn.saturating_add(grown.clamp(*NUMBERS.start(), *NUMBERS.end())))
    }

    pub fn of(reign: Reign, numbers: RangeInclusive<i64>) -> Reservation {
        Reservation { numbers, reign, made: Instant::now() }
    }

    pub fn until(&self) -> i64 {
        *self.numbers.end()
    }

    pub fn covers(&self, reign: Reign, txn: i64) -> bool {
        self.is_of_use(txn) && self.numbers.contains(&txn) && self.reign == reign
    }

    /// Whether it could cover `txn` or a later number.
    pub fn is_of_use(&self, txn: i64) -> bool {
        txn <= self.until() && self.made.elapsed() < TRUSTED_FOR
    }

    fn length(&self) -> i64 {
        self.until() - self.first()
    }

    pub fn first(&self) -> i64 {
        *self.numbers.start()
    }
}
