//! Moves under way, and the copies that they leave hidden.
//!
//! Every change here keeps one invariant: wherever a move has put or left a document that the
//! shard doesn't own, that document is listed as [`Hidden`].

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardgate_protocol::{
    Code, Document, Error, Id, Key, KeyRange, KeySet, Namespace, Result, Value, order, predicate,
};

use super::{Catalog, Chunk, Collection, ShardName, Version};

/// A range in which `shard` may hold documents that it doesn't own. Proxies filter them out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hidden {
    pub shard: ShardName,
    pub range: KeyRange,
    /// The move or key change that hid it.
    pub by: Id,
    /// `{_id: value}` during a key change: the shard owns the range, and only this document is hidden.
    pub document: Option<Document>,
    /// What is left there was not copied by any move, so clean-up leaves it for the operator.
    pub stranded: bool,
}

/// While a move is listed, proxies note their writes to its range.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    pub id: Id,
    /// What is still to be committed.
    pub range: KeyRange,
    pub from: ShardName,
    pub to: ShardName,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MoveChange {
    /// Lists the move and hides its range on the recipient.
    Begin {
        namespace: Namespace,
        plan: Move,
    },
    /// Gives the first `slice` of a move's range to the recipient and hides it on the donor. Never fails.
    ///
    /// Where the slice before this one cut a chunk in two, `joins` is a key in its half.
    Commit {
        namespace: Namespace,
        id: Id,
        slice: KeyRange,
        joins: Option<Key>,
    },
    /// Unlists a move. What it didn't commit stays hidden on the recipient. Never fails.
    End {
        namespace: Namespace,
        id: Id,
    },
    Hide {
        namespace: Namespace,
        hidden: Hidden,
    },
    /// Takes the range of `hidden` off the start of the entry that it names. Never fails.
    Unhide {
        namespace: Namespace,
        hidden: Hidden,
    },
    /// Gives a range to `owner` without a move, to follow a decision that this catalog has missed.
    Assign {
        namespace: Namespace,
        range: KeyRange,
        owner: ShardName,
    },
    /// A key change has put a document on the shard.
    Received(ShardName),
}

impl Catalog {
    /// The ranges on `shard` whose copies clean-up will delete, but for those that `own` hid.
    pub fn passing_copies(
        &self,
        namespace: &Namespace,
        shard: &ShardName,
        own: Id,
    ) -> impl Iterator<Item = &Hidden> {
        let hidden = self.collections.get(namespace).into_iter().flat_map(|it| &it.hidden);
        hidden.filter(move |it| it.shard == *shard && it.by != own && !it.stranded)
    }
}

impl Hidden {
    pub fn new(shard: ShardName, range: KeyRange, by: Id) -> Hidden {
        Hidden { shard, range, by, document: None, stranded: false }
    }

    fn same_owner(&self, other: &Hidden) -> bool {
        (&self.shard, self.by, self.stranded) == (&other.shard, other.by, other.stranded)
    }
}

impl MoveChange {
    pub(super) fn edit(&self, catalog: &mut Catalog) -> Result<()> {
        let version = catalog.version;
        match self {
            MoveChange::Begin { namespace, plan } => {
                if catalog.shard(&plan.to)?.draining {
                    return Err(Error::new(
                        Code::ILLEGAL_OPERATION,
                        format!("shard {} is draining", plan.to),
                    ));
                }
                placing(catalog, namespace)?.begin(plan)?;
            }
            MoveChange::Commit { namespace, id, slice, joins } => {
                let collection = placing(catalog, namespace).ok();
                if let Some(recipient) = collection.and_then(|it| it.commit(*id, slice, joins.as_ref())) {
                    received(catalog, &recipient);
                }
            }
            MoveChange::End { namespace, id } => {
                if let Ok(collection) = catalog.collection_mut(namespace) {
                    collection.moves.retain(|plan| plan.id != *id);
                }
            }
            MoveChange::Hide { namespace, hidden } => placing(catalog, namespace)?.hide(hidden.clone()),
            MoveChange::Unhide { namespace, hidden } => {
                if let Ok(collection) = placing(catalog, namespace) {
                    collection.unhide(hidden);
                }
            }
            MoveChange::Assign { namespace, range, owner } => {
                placing(catalog, namespace)?.assign(range, owner, version);
                received(catalog, owner);
            }
            MoveChange::Received(shard) => received(catalog, shard),
        }
        Ok(())
    }
}

