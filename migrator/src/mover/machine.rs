//! The order of a move's steps, without any I/O.
//!
//! One action is outstanding at a time. Its driver carries it out and reports an event, which
//! yields the next. The model in `model.rs` drives the same machines through every interleaving.

use shardgate_config_store::catalog::Decision;

/// How often notes are fetched in a row before a slice is held however many there are.
const MAX_ROUNDS: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Action {
    /// List the move and hide its range on the recipient.
    Begin,
    /// Wait for the requests and cursors that don't yet hide it.
    AwaitReaders,
    /// Copy the next slice. Answered with [`Event::Copied`].
    Copy,
    /// Fetch the proxies' notes. Answered with [`Event::Noted`].
    Collect,
    /// Make the copy equal the donor again.
    Mend(Extent),
    /// Place a hold on the slice, under a new attempt id.
    Hold,
    /// Wait for the writes that began before the hold. Answered with [`Event::Noted`].
    AwaitWriters,
    /// Mend under the hold, and make sure that neither side has had a restart or an election.
    Seal(Extent),
    /// Propose this in the hold's decision record. Answered with [`Event::Decided`]; never fails.
    Decide(Decision),
    /// Tell the catalog who won.
    Resolve(Decision),
    /// Wait until none of this migrator's requests is still running on a shard. Never fails.
    Settle,
    /// Unlist the move, which hands its uncommitted copy to clean-up.
    End,
    Finish(Outcome),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Extent {
    Noted,
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Outcome {
    Moved,
    /// An action failed, or the move was inherited. Committed slices stay where they are.
    Stopped,
    /// Proxies kept ending the holds.
    Starved,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Event {
    Done,
    Copied(Slice),
    Noted(Noted),
    Decided(Decision),
    Failed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Slice {
    pub last: bool,
    /// Comparing all of it would not fit in a hold.
    pub large: bool,
    /// It can change without a note: it has a TTL index, or clients may reach the donor directly.
    pub unnoted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Noted {
    Few,
    /// Too many to mend in a short hold, so as many may come while these are mended.
    Many,
    /// A write could not be described, or a proxy has left with its notes.
    Anything,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Migration {
    action: Action,
    slice: Slice,
    /// A hold may stand whose decision isn't known.
    held: bool,
    /// Only a full comparison can tell what has changed.
    stale: bool,
    rounds_left: u8,
    holds_allowed: u8,
    holds_left: u8,
    giving_up: Option<Outcome>,
}

impl Migration {
    /// A move that gives up when `holds` holds in a row are aborted.
    pub fn new(holds: u8) -> Migration {
        Migration {
            action: Action::Begin,
            slice: Slice::default(),
            held: false,
            stale: false,
            rounds_left: 0,
            holds_allowed: holds,
            holds_left: holds,
            giving_up: None,
        }
    }

    /// Winds up the move of a predecessor that has been fenced.
    pub fn inherited(held: bool) -> Migration {
        Migration { action: Action::Settle, held, giving_up: Some(Outcome::Stopped), ..Migration::new(0) }
    }

    pub fn action(&self) -> Action {
        self.action
    }

    pub fn step(&mut self, event: Event) {
        self.action = self.after(event);
    }

    fn after(&mut self, event: Event) -> Action {
        match (self.action, event) {
            (Action::Begin, Event::Done) => Action::AwaitReaders,
            (Action::AwaitReaders, Event::Done) => Action::Copy,
            (Action::Copy, Event::Copied(slice)) => {
                (self.slice, self.stale, self.holds_left) = (slice, false, self.holds_allowed);
                self.catch_up()
            }
            (Action::Collect, Event::Noted(noted)) => self.mend_unheld(noted),
            (Action::Mend(_), Event::Done) if self.rounds_left > 0 => Action::Collect,
            (Action::Mend(_), Event::Done) => {
                self.held = true;
                Action::Hold
            }
            (Action::Hold, Event::Done) => Action::AwaitWriters,
            (Action::AwaitWriters, Event::Noted(noted)) => {
                let blind = self.slice.unnoted && !self.slice.large;
                let stale = std::mem::take(&mut self.stale) || noted == Noted::Anything || blind;
                Action::Seal(if stale { Extent::Everything } else { Extent::Noted })
            }
            (Action::Seal(_), Event::Done) => Action::Decide(Decision::Commit),
            (Action::Decide(_), Event::Decided(winner)) => {
                self.held = false;
                Action::Resolve(winner)
            }
            (Action::Resolve(winner), Event::Done) => self.resolved(winner),
            // The copy may be about to become the only one, so nothing touches it before the decision.
            (Action::Settle, _) if self.held => Action::Decide(Decision::Abort),
            (Action::Settle, _) => Action::End,
            (Action::End, Event::Done) => Action::Finish(self.giving_up.unwrap_or(Outcome::Stopped)),
            // These are carried out until they succeed: nothing is safe without them.
            (again @ (Action::Decide(_) | Action::Resolve(_) | Action::End | Action::Finish(_)), _) => again,
            _ => self.give_up(Outcome::Stopped),
        }
    }

    fn catch_up(&mut self) -> Action {
        self.rounds_left = MAX_ROUNDS;
        Action::Collect
    }

    fn mend_unheld(&mut self, noted: Noted) -> Action {
        let first_round = self.rounds_left == MAX_ROUNDS;
        self.stale |= noted == Noted::Anything;
        self.rounds_left -= 1;
        // A large slice is compared before its hold; a small one under it, when nothing can change.
        if self.slice.large && (self.stale || (self.slice.unnoted && first_round)) {
            self.stale = false;
            return Action::Mend(Extent::Everything);
        }
        if noted != Noted::Many {
            self.rounds_left = 0;
        }
        Action::Mend(Extent::Noted)
    }

    fn resolved(&mut self, winner: Decision) -> Action {
        match (self.giving_up, winner) {
            (Some(_), _) => Action::End,
            (None, Decision::Commit) if self.slice.last => Action::Finish(Outcome::Moved),
            (None, Decision::Commit) => Action::Copy,
            (None, Decision::Abort) if self.holds_left <= 1 => self.give_up(Outcome::Starved),
            (None, Decision::Abort) => {
                self.holds_left -= 1;
                self.catch_up()
            }
        }
    }

    fn give_up(&mut self, outcome: Outcome) -> Action {
        self.giving_up = Some(outcome);
        Action::Settle
    }
}

/// The steps that remove a copy which its shard doesn't own. A failure starts them again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Sweep {
    /// Wait for the requests and cursors that may still read it.
    #[default]
    AwaitReaders,
    /// Delete it, durably.
    Delete,
    /// Wait until no delete of ours is still running, as the range may soon come back.
    Settle,
    Unhide,
}

impl Sweep {
    pub fn next(self) -> Option<Sweep> {
        match self {
            Sweep::AwaitReaders => Some(Sweep::Delete),
            Sweep::Delete => Some(Sweep::Settle),
            Sweep::Settle => Some(Sweep::Unhide),
            Sweep::Unhide => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use Decision::{Abort, Commit};

    use super::*;

    const LAST: Slice = Slice { last: true, large: false, unnoted: false };

    /// The actions of a move whose driver reports success unless `script` has another event.
    fn actions(
        mut machine: Migration,
        slice: Slice,
        mut script: impl FnMut(Action) -> Option<Event>,
    ) -> Vec<Action> {
        let mut all = Vec::new();
        while !matches!(all.last(), Some(Action::Finish(_))) {
            let action = machine.action();
            all.push(action);
            machine.step(script(action).unwrap_or(match action {
                Action::Copy => Event::Copied(slice),
                Action::Collect | Action::AwaitWriters => Event::Noted(Noted::Few),
                Action::Decide(proposal) => Event::Decided(proposal),
                _ => Event::Done,
            }));
        }
        all
    }

    fn once(at: Action, event: Event) -> impl FnMut(Action) -> Option<Event> {
        let mut event = Some(event);
        move |action| event.take_if(|_| action == at)
    }

    #[test]
    fn a_quiet_slice_is_mended_from_notes_alone() {
        use Action::*;
        let (mend, seal, moved) = (Mend(Extent::Noted), Seal(Extent::Noted), Finish(Outcome::Moved));
        assert_eq!(
            actions(Migration::new(3), LAST, |_| None),
            [
                Begin,
                AwaitReaders,
                Copy,
                Collect,
                mend,
                Hold,
                AwaitWriters,
                seal,
                Decide(Commit),
                Resolve(Commit),
                moved
            ]
        );
    }

    #[test]
    fn a_write_that_notes_cannot_describe_means_a_full_comparison() {
        for at in [Action::Collect, Action::AwaitWriters] {
            let all = actions(Migration::new(3), LAST, once(at, Event::Noted(Noted::Anything)));
            assert!(all.contains(&Action::Seal(Extent::Everything)), "{all:?}");
        }
        let expiring = Slice { unnoted: true, ..LAST };
        assert!(actions(Migration::new(3), expiring, |_| None).contains(&Action::Seal(Extent::Everything)));
    }

    #[test]
    fn a_large_slice_is_compared_before_its_hold() {
        let large = Slice { large: true, ..LAST };
        let all = actions(Migration::new(3), large, once(Action::Collect, Event::Noted(Noted::Anything)));
        assert!(
            all.contains(&Action::Mend(Extent::Everything)) && all.contains(&Action::Seal(Extent::Noted))
        );
    }

    #[test]
    fn a_failure_after_the_hold_settles_it_before_the_copy_is_touched() {
        use Action::*;
        for at in [Hold, AwaitWriters, Seal(Extent::Noted)] {
            let all = actions(Migration::new(3), LAST, once(at, Event::Failed));
            assert!(all.ends_with(&[
                at,
                Settle,
                Decide(Abort),
                Resolve(Abort),
                End,
                Finish(Outcome::Stopped)
            ]));
        }
    }

    #[test]
    fn a_successor_obeys_its_predecessors_commit() {
        let all =
            actions(Migration::inherited(true), LAST, once(Action::Decide(Abort), Event::Decided(Commit)));
        assert!(all.contains(&Action::Resolve(Commit)));
    }

    #[test]
    fn endless_writes_and_aborts_end_the_move() {
        let all = actions(Migration::new(3), LAST, |action| match action {
            Action::Collect => Some(Event::Noted(Noted::Many)),
            Action::Decide(_) => Some(Event::Decided(Abort)),
            _ => None,
        });
        assert_eq!(all.iter().filter(|action| **action == Action::Hold).count(), 3);
        assert_eq!(all.last(), Some(&Action::Finish(Outcome::Starved)));
    }
}
