//! Which busy range moves where. Pure.
//!
//! A move takes well under the gap between its two shards, so each one lowers the sum of the squares
//! of the shards' loads, and no run of them returns to where it began. A gap counts only if it is
//! far larger than sampling could make it, and a range only if it was about as busy a window ago.

use shardgate_config_store::catalog::{Catalog, Chunk, Collection, ShardName};
use shardgate_protocol::{KeyRange, Namespace};

use super::findings::is_monotonic;
use super::traffic::{Rate, Sample, Traffic, by_chunk};

/// A shard is overloaded from this many times its fair share.
pub(super) const OVERLOAD: f64 = 1.25;
/// The least gap that is worth a move, in fair shares, on top of the noise.
const LEAST_GAP: f64 = 0.25;
/// In standard deviations.
const NOISE: f64 = 4.0;
/// The most of the gap that one move takes. Half would close it.
const MOST_OF_GAP: f64 = 0.65;
const LEAST_SAMPLES: usize = 20;
/// A range is steady if its two windows differ by less than this factor.
const STEADY: f64 = 1.6;
/// Bounds the bytes of one move.
const MOST_CHUNKS: usize = 16;

#[derive(Debug)]
pub(super) struct Shift {
    pub namespace: Namespace,
    pub range: KeyRange,
    pub to: ShardName,
    /// Names no key.
    pub why: String,
}

pub(super) fn plan(
    catalog: &Catalog,
    traffic: &Traffic,
    movable: impl Fn(&Collection, &KeyRange) -> bool,
    is_up: impl Fn(&ShardName) -> bool,
) -> Option<Shift> {
    let fair = traffic.fair_share(catalog);
    let least = (OVERLOAD * fair).max(catalog.settings.least_busy_rate());
    let mut donors =
        Vec::from_iter(traffic.shards.iter().filter(|(name, rate)| rate.now > least && is_up(name)));
    donors.sort_by(|a, b| b.1.now.total_cmp(&a.1.now));
    donors.into_iter().find_map(|(donor, load)| {
        let mut best: Option<(f64, &Namespace, KeyRange, &ShardName)> = None;
        for (namespace, samples) in &traffic.samples {
            let collection = catalog.collections.get(namespace)?;
            // Wherever the last chunk goes, the inserts follow it.
            let chases = is_monotonic(collection, samples);
            let samples = Vec::from_iter(samples.iter().filter(|it| !(chases && it.inserts)).cloned());
            for (range, zone, samples) in stretches(catalog, collection, donor, &samples) {
                let allowed = catalog.shards_for(zone);
                let takers = traffic.shards.iter().filter(|(name, _)| allowed.contains(name) && is_up(name));
                let Some((taker, its)) = takers.min_by(|a, b| a.1.now.total_cmp(&b.1.now)) else { continue };
                let gap = (load.now - its.now).min(STEADY * (load.before - its.before));
                if gap <= LEAST_GAP * fair + NOISE * (load.variance + its.variance).sqrt() {
                    continue;
                }
                for (range, rate) in pieces(range, samples, MOST_OF_GAP * gap) {
                    if best.as_ref().is_none_or(|best| rate > best.0) && movable(collection, &range) {
                        best = Some((rate, namespace, range, taker));
                    }
                }
            }
        }
        let (rate, namespace, range, to) = best?;
        let percent = |rate: f64| (100.0 * rate / traffic.total()).round();
        let why = format!(
            "load: shard {donor} serves {}% of requests and shard {to} {}%; this range takes {}%",
            percent(load.now),
            percent(traffic.shards[to].now),
            percent(rate),
        );
        Some(Shift { namespace: namespace.clone(), range, to: to.clone(), why })
    })
}

