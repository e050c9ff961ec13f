//! Measures one key on a sample: cardinality, frequency, monotonicity and the spread that it would give.

use std::cmp::Reverse;

use shardgate_protocol::{KeyPattern, Kind};

use super::sample::Sample;

/// A correlation with the order of insertion from which a key counts as monotonic, as on `mongos`.
const MONOTONIC: f64 = 0.7;
/// Among fewer documents, a correlation may be chance.
const MIN_FOR_TREND: usize = 20;
const CHUNKS_PER_SHARD: usize = 16;
const COMMON_VALUES: usize = 5;

pub(super) struct Profile {
    /// Sampled documents that have a key, and those that have an array in its place.
    pub keyed: usize,
    pub arrays: usize,
    /// The share in which the first field is missing or null.
    pub missing: f64,
    pub distinct_in_sample: usize,
    /// An estimate for the whole collection.
    pub distinct: u64,
    /// A row with each of the most common values, and how many have it.
    pub common: Vec<(usize, usize)>,
    /// Of the key's order with the order of insertion.
    pub correlation: Option<f64>,
    /// Each shard's share of the documents once balanced, greatest first.
    pub data: Vec<f64>,
    /// Each shard's share of the newest tenth, had the others been balanced before.
    pub inserts: Option<Vec<f64>>,
}

impl Profile {
    pub fn of(key: &KeyPattern, sample: &Sample, shards: usize) -> Profile {
        let rows = &sample.rows;
        let mut keys: Vec<(Vec<u8>, usize)> = Vec::with_capacity(rows.len());
        for (place, row) in rows.iter().enumerate() {
            let mut order = Vec::new();
            if key.order_of(row.doc(), &mut order).is_ok() {
                keys.push((order, place));
            }
        }
        keys.sort_unstable();
        let values: Vec<Vec<usize>> = keys
            .chunk_by(|a, b| a.0 == b.0)
            .map(|run| run.iter().map(|(_, place)| *place).collect())
            .collect();
        let mut common: Vec<(usize, usize)> = values.iter().map(|places| (places[0], places.len())).collect();
        common.sort_by_key(|(_, count)| Reverse(*count));
        common.truncate(COMMON_VALUES);

        let count = |wanted: &dyn Fn(usize) -> bool| -> Vec<usize> {
            values.iter().map(|places| places.iter().filter(|place| wanted(**place)).count()).collect()
        };
        let newest = rows.len() - rows.len() / 10;
        let (all, old, new) =
            (count(&|_| true), count(&|place| place < newest), count(&|place| place >= newest));
        let has_trend = sample.ordered && keys.len() >= MIN_FOR_TREND;
        let lacking = rows
            .iter()
            .filter(|row| key.fields()[0].value_in(row.doc()).is_ok_and(|it| it.kind() == Kind::Null));
        Profile {
            keyed: keys.len(),
            arrays: rows.len() - keys.len(),
            missing: lacking.count() as f64 / rows.len().max(1) as f64,
            distinct_in_sample: values.len(),
            distinct: estimate_distinct(&all, sample.total),
            common,
            correlation: has_trend.then(|| correlation(&values)),
            data: spread(&all, &all, shards),
            inserts: has_trend.then(|| spread(&old, &new, shards)),
        }
    }

    pub fn is_monotonic(&self) -> bool {
        self.correlation.is_some_and(|correlation| correlation.abs() >= MONOTONIC)
    }

    /// The share of new documents that one shard would take, if that is most and far above its data.
    pub fn crowding(&self) -> Option<f64> {
        let busiest = self.inserts.as_ref().filter(|_| self.keyed >= 10 * MIN_FOR_TREND)?[0];
        (busiest > 0.5 && busiest > 1.5 * self.data[0]).then_some(busiest)
    }

    /// The share of the documents that have the most common value.
    pub fn top_share(&self) -> f64 {
        self.common.first().map_or(0.0, |(_, count)| *count as f64 / self.keyed as f64)
    }
}

/// Haas and Stokes's first-order jackknife: the more values were seen just once, the more were missed.
fn estimate_distinct(counts: &[usize], total: u64) -> u64 {
    let sampled = counts.iter().sum::<usize>().max(1) as f64;
    let once = counts.iter().filter(|count| **count == 1).count() as f64;
    let unseen = 1.0 - (sampled / total.max(1) as f64).min(1.0);
    (counts.len() as f64 / (1.0 - unseen * once / sampled)).round() as u64
}

