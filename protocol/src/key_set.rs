//! Sets of keys: what a request may touch.

use crate::KeyRange;

/// Above every key's order, since no encoding starts with this byte.
const BEYOND: u8 = 0xff;

/// The keys whose [`crate::Key::order`] is in `[low, high)`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Interval {
    pub low: Vec<u8>,
    pub high: Vec<u8>,
}

impl Interval {
    /// The keys that start with these encoded values; one key, if they are all of its values.
    pub fn prefixed(prefix: Vec<u8>) -> Interval {
        Interval { high: [&prefix[..], &[BEYOND]].concat(), low: prefix }
    }

    /// Whether [`Interval::prefixed`] could have made it.
    pub fn is_prefix(&self) -> bool {
        self.high.strip_suffix(&[BEYOND]) == Some(&self.low)
    }

    pub fn overlaps(&self, range: &KeyRange) -> bool {
        range.min.order() < &self.high[..] && (&self.low[..] < range.max.order() || range.max.is_max())
    }
}

impl From<&KeyRange> for Interval {
    fn from(range: &KeyRange) -> Interval {
        let high = if range.max.is_max() { &[BEYOND] } else { range.max.order() };
        Interval { low: range.min.order().into(), high: high.into() }
    }
}

/// Sorted, disjoint intervals. The default is the empty set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeySet(Vec<Interval>);

impl KeySet {
    pub fn all() -> KeySet {
        KeySet::point(Vec::new())
    }

    /// The one key with this order.
    pub fn point(order: Vec<u8>) -> KeySet {
        KeySet(vec![Interval::prefixed(order)])
    }

    pub fn intervals(&self) -> &[Interval] {
        &self.0
    }

    pub fn into_intervals(self) -> Vec<Interval> {
        self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_all(&self) -> bool {
        matches!(&self.0[..], [only] if only.low.is_empty() && only.high == [BEYOND])
    }

    pub fn overlaps(&self, range: &KeyRange) -> bool {
        let first = self.0.partition_point(|interval| &interval.high[..] <= range.min.order());
        self.0.get(first).is_some_and(|interval| interval.overlaps(range))
    }

    pub fn intersection(&self, other: &KeySet) -> KeySet {
        let (mut left, mut right, mut both) = (&self.0[..], &other.0[..], Vec::new());
        while let ([a, after_a @ ..], [b, after_b @ ..]) = (left, right) {
            let (low, high) = ((&a.low).max(&b.low), (&a.high).min(&b.high));
            if low < high {
                both.push(Interval { low: low.clone(), high: high.clone() });
            }
            if a.high <= b.high { left = after_a } else { right = after_b }
        }
        KeySet(both)
    }
}

/// The union of any intervals.
impl FromIterator<Interval> for KeySet {
    fn from_iter<I: IntoIterator<Item = Interval>>(intervals: I) -> KeySet {
        let mut all: Vec<Interval> = intervals.into_iter().filter(|i| i.low < i.high).collect();
        all.sort_unstable();
        all.dedup_by(|next, kept| {
            let joins = next.low <= kept.high;
            if joins && next.high > kept.high {
                kept.high = std::mem::take(&mut next.high);
            }
            joins
        });
        KeySet(all)
    }
}
