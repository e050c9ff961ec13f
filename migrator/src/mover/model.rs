//! Checks the move machines against every interleaving of a small cluster.
//!
//! One document moves from a donor to a recipient while two proxies read and update it. Requests,
//! the migrator's writes and catalog changes all arrive late; actions fail; a proxy or the migrator
//! crashes, and a successor takes over. The steps come from the real [`Migration`] and [`Sweep`].

use shardgate_config_store::catalog::Decision;
use stateright::{Checker, HasDiscoveries, Model, Property};

use super::machine::{Action, Event, Extent, Migration, Noted, Slice, Sweep};

const DONOR: usize = 0;
const RECIPIENT: usize = 1;
const SAFE: &str = "every read finds the document once, with every acknowledged update";

#[derive(Clone, Copy, PartialEq)]
enum Safeguard {
    Barrier,
    Fence,
    DecisionRecord,
}

struct Cluster {
    without: Option<Safeguard>,
    requests: u8,
    faults: u8,
}

/// The document, as the set of updates that it has had.
type Updates = u8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Catalog {
    owner: usize,
    hidden: [bool; 2],
    listed: bool,
    /// An index into the decision records.
    hold: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Proxy {
    version: usize,
    /// What it has learnt from the record of the hold in its catalog.
    decided: Option<Decision>,
    /// With the version that planned it.
    running: Option<(usize, Request)>,
    noted: bool,
    crashed: bool,
    expelled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Request {
    Update {
        shard: usize,
        update: Updates,
    },
    /// Reads each shard that its plan doesn't hide the document on, one after the other.
    Scan {
        unread: [bool; 2],
        found: u8,
        expected: Updates,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Work {
    Move(Migration),
    Sweep(Sweep, usize),
    Idle,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct State {
    /// Every version so far.
    catalogs: Vec<Catalog>,
    documents: [Option<Updates>; 2],
    decisions: Vec<Option<Decision>>,
    proxies: [Proxy; 2],
    work: Work,
    /// The migrator has sent its current action's write, and waits for the reply.
    sent: bool,
    /// Writes of the migrator or of its predecessor that have not reached their shard.
    in_flight: Vec<(usize, Option<Updates>)>,
    /// Of those, how many the predecessor sent.
    orphaned: usize,
    noted: bool,
    notes_lost: bool,
    crashed: bool,
    succeeded: bool,
    moves_left: u8,
    acknowledged: Updates,
    requests: u8,
    faults: u8,
    wrong_answer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Watch(usize),
    StartUpdate(usize),
    StartScan(usize),
    Advance(usize),
    TireOfHold(usize),
    CrashProxy(usize),
    ExpelProxy(usize),
    Migrate,
    Deliver(usize),
    FailAction,
    CrashMigrator,
    TakeOver,
}

impl Catalog {
    fn resolved(self, decision: Decision) -> Catalog {
        match decision {
            Decision::Commit => {
                Catalog { owner: RECIPIENT, hidden: [true, false], listed: false, hold: None }
            }
            Decision::Abort => Catalog { hold: None, ..self },
        }
    }
}

impl State {
    fn catalog(&self) -> Catalog {
        self.catalogs[self.catalogs.len() - 1]
    }

    fn view(&self, proxy: usize) -> Catalog {
        let Proxy { version, decided, .. } = self.proxies[proxy];
        decided.map_or(self.catalogs[version], |decision| self.catalogs[version].resolved(decision))
    }

    fn change(&mut self, edit: impl FnOnce(&mut Catalog)) {
        let mut next = self.catalog();
        edit(&mut next);
        if next != self.catalog() {
            self.catalogs.push(next);
        }
    }

    /// Sends a write, or takes its reply. `None` until then.
    fn write(&mut self, shard: usize, document: Option<Updates>) -> Option<bool> {
        if !self.sent {
            self.in_flight.push((shard, document));
        } else if self.in_flight.len() > self.orphaned {
            return None;
        }
        self.sent = !self.sent;
        Some(!self.sent)
    }

    fn is_settled(&self) -> Option<()> {
        (self.in_flight.len() == self.orphaned).then_some(())
    }

    fn after_move(&mut self) -> Work {
        if let Some(shard) = self.catalog().hidden.iter().position(|hidden| *hidden) {
            Work::Sweep(Sweep::default(), shard)
        } else if self.catalog().owner == DONOR && self.moves_left > 0 {
            self.moves_left -= 1;
            Work::Move(Migration::new(2))
        } else {
            Work::Idle
        }
    }
}

impl Cluster {
    fn has(&self, safeguard: Safeguard) -> bool {
        self.without != Some(safeguard)
    }

    fn decide(&self, state: &mut State, attempt: usize, proposal: Decision) -> Decision {
        let winner = *state.decisions[attempt].get_or_insert(proposal);
        if self.has(Safeguard::DecisionRecord) { winner } else { proposal }
    }

    fn barrier(&self, state: &State, reads_too: bool) -> Option<()> {
        let version = state.catalogs.len() - 1;
        let passes = |proxy: &Proxy| {
            let blocks = |(planned, request)| {
                planned < version && (reads_too || matches!(request, Request::Update { .. }))
            };
            proxy.expelled
                || (!proxy.crashed && proxy.version == version && !proxy.running.is_some_and(blocks))
        };
        (!self.has(Safeguard::Barrier) || state.proxies.iter().all(passes)).then_some(())
    }

    /// `None` while the migrator has to wait.
    fn migrate(&self, state: &mut State) -> Option<()> {
        state.work = match state.work.clone() {
            Work::Idle => return None,
            Work::Move(machine) if matches!(machine.action(), Action::Finish(_)) => state.after_move(),
            Work::Move(mut machine) => {
                if let Some(event) = self.perform(state, machine.action())? {
                    machine.step(event);
                }
                Work::Move(machine)
            }
            Work::Sweep(step, shard) => {
                match step {
                    Sweep::AwaitReaders => self.barrier(state, true)?,
                    Sweep::Delete if state.write(shard, None)? => {}
                    Sweep::Delete => return Some(()),
                    Sweep::Settle => state.is_settled()?,
                    Sweep::Unhide => state.change(|catalog| catalog.hidden[shard] = false),
                }
                step.next().map_or_else(|| state.after_move(), |next| Work::Sweep(next, shard))
            }
        };
        Some(())
    }

    /// The inner `None` is an action that has sent its write and is not over.
    fn perform(&self, state: &mut State, action: Action) -> Option<Option<Event>> {
        let recopy =
            |state: &mut State, event| Some(state.write(RECIPIENT, state.documents[DONOR])?.then_some(event));
        match action {
            Action::Begin => {
                state.change(|catalog| (catalog.listed, catalog.hidden[RECIPIENT]) = (true, true))
            }
            Action::AwaitReaders => self.barrier(state, true)?,
            Action::Copy => return recopy(state, Event::Copied(Slice { last: true, ..Slice::default() })),
            Action::Collect | Action::AwaitWriters => {
                if action == Action::AwaitWriters {
                    self.barrier(state, false)?;
                }
                for proxy in state.proxies.iter_mut().filter(|proxy| !proxy.crashed) {
                    state.noted |= std::mem::take(&mut proxy.noted);
                }
                let lost = std::mem::take(&mut state.notes_lost);
                return Some(Some(Event::Noted(if lost { Noted::Anything } else { Noted::Few })));
            }
            Action::Mend(extent) | Action::Seal(extent) => {
                if std::mem::take(&mut state.noted) || extent == Extent::Everything || state.sent {
                    return recopy(state, Event::Done);
                }
            }
            Action::Hold => {
                let attempt = state.decisions.len();
                state.decisions.push(None);
                state.change(|catalog| catalog.hold = Some(attempt));
            }
            Action::Decide(proposal) => {
                // A hold whose placing failed has a record of its own, which nobody else knows.
                let winner =
                    state.catalog().hold.map_or(proposal, |attempt| self.decide(state, attempt, proposal));
                return Some(Some(Event::Decided(winner)));
            }
            Action::Resolve(winner) => state.change(|catalog| *catalog = catalog.resolved(winner)),
            Action::Settle => state.is_settled()?,
            Action::End => state.change(|catalog| catalog.listed = false),
            Action::Finish(_) => return None,
        }
        Some(Some(Event::Done))
    }

    fn start(&self, state: &mut State, proxy: usize, update: bool) -> Option<()> {
        let Proxy { version, running: None, crashed: false, .. } = state.proxies[proxy] else { return None };
        let view = state.view(proxy);
        state.requests = state.requests.checked_sub(1).filter(|_| view.hold.is_none())?;
        let request = if update {
            Request::Update { shard: view.owner, update: 1 << state.requests }
        } else {
            Request::Scan {
                unread: view.hidden.map(|hidden| !hidden),
                found: 0,
                expected: state.acknowledged,
            }
        };
        state.proxies[proxy].running = Some((version, request));
        Some(())
    }

    /// A request goes on at its shard even if its proxy has crashed.
    fn advance(&self, state: &mut State, index: usize) -> Option<()> {
        let listed = state.view(index).listed;
        let proxy = &mut state.proxies[index];
        match proxy.running.take()? {
            (_, Request::Update { shard, update }) => {
                state.wrong_answer |= state.documents[shard].is_none();
                state.documents[shard] = state.documents[shard].map(|updates| updates | update);
                // Even one that nobody hears of may have been read, so it must not be lost.
                state.acknowledged |= update;
                proxy.noted |= listed;
            }
            (planned, Request::Scan { mut unread, mut found, expected }) => {
                let shard = unread.iter().position(|unread| *unread)?;
                unread[shard] = false;
                if let Some(updates) = state.documents[shard] {
                    found += 1;
                    state.wrong_answer |= updates & expected != expected;
                }
                if unread.contains(&true) {
                    proxy.running = Some((planned, Request::Scan { unread, found, expected }));
                } else {
                    state.wrong_answer |= found != 1;
                }
            }
        }
        Some(())
    }

    fn take(&self, state: &mut State, step: Step) -> Option<()> {
        if matches!(step, Step::CrashProxy(_) | Step::CrashMigrator | Step::FailAction) {
            state.faults = state.faults.checked_sub(1)?;
        }
        match step {
            Step::Watch(index) => {
                let proxy = &mut state.proxies[index];
                (!proxy.crashed && proxy.version + 1 < state.catalogs.len()).then_some(())?;
                (proxy.version, proxy.decided) = (proxy.version + 1, None);
            }
            Step::StartUpdate(proxy) => self.start(state, proxy, true)?,
            Step::StartScan(proxy) => self.start(state, proxy, false)?,
            Step::Advance(proxy) => self.advance(state, proxy)?,
            Step::TireOfHold(proxy) => {
                let attempt = state.view(proxy).hold.filter(|_| !state.proxies[proxy].crashed)?;
                state.proxies[proxy].decided = Some(self.decide(state, attempt, Decision::Abort));
            }
            Step::CrashProxy(proxy) => {
                (!std::mem::replace(&mut state.proxies[proxy].crashed, true)).then_some(())?
            }
            Step::ExpelProxy(index) => {
                let proxy = &mut state.proxies[index];
                let is_gone = proxy.running.is_none() || !self.has(Safeguard::Fence);
                (proxy.crashed && !proxy.expelled && is_gone).then_some(())?;
                (proxy.expelled, state.notes_lost) = (true, true);
            }
            Step::Deliver(index) => {
                let (shard, document) = state.in_flight.remove(index);
                state.orphaned -= usize::from(index < state.orphaned);
                state.documents[shard] = document;
            }
            Step::Migrate | Step::FailAction | Step::CrashMigrator if state.crashed => return None,
            Step::Migrate => self.migrate(state)?,
            Step::FailAction => {
                let Work::Move(machine) = &mut state.work else { return None };
                let is_final = matches!(machine.action(), Action::Settle | Action::Finish(_));
                (!is_final).then(|| machine.step(Event::Failed))?;
                state.sent = false;
            }
            Step::CrashMigrator => (state.crashed, state.orphaned) = (true, state.in_flight.len()),
            Step::TakeOver => {
                (state.crashed && (state.in_flight.is_empty() || !self.has(Safeguard::Fence)))
                    .then_some(())?;
                state.work = Work::Move(Migration::inherited(state.catalog().hold.is_some()));
                (state.crashed, state.succeeded, state.sent, state.noted) = (false, true, false, false);
            }
        }
        Some(())
    }
}

impl Model for Cluster {
    type State = State;
    type Action = Step;

    fn init_states(&self) -> Vec<State> {
        vec![State {
            catalogs: vec![Catalog::default()],
            documents: [Some(0), None],
            decisions: Vec::new(),
            proxies: Default::default(),
            work: Work::Move(Migration::new(2)),
            sent: false,
            in_flight: Vec::new(),
            orphaned: 0,
            noted: false,
            notes_lost: false,
            crashed: false,
            succeeded: false,
            moves_left: 1,
            acknowledged: 0,
            requests: self.requests,
            faults: self.faults,
            wrong_answer: false,
        }]
    }

    fn actions(&self, state: &State, steps: &mut Vec<Step>) {
        use Step::*;
        let of_proxies = [Watch, StartUpdate, StartScan, Advance, TireOfHold, CrashProxy, ExpelProxy];
        steps.extend(of_proxies.iter().flat_map(|step| [step(0), step(1)]));
        steps.extend((0..state.in_flight.len()).map(Deliver));
        steps.extend([Migrate, FailAction, CrashMigrator, TakeOver]);
    }

    fn next_state(&self, state: &State, step: Step) -> Option<State> {
        let mut next = state.clone();
        self.take(&mut next, step).map(|()| next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        fn is_idle(state: &State) -> bool {
            state.work == Work::Idle
        }
        vec![
            Property::always(SAFE, |_, state: &State| {
                let committed =
                    state.catalog().owner == RECIPIENT || state.decisions.contains(&Some(Decision::Commit));
                let owned = state.documents[if committed { RECIPIENT } else { DONOR }];
                !state.wrong_answer && owned == Some(state.acknowledged)
            }),
            Property::always("nothing is left hidden or held, and no copy is left", |_, state: &State| {
                let Catalog { owner, .. } = state.catalog();
                let at_rest = state.catalog() == Catalog { owner, ..Catalog::default() };
                !is_idle(state) || (at_rest && state.documents[1 - owner].is_none())
            }),
            Property::sometimes("an updated document arrives after an aborted hold", |_, state: &State| {
                let retried = state.decisions.starts_with(&[Some(Decision::Abort), Some(Decision::Commit)]);
                is_idle(state) && retried && state.acknowledged != 0
            }),
            Property::sometimes("a successor completes the move", |_, state: &State| {
                is_idle(state) && state.succeeded && state.catalog().owner == RECIPIENT
            }),
        ]
    }
}

fn size(variable: &str, default: u8) -> u8 {
    std::env::var(variable).map_or(default, |size| size.parse().expect("a small number"))
}

#[test]
fn no_interleaving_loses_or_repeats_the_document() {
    let (requests, faults) = (size("SHARDGATE_MODEL_REQUESTS", 1), size("SHARDGATE_MODEL_FAULTS", 1));
    let checked = Cluster { without: None, requests, faults }.checker().spawn_dfs().join();
    println!("{} states", checked.unique_state_count());
    checked.assert_properties();
}

fn assert_needed(safeguard: Safeguard) {
    let cluster = Cluster { without: Some(safeguard), requests: 1, faults: 1 };
    let checked = cluster.checker().finish_when(HasDiscoveries::AnyOf([SAFE].into())).spawn_bfs().join();
    println!("{:?}", checked.assert_any_discovery(SAFE).into_actions());
}

#[test]
fn the_barrier_is_needed() {
    assert_needed(Safeguard::Barrier);
}

#[test]
fn the_fence_is_needed() {
    assert_needed(Safeguard::Fence);
}

#[test]
fn the_decision_record_is_needed() {
    assert_needed(Safeguard::DecisionRecord);
}