/// The collection, marked as placed anew by this version.
fn placing<'a>(catalog: &'a mut Catalog, namespace: &Namespace) -> Result<&'a mut Collection> {
    let version = catalog.version;
    let collection = catalog.collection_mut(namespace)?;
    collection.placed_at = version;
    Ok(collection)
}

fn received(catalog: &mut Catalog, shard: &ShardName) {
    if let Some(shard) = catalog.shards.get_mut(shard) {
        Arc::make_mut(shard).received_at = catalog.version;
    }
}

impl Collection {
    /// The filter to add on `shard` for a request that can only match documents with these `keys`.
    ///
    /// `collated` says that the request may run under a collation.
    pub fn hidden_filter(&self, shard: &ShardName, keys: &KeySet, collated: bool) -> Option<Document> {
        let mut reached = (self.hidden.iter())
            .filter(|hidden| hidden.shard == *shard && keys.overlaps(&hidden.range))
            .map(|hidden| (&hidden.range, hidden.document.as_ref().and_then(|id| id.get("_id"))))
            .peekable();
        reached.peek()?;
        Some(predicate::excluding(&self.key, reached, collated))
    }

    /// Whether a cursor may still be reading the copy that a move or a key change has left behind of
    /// the document with this key and `_id`.
    pub fn has_left_copy(&self, key: &Key, id: Option<Value<'_>>) -> bool {
        let is_arriving =
            |hidden: &Hidden| self.moves.iter().any(|plan| plan.id == hidden.by && plan.to == hidden.shard);
        self.hidden.iter().any(|hidden| match &hidden.document {
            Some(hidden) => hidden.get("_id").zip(id).is_some_and(|(a, b)| order::equal(a, b)),
            None => !hidden.stranded && !is_arriving(hidden) && hidden.range.contains(key.order()),
        })
    }

    fn begin(&mut self, plan: &Move) -> Result<()> {
        let refuse = |why: String| Err(Error::new(Code::CONFLICTING_OPERATION_IN_PROGRESS, why));
        let Move { range, from, to, .. } = plan;
        if from == to || range.min >= range.max {
            return Err(Error::bad_value("a move needs two shards and a range that holds a key"));
        }
        if self.is_building_index() {
            return refuse(format!("a global index is being built on {}", self.namespace));
        }
        // The key may have been refined since the proposer looked.
        self.key.bound(range.min.doc())?;
        if self.chunks.overlapping(range).any(|chunk| chunk.owner != *from) {
            return refuse(format!("shard {from} does not own all of the range"));
        }
        if self.moves.iter().any(|other| other.range.overlaps(range)) {
            return refuse("part of the range is already moving".into());
        }
        let involved = |hidden: &&Hidden| hidden.shard == *to || hidden.document.is_some();
        if let Some(hidden) = self.hidden.iter().filter(involved).find(|it| it.range.overlaps(range)) {
            return refuse(format!("shard {} still holds hidden documents in the range", hidden.shard));
        }
        self.hidden.push(Hidden::new(to.clone(), range.clone(), plan.id));
        self.moves.push(plan.clone());
        Ok(())
    }

    /// Returns the recipient, if the move is listed and `slice` is its next.
    fn commit(&mut self, id: Id, slice: &KeyRange, joins: Option<&Key>) -> Option<ShardName> {
        let place = self.moves.iter().position(|plan| plan.id == id && plan.range.min == slice.min)?;
        let Move { from, to, range, .. } = self.moves[place].clone();
        if slice.max < range.max {
            self.moves[place].range.min = slice.max.clone();
        } else {
            self.moves.remove(place);
        }
        let version = self.placed_at;
        self.assign(slice, &to, version);
        if let Some(before) = joins.map(|key| self.chunks.find(key.order()).clone())
            && before.owner == to
            && before.range.max == slice.min
        {
            let max = self.chunks.find(slice.min.order()).range.max.clone();
            self.chunks.put(Chunk { range: KeyRange { min: before.range.min, max }, version, ..before });
        }
        self.unhide(&Hidden::new(to.clone(), slice.clone(), id));
        self.hide(Hidden::new(from, slice.clone(), id));
        Some(to)
    }

