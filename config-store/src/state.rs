//! What the Raft log builds: the catalog, and enough of its past to apply each proposal once and
//! to tell a member what it has missed. Pure, and cheap to clone.

use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use imbl::Vector;
use openraft::EntryPayload;
use serde::{Deserialize, Serialize};
use shardgate_protocol::{Id, Result};

use crate::catalog::{Catalog, Change, Version};
use crate::encoding::decode;
use crate::errors::not_a_member;
use crate::raft::{Entry, LogId, Roster};

/// How many proposals' outcomes are remembered.
const RECEIPTS: usize = 4096;
/// A member that has missed more changes than this, or more bytes of them, is sent the whole catalog.
const STEPS: usize = 1024;
const STEP_BYTES: usize = 8 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Sets the first catalog, new or from a backup. Only the first one counts.
    Found {
        lineage: Id,
        catalog: Bytes,
    },
    Propose(Proposal),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Proposal {
    /// The same in every resend.
    pub id: Id,
    /// A log index that was committed before the proposal was first sent.
    pub after: u64,
    /// Refuses the change unless this member is listed.
    pub member: Option<Id>,
    pub change: Bytes,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Decided(Result<Version>),
    /// Not applied now. An earlier copy may have been, too long ago to tell.
    Forgotten,
}

/// Names one catalog among all that any store has held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    /// New each time a group forms, from a backup too.
    pub lineage: Id,
    pub version: Version,
    /// The proposal that made this version.
    pub stamp: Id,
}

/// One change, as members are sent it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Step {
    pub version: Version,
    pub stamp: Id,
    pub change: Bytes,
}

#[derive(Clone, Serialize, Deserialize)]
struct Receipt {
    proposal: Id,
    index: u64,
    result: Result<Version>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct State {
    pub applied: Option<LogId>,
    pub roster: Roster,
    pub catalog: Arc<Catalog>,
    pub position: Position,
    receipts: Vector<Receipt>,
    /// The log index of the latest receipt that was dropped.
    forgotten: u64,
    #[serde(skip)]
    steps: Vector<Step>,
    #[serde(skip)]
    step_bytes: usize,
}

impl State {
    pub fn is_founded(&self) -> bool {
        self.position.lineage != Id::default()
    }

    pub fn index(&self) -> u64 {
        self.applied.map_or(0, |applied| applied.index)
    }

    /// Fails on an entry that this build can't read, since skipping it would fork the catalog.
    pub fn apply(&mut self, entry: Entry) -> io::Result<Outcome> {
        self.applied = Some(entry.log_id);
        match entry.payload {
            EntryPayload::Normal(Command::Propose(proposal)) => return self.decide(proposal),
            EntryPayload::Normal(Command::Found { lineage, catalog }) if !self.is_founded() => {
                self.catalog = decode(&catalog)?;
                self.position = Position { lineage, version: self.catalog.version, stamp: lineage };
            }
            EntryPayload::Membership(roster) => self.roster = Roster::new(self.applied, roster),
            EntryPayload::Normal(Command::Found { .. }) | EntryPayload::Blank => {}
        }
        Ok(Outcome::Decided(Ok(self.catalog.version)))
    }

    fn decide(&mut self, proposal: Proposal) -> io::Result<Outcome> {
        let mut since = self.receipts.iter().rev().take_while(|receipt| receipt.index > proposal.after);
        if let Some(receipt) = since.find(|receipt| receipt.proposal == proposal.id) {
            return Ok(Outcome::Decided(receipt.result.clone()));
        }
        // An index that this log hasn't reached comes from before the store was restored.
        if !(self.forgotten..self.index()).contains(&proposal.after) {
            return Ok(Outcome::Forgotten);
        }
        let next = match proposal.member {
            Some(member) if !self.catalog.members.contains_key(&member) => Err(not_a_member(member)),
            _ => self.catalog.apply(&decode::<Change>(&proposal.change)?),
        };
        let result = next.map(|catalog| self.advance(catalog, &proposal));
        // Refusals get a receipt too: a delayed copy must not succeed after its sender was told no.
        self.receipts.push_back(Receipt {
            proposal: proposal.id,
            index: self.index(),
            result: result.clone(),
        });
        if self.receipts.len() > RECEIPTS {
            self.forgotten = self.receipts.pop_front().expect("not empty").index;
        }
        Ok(Outcome::Decided(result))
    }

    fn advance(&mut self, catalog: Catalog, proposal: &Proposal) -> Version {
        let (version, stamp) = (catalog.version, proposal.id);
        self.catalog = Arc::new(catalog);
        self.position = Position { version, stamp, ..self.position };
        self.step_bytes += proposal.change.len();
        self.steps.push_back(Step { version, stamp, change: proposal.change.clone() });
        while self.steps.len() > STEPS || (self.step_bytes > STEP_BYTES && self.steps.len() > 1) {
            self.step_bytes -= self.steps.pop_front().expect("not empty").change.len();
        }
        version
    }

    /// Whether `position` may lie in this state's past. False means that the store was restored
    /// from a backup, or its directories were put back to an earlier time.
    pub fn descends_from(&self, position: Position) -> bool {
        let made_it = self.receipts.iter().rev().find(|receipt| receipt.result == Ok(position.version));
        position.lineage == self.position.lineage
            && position.version <= self.position.version
            && made_it.is_none_or(|receipt| receipt.proposal == position.stamp)
    }

