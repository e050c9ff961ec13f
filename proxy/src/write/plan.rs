//! Cuts a batch into what the shards can take as it is. Pure.

use std::sync::Arc;

use shardgate_config_store::catalog::{Catalog, Collection, Hidden, ShardName};
use shardgate_protocol::{Code, Doc, Document, Error, Interval, KeySet, Result, order, predicate};

use super::batch::{Batch, Part};
use super::effect::{self, Pinned};
use super::guarded;
use super::statement::{Op, Statement};
use crate::gate::{Note, Touch};
use crate::index;
use crate::target::{self, Target};

/// Leaves room in a message for what we add to the statements.
const MAX_BYTES: usize = 32 << 20;
/// A shard's reply must have room for an error for each statement.
const MAX_STATEMENTS: usize = 10_000;
/// A move may be waiting for the ticket, so a long ordered batch takes a new one now and then.
const MAX_WAVES: usize = 256;

/// What to do about the first statements that are pending.
#[derive(Debug)]
pub(super) enum Next {
    Send(Segment),
    /// The first one's document has to be found or computed before it is written.
    Stepwise,
    /// The first one would insert a document that is hidden for now.
    Wait,
}

#[derive(Debug, Default)]
pub(super) struct Segment {
    /// How many statements it covers.
    pub length: usize,
    /// Each must end before the next begins.
    pub waves: Vec<Wave>,
    /// In an ordered batch, at most its last statement.
    pub refused: Vec<(usize, Error)>,
    pub notes: Vec<(KeySet, Note)>,
    pub collection: Option<Arc<Collection>>,
    pub bytes: usize,
}

/// At most one part for each shard.
pub(super) type Wave = Vec<(ShardName, Part)>;

/// What a statement with a filter may do to a collection.
pub(super) struct Reach<'a> {
    pub keys: KeySet,
    pub targets: Vec<Target>,
    pinned: Option<Pinned<'a>>,
    pub changes_key: bool,
    /// In a global index.
    pub changes_terms: bool,
}

pub(super) fn next(
    catalog: &Catalog,
    batch: &Batch,
    pending: &[usize],
    retryable: bool,
) -> Result<(Next, Touch)> {
    let mut segment =
        Segment { collection: catalog.collections.get(&batch.namespace).cloned(), ..Segment::default() };
    let mut hull = Hull::default();
    let mut order = Vec::new();
    let collection = catalog.collections.get(&batch.namespace);
    for &index in pending.iter().take(MAX_STATEMENTS) {
        let given = &batch.statements[index];
        let instead = match collection {
            None => {
                segment.add(
                    batch,
                    index,
                    target::primary(catalog, batch.namespace.db())?,
                    given.clone(),
                    true,
                );
                None
            }
            Some(collection) if batch.op == Op::Insert => match place(collection, given.doc(), &mut order) {
                Ok(shard) if hides(collection, shard, &order, given.doc()).is_some() => Some(Next::Wait),
                Ok(shard) => {
                    hull.cover_point(&order);
                    if !collection.moves.is_empty() {
                        segment.notes.push((KeySet::point(order.clone()), note_of(given.doc())));
                    }
                    segment.add(batch, index, shard, given.clone(), true);
                    None
                }
                Err(error) => segment.refuse(index, error),
            },
            Some(collection) => {
                let statement = batch.statement(index)?;
                if statement.multi && retryable {
                    let message = "Cannot use (or request) retryable writes with multi=true or limit=0";
                    segment.refuse(index, Error::new(Code::INVALID_OPTIONS, message))
                } else {
                    segment.add_filtered(catalog, collection, batch, index, &statement, &mut hull)?
                }
            }
        };
        match instead {
            Some(next) if segment.length == 0 => {
                return Ok((next, Touch::keys(&batch.namespace, KeySet::default())));
            }
            Some(_) => break,
            None => segment.length += 1,
        }
        let stops = batch.ordered && !segment.refused.is_empty();
        if stops || segment.is_full() {
            break;
        }
    }
    let keys = if collection.is_some() { hull.into_keys() } else { KeySet::all() };
    Ok((Next::Send(segment), Touch::keys(&batch.namespace, keys)))
}

