//! Lets requests that are already waiting for one shard share a backend command.
//!
//! Requests that could share one have the same key, and so the same lane. A request that finds room in its
//! lane goes at once, alone. The others leave together when a flight ends, so nothing waits on a timer
//! and every batch starts after its last request arrived.

use std::collections::VecDeque;
use std::collections::hash_map::{Entry, HashMap};
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// The most flights that one lane has at a time.
const MAX_WIDTH: usize = 8;
/// A flight that has kept requests waiting this long may be blocked by a lock that they don't need.
const STUCK: Duration = Duration::from_millis(100);
const MAX_ITEMS: usize = 128;
const MAX_BYTES: usize = 1 << 20;

/// One request's part of a shared command.
pub(crate) trait Item: Sized + Send + 'static {
    type Key: Clone + Eq + Hash + Send + Sync + 'static;
    type Outcome: Send + 'static;

    /// A flight this slow is waiting for a disk or a network, so more of them at once would help.
    const SLOW: Duration;

    /// What it adds to the command.
    fn bytes(&self) -> usize;

    /// Runs two or more items, in a task of its own that no client can cancel. Returns an outcome for each.
    fn run(items: Vec<Self>) -> impl Future<Output = Vec<Self::Outcome>> + Send;
}

pub(crate) enum Turn<T: Item> {
    /// Send the request the usual way, and drop this when it has ended.
    Alone(Flight<T>),
    Shared(T::Outcome),
    /// The batch's task ended without an outcome, so the item may or may not have run.
    Lost,
}

pub(crate) struct Queue<T: Item>(Arc<Lanes<T>>);

type Lanes<T> = Mutex<HashMap<<T as Item>::Key, Lane<T>>>;

/// Exists only while it has a flight.
struct Lane<T: Item> {
    flights: usize,
    width: usize,
    /// Flights that began before this are taken to be stuck, and no longer count.
    since: Instant,
    waiting: VecDeque<(T, oneshot::Sender<Turn<T>>)>,
}

/// A place in a lane. Dropping it lets the waiting requests go.
pub(crate) struct Flight<T: Item> {
    lanes: Arc<Lanes<T>>,
    key: T::Key,
    began: Instant,
}

impl<T: Item> Default for Queue<T> {
    fn default() -> Self {
        Queue(Arc::default())
    }
}

impl<T: Item> Queue<T> {
    /// `item` is called only if the request has to wait. If this future is dropped while it still
    /// waits, the item never runs.
    pub async fn enter(&self, key: T::Key, item: impl FnOnce() -> T) -> Turn<T> {
        let mut turn = {
            let (mut lanes, now) = (self.0.lock(), Instant::now());
            let idle = Lane { flights: 0, width: 1, since: now, waiting: VecDeque::new() };
            let lane = lanes.entry(key.clone()).or_insert(idle);
            if lane.flights < lane.width {
                lane.flights += 1;
                return Turn::Alone(Flight { lanes: self.0.clone(), key, began: now });
            }
            let (sender, turn) = oneshot::channel();
            lane.waiting.push_back((item(), sender));
            turn
        };
        loop {
            match tokio::time::timeout(STUCK, &mut turn).await {
                Ok(turn) => return turn.unwrap_or(Turn::Lost),
                Err(_) => drop(self.overtake(&key)),
            }
        }
    }

    /// Puts one flight that has no passengers in the place of a lane's stuck ones.
    fn overtake(&self, key: &T::Key) -> Option<Flight<T>> {
        let (mut lanes, now) = (self.0.lock(), Instant::now());
        let lane = lanes.get_mut(key).filter(|lane| !lane.waiting.is_empty() && now - lane.since >= STUCK)?;
        (lane.flights, lane.since) = (1, now);
        Some(Flight { lanes: self.0.clone(), key: key.clone(), began: now })
    }
}

impl<T: Item> Lane<T> {
    /// An even share of the waiting requests for one of the free flights.
    fn board(&mut self) -> Vec<(T, oneshot::Sender<Turn<T>>)> {
        let share = self.waiting.len().div_ceil(self.width - self.flights).min(MAX_ITEMS);
        let mut bytes = 0;
        let fits = |(item, _): &&(T, _)| {
            bytes += item.bytes();
            bytes <= MAX_BYTES
        };
        let count = self.waiting.iter().take(share).take_while(fits).count().max(1);
        self.flights += 1;
        self.waiting.drain(..count).collect()
    }
}

