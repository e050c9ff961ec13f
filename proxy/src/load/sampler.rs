//! A bounded, weighted sample of the last few seconds' statements.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shardgate_protocol::{Document, Key, Namespace, doc};

use super::{Kind, Statement};

/// However many requests there are, about this many are looked at each second.
const PER_SECOND: u32 = 200;
const CAPACITY: usize = 8192;
/// A longer key is left out, so the samples take a few megabytes at most.
const MAX_KEY_BYTES: usize = 512;

pub(crate) struct Sampler {
    /// One request in this many is drawn.
    stride: AtomicU32,
    state: Mutex<State>,
}

struct State {
    samples: VecDeque<Sample>,
    /// The draws since `counted_from`.
    drawn: u32,
    counted_from: Instant,
}

struct Sample {
    at: Instant,
    namespace: Namespace,
    /// Absent if the collection isn't sharded.
    key: Option<Key>,
    inserts: bool,
    weight: f64,
}

impl Default for Sampler {
    fn default() -> Sampler {
        let state = State { samples: VecDeque::new(), drawn: 0, counted_from: Instant::now() };
        Sampler { stride: AtomicU32::new(1), state: Mutex::new(state) }
    }
}

impl Sampler {
    /// If this request is drawn, how many it stands for.
    pub(super) fn draw(&self) -> Option<f64> {
        let stride = self.stride.load(Relaxed);
        if rand::random_range(0..stride) != 0 {
            return None;
        }
        let mut state = self.state.lock();
        state.drawn += 1;
        self.adapt(&mut state, Instant::now());
        Some(stride.into())
    }

    pub(super) fn keep(&self, statement: &Statement<'_>, key: Option<Key>, weight: f64) {
        if key.as_ref().is_some_and(|key| key.doc().as_bytes().len() > MAX_KEY_BYTES) {
            return;
        }
        let (namespace, inserts) = (statement.namespace.clone(), statement.kind == Kind::Insert);
        let samples = &mut self.state.lock().samples;
        if samples.len() == CAPACITY {
            samples.pop_front();
        }
        samples.push_back(Sample { at: Instant::now(), namespace, key, inserts, weight });
    }

    /// The answer to `{loadSamples: milliseconds}`: the samples that are younger than that.
    pub fn report(&self, window: Duration) -> Document {
        let (mut state, now) = (self.state.lock(), Instant::now());
        // After a burst, few requests may be drawn, and so nothing else would shorten the stride.
        self.adapt(&mut state, now);
        state.samples.retain(|sample| now - sample.at < window);
        let describe = |sample: &Sample| {
            doc! {
                "ns" => sample.namespace,
                "key" => sample.key,
                "inserts" => sample.inserts,
                "weight" => sample.weight,
                "age" => (now - sample.at).as_millis() as i64,
            }
        };
        doc! { "samples" => state.samples.iter().map(describe).collect::<Vec<_>>(), "ok" => 1.0 }
    }

    fn adapt(&self, state: &mut State, now: Instant) {
        let elapsed = now - state.counted_from;
        if state.drawn >= PER_SECOND || elapsed >= Duration::from_secs(1) {
            self.stride.store(stride_for(self.stride.load(Relaxed), state.drawn, elapsed), Relaxed);
            (state.drawn, state.counted_from) = (0, now);
        }
    }
}

fn stride_for(stride: u32, drawn: u32, elapsed: Duration) -> u32 {
    let requests_per_second = f64::from(stride) * f64::from(drawn) / elapsed.as_secs_f64().max(0.001);
    ((requests_per_second / f64::from(PER_SECOND)).ceil() as u32).max(1)
}

#[cfg(test)]
mod tests {
    use shardgate_protocol::Doc;

    use super::*;

    #[test]
    fn the_stride_follows_the_request_rate() {
        assert_eq!(stride_for(1, 200, Duration::from_millis(10)), 100);
        assert_eq!(stride_for(100, 2, Duration::from_secs(1)), 1);
        assert_eq!(stride_for(100, 0, Duration::from_secs(5)), 1);
    }

    #[test]
    fn memory_is_bounded_in_samples_and_in_key_size() {
        let (sampler, namespace) = (Sampler::default(), Namespace::new("db", "c"));
        let statement = Statement { namespace, kind: Kind::Read, subject: Doc::EMPTY };
        sampler.keep(&statement, Some(Key::from(doc! { "k" => "x".repeat(MAX_KEY_BYTES) })), 1.0);
        assert!(sampler.state.lock().samples.is_empty());
        (0..2 * CAPACITY).for_each(|_| sampler.keep(&statement, None, 1.0));
        assert_eq!(sampler.state.lock().samples.len(), CAPACITY);
    }
}
