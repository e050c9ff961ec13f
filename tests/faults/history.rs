//! What clients have been told, and what that allows them to see next.
//!
//! An operation that ended in an error may or may not have happened, now or later.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Mutex, MutexGuard};

use bson::Document;

pub const COUNTERS: usize = 16;
/// Documents that every `updateMany` matches.
pub const BULK: usize = 150;
/// Documents whose shard key changes.
pub const WANDERERS: usize = 4;
/// Starts the `_id`s that are used again once deleted. A scan may meet both documents, as on one server.
pub const RETURNING: &str = "returning";

#[derive(Default)]
pub struct History(Mutex<State>);

#[derive(Default)]
struct State {
    counters: [Counter; COUNTERS],
    rounds_started: i64,
    rounds_acknowledged: i64,
    /// The documents that come and go, with when they came to be so.
    lives: HashMap<String, (Life, u64)>,
    clock: u64,
    /// Odd while a shard may lose writes that it has shown but not acknowledged.
    shard_faults: u64,
    succeeded: BTreeMap<&'static str, u64>,
    errors: BTreeMap<String, u64>,
    violations: Vec<String>,
}

/// Each increment also appends its number to the document's log.
#[derive(Default)]
struct Counter {
    started: i64,
    /// With the value that it returned, if it returned one.
    acknowledged: Vec<(i64, Option<i64>)>,
    /// The highest value that an acknowledged increment has returned.
    durable: i64,
    /// The highest value that a read has returned since the last fault of a shard.
    seen: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Life {
    Present,
    Unknown,
    Gone,
}

/// What was known when an operation started.
pub struct Start {
    clock: u64,
    shard_faults: u64,
    durable: [i64; COUNTERS],
    seen: [i64; COUNTERS],
    rounds: i64,
}

impl History {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn start(&self) -> Start {
        let mut state = self.state();
        state.clock += 1;
        let durable = |counter: &Counter| counter.durable.max(counter.acknowledged.len() as i64);
        Start {
            clock: state.clock,
            shard_faults: state.shard_faults,
            durable: state.counters.each_ref().map(durable),
            seen: state.counters.each_ref().map(|counter| counter.seen),
            rounds: state.rounds_acknowledged,
        }
    }

    /// Counts the outcome of an operation.
    pub fn outcome<T>(&self, kind: &'static str, result: mongodb::error::Result<T>) -> Option<T> {
        let mut state = self.state();
        match &result {
            Ok(_) => *state.succeeded.entry(kind).or_default() += 1,
            Err(error) => {
                let text = error.kind.to_string();
                if text.contains("E11000") {
                    state.violations.push(format!("{kind} met its own document: {text}"));
                }
                let brief: String = text.chars().filter(|c| !c.is_ascii_digit()).take(160).collect();
                *state.errors.entry(format!("{kind}: {brief}")).or_default() += 1;
            }
        }
        result.ok()
    }

    pub fn require(&self, holds: bool, violation: impl FnOnce() -> String) {
        self.state().require(holds, violation);
    }

    pub fn shard_fault_begins_or_ends(&self) {
        let mut state = self.state();
        state.shard_faults += 1;
        state.counters.iter_mut().for_each(|counter| counter.seen = 0);
    }

    /// Returns the increment's number.
    pub fn begin_increment(&self, counter: usize) -> i64 {
        let counter = &mut self.state().counters[counter];
        counter.started += 1;
        counter.started
    }

    pub fn incremented(&self, start: &Start, counter: usize, number: i64, value: Option<i64>) {
        let mut state = self.state();
        if let Some(value) = value {
            state.check_counter(start, counter, value - 1);
            state.counters[counter].durable = state.counters[counter].durable.max(value);
        }
        state.counters[counter].acknowledged.push((number, value));
    }

    pub fn read(&self, start: &Start, counter: usize, value: i64) {
        self.state().check_counter(start, counter, value);
    }

    pub fn begin_round(&self) -> i64 {
        let mut state = self.state();
        state.rounds_started += 1;
        state.rounds_started
    }

    pub fn round_acknowledged(&self) {
        self.state().rounds_acknowledged += 1;
    }

    pub fn set_life(&self, id: &str, life: Life) {
        let mut state = self.state();
        let now = state.clock;
        state.lives.insert(id.into(), (life, now));
    }