impl<T: Item> Drop for Flight<T> {
    fn drop(&mut self) {
        let mut batches = Vec::new();
        let (mut lanes, now) = (self.lanes.lock(), Instant::now());
        if let Entry::Occupied(mut entry) = lanes.entry(self.key.clone())
            && entry.get().since <= self.began
        {
            let lane = entry.get_mut();
            lane.flights -= 1;
            // A full batch left waiting means that one flight at a time can't keep up.
            let behind = now - self.began > T::SLOW || lane.waiting.len() > MAX_ITEMS;
            lane.width = if behind { lane.width + 1 } else { lane.width - 1 }.clamp(1, MAX_WIDTH);
            while lane.flights < lane.width && !lane.waiting.is_empty() {
                batches.push(lane.board());
            }
            if lane.flights == 0 {
                entry.remove();
            }
        }
        drop(lanes);
        for batch in batches {
            Flight { lanes: self.lanes.clone(), key: self.key.clone(), began: now }.carry(batch);
        }
    }
}

impl<T: Item> Flight<T> {
    fn carry(self, mut batch: Vec<(T, oneshot::Sender<Turn<T>>)>) {
        batch.retain(|(_, sender)| !sender.is_closed());
        let (items, mut senders): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        if items.len() < 2 {
            return drop(senders.pop().map(|sender| sender.send(Turn::Alone(self))));
        }
        tokio::spawn(async move {
            let outcomes = T::run(items).await;
            drop(self);
            for (sender, outcome) in senders.into_iter().zip(outcomes) {
                drop(sender.send(Turn::Shared(outcome)));
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use futures::future::join_all;

    use super::*;

    /// Answers with itself and the size of its batch.
    struct Echo(usize);

    impl Item for Echo {
        type Key = u8;
        type Outcome = (usize, usize);
        const SLOW: Duration = Duration::MAX;

        fn bytes(&self) -> usize {
            self.0
        }

        async fn run(items: Vec<Echo>) -> Vec<(usize, usize)> {
            items.iter().map(|item| (item.0, items.len())).collect()
        }
    }

    async fn behind_one_flight(queue: &Queue<Echo>, sizes: &[usize]) -> Vec<Option<(usize, usize)>> {
        let first = queue.enter(0, || unreachable!("a lone request doesn't wait")).await;
        let enter = async |&size| match queue.enter(0, || Echo(size)).await {
            Turn::Shared(outcome) => Some(outcome),
            _ => None,
        };
        let mut waiting = Box::pin(join_all(sizes.iter().map(enter)));
        assert!(waiting.as_mut().now_or_never().is_none());
        drop(first);
        waiting.await
    }

    #[tokio::test]
    async fn waiting_requests_leave_together_and_each_gets_its_own_outcome() {
        let queue = Queue::default();
        assert_eq!(behind_one_flight(&queue, &[1, 2, 3]).await, [Some((1, 3)), Some((2, 3)), Some((3, 3))]);
        assert!(queue.0.lock().is_empty());
    }

    #[tokio::test]
    async fn requests_overtake_a_flight_that_is_stuck() {
        let queue = Queue::<Echo>::default();
        let stuck = queue.enter(0, || Echo(0)).await;
        assert!(matches!(queue.enter(0, || Echo(1)).await, Turn::Alone(_)));
        drop(stuck);
        assert!(queue.0.lock().is_empty());
    }

    #[tokio::test]
    async fn a_large_item_goes_alone() {
        let outcomes = behind_one_flight(&Queue::default(), &[MAX_BYTES + 1, 1, 2]).await;
        assert_eq!(outcomes, [None, Some((1, 2)), Some((2, 2))]);
    }

    #[tokio::test]
    async fn a_request_that_gave_up_frees_its_lane() {
        let queue = Queue::<Echo>::default();
        let first = queue.enter(0, || Echo(0)).await;
        assert!(queue.enter(0, || Echo(1)).now_or_never().is_none());
        assert!(matches!(queue.enter(1, || Echo(2)).await, Turn::Alone(_)));
        drop(first);
        assert!(queue.0.lock().is_empty());
    }
}
