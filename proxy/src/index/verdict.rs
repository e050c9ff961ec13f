//! What a write may do about an entry that is in its way. Pure.

use shardgate_backend::records::entries::{Claimant, Entry};
use shardgate_protocol::index::Holder;

/// What is known of one of an entry's holders.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Standing {
    /// It is the document being written, before or after the write.
    Own,
    Holds,
    Lacks,
    /// It lacks the term only in the claimant's transaction, which may yet abort.
    Freed,
}

#[derive(Debug, PartialEq)]
pub(super) enum Ruling {
    Duplicate,
    /// Another write may be about to use the term.
    Wait(Claimant),
    /// Swap the entry for one with `holders`, once `dropped` lack the term for good.
    Take {
        holders: Vec<Holder>,
        dropped: Vec<Holder>,
    },
}

pub(super) fn rule(
    entry: &Entry,
    claiming: &Holder,
    standing: impl Fn(&Holder) -> Standing,
    has_ended: impl Fn(Claimant) -> bool,
) -> Ruling {
    if entry.holders.iter().any(|holder| standing(holder) == Standing::Holds) {
        return Ruling::Duplicate;
    }
    if let Some(other) = entry.pending.filter(|claimant| !has_ended(*claimant)) {
        return Ruling::Wait(other);
    }
    let others = entry.holders.iter().filter(|holder| *holder != claiming).cloned();
    let (dropped, mut holders): (_, Vec<_>) = others.partition(|holder| standing(holder) == Standing::Lacks);
    holders.push(claiming.clone());
    Ruling::Take { holders, dropped }
}

#[cfg(test)]
mod tests {
    use shardgate_backend::records::entries::EntryId;
    use shardgate_protocol::index::{IndexSpec, Term};
    use shardgate_protocol::{Id, Key, doc};

    use super::*;

    const OTHER: Claimant = Claimant { member: Id::from_bytes([1; 16]), number: 1 };

    fn holder(id: i32) -> Holder {
        Holder { key: Key::from(doc! { "k" => id }), id: Key::from(doc! { "_id" => id }) }
    }

    /// Document 2 meets document 1's entry.
    fn meet(standing: Standing, pending: Option<Claimant>, ended: bool) -> Ruling {
        let spec = IndexSpec::of_id(None, false);
        let id = EntryId::new(&spec, Term([0; 16]), &holder(1));
        let entry = Entry { id, holders: vec![holder(1)], token: Id::random(), pending };
        rule(&entry, &holder(2), |_| standing, |_| ended)
    }

    #[test]
    fn a_document_that_holds_the_term_wins_without_a_wait() {
        assert_eq!(meet(Standing::Holds, Some(OTHER), false), Ruling::Duplicate);
    }

    #[test]
    fn a_pending_entry_is_taken_only_once_its_write_has_ended() {
        assert_eq!(meet(Standing::Lacks, Some(OTHER), false), Ruling::Wait(OTHER));
        let taken = Ruling::Take { holders: vec![holder(2)], dropped: vec![holder(1)] };
        assert_eq!(meet(Standing::Lacks, Some(OTHER), true), taken);
    }

    #[test]
    fn a_holder_that_may_get_the_term_back_stays_listed() {
        for standing in [Standing::Freed, Standing::Own] {
            let both = Ruling::Take { holders: vec![holder(1), holder(2)], dropped: Vec::new() };
            assert_eq!(meet(standing, None, false), both);
        }
    }
}
