//! What a key's measurements mean: its rank, what is wrong with it and what stands in its way.

use shardgate_protocol::{Builder, Doc, Document, KeyPattern, Kind, Put, Value, doc};

use super::Facts;
use super::profile::Profile;
use super::sample::Sample;
use super::shape::Reach;
use super::traffic::Seen;

/// With fewer values than this, chunks outgrow their size and can't be split.
const FEW_VALUES: u64 = 100;
/// A value is too common with this share of the documents, if that is also thrice the average.
const TOO_COMMON: f64 = 0.05;
/// Fewer statements than this say nothing about the traffic.
const ENOUGH_QUERIES: f64 = 10.0;
const SHOWN_BYTES: usize = 256;

pub(super) struct Verdict {
    pub key: KeyPattern,
    pub profile: Profile,
    pub reads: Reach,
    pub writes: Reach,
    /// From 0 to 1.
    pub score: f64,
    warnings: Vec<Remark>,
    obstacles: Vec<Remark>,
    has_index: bool,
}

pub(super) struct Remark {
    kind: &'static str,
    pub text: String,
}

impl Put for Remark {
    fn write(&self, out: &mut Vec<u8>) -> Option<Kind> {
        doc! { "type" => self.kind, "description" => self.text }.write(out)
    }
}

/// What makes `shardCollection` ask for `force`.
pub(super) fn of_traffic(seen: &Seen) -> Vec<Remark> {
    let streams =
        "a change stream has been opened on it, and change streams don't work on a sharded collection";
    let transactions = "it has been used in transactions, and a transaction can write to only one shard";
    let all =
        [("changeStreams", seen.change_streams, streams), ("transactions", seen.transactions, transactions)];
    all.into_iter()
        .filter(|(_, count, _)| *count > 0)
        .map(|(kind, _, text)| Remark { kind, text: text.into() })
        .collect()
}

impl Verdict {
    pub fn of(key: KeyPattern, facts: &Facts) -> Verdict {
        let Facts { sample, seen, shards } = facts;
        let reach = |writes| Reach::of(&key, seen.shapes.iter().filter(|(shape, _)| shape.writes == writes));
        let mut verdict = Verdict {
            profile: Profile::of(&key, sample, *shards),
            reads: reach(false),
            writes: reach(true),
            has_index: sample.indexes.iter().any(|index| key.is_served_by(index.doc())),
            key,
            score: 0.0,
            warnings: Vec::new(),
            obstacles: Vec::new(),
        };
        verdict.warnings = verdict.find_warnings(sample);
        verdict.obstacles = verdict.find_obstacles(sample);
        verdict.score = verdict.rate();
        verdict.obstacles.extend(of_traffic(seen));
        verdict
    }

    pub fn reach(&self) -> Reach {
        let (reads, writes) = (self.reads, self.writes);
        Reach { one: reads.one + writes.one, some: reads.some + writes.some, all: reads.all + writes.all }
    }

    /// Whether its values are too few or too uneven to divide.
    pub fn is_lumpy(&self) -> bool {
        self.warnings.iter().any(|warning| matches!(warning.kind, "fewValues" | "skewed"))
    }

    fn find_warnings(&self, sample: &Sample) -> Vec<Remark> {
        let (profile, mut found) = (&self.profile, Vec::new());
        let mut warn = |kind, text| found.push(Remark { kind, text });
        let (distinct, top) = (profile.distinct, profile.top_share());
        if profile.is_monotonic() {
            warn("monotonic", "it is monotonic: new documents would all go to one shard".into());
        } else if let Some(share) = profile.crowding() {
            warn(
                "monotonic",
                format!("it is partly monotonic: {} of new documents would go to one shard", percent(share)),
            );
        }
        if distinct < FEW_VALUES && profile.keyed as u64 >= 4 * distinct.max(1) {
            let values = if distinct == 1 { "value" } else { "values" };
            warn(
                "fewValues",
                format!("it has only {distinct} distinct {values}, and a value can't be split across shards"),
            );
        }
        if top >= TOO_COMMON && top * distinct as f64 >= 3.0 || top >= 0.75 && distinct > 1 {
            let value =
                self.common_values(sample).next().map(|(value, _)| value.to_string()).unwrap_or_default();
            warn(
                "skewed",
                format!(
                    "it is skewed: {} of the documents have {value} and must share a shard",
                    percent(top)
                ),
            );
        }
        if profile.missing >= TOO_COMMON {
            warn(
                "missing",
                format!("it is missing or null in {} of the documents", percent(profile.missing)),
            );
        }
        if let Some(reach) = self.traffic().filter(|reach| reach.all > 0.5) {
            warn("broadcast", format!("{} of the queries seen would go to every shard", percent(reach.all)));
        }
        found
    }

    fn find_obstacles(&self, sample: &Sample) -> Vec<Remark> {
        let mut found = Vec::new();
        let mut block = |kind, text| found.push(Remark { kind, text });
        if sample.options.flag("capped") {
            block("capped", "a capped collection can't be sharded".into());
        }
        if self.profile.arrays > 0 {
            let (arrays, sampled) = (self.profile.arrays, sample.rows.len());
            block(
                "arrays",
                format!("{arrays} of {sampled} sampled documents have an array there, which a key can't be"),
            );
        }
        for index in sample.indexes.iter().filter(|index| !self.key.can_enforce(index.doc())) {
            let name = index.get_str("name").unwrap_or_default();
            let cost = "so it would become a global index, and each write that sets it would take longer";
            block("uniqueIndex", format!("no shard alone can enforce the unique index {name}, {cost}"));
        }
        if !self.has_index {
            block("missingIndex", "no index starts with the key; create one first".into());
        }
        found
    }

