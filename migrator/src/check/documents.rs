//! Every document is on its owner.
//!
//! Each shard is asked, through the key's index, for documents in the ranges that it doesn't own. So the
//! cost follows the number of chunks and of strays, not the size of the collection.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardgate_config_store::catalog::{Catalog, Collection, Scope, ShardName};
use shardgate_protocol::{Array, Code, Doc, Document, Error, Id, Key, KeyRange, Namespace, Result, doc};

use super::{Finding, repair};
use crate::context::Context;
use crate::listing::shows_multikey;
use crate::mover::{Requests, Scan, Side};

/// A step starts no further range after this long.
const STEP: Duration = Duration::from_secs(1);
/// How many `_id`s a finding gives, and how large each may be.
const EXAMPLES: usize = 5;
const EXAMPLE_BYTES: usize = 1024;

/// The documents found on one shard that it doesn't own.
#[derive(Default)]
pub(super) struct Strays {
    found: u64,
    examples: Array,
    /// How many are now on their owner.
    pub delivered: u64,
    /// How many went to each collection of conflicts.
    pub set_aside: BTreeMap<Namespace, u64>,
    /// Gone from the shard.
    pub removed: u64,
}

/// Checks some of a collection. The reply has `resume` until all of it is done.
pub(super) async fn step(
    cx: &Context,
    namespace: &Namespace,
    resume: Option<Doc<'_>>,
    repair: bool,
) -> Result<Document> {
    let (began, catalog) = (Instant::now(), cx.catalog());
    let Some(collection) = placement(&catalog, namespace) else {
        return Ok(doc! { "findings" => Array::new(), "ok" => 1.0 });
    };
    let first_shard = resume.and_then(|at| at.get_str("shard")).unwrap_or_default();
    let mut from = resume.and_then(|at| at.get_doc("from")).map(|key| Key::from(key.to_document()));
    let (mut findings, mut next, mut done) = (Vec::new(), None, 0.0);
    for (number, shard) in catalog.shards.keys().enumerate().filter(|(_, it)| it.as_str() >= first_shard) {
        let from = from.take().filter(|_| shard.as_str() == first_shard);
        let mut visit = Visit { cx, collection: &collection, shard, repair, strays: Strays::default() };
        let outcome = visit.run(from, began + STEP, &mut findings).await;
        findings.extend(visit.strays.finding(shard, repair));
        match outcome {
            Ok(None) => {}
            Ok(Some((key, share))) => {
                next = Some(doc! { "shard" => shard, "from" => key });
                done = (number as f64 + share) / catalog.shards.len() as f64;
                break;
            }
            Err(error) => findings.push(Finding::unchecked("the documents", shard, &error)),
        }
    }
    let findings: Vec<Finding> = findings.into_iter().map(|finding| finding.about(namespace)).collect();
    Ok(doc! { "findings" => findings, "done" => next.as_ref().map(|_| done), "resume" => next, "ok" => 1.0 })
}

/// The collection as the catalog places it. An unsharded one is a single chunk on the primary.
pub(super) fn placement(catalog: &Catalog, namespace: &Namespace) -> Option<Arc<Collection>> {
    catalog.collections.get(namespace).cloned().or_else(|| {
        let primary = catalog.primary(namespace.db()).ok()?.clone();
        Some(Arc::new(Collection::unsharded(namespace.clone(), Id::default(), primary, None)))
    })
}

/// Opened with this, a [`Side`] needs no index and scans everything that it has.
pub(super) fn unindexed(collection: &Collection) -> Collection {
    Collection { unsplittable: true, ..collection.clone() }
}

struct Visit<'a> {
    cx: &'a Context,
    collection: &'a Collection,
    shard: &'a ShardName,
    repair: bool,
    strays: Strays,
}