/// The donor's runs of neighbouring chunks that have samples, each within one zone.
fn stretches<'a>(
    catalog: &'a Catalog,
    collection: &'a Collection,
    donor: &ShardName,
    samples: &'a [Sample],
) -> Vec<(KeyRange, Option<&'a str>, &'a [Sample])> {
    let mut found = Vec::new();
    for (segment, zone) in catalog.segments(collection) {
        let chunks = by_chunk(catalog, &collection.namespace, within(samples, &segment));
        let chunks: Vec<&Chunk> = chunks.into_iter().map(|it| it.0).filter(|it| it.owner == *donor).collect();
        for run in chunks.chunk_by(|a, b| a.range.max == b.range.min).flat_map(|run| run.chunks(MOST_CHUNKS))
        {
            let range = KeyRange { min: run[0].range.min.clone(), max: run[run.len() - 1].range.max.clone() };
            found.extend(
                range.intersection(&segment).map(|range| (range.clone(), zone, within(samples, &range))),
            );
        }
    }
    found
}

/// Halves `range` at its traffic's median until no piece is busier than `most`. One key that is busier
/// stays, and so gets its shard to itself as the pieces around it leave.
fn pieces(range: KeyRange, samples: &[Sample], most: f64) -> Vec<(KeyRange, f64)> {
    let rate = Rate::of(samples);
    if samples.len() < LEAST_SAMPLES {
        return Vec::new();
    }
    if rate.now <= most {
        let is_steady = rate.now < STEADY * rate.before && rate.before < STEADY * rate.now;
        return Vec::from_iter(is_steady.then_some((range, rate.now)));
    }
    let Some(at) = median(samples) else { return Vec::new() };
    let bound = samples[at].key.clone();
    let lower = pieces(KeyRange { min: range.min, max: bound.clone() }, &samples[..at], most);
    [lower, pieces(KeyRange { min: bound, max: range.max }, &samples[at..], most)].concat()
}

/// The place between two different keys that divides the traffic most evenly.
fn median(samples: &[Sample]) -> Option<usize> {
    let (half, mut below) = (samples.iter().map(|sample| sample.rate).sum::<f64>() / 2.0, 0.0);
    let places = samples.windows(2).enumerate().filter_map(|(at, pair)| {
        below += pair[0].rate;
        (pair[0].key != pair[1].key && !pair[1].key.is_max()).then_some((at + 1, (below - half).abs()))
    });
    places.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(at, _)| at)
}

fn within<'a>(samples: &'a [Sample], range: &KeyRange) -> &'a [Sample] {
    let samples = &samples[samples.partition_point(|sample| sample.key < range.min)..];
    &samples[..samples.partition_point(|sample| range.contains(sample.key.order()))]
}

