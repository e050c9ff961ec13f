//! The proxies' samples, laid over the chunks.

use std::collections::BTreeMap;
use std::time::Duration;

use shardgate_config_store::catalog::{Catalog, Chunk, ShardName};
use shardgate_protocol::{Document, Key, Namespace};

/// Load is measured over the latest window, and compared with the one before.
pub(super) const WINDOW: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub(super) struct Sample {
    pub key: Key,
    /// The requests a second that it stands for.
    pub rate: f64,
    /// It is from the latest window.
    pub recent: bool,
    pub inserts: bool,
}

/// Requests a second.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rate {
    pub now: f64,
    pub before: f64,
    /// Of `now`, from sampling.
    pub variance: f64,
}

#[derive(Default)]
pub(super) struct Traffic {
    /// Of sharded collections, in key order.
    pub samples: BTreeMap<Namespace, Vec<Sample>>,
    /// Every shard, with the requests to its unsharded collections too.
    pub shards: BTreeMap<ShardName, Rate>,
    /// Hottest first.
    pub chunks: Vec<(Namespace, Chunk, f64)>,
}

impl Rate {
    pub fn of(samples: &[Sample]) -> Rate {
        samples.iter().fold(Rate::default(), |sum, sample| sum.plus(sample.rate, sample.recent))
    }

    fn plus(self, rate: f64, recent: bool) -> Rate {
        match recent {
            true => Rate { now: self.now + rate, variance: self.variance + rate * rate, ..self },
            false => Rate { before: self.before + rate, ..self },
        }
    }
}

impl Traffic {
    pub fn read(catalog: &Catalog, answers: &[Document]) -> Traffic {
        let samples =
            answers.iter().flat_map(|answer| answer.get_array("samples").unwrap_or_default().docs());
        let read = samples.filter_map(|sample| {
            let parsed = Sample {
                key: Key::from(sample.get_doc("key").unwrap_or_default().to_document()),
                rate: sample.get_f64("weight")? / WINDOW.as_secs_f64(),
                recent: sample.get_i64("age")? < WINDOW.as_millis() as i64,
                inserts: sample.flag("inserts"),
            };
            Some((Namespace::parse(sample.get_str("ns")?).ok()?, parsed))
        });
        Traffic::new(catalog, read)
    }

    pub fn new(catalog: &Catalog, samples: impl Iterator<Item = (Namespace, Sample)>) -> Traffic {
        let shards = catalog.shards.keys().map(|name| (name.clone(), Rate::default())).collect();
        let mut traffic = Traffic { shards, ..Traffic::default() };
        for (namespace, sample) in samples {
            let placed = catalog.collections.get(&namespace);
            // The key may have changed since the sample was taken.
            let fits = placed.is_some_and(|it| !it.unsplittable && it.key.bound(sample.key.doc()).is_ok());
            let owner = match placed {
                Some(collection) if fits => Some(&collection.chunks.find(sample.key.order()).owner),
                Some(collection) => collection.sole_owner(),
                None => catalog.databases.get(namespace.db()).map(|database| &database.primary),
            };
            if let Some(rate) = owner.and_then(|owner| traffic.shards.get_mut(owner)) {
                *rate = rate.plus(sample.rate, sample.recent);
            }
            if fits {
                traffic.samples.entry(namespace).or_default().push(sample);
            }
        }
        for (namespace, samples) in &mut traffic.samples {
            samples.sort_by(|a, b| a.key.cmp(&b.key));
            for (chunk, samples) in by_chunk(catalog, namespace, samples) {
                traffic.chunks.push((namespace.clone(), chunk.clone(), Rate::of(samples).now));
            }
        }
        traffic.chunks.retain(|(_, _, rate)| *rate > 0.0);
        traffic.chunks.sort_by(|a, b| b.2.total_cmp(&a.2));
        traffic
    }

    pub fn total(&self) -> f64 {
        self.shards.values().map(|rate| rate.now).sum()
    }

    /// What each shard would serve if all served alike.
    pub fn fair_share(&self, catalog: &Catalog) -> f64 {
        self.total() / catalog.shards.values().filter(|shard| !shard.draining).count().max(1) as f64
    }
}

/// The chunks that have any of a collection's sorted samples, with those.
pub(super) fn by_chunk<'a>(
    catalog: &'a Catalog,
    namespace: &Namespace,
    mut samples: &'a [Sample],
) -> Vec<(&'a Chunk, &'a [Sample])> {
    let mut found = Vec::new();
    while let (Some(first), Some(collection)) = (samples.first(), catalog.collections.get(namespace)) {
        let chunk = collection.chunks.find(first.key.order());
        let inside = samples.partition_point(|sample| chunk.range.contains(sample.key.order())).max(1);
        found.push((chunk, &samples[..inside]));
        samples = &samples[inside..];
    }
    found
}
