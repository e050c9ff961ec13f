//! Load that no move can spread, and what to do about it. Pure.

use shardgate_config_store::catalog::{Catalog, Collection};
use shardgate_protocol::{Key, Namespace};

use super::policy::OVERLOAD;
use super::traffic::{Rate, Sample, Traffic};

pub(super) const KINDS: [&str; 2] = ["hotKey", "monotonicKey"];
/// In each window.
const LEAST_SAMPLES: usize = 30;

#[derive(Debug)]
pub(super) struct Finding {
    pub namespace: Namespace,
    pub kind: &'static str,
    pub key: Option<Key>,
    /// Of all requests.
    pub share: f64,
    /// Neither text names a key's value.
    pub message: String,
    pub remedy: String,
}

pub(super) fn find(catalog: &Catalog, traffic: &Traffic) -> Vec<Finding> {
    let (least, mut findings) = (catalog.settings.least_busy_rate(), Vec::new());
    let too_much = least.max(OVERLOAD * traffic.fair_share(catalog));
    for (namespace, samples) in traffic.samples.iter().filter(|_| catalog.shards.len() > 1) {
        let Some(collection) = catalog.collections.get(namespace) else { continue };
        for same in samples.chunk_by(|a, b| a.key == b.key).filter(|same| same.len() >= 2 * LEAST_SAMPLES) {
            let rate = Rate::of(same);
            if rate.now > too_much && rate.before > too_much / 2.0 {
                findings.push(hot_key(collection, &same[0].key, rate.now / traffic.total()));
            }
        }
        let inserted: f64 = samples.iter().filter(|it| it.inserts && it.recent).map(|it| it.rate).sum();
        if inserted > least && is_monotonic(collection, samples) {
            findings.push(monotonic_key(collection, inserted / traffic.total()));
        }
    }
    findings
}

/// Whether nearly every recent insert has a greater key than nearly every earlier one. `samples` are sorted.
pub(super) fn is_monotonic(collection: &Collection, samples: &[Sample]) -> bool {
    let (recent, earlier): (Vec<_>, Vec<_>) =
        samples.iter().filter(|it| it.inserts).partition(|it| it.recent);
    recent.len().min(earlier.len()) >= LEAST_SAMPLES
        && !collection.key.fields()[0].hashed
        && recent[recent.len() / 10].key > earlier[earlier.len() * 9 / 10].key
}

fn hot_key(collection: &Collection, key: &Key, share: f64) -> Finding {
    let (namespace, pattern) = (&collection.namespace, &collection.key);
    let remedy = if pattern.fields().iter().any(|field| field.path == "_id") {
        "cache the document in the application, or divide it into several".into()
    } else {
        // A key has one hashed field at most.
        let hashed = pattern.fields().iter().any(|field| field.hashed);
        let suffix = if hashed {
            pattern.ascending().with("_id", 1)
        } else {
            pattern.ascending().with("_id", "hashed")
        };
        format!(
            "create the index {suffix}, then run refineCollectionShardKey with that key; queries need no change"
        )
    };
    let message = format!(
        "one value of the shard key takes {:.0}% of all requests, more than a shard's share, and can't be split",
        100.0 * share
    );
    Finding { namespace: namespace.clone(), kind: KINDS[0], key: Some(key.clone()), share, message, remedy }
}

fn monotonic_key(collection: &Collection, share: f64) -> Finding {
    let first = &collection.key.fields()[0].path;
    Finding {
        namespace: collection.namespace.clone(),
        kind: KINDS[1],
        key: None,
        share,
        message: "the shard key only grows, so every insert goes to one chunk, wherever that is moved".into(),
        remedy: format!(
            "shard it by {{ {first:?}: \"hashed\" }}, or by a key that starts with a field whose values are \
             spread: unshardCollection, then shardCollection"
        ),
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::StdRng;

    use super::super::policy::tests::{cluster, skewed, traffic};
    use super::*;

    fn found(key: impl Fn(&mut StdRng, f64) -> i32) -> Vec<Finding> {
        find(&cluster(), &traffic(&cluster(), &mut StdRng::seed_from_u64(1), key))
    }

    #[test]
    fn one_key_above_a_shards_share_is_named_with_the_hashed_suffix() {
        let [finding] = &found(skewed(7777..7778))[..] else { panic!("not one finding") };
        assert_eq!((finding.kind, finding.key.as_ref().unwrap().doc().get_i64("k")), ("hotKey", Some(7777)));
        assert!(finding.remedy.contains(r#""_id": "hashed""#), "{}", finding.remedy);
    }

    #[test]
    fn a_growing_key_is_found_and_a_busy_range_is_not() {
        assert_eq!(
            Vec::from_iter(found(|_, at| (at * 9000.0) as i32).iter().map(|it| it.kind)),
            ["monotonicKey"]
        );
        assert!(found(skewed(1000..1500)).is_empty());
    }
}