    /// Whether the index starts with the key's fields.
    fn leads(&self, index: Doc<'_>) -> bool {
        let mut names = index.get_doc("key").unwrap_or_default().iter();
        self.key.fields().iter().all(|field| names.next().is_some_and(|name| name.key() == field.path))
    }

    fn traffic(&self) -> Option<Reach> {
        Some(self.reach()).filter(|reach| reach.total() >= ENOUGH_QUERIES)?.shares()
    }

    fn rate(&self) -> f64 {
        // Within a fifth of even is the sample's noise.
        let evenness = |shares: &[f64]| (1.2 / (shares[0] * shares.len() as f64).max(1.0)).min(1.0);
        let profile = &self.profile;
        let divisible = (profile.distinct.max(1) as f64).log(1000.0).clamp(0.05, 1.0);
        let targeted = self.traffic().map_or(1.0, |reach| 0.2 + 0.8 * (reach.one + 0.75 * reach.some));
        let hindrance = self.obstacles.iter().map(|obstacle| match obstacle.kind {
            "missingIndex" => 0.9,
            "uniqueIndex" => 0.7,
            _ => 0.01,
        });
        evenness(&profile.data)
            * profile.inserts.as_deref().map_or(1.0, evenness).sqrt()
            * divisible
            * (1.0 - profile.top_share())
            * targeted
            * hindrance.product::<f64>()
            * 0.98f64.powi(self.key.fields().len() as i32 - 1)
    }

    /// Range or hashed, and why.
    fn strategy(&self, facts: &Facts) -> (&'static str, &'static str) {
        let mut plain = Builder::new();
        self.key.fields().iter().for_each(|field| _ = plain.put(&field.path, 1));
        let plain =
            KeyPattern::parse(plain.finish().doc()).ok().filter(|plain| plain.fields() != self.key.fields());
        let plain = plain.map(|plain| Profile::of(&plain, &facts.sample, facts.shards));
        match plain.as_ref().unwrap_or(&self.profile) {
            it if it.is_monotonic() || it.crowding().is_some() => (
                "hashed",
                "its values follow the order of insertion, so by range inserts would crowd on one shard",
            ),
            it if it.correlation.is_none() => (
                "hashed",
                "the order in which its values arrive is unknown, and hashing spreads inserts whatever it is",
            ),
            _ => (
                "range",
                "its values arrive in no order, so inserts spread by themselves and range queries stay narrow",
            ),
        }
    }

    fn common_values<'a>(&'a self, sample: &'a Sample) -> impl Iterator<Item = (Document, usize)> {
        self.profile.common.iter().map(|&(row, count)| {
            let mut value = Builder::new();
            for field in self.key.fields() {
                match field.value_in(sample.rows[row].doc()).unwrap_or(Value::NULL) {
                    long if long.bytes().len() > SHOWN_BYTES => value
                        .put(&field.path, doc! { "type" => "truncated", "sizeBytes" => long.bytes().len() }),
                    short => value.put(&field.path, short),
                };
            }
            (value.finish(), count)
        })
    }

    /// `keyCharacteristics`, as `mongos` has it.
    pub fn characteristics(&self, sample: &Sample) -> Document {
        let profile = &self.profile;
        let is_unique = sample.indexes.iter().any(|index| {
            let fields = index.get_doc("key").unwrap_or_default().iter().count();
            (index.flag("unique") || index.get_str("name") == Some("_id_"))
                && self.leads(index.doc())
                && fields == self.key.fields().len()
        });
        let common = self
            .common_values(sample)
            .map(|(value, count)| doc! { "value" => value, "frequency" => count as u64 });
        let monotonicity = match profile.correlation {
            None => "unknown",
            Some(_) if profile.is_monotonic() => "monotonic",
            Some(_) => "not monotonic",
        };
        doc! {
            "numDocsTotal" => sample.total,
            "avgDocSizeBytes" => sample.bytes / sample.total.max(1),
            "numDocsSampled" => sample.rows.len() as u64,
            "isUnique" => is_unique,
            "numDistinctValues" => profile.distinct_in_sample as u64,
            "mostCommonValues" => Vec::from_iter(common),
            "monotonicity" => doc! { "recordIdCorrelationCoefficient" => profile.correlation, "type" => monotonicity },
        }
    }

    pub fn to_document(&self, facts: &Facts) -> Document {
        let (profile, (strategy, reason)) = (&self.profile, self.strategy(facts));
        let simple = doc! { "collation" => facts.sample.options.has("collation").then(|| doc! { "locale" => "simple" }) };
        let index = doc! { "key" => self.key.ascending(), "options" => simple };
        doc! {
            "key" => self.key.declared(),
            "score" => self.score,
            "distinctValues" => profile.distinct,
            "mostCommonShare" => profile.top_share(),
            "monotonic" => profile.correlation.map(|_| profile.is_monotonic()),
            "queries" => self.reach().shares().map(|it| doc! { "one" => it.one, "some" => it.some, "all" => it.all }),
            "strategy" => strategy,
            "reason" => reason,
            "dataSpread" => profile.data,
            "insertSpread" => profile.inserts,
            "warnings" => self.warnings,
            "obstacles" => self.obstacles,
            "createIndex" => (!self.has_index).then_some(index),
        }
    }
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}