#[cfg(test)]
pub(super) mod tests {
    use std::sync::Arc;

    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};
    use shardgate_config_store::catalog::{MoveChange, Shard, Zone};
    use shardgate_protocol::{Id, Key, KeyPattern, doc};

    use super::*;

    fn namespace() -> Namespace {
        Namespace::new("db", "c")
    }

    fn range(min: i32, max: i32) -> KeyRange {
        KeyRange { min: Key::from(doc! { "k" => min }), max: Key::from(doc! { "k" => max }) }
    }

    fn assign(catalog: &Catalog, range: KeyRange, owner: ShardName) -> Catalog {
        catalog.apply(&MoveChange::Assign { namespace: namespace(), range, owner }.into()).unwrap()
    }

    /// Four shards, each with a quarter of the keys from 0 to 10,000.
    pub fn cluster() -> Catalog {
        let mut catalog = Catalog::default();
        let key = KeyPattern::parse(doc! { "k" => 1 }.doc()).unwrap();
        catalog
            .collections
            .insert(namespace(), Collection::new(namespace(), Id::random(), key, "0".into()).into());
        for number in 0..4 {
            let name = ShardName::from(&*number.to_string());
            catalog
                .shards
                .insert(name.clone(), Shard::new(name.clone(), String::new(), String::new()).into());
            catalog = assign(&catalog, range(number * 2500, (number + 1) * 2500), name);
        }
        catalog
    }

    /// 2,000 requests a second, sampled. `key` is given the sample's time, from 0 to 1.
    pub fn traffic(catalog: &Catalog, rng: &mut StdRng, key: impl Fn(&mut StdRng, f64) -> i32) -> Traffic {
        let sample = |at: i32| {
            let key = Key::from(doc! { "k" => key(rng, f64::from(at) / 4000.0) });
            (namespace(), Sample { key, rate: 1.0, recent: at >= 2000, inserts: true })
        };
        Traffic::new(catalog, (0..4000).map(sample))
    }

    pub fn skewed(hot: std::ops::Range<i32>) -> impl Fn(&mut StdRng, f64) -> i32 {
        move |rng, _| {
            if rng.random_bool(0.9) { rng.random_range(hot.clone()) } else { rng.random_range(0..10_000) }
        }
    }

    /// Carries out 40 rounds, each with new samples. Returns the moves and the shards' last shares.
    fn settle(
        mut catalog: Catalog,
        seed: u64,
        key: impl Fn(&mut StdRng, f64) -> i32,
    ) -> (Vec<usize>, Vec<f64>) {
        let (rng, mut moved_in, mut shares) = (&mut StdRng::seed_from_u64(seed), Vec::new(), Vec::new());
        for round in 0..40 {
            let traffic = traffic(&catalog, rng, &key);
            shares = traffic.shards.values().map(|rate| rate.now / traffic.total()).collect();
            if let Some(shift) = plan(&catalog, &traffic, |_, _| true, |_| true) {
                catalog = assign(&catalog, shift.range, shift.to);
                moved_in.push(round);
            }
        }
        (moved_in, shares)
    }

    #[test]
    fn a_hot_range_is_spread_in_a_few_moves_which_then_stop() {
        for seed in 0..3 {
            let (moved_in, shares) = settle(cluster(), seed, skewed(1000..1500));
            assert!(
                moved_in.len() <= 5 && moved_in.iter().all(|round| *round < 10),
                "seed {seed}: {moved_in:?}"
            );
            assert!(shares.iter().all(|share| *share < 0.38), "seed {seed}: {shares:?}");
        }
    }

    #[test]
    fn the_first_cut_is_at_the_median_and_says_why() {
        let traffic = traffic(&cluster(), &mut StdRng::seed_from_u64(1), skewed(1000..1500));
        let Shift { range, why, .. } = plan(&cluster(), &traffic, |_, _| true, |_| true).unwrap();
        let is_median = |key: &Key| key.doc().get_i64("k").is_some_and(|key| (1225..1275).contains(&key));
        assert!(is_median(&range.min) || is_median(&range.max), "{range:?}");
        assert!(why.starts_with("load: shard 0 serves 9"), "{why}");
    }

    #[test]
    fn noise_bursts_and_a_monotonic_key_move_nothing() {
        assert_eq!(settle(cluster(), 1, |rng, _| rng.random_range(0..10_000)).0, [0; 0]);
        let burst = |rng: &mut StdRng, at| rng.random_range(if at < 0.5 { 0..10_000 } else { 0..100 });
        assert_eq!(settle(cluster(), 1, burst).0, [0; 0]);
        assert_eq!(settle(cluster(), 1, |_, at| 8000 + (at * 1000.0) as i32).0, [0; 0]);
    }

    #[test]
    fn one_busy_tenant_gets_a_shard_to_itself() {
        let key = |rng: &mut StdRng, _| if rng.random_bool(0.6) { 77 } else { rng.random_range(0..2500) };
        let (moved_in, shares) = settle(cluster(), 1, key);
        assert!(moved_in.iter().all(|round| *round < 20), "{moved_in:?}");
        assert!(shares.iter().all(|share| *share < 0.64), "{shares:?}");
    }

    #[test]
    fn a_range_stays_within_its_zone() {
        let mut catalog = cluster();
        catalog.zones.insert(namespace(), vec![Zone { name: "z".into(), range: range(0, 2500) }].into());
        for name in ["0", "2"] {
            Arc::make_mut(catalog.shards.get_mut(&ShardName::from(name)).unwrap()).zones.push("z".into());
        }
        let (_, shares) = settle(catalog, 1, |rng, _| rng.random_range(0..2500));
        assert!(shares[1] == 0.0 && shares[3] == 0.0 && shares[2] > 0.4, "{shares:?}");
    }
}
