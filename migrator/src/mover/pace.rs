//! Keeps a move under its cap, and out of the way of clients.
//!
//! Replication needs no rule here: each batch waits for a majority to have the one before, so lag slows a move by itself.

use std::time::Duration;

use shardgate_protocol::{Result, doc};
use tokio::time::Instant;

use super::MoveOptions;
use super::side::Side;

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// Above what a move sends by itself.
const BUSY_REQUESTS_PER_SECOND: f64 = 500.0;
const LONGEST_REST: Duration = Duration::from_millis(250);

pub(super) struct Pace {
    options: MoveOptions,
    resumed: Instant,
    /// When the shards were last looked at, and how many requests each had served.
    looked: Option<(Instant, [i64; 2])>,
    busy: bool,
}

impl Pace {
    pub fn new(options: MoveOptions) -> Pace {
        Pace { options, resumed: Instant::now(), looked: None, busy: false }
    }

    /// Rests after `bytes` have been copied.
    pub async fn rest(&mut self, bytes: usize, sides: [&Side; 2]) -> Result<()> {
        if self.options.background && self.looked.is_none_or(|(at, _)| at.elapsed() > LOOK_EVERY) {
            let served = [requests_served(sides[0]).await?, requests_served(sides[1]).await?];
            if let Some((at, before)) = self.looked.replace((Instant::now(), served)) {
                let most = (served[0] - before[0]).max(served[1] - before[1]);
                self.busy = most as f64 / at.elapsed().as_secs_f64() > BUSY_REQUESTS_PER_SECOND;
            }
        }
        let rest = rest(self.resumed.elapsed(), bytes, self.options.bytes_per_second, self.busy);
        if !rest.is_zero() {
            tokio::time::sleep(rest).await;
        }
        self.resumed = Instant::now();
        Ok(())
    }
}

/// A busy shard gets as long for itself as the move has just `worked`.
fn rest(worked: Duration, bytes: usize, bytes_per_second: Option<u64>, busy: bool) -> Duration {
    let due = bytes_per_second.map_or(0.0, |rate| bytes as f64 / rate.max(1) as f64);
    let yielded = if busy { worked.min(LONGEST_REST) } else { Duration::ZERO };
    Duration::from_secs_f64(due).saturating_sub(worked).max(yielded)
}

async fn requests_served(side: &Side) -> Result<i64> {
    let status =
        doc! { "serverStatus" => 1, "wiredTiger" => 0, "metrics" => 0, "locks" => 0, "$db" => "admin" };
    Ok(side.read(status).await?.get_path("network.numRequests").and_then(|count| count.as_i64()).unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_move_rests_for_its_cap_or_for_clients_whichever_is_longer() {
        let ms = Duration::from_millis;
        assert_eq!(rest(ms(20), 1000, None, false), ms(0));
        assert_eq!(rest(ms(20), 1000, Some(2000), true), ms(480));
        assert_eq!(rest(ms(20), 1000, Some(1_000_000), true), ms(20));
    }
}