impl Segment {
    pub fn is_full(&self) -> bool {
        self.bytes > MAX_BYTES || self.waves.len() >= MAX_WAVES
    }

    fn refuse(&mut self, index: usize, error: Error) -> Option<Next> {
        self.refused.push((index, error));
        None
    }

    fn add_filtered(
        &mut self,
        catalog: &Catalog,
        collection: &Collection,
        batch: &Batch,
        index: usize,
        statement: &Statement<'_>,
        hull: &mut Hull,
    ) -> Result<Option<Next>> {
        let reach = Reach::of(catalog, collection, statement)?;
        let moving = collection.moves.iter().any(|plan| reach.keys.overlaps(&plan.range));
        let note = moving.then(|| reach.note(collection, statement));
        // A move mends one document at far less cost than "anything".
        let vague = note == Some(Note::Anything) && !statement.multi;
        if vague || !reach.is_direct(collection, statement) {
            return Ok(Some(Next::Stepwise));
        }
        let alone = reach.targets.len() == 1;
        if batch.ordered && !alone {
            self.waves.push(Wave::new());
        }
        for Target { shard, hidden } in &reach.targets {
            let given = &batch.statements[index];
            let worded = hidden.as_ref().map_or_else(|| given.clone(), |hidden| statement.only(hidden.doc()));
            self.add(batch, index, shard, worded, alone);
        }
        hull.cover(&reach.keys);
        self.notes.extend(note.map(|note| (reach.keys, note)));
        Ok(None)
    }

    /// In an ordered batch, a statement that goes `alone` to its shard may follow others only there.
    pub fn add(&mut self, batch: &Batch, index: usize, shard: &ShardName, statement: Document, alone: bool) {
        let follows = |wave: &Wave| matches!(&wave[..], [(only, _)] if only == shard);
        if self.waves.last().is_none_or(|wave| batch.ordered && alone && !follows(wave)) {
            self.waves.push(Wave::new());
        }
        let wave = self.waves.last_mut().expect("pushed above");
        self.bytes += statement.as_bytes().len();
        match wave.iter_mut().find(|(known, _)| known == shard) {
            Some((_, part)) => part.push((index, statement)),
            None => wave.push((shard.clone(), vec![(index, statement)])),
        }
    }
}

impl<'a> Reach<'a> {
    pub fn of(catalog: &Catalog, collection: &Collection, statement: &Statement<'a>) -> Result<Reach<'a>> {
        let (route, touch) =
            target::route(catalog, &collection.namespace, statement.filter, statement.collation)?;
        let keys = if let Touch::Collection { keys, .. } = touch { keys } else { KeySet::all() };
        let pinned = Pinned::by(statement.filter, &collection.key, &keys);
        let changes_key = effect::may_change_key(statement, &collection.key, pinned.as_ref(), false);
        let changes_terms = guarded::changes_terms(collection, statement);
        Ok(Reach { keys, targets: route.targets, pinned, changes_key, changes_terms })
    }

    /// The owner of the least key that it can match, which is where a resend looks for the session's claim.
    pub fn home<'c>(&self, collection: &'c Collection) -> &'c ShardName {
        let least = collection.key.whole_range().min;
        let least =
            self.keys.intervals().first().map_or(least.order(), |first| least.order().max(&first.low));
        &collection.chunks.find(least).owner
    }

    /// Whether the new document must be known before it is written.
    pub fn needs_preview(&self) -> bool {
        self.changes_key || self.changes_terms
    }

    /// Whether its targets can run the statement as it is, but for their hidden ranges.
    pub fn is_direct(&self, collection: &Collection, statement: &Statement<'_>) -> bool {
        let hidden = self.targets.iter().any(|target| target.hidden.is_some());
        // Where the key isn't `_id`, an upsert's `_id` may be that of a copy in any hidden range.
        let is_clear = || {
            let by_id = effect::is_of_id(&collection.key);
            !hidden && (by_id || collection.hidden.iter().all(|hidden| hidden.shard != self.targets[0].shard))
        };
        let inserts_here = || {
            let keeps = |pinned| !effect::may_change_key(statement, &collection.key, Some(pinned), true);
            self.pinned.as_ref().is_some_and(keeps) || (collection.unsplittable && collection.is_at_rest())
        };
        !self.needs_preview()
            && !index::may_narrow(collection, statement.filter, statement.collation, self.targets.len())
            && (statement.multi || self.targets.len() == 1)
            && !(hidden && statement.projects_by_position())
            && (!statement.upsert
                || (is_clear() && inserts_here() && !guarded::inserts_terms(collection, statement)))
    }

    /// Describes a statement that changes no key.
    pub fn note(&self, collection: &Collection, statement: &Statement<'_>) -> Note {
        let id = effect::equality(statement.filter, "_id").filter(|_| statement.collation.is_none());
        let by_key = || self.pinned.as_ref().map(|pinned| Note::Key(pinned.key(&collection.key)));
        id.map(Note::id).or_else(by_key).unwrap_or(Note::Anything)
    }
}