/// Spearman's, with equal values sharing their rank. `values` lists each value's rows, in key order.
fn correlation(values: &[Vec<usize>]) -> f64 {
    let mut pairs: Vec<(f64, f64)> = Vec::new();
    for places in values {
        let rank = pairs.len() as f64 + places.len() as f64 / 2.0;
        pairs.extend(places.iter().map(|place| (rank, *place as f64)));
    }
    let mean = |of: &dyn Fn(&(f64, f64)) -> f64| pairs.iter().map(of).sum::<f64>() / pairs.len() as f64;
    let (x, y) = (mean(&|pair| pair.0), mean(&|pair| pair.1));
    let scale = (mean(&|pair| (pair.0 - x).powi(2)) * mean(&|pair| (pair.1 - y).powi(2))).sqrt();
    if scale > 0.0 { mean(&|pair| (pair.0 - x) * (pair.1 - y)) / scale } else { 0.0 }
}

/// Cuts the values into chunks and balances those by `placed`, then measures each shard by `counted`.
/// Both give a number of documents for each value, in key order.
fn spread(placed: &[usize], counted: &[usize], shards: usize) -> Vec<f64> {
    let size = (placed.iter().sum::<usize>() / (shards * CHUNKS_PER_SHARD)).max(1);
    let mut chunks: Vec<(usize, usize)> = Vec::new();
    for (&placed, &counted) in placed.iter().zip(counted) {
        match chunks.last_mut() {
            Some(chunk) if placed == 0 || chunk.0 + placed <= size => {
                *chunk = (chunk.0 + placed, chunk.1 + counted)
            }
            _ => chunks.push((placed, counted)),
        }
    }
    chunks.sort_by_key(|chunk| Reverse(chunk.0));
    let mut loads = vec![(0, 0); shards];
    for chunk in chunks {
        let emptiest = loads.iter_mut().min_by_key(|load| load.0).expect("there are shards");
        *emptiest = (emptiest.0 + chunk.0, emptiest.1 + chunk.1);
    }
    loads.sort_by_key(|load| Reverse(load.1));
    let total = counted.iter().sum::<usize>().max(1) as f64;
    loads.into_iter().map(|load| load.1 as f64 / total).collect()
}

#[cfg(test)]
mod tests {
    use shardgate_protocol::{Document, doc, hash};

    use super::*;

    fn profile(key: Document, total: u64, value: impl Fn(i64) -> i64) -> Profile {
        let rows = (0..4000).map(|n| doc! { "k" => value(n) }).collect();
        let sample = Sample { rows, ordered: true, total, ..Sample::default() };
        Profile::of(&KeyPattern::parse(key.doc()).unwrap(), &sample, 4)
    }

    #[test]
    fn a_falling_or_growing_key_sends_new_documents_to_one_shard_unless_hashed() {
        for sign in [1, -1] {
            let ranged = profile(doc! { "k" => 1 }, 4000, |n| sign * n);
            assert!(ranged.is_monotonic() && ranged.data[0] < 0.27);
            assert_eq!(ranged.inserts.unwrap(), [1.0, 0.0, 0.0, 0.0]);
        }
        let hashed = profile(doc! { "k" => "hashed" }, 4000, |n| n);
        assert!(!hashed.is_monotonic() && hashed.inserts.unwrap()[0] < 0.35);
    }

    #[test]
    fn one_value_is_never_divided() {
        assert_eq!(profile(doc! { "k" => 1 }, 4000, |n| n % 2).data, [0.5, 0.5, 0.0, 0.0]);
        let skewed = profile(doc! { "k" => "hashed" }, 4000, |n| if n % 5 < 3 { -1 } else { n });
        assert_eq!((skewed.top_share(), skewed.data[0]), (0.6, 0.6));
    }

    #[test]
    fn cardinality_is_estimated_for_the_whole_collection() {
        let distinct =
            |values| profile(doc! { "k" => 1 }, 1_000_000, |n| hash::hash_i64(n).rem_euclid(values)).distinct;
        assert_eq!((distinct(2), distinct(i64::MAX)), (2, 1_000_000));
        assert!((8_000..12_000).contains(&distinct(10_000)));
    }
}
