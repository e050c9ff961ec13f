//! Finds how much of a pipeline several shards can each run on their own documents.

use shardgate_protocol::{Document, KeyPattern, Result, doc};

use super::fields::{self, top};
use super::{Needs, Partials, Planner, Step, halves, metadata, sort};
use crate::aggregate::stage::{Role, Stage, Window, documents};
use crate::cursor::{self, SORT_KEY};

pub(super) struct Split {
    pub shard: Vec<Document>,
    pub order: Option<Vec<bool>>,
    pub steps: Vec<Step>,
    /// See [`super::Plan::may_overflow`].
    pub may_overflow: bool,
}

pub(super) fn split(planner: &Planner<'_>, key: Option<&KeyPattern>, stages: &[Stage]) -> Result<Split> {
    let mut scatter = Scatter { planner, key, shard: Vec::new(), order: None, window: Window::default() };
    let mut rest = stages;
    while let Some(stage) = rest.first() {
        if planner.partials != Partials::None
            && scatter.is_unordered()
            && !scatter.groups_by_key(stage)
            && let Some((halves, after)) = halves::of_reducer(planner, rest)
        {
            scatter.shard.extend(halves.partial);
            let steps = planner.steps_after(halves.merge, after)?;
            return Ok(Split { shard: scatter.shard, order: None, steps, may_overflow: halves.may_overflow });
        }
        if !scatter.push(stage, &rest[1..])? {
            break;
        }
        rest = &rest[1..];
    }
    scatter.finish(rest)
}

struct Scatter<'a> {
    planner: &'a Planner<'a>,
    /// Present while the documents still have the key that placed them.
    key: Option<&'a KeyPattern>,
    shard: Vec<Document>,
    /// Present once each document has a [`SORT_KEY`].
    order: Option<Vec<bool>>,
    /// What the proxy applies to the merged stream.
    window: Window,
}

impl Scatter<'_> {
    /// Gives `stage` to the shards, if that leaves the answer as it is.
    fn push(&mut self, stage: &Stage, later: &[Stage]) -> Result<bool> {
        if let Some(window) = stage.window() {
            self.window = self.window.then(window);
            self.shard.extend(window.limit.and(self.window.reach()).map(|reach| doc! { "$limit" => reach }));
            return Ok(true);
        }
        if self.planner.needs(stage)? != Needs::Nothing {
            return Ok(false);
        }
        let is_whole = self.window.is_everything();
        let pushed = match (stage.name(), stage.role) {
            ("$sort", _) if is_whole => return Ok(self.push_sort(stage)),
            ("$geoNear", _) if self.shard.is_empty() => {
                self.push_ordered(stage, sort::metadata_key("geoNearDistance"), vec![false]);
                return Ok(true);
            }
            ("$group", _) if self.is_unordered() && self.groups_by_key(stage) => Some(stage.document.clone()),
            (_, Role::Describes) if self.shard.is_empty() => Some(stage.document.clone()),
            (_, role) if role.is_per_document() => {
                // One server would never run a stage on the documents that a limit cuts off.
                let is_cut =
                    !is_whole || (self.order.is_some() && later.iter().any(|s| s.window().is_some()));
                match &self.order {
                    _ if !is_whole && role != Role::Reshapes => None,
                    _ if is_cut && !fields::cannot_fail(stage) => None,
                    Some(_) => fields::carrying(stage, SORT_KEY),
                    None => Some(stage.document.clone()),
                }
            }
            _ => None,
        };
        self.key =
            self.key.filter(|key| key.fields().iter().all(|field| fields::keeps(stage, top(&field.path))));
        Ok(pushed.map(|document| self.shard.push(document)).is_some())
    }

    fn push_sort(&mut self, stage: &Stage) -> bool {
        let Some(spec) = stage.spec("$sort") else { return false };
        let is_leading = self.shard.iter().all(|earlier| earlier.has("$match"));
        let key = match (self.planner.is_collated(), is_leading) {
            (true, true) => self.planner.keys_agree.then(|| sort::own_key(&self.shard)),
            (true, false) => None,
            (false, true) => Some(sort::own_key(&self.shard)),
            (false, false) => sort::computed_key(spec),
        };
        key.map(|key| self.push_ordered(stage, key, cursor::descending(spec))).is_some()
    }

    fn push_ordered(&mut self, stage: &Stage, key: Document, descending: Vec<bool>) {
        self.shard.extend([stage.document.clone(), key]);
        self.order = Some(descending);
        self.key = None;
    }

    fn is_unordered(&self) -> bool {
        self.order.is_none() && self.window.is_everything()
    }

    /// Whether this is a `$group` none of whose groups spans shards.
    fn groups_by_key(&self, stage: &Stage) -> bool {
        let (Some(key), Some(id)) = (self.key, stage.spec("$group").and_then(|spec| spec.get("_id"))) else {
            return false;
        };
        let parts = id.as_doc().filter(|parts| parts.iter().all(|part| !part.key().starts_with('$')));
        let paths = parts
            .unwrap_or_default()
            .values()
            .chain([id])
            .filter_map(|part| part.as_str()?.strip_prefix('$'));
        // Equal numbers of different types can hash differently, unless they are `_id`s and so can't both exist.
        let is_exact = key.fields().iter().all(|field| !field.hashed || field.path == "_id");
        is_exact
            && !self.planner.is_collated()
            && key.fields().iter().all(|field| paths.clone().any(|path| path == field.path))
    }

    fn finish(mut self, rest: &[Stage]) -> Result<Split> {
        let mut rest = rest;
        let mut steps = Vec::new();
        if self.window.is_everything() {
            match rest {
                // The shards can't give keys to merge by, but they can still keep only their best.
                [first, after @ ..] if first.name() == "$sort" => {
                    let top_k = Window::leading(after).0.reach().map(|reach| doc! { "$limit" => reach });
                    self.shard.extend(top_k.into_iter().flat_map(|limit| [first.document.clone(), limit]));
                }
                [first, after @ ..] if self.order.is_none() => {
                    if let Some(size) = sample_size(first) {
                        self.shard
                            .retain(|stage| stage.get_doc("$match").is_none_or(|filter| !filter.is_empty()));
                        // These values fall as if every document had drawn one, so the highest are a fair sample.
                        self.shard.extend(documents(&rest[..1]));
                        self.shard.push(sort::metadata_key("randVal"));
                        self.order = Some(vec![true]);
                        self.window = Window { skip: 0, limit: Some(size) };
                        rest = after;
                    }
                }
                _ => {}
            }
        }
        if !self.window.is_everything() {
            steps.push(Step::Window(self.window));
        }
        let rest = metadata::carry(&mut self.shard, rest)?;
        if let Some(projection) = fields::needed_by(&rest).map(Stage::parse).transpose()? {
            let keyed = self.order.is_some().then(|| fields::carrying(&projection, SORT_KEY));
            self.shard.extend(keyed.unwrap_or(Some(projection.document)));
        }
        let steps = self.planner.steps_after(steps, &rest)?;
        Ok(Split { shard: self.shard, order: self.order, steps, may_overflow: false })
    }
}

fn sample_size(stage: &Stage) -> Option<usize> {
    usize::try_from(stage.spec("$sample")?.get_i64("size")?).ok()
}