    /// A scan from secondaries may be old, but it too has each lasting document once.
    pub fn scanned(&self, start: &Start, documents: &[Document], current: bool) {
        let mut state = self.state();
        let mut found = BTreeSet::new();
        for document in documents {
            let id = document.get_str("_id").unwrap();
            state.require(found.insert(id) || id.starts_with(RETURNING), || {
                format!("a scan returned {id} twice")
            });
            if current {
                state.check_document(start, id, document);
            }
        }
        let lasting = [("counter", COUNTERS), ("bulk", BULK), ("wanderer", WANDERERS)];
        for id in lasting.iter().flat_map(|(kind, count)| (0..*count).map(move |n| format!("{kind}-{n}"))) {
            state.require(found.contains(&*id), || format!("a scan missed {id} (from primaries: {current})"));
        }
        let settled = state
            .lives
            .iter()
            .filter(|(_, (life, since))| current && *since < start.clock && *life != Life::Unknown);
        let wrong = settled.filter(|(id, (life, _))| found.contains(id.as_str()) != (*life == Life::Present));
        let wrong =
            Vec::from_iter(wrong.map(|(id, (life, _))| format!("a scan disagrees that {id} is {life:?}")));
        state.violations.extend(wrong);
    }

    /// Once clients have stopped: every acknowledged increment is there once, where it was said to be.
    pub fn check_end(&self, documents: &[Document]) {
        self.scanned(&self.start(), documents, true);
        let mut state = self.state();
        for index in 0..COUNTERS {
            let id = format!("counter-{index}");
            let Some(document) = documents.iter().find(|it| it.get_str("_id").is_ok_and(|it| it == id))
            else {
                continue;
            };
            let log = numbers(document, "log");
            state.require(!has_repeats(&log), || format!("an increment of {id} was applied twice: {log:?}"));
            for (number, value) in std::mem::take(&mut state.counters[index].acknowledged) {
                let place = log.iter().position(|logged| *logged == number).map(|place| place as i64 + 1);
                let in_place = place.is_some() && value.is_none_or(|value| Some(value) == place);
                state.require(in_place, || {
                    format!("increment {number} of {id} gave {value:?} but is at {place:?}")
                });
            }
        }
    }

    pub fn violations(&self) -> Vec<String> {
        self.state().violations.iter().take(10).cloned().collect()
    }

    pub fn errors(&self) -> BTreeMap<String, u64> {
        self.state().errors.clone()
    }

    pub fn summary(&self) -> String {
        let state = self.state();
        format!("succeeded {:?}, failed {:#?}", state.succeeded, state.errors)
    }
}

impl State {
    fn require(&mut self, holds: bool, violation: impl FnOnce() -> String) {
        if !holds {
            let violation = violation();
            println!("{} VIOLATION: {violation}", bson::DateTime::now());
            self.violations.push(violation);
        }
    }

    /// Linearizable: no less than what was known at the start, and no more than has been tried.
    fn check_counter(&mut self, start: &Start, index: usize, value: i64) {
        let calm = start.shard_faults == self.shard_faults && self.shard_faults.is_multiple_of(2);
        let least = start.durable[index].max(if calm { start.seen[index] } else { 0 });
        let most = self.counters[index].started;
        self.require((least..=most).contains(&value), || {
            format!("counter-{index} was {value}, not {least}..={most}")
        });
        if calm {
            self.counters[index].seen = self.counters[index].seen.max(value);
        }
    }

    fn check_document(&mut self, start: &Start, id: &str, document: &Document) {
        let value = document.get_i64("n").unwrap_or_default();
        if let Some(index) = id.strip_prefix("counter-") {
            // A scan promises nothing to later reads, so it is only held to what was acknowledged.
            let index: usize = index.parse().unwrap();
            let allowed = start.durable[index]..=self.counters[index].started;
            self.require(allowed.contains(&value), || {
                format!("a scan gave {id} as {value}, not {allowed:?}")
            });
        } else if id.starts_with("bulk-") {
            let (allowed, rounds) = (start.rounds..=self.rounds_started, numbers(document, "rounds"));
            self.require(allowed.contains(&value), || {
                format!("{id} has had {value} rounds, not {allowed:?}")
            });
            self.require(!has_repeats(&rounds), || format!("an updateMany touched {id} twice: {rounds:?}"));
        }
    }
}

pub fn numbers(document: &Document, field: &str) -> Vec<i64> {
    document.get_array(field).into_iter().flatten().filter_map(|number| number.as_i64()).collect()
}

pub fn has_repeats(numbers: &[i64]) -> bool {
    BTreeSet::from_iter(numbers).len() < numbers.len()
}