/// The shard that owns `document`. Leaves its key's order in `order`.
pub(super) fn place<'c>(
    collection: &'c Collection,
    document: Doc<'_>,
    order: &mut Vec<u8>,
) -> Result<&'c ShardName> {
    order.clear();
    // An `_id` that is an array is for `mongod` to refuse, in its own words.
    let is_bad_id = || document.get_array("_id").is_some();
    match collection.key.order_of(document, order) {
        Err(_) if is_bad_id() => *order = collection.key.whole_range().min.order().into(),
        placed => placed?,
    }
    let mut fields = collection.key.fields().iter().filter(|field| field.path != "_id");
    if fields.any(|field| document.get(&field.path).is_some_and(effect::is_stamped)) {
        return Err(Error::unsupported("Timestamp(0, 0) as a shard key value: a shard would store another"));
    }
    Ok(&collection.chunks.find(order).owner)
}

/// The entry that hides `document`, whose key has this order, on `shard`.
pub(super) fn hides<'c>(
    collection: &'c Collection,
    shard: &ShardName,
    order: &[u8],
    document: Doc<'_>,
) -> Option<&'c Hidden> {
    let same =
        |id: &Document| id.get("_id").zip(document.get("_id")).is_some_and(|(a, b)| order::equal(a, b));
    let mut here = collection.hidden.iter().filter(|hidden| hidden.shard == *shard);
    here.find(|hidden| hidden.range.contains(order) && hidden.document.as_ref().is_none_or(same))
}

pub(super) fn note_of(document: Doc<'_>) -> Note {
    document.get("_id").map_or(Note::Anything, Note::id)
}

/// `condition`, less what is hidden on `target`.
pub(super) fn visible(target: &Target, condition: Document) -> Document {
    target.hidden.as_ref().map(|hidden| predicate::and(condition.doc(), hidden.doc())).unwrap_or(condition)
}

/// One interval around all the keys that a segment touches.
#[derive(Default)]
struct Hull(Option<Interval>);

impl Hull {
    fn cover_point(&mut self, order: &[u8]) {
        if self.0.as_ref().is_none_or(|hull| order < &hull.low[..] || order >= &hull.high[..]) {
            self.widen(Interval::prefixed(order.into()));
        }
    }

    fn cover(&mut self, keys: &KeySet) {
        if let (Some(first), Some(last)) = (keys.intervals().first(), keys.intervals().last()) {
            self.widen(Interval { low: first.low.clone(), high: last.high.clone() });
        }
    }

    fn widen(&mut self, more: Interval) {
        self.0 = Some(match self.0.take() {
            Some(hull) => Interval { low: hull.low.min(more.low), high: hull.high.max(more.high) },
            None => more,
        });
    }

    fn into_keys(self) -> KeySet {
        self.0.into_iter().collect()
    }
}