    /// The changes made since `version`, if all of them are still kept.
    pub fn steps_since(&self, version: Version) -> Option<Vec<Step>> {
        let missed = usize::try_from(self.position.version.checked_sub(version)?).ok()?;
        let first = self.steps.len().checked_sub(missed)?;
        Some((first..self.steps.len()).map(|place| self.steps[place].clone()).collect())
    }
}

impl Command {
    pub fn weight(&self) -> usize {
        match self {
            Command::Found { catalog, .. } => catalog.len(),
            Command::Propose(proposal) => proposal.change.len(),
        }
    }
}

/// Raft logs its entries, and a change may hold a password or a key value.
impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "command of {} bytes", self.weight())
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use openraft::testing::log_id;
    use proptest::prelude::*;
    use shardgate_protocol::doc;

    use super::*;
    use crate::catalog::{FORMAT, Member, MemberChange, Role};
    use crate::encoding::encode;
    use crate::raft::Types;

    pub(crate) fn entry(index: u64, command: Command) -> Entry {
        Entry { log_id: log_id::<Types>(1, 1, index), payload: EntryPayload::Normal(command) }
    }

    pub(crate) fn found() -> Command {
        Command::Found { lineage: Id::random(), catalog: encode(&Catalog::default()) }
    }

    pub(crate) fn proposal(after: u64) -> Proposal {
        Proposal { id: Id::random(), after, member: None, change: encode(&Change::Log(doc! {})) }
    }

    fn founded() -> State {
        let mut state = State::default();
        state.apply(entry(1, found())).unwrap();
        state
    }

    fn send(state: &mut State, proposal: &Proposal) -> Outcome {
        state.apply(entry(state.index() + 1, Command::Propose(proposal.clone()))).unwrap()
    }

    fn advance(state: &mut State, changes: usize) {
        for _ in 0..changes {
            send(state, &proposal(state.index()));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(50))]
        #[test]
        fn copies_in_any_order_and_across_snapshots_apply_once(
            sends in prop::collection::vec((0..8usize, any::<bool>()), 0..30),
        ) {
            let mut state = founded();
            let proposals: Vec<Proposal> = (0..8).map(|_| proposal(1)).collect();
            let mut first = std::collections::BTreeMap::new();
            for (which, restart) in sends {
                let outcome = send(&mut state, &proposals[which]);
                prop_assert_eq!(&*first.entry(which).or_insert(outcome.clone()), &outcome);
                if restart {
                    state = decode(&encode(&state)).unwrap();
                }
            }
            prop_assert_eq!(state.catalog.changelog.len(), first.len());
        }
    }

    #[test]
    fn a_late_copy_of_a_refused_proposal_stays_refused() {
        let (mut state, id) = (founded(), Id::random());
        let early = Proposal { member: Some(id), ..proposal(1) };
        let refused = send(&mut state, &early);
        assert_eq!(refused, Outcome::Decided(Err(not_a_member(id))));
        let join = MemberChange::Join(Member {
            id,
            role: Role::Proxy,
            address: String::new(),
            started: 0,
            format: FORMAT,
        });
        send(&mut state, &Proposal { change: encode(&Change::from(join)), ..proposal(1) });
        assert_eq!(send(&mut state, &early), refused);
    }

    #[test]
    fn a_copy_that_outlives_its_receipt_is_not_applied() {
        let (mut state, old) = (founded(), proposal(1));
        send(&mut state, &old);
        advance(&mut state, RECEIPTS - 1);
        assert_eq!(send(&mut state, &old), Outcome::Decided(Ok(1)));
        advance(&mut state, 1);
        assert_eq!(send(&mut state, &old), Outcome::Forgotten);
        assert_eq!(send(&mut state, &proposal(u64::MAX)), Outcome::Forgotten);
        assert_eq!(state.catalog.version, RECEIPTS as u64 + 1);
    }

    #[test]
    fn only_the_first_founding_counts() {
        let mut state = founded();
        advance(&mut state, 1);
        let position = state.position;
        state.apply(entry(3, found())).unwrap();
        assert_eq!((state.position, state.catalog.version), (position, 1));
    }

    #[test]
    fn missed_changes_come_whole_or_not_at_all() {
        let mut state = founded();
        advance(&mut state, STEPS + 2);
        let versions =
            |since| state.steps_since(since).map(|steps| Vec::from_iter(steps.iter().map(|s| s.version)));
        let last = state.catalog.version;
        assert_eq!(versions(last), Some(vec![]));
        assert_eq!(versions(2), Some(Vec::from_iter(3..=last)));
        assert_eq!((versions(1), versions(last + 1)), (None, None));
    }

    #[test]
    fn a_store_that_went_back_is_noticed_even_once_its_version_has_caught_up() {
        let mut state = founded();
        advance(&mut state, 2);
        let (mut copy, shared) = (state.clone(), state.position);
        advance(&mut state, 2);
        assert!(state.descends_from(shared) && state.descends_from(state.position));
        for _ in 0..4 {
            assert!(copy.descends_from(shared) && !copy.descends_from(state.position));
            advance(&mut copy, 1);
        }
        assert!(!state.descends_from(founded().position));
    }

    #[test]
    fn an_unreadable_change_is_an_error_and_not_a_refusal() {
        let unknown = Proposal { change: encode(&"ChangeFromTheFuture"), ..proposal(1) };
        assert!(founded().apply(entry(2, Command::Propose(unknown))).is_err());
    }
}
