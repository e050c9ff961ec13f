//! Telling each statement's outcome from a batch's, which has only the sums of their counts.

use crate::write::outcome::Outcome;
use crate::write::statement::Op;

/// The outcome that each of `count` statements would have had alone, where `all` leaves no doubt.
/// `retried` are the places of those that the shard had applied before, each to one document.
pub(super) fn split(op: Op, all: &Outcome, count: usize, retried: &[usize]) -> Vec<Option<Outcome>> {
    let outcome = |n, modified| Outcome {
        n,
        modified,
        concern_error: all.concern_error.clone(),
        began: true,
        ..Outcome::default()
    };
    let modifies = usize::from(op == Op::Update);
    let rest = count.saturating_sub(retried.len() + all.errors.len());
    let alike = |sum: usize, of_retried: usize| match sum.checked_sub(of_retried * retried.len())? {
        0 => Some(0),
        sum => (sum == rest).then_some(1),
    };
    // Those that found nothing can't be told from those that an error kept from running.
    let ran = |n: &usize| *n == 1 || (op != Op::Insert && all.errors.is_empty());
    let counts = alike(all.n, 1).filter(ran).zip(alike(all.modified, modifies));
    let mut each = vec![counts.map(|(n, modified)| outcome(n, modified)); count];
    for &place in retried {
        each[place] = Some(outcome(1, modifies));
    }
    for (place, error) in &all.errors {
        each[*place] = Some(Outcome { errors: vec![(0, error.clone())], ..outcome(0, 0) });
    }
    each
}

#[cfg(test)]
mod tests {
    use shardgate_protocol::Error;

    use super::*;

    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Fate {
        Retried,
        Changed,
        Unchanged,
        Missed,
        Failed,
        NotRun,
    }

    impl Fate {
        /// Its `n`, `nModified` and errors.
        fn counts(self) -> (usize, usize, usize) {
            match self {
                Fate::Retried | Fate::Changed => (1, 1, 0),
                Fate::Unchanged => (1, 0, 0),
                Fate::Missed | Fate::NotRun => (0, 0, 0),
                Fate::Failed => (0, 0, 1),
            }
        }
    }

    fn told(fates: &[Fate]) -> Vec<Option<(usize, usize, usize)>> {
        let places = |fate| (0..fates.len()).filter(move |&place| fates[place] == fate);
        let all = Outcome {
            n: fates.iter().map(|fate| fate.counts().0).sum(),
            modified: fates.iter().map(|fate| fate.counts().1).sum(),
            errors: places(Fate::Failed).map(|place| (place, Error::internal("failed"))).collect(),
            ..Outcome::default()
        };
        let each = split(Op::Update, &all, fates.len(), &Vec::from_iter(places(Fate::Retried)));
        each.into_iter().map(|it| it.map(|it| (it.n, it.modified, it.errors.len()))).collect()
    }

    #[test]
    fn what_is_told_of_any_four_updates_is_true() {
        use Fate::*;
        let kinds = [Retried, Changed, Unchanged, Missed, Failed, NotRun];
        for number in 0..kinds.len().pow(4) {
            let fates = [0, 1, 2, 3].map(|digit| kinds[number / kinds.len().pow(digit) % kinds.len()]);
            if fates.contains(&NotRun) && !fates.contains(&Failed) {
                continue;
            }
            let is_uniform = fates.iter().all(|fate| *fate == fates[0]);
            for (fate, told) in fates.into_iter().zip(told(&fates)) {
                assert!(told.is_none_or(|told| told == fate.counts() && fate != NotRun), "{fates:?}");
                assert!(told.is_some() || !(is_uniform || matches!(fate, Retried | Failed)), "{fates:?}");
            }
        }
    }

    #[test]
    fn a_second_send_tells_those_that_changed_a_document_from_those_that_found_none() {
        assert_eq!(told(&[Fate::Changed, Fate::Missed]), [None, None]);
        assert_eq!(told(&[Fate::Retried, Fate::Missed]), [Some((1, 1, 0)), Some((0, 0, 0))]);
    }
}