    fn assign(&mut self, range: &KeyRange, owner: &ShardName, version: Version) {
        self.chunks.split(&range.min, version);
        self.chunks.split(&range.max, version);
        for chunk in self.chunks.overlapping(range).cloned().collect::<Vec<_>>() {
            self.chunks.put(Chunk { owner: owner.clone(), version, ..chunk });
        }
    }

    /// Extends an entry where it can, as each one costs every request a comparison.
    fn hide(&mut self, hidden: Hidden) {
        let continued =
            |entry: &&mut Hidden| entry.same_owner(&hidden) && entry.range.max == hidden.range.min;
        match self.hidden.iter_mut().find(continued) {
            Some(entry) => entry.range.max = hidden.range.max,
            None => self.hidden.push(hidden),
        }
    }

    fn unhide(&mut self, done: &Hidden) {
        self.hidden.retain_mut(|entry| {
            if entry.same_owner(done) && entry.range.min == done.range.min {
                entry.range.min = done.range.max.clone();
            }
            entry.range.min < entry.range.max
        });
    }
}

#[cfg(test)]
mod tests {
    use shardgate_protocol::{KeyPattern, doc};

    use super::*;

    fn range(min: i32, max: i32) -> KeyRange {
        KeyRange { min: Key::from(doc! { "k" => min }), max: Key::from(doc! { "k" => max }) }
    }

    /// A collection on shard `a`, split at 0, 50 and 100, whose range 0..100 is on its way to `b`.
    fn moving() -> (Collection, Move) {
        let key = KeyPattern::parse(doc! { "k" => 1 }.doc()).unwrap();
        let mut collection = Collection::new(Namespace::new("db", "c"), Id::random(), key, "a".into());
        [0, 50, 100].iter().for_each(|at| collection.chunks.split(&Key::from(doc! { "k" => at }), 1));
        let plan = Move { id: Id::random(), range: range(0, 100), from: "a".into(), to: "b".into() };
        collection.begin(&plan).unwrap();
        (collection, plan)
    }

    fn hidden(collection: &Collection) -> Vec<(&str, KeyRange)> {
        collection.hidden.iter().map(|hidden| (hidden.shard.as_str(), hidden.range.clone())).collect()
    }

    #[test]
    fn slices_leave_the_chunks_as_they_were() {
        let (mut collection, plan) = moving();
        for (min, max, joins) in [(0, 20, None), (20, 70, Some(0)), (70, 100, Some(50))] {
            let joins = joins.map(|at: i32| Key::from(doc! { "k" => at }));
            collection.commit(plan.id, &range(min, max), joins.as_ref()).unwrap();
        }
        let moved = collection.chunks.iter().filter(|chunk| chunk.owner == plan.to);
        assert_eq!(
            moved.map(|chunk| chunk.range.clone()).collect::<Vec<_>>(),
            [range(0, 50), range(50, 100)]
        );
        assert_eq!(collection.chunks.count(), 4);
        assert_eq!(hidden(&collection), [("a", range(0, 100))]);
        assert!(collection.moves.is_empty());
    }

    #[test]
    fn each_key_is_hidden_where_it_is_not_owned_until_it_is_cleaned() {
        let (mut collection, plan) = moving();
        collection.commit(plan.id, &range(0, 20), None);
        collection.commit(plan.id, &range(20, 30), None);
        assert_eq!(hidden(&collection), [("b", range(30, 100)), ("a", range(0, 30))]);
        collection.unhide(&Hidden::new("a".into(), range(0, 20), plan.id));
        assert_eq!(hidden(&collection), [("b", range(30, 100)), ("a", range(20, 30))]);
    }

    #[test]
    fn a_slice_commits_once() {
        let (mut collection, plan) = moving();
        assert!(collection.commit(plan.id, &range(0, 20), None).is_some());
        assert!(collection.commit(plan.id, &range(0, 20), None).is_none());
    }

    #[test]
    fn a_range_cannot_return_before_its_old_copy_is_gone() {
        let (mut collection, plan) = moving();
        collection.commit(plan.id, &range(0, 100), None);
        let back = Move { id: Id::random(), range: range(10, 20), from: plan.to, to: plan.from };
        assert_eq!(collection.begin(&back).unwrap_err().code, Code::CONFLICTING_OPERATION_IN_PROGRESS);
    }
}