impl Visit<'_> {
    /// If time runs out, returns where to go on and the share of the shard's ranges that is done.
    async fn run(
        &mut self,
        from: Option<Key>,
        deadline: Instant,
        findings: &mut Vec<Finding>,
    ) -> Result<Option<(Key, f64)>> {
        let ranges = foreign(self.collection, self.shard, &self.collection.key.whole_range());
        if self.collection.unsplittable && ranges.is_empty() {
            return Ok(None);
        }
        let Some(side) = open(self.cx, self.shard, self.collection).await? else { return Ok(None) };
        if from.is_none() {
            findings.extend(array_keys(&side).await?);
        }
        let start = ranges.partition_point(|range| from.as_ref().is_some_and(|from| range.max <= *from));
        for (number, range) in ranges.iter().enumerate().skip(start) {
            if number > start && Instant::now() > deadline {
                return Ok(Some((range.min.clone(), number as f64 / ranges.len() as f64)));
            }
            if !side.is_empty_in(range).await? && !self.holds_only_copies(range).await? {
                self.examine(range).await?;
            }
        }
        Ok(None)
    }

    /// Whether all that the shard has in `suspect` lies where a move is at work. That move deals with
    /// strays there itself, and waiting for it could take long.
    async fn holds_only_copies(&self, suspect: &KeyRange) -> Result<bool> {
        let catalog = self.cx.catalog();
        let Some(collection) = catalog.collections.get(&self.collection.namespace) else { return Ok(false) };
        let moving = collection.hidden.iter().filter(|it| it.shard == *self.shard && !it.stranded);
        let moving = Vec::from_iter(moving.map(|hidden| &hidden.range));
        if moving.is_empty() || collection.key != self.collection.key {
            return Ok(false);
        }
        let Some(side) = Side::open(self.cx, self.shard, collection, &Requests::new()).await? else {
            return Ok(true);
        };
        for range in moving.into_iter().fold(foreign(collection, self.shard, suspect), without) {
            if !side.is_empty_in(&range).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Looks again once no move can be the reason.
    async fn examine(&mut self, suspect: &KeyRange) -> Result<()> {
        let (cx, namespace) = (self.cx, &self.collection.namespace);
        cx.until_verified().await;
        let _lock = cx.lock(Scope::Collection(namespace.clone())).await;
        let Some(collection) = placement(&cx.catalog(), namespace) else { return Ok(()) };
        if collection.key != self.collection.key || collection.hidden.iter().any(|hidden| !hidden.stranded) {
            return Err(Error::new(
                Code::CONFLICTING_OPERATION_IN_PROGRESS,
                "it is changing; check it again",
            ));
        }
        let Some(side) = open(cx, self.shard, &collection).await? else { return Ok(()) };
        let whole = collection.key.whole_range();
        for range in foreign(&collection, self.shard, if side.index.is_some() { suspect } else { &whole }) {
            let (mut scan, before) = (side.scan(&range), self.strays.found);
            while let Some(batch) = scan.next().await? {
                batch.iter().filter(|it| is_stray(&side, &range, it)).for_each(|it| self.strays.note(it));
            }
            if self.repair && self.strays.found > before {
                repair::range(cx, &collection, &side, &range, &mut self.strays).await?;
            }
        }
        Ok(())
    }
}

/// A shard that owns nothing may have had the collection made for it by a stray insert, without indexes.
async fn open(cx: &Context, shard: &ShardName, collection: &Collection) -> Result<Option<Side>> {
    let owns = collection.chunks.owners().any(|(owner, _)| owner == shard);
    Side::open(cx, shard, &if owns { collection.clone() } else { unindexed(collection) }, &Requests::new())
        .await
}

/// A document with an array for a key has no owner. Where some chunks are owned, [`array_keys`] reports it.
pub(super) fn is_stray(side: &Side, range: &KeyRange, document: &Document) -> bool {
    side.holds_in(range, document.doc()).unwrap_or(side.index.is_none())
}

/// The parts of `within` that `shard` doesn't own, in order, with neighbours joined.
fn foreign(collection: &Collection, shard: &ShardName, within: &KeyRange) -> Vec<KeyRange> {
    let mut ranges: Vec<KeyRange> = Vec::new();
    let chunks = collection.chunks.overlapping(within).filter(|chunk| chunk.owner != *shard);
    for range in chunks.filter_map(|chunk| chunk.range.intersection(within)) {
        match ranges.last_mut().filter(|last| last.max == range.min) {
            Some(last) => last.max = range.max,
            None => ranges.push(range),
        }
    }
    ranges
}

fn without(ranges: Vec<KeyRange>, hole: &KeyRange) -> Vec<KeyRange> {
    let sides = |KeyRange { min, max }: KeyRange| {
        let below = KeyRange { min: min.clone(), max: max.clone().min(hole.min.clone()) };
        [below, KeyRange { min: min.max(hole.max.clone()), max }]
    };
    ranges.into_iter().flat_map(sides).filter(|range| range.min < range.max).collect()
}

/// Scans the collection only if its index has ever seen an array.
async fn array_keys(side: &Side) -> Result<Option<Finding>> {
    let Some(index) = &side.index else { return Ok(None) };
    let namespace = &side.namespace;
    let find = doc! { "find" => namespace.collection(), "hint" => index.name };
    let plan =
        side.read(doc! { "explain" => find, "verbosity" => "queryPlanner", "$db" => namespace.db() }).await?;
    if !shows_multikey(plan.doc()) {
        return Ok(None);
    }
    let paths = side.key.fields().iter().flat_map(|field| {
        field.path.match_indices('.').map(|(end, _)| &field.path[..end]).chain([&*field.path])
    });
    let any: Array = paths.map(|path| doc! { path => doc! { "$type" => "array" } }).collect();
    let find = side.command("find").put("filter", doc! { "$or" => any }).put("limit", EXAMPLES).finish();
    let mut found = Strays::default();
    Scan::new(side, [find]).all().await?.iter().for_each(|document| found.note(document));
    let description = format!(
        "shard {} has documents with an array in the shard key, which no range can hold; correct them on that server",
        side.name
    );
    let finding =
        Finding { more: doc! { "ids" => found.examples }, ..Finding::new("ArrayShardKey", description) };
    Ok((found.found > 0).then(|| finding.on(&side.name)))
}

impl Strays {
    fn note(&mut self, document: &Document) {
        self.found += 1;
        if self.examples.len() < EXAMPLES {
            self.examples.push(document.get("_id").filter(|id| id.bytes().len() <= EXAMPLE_BYTES));
        }
    }

    fn finding(self, shard: &ShardName, repair: bool) -> Option<Finding> {
        let Strays { found, examples, delivered, set_aside, removed } = self;
        let noun = if found == 1 { "document" } else { "documents" };
        let verb = if repair { "had" } else { "has" };
        let mut description = format!("shard {shard} {verb} {found} {noun} that it does not own");
        if repair {
            description += &format!("; {delivered} taken to the owner");
            for (namespace, count) in &set_aside {
                description += &format!(", {count} in conflict and set aside in {namespace}");
            }
        }
        let more = doc! {
            "count" => found,
            "ids" => examples,
            "repaired" => removed >= found,
            "setAside" => set_aside.values().sum::<u64>(),
        };
        (found > 0).then(|| Finding { more, ..Finding::new("MisplacedDocuments", description).on(shard) })
    }
}

#[cfg(test)]
mod tests {

    use shardgate_config_store::catalog::Chunk;
    use shardgate_protocol::KeyPattern;

    use super::*;

    #[test]
    fn foreign_ranges_join_across_owners_and_part_around_holes() {
        let key = |at: i32| Key::from(doc! { "k" => at });
        let range = |min, max| KeyRange { min: key(min), max: key(max) };
        let pattern = KeyPattern::parse(doc! { "k" => 1 }.doc()).unwrap();
        let mut collection = Collection::new(Namespace::new("db", "c"), Id::random(), pattern, "a".into());
        (0..5).for_each(|at| collection.chunks.split(&key(10 * at), 1));
        for (min, owner) in [(0, "b"), (10, "c"), (30, "b")] {
            collection.chunks.put(Chunk {
                range: range(min, min + 10),
                owner: owner.into(),
                jumbo: false,
                version: 2,
            });
        }
        assert_eq!(foreign(&collection, &"a".into(), &range(5, 99)), [range(5, 20), range(30, 40)]);
        let cut = without(vec![range(0, 5), range(10, 40), range(50, 60)], &range(20, 30));
        assert_eq!(cut, [range(0, 5), range(10, 20), range(30, 40), range(50, 60)]);
    }
}
