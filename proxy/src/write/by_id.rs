//! A run of statements that each name an `_id`, where `_id` doesn't tell the shard.
//!
//! One read of each shard finds all their documents. None can change shards while the ticket is held,
//! so the statements then go out as an ordinary segment. Whatever is in doubt ends the run, and is left
//! to `stepwise`.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures::future::try_join_all;
use futures::join;
use shardgate_backend::records::entries::BATCH;
use shardgate_config_store::catalog::{Catalog, Collection, ShardName};
use shardgate_protocol::index::root;
use shardgate_protocol::{Builder, Doc, Document, KeySet, Result, Value, order, predicate};

use super::batch::Batch;
use super::effect::{self, Pinned};
use super::plan::{self, Reach, Segment};
use super::statement::Statement;
use super::{Write, locate};
use crate::gate::{Access, Note, Ticket, Touch};
use crate::index::{Grant, Guard};
use crate::target::{self, Target};

/// So that a run's `_id`s fit one filter.
const MAX_ID_BYTES: usize = 1024;

/// Tries for runs within one batch.
pub(super) struct Runs {
    /// How many statements to look at. Those past the end of a run were looked for in vain.
    window: usize,
}

struct Candidate<'a> {
    index: usize,
    statement: Statement<'a>,
    id: Value<'a>,
    shards: Vec<ShardName>,
    /// Where a resend looks for the session's claim.
    home: ShardName,
    /// Absent if it neither inserts nor can change a key.
    result: Option<Spelled>,
}

/// What a statement that spells out the whole key leaves behind.
struct Spelled {
    /// Has the key and the `_id`.
    document: Document,
    order: Vec<u8>,
    owner: ShardName,
}

enum Place<'r> {
    /// On this shard, in these words.
    At(&'r ShardName, Document),
    /// It matches nothing.
    Nowhere,
}

/// By encoded `_id`: each shard that has such a document, and the document's key fields.
type Found<'t> = HashMap<Vec<u8>, Vec<(&'t Target, Document)>>;

impl Default for Runs {
    fn default() -> Runs {
        Runs { window: BATCH }
    }
}

impl Runs {
    /// A segment for the first of `pending`, if they make a run.
    pub async fn next(&mut self, write: Write<'_>, pending: &[usize]) -> Option<(Ticket, Segment)> {
        let pending = &pending[..pending.len().min(self.window)];
        if pending.len() < 2 || write.request.transaction.is_some() {
            return None;
        }
        // One by one, each statement meets the same error, and reports it as its own.
        let found = segment(write, pending).await.inspect_err(|_| self.window = 0).ok()?;
        self.window = BATCH.min(2 * found.as_ref().map_or(0, |(_, segment)| segment.length) + 8);
        found
    }
}

async fn segment(write: Write<'_>, pending: &[usize]) -> Result<Option<(Ticket, Segment)>> {
    let Write { request, batch, retry } = write;
    let plan = |catalog: &Arc<Catalog>| {
        let run = candidates(catalog, batch, pending);
        let keys = if run.len() > 1 { KeySet::all() } else { KeySet::default() };
        Ok((run, vec![Touch::keys(&batch.namespace, keys)]))
    };
    let (ticket, run) = request.admit(Access::Write, plan).await?;
    ticket.note_nothing();
    if run.len() < 2 {
        return Ok(None);
    }
    let collection = ticket.catalog().collection(&batch.namespace)?.clone();
    let mut targets = target::route(ticket.catalog(), &batch.namespace, Doc::EMPTY, None)?.0.targets;
    targets.retain(|target| run.iter().any(|candidate| candidate.shards.contains(&target.shard)));
    let claim = async {
        let Some(retry) = retry else { return Ok(()) };
        for candidate in &run {
            retry.claim_for_itself(request, &ticket, &candidate.home, false).await?;
        }
        Ok(())
    };
    let (claimed, found) = join!(claim, find(write, &ticket, &collection, &targets, &run));
    let found = claimed.and(found)?;

    let mut placed = Vec::from_iter(run.iter().map_while(|it| it.place(&collection, &found)));
    if batch.ordered {
        // A document that isn't there yet may be by the time that the statements before its own have run.
        let first_write = placed.iter().position(Place::writes).unwrap_or(placed.len());
        placed.truncate(first_write + placed[first_write..].iter().take_while(|it| it.writes()).count());
    }
    let secured = secure(write, &ticket, &collection, &run[..placed.len()], &placed).await?;
    placed.truncate(secured);
    let mut segment = Segment { collection: Some(collection.clone()), ..Segment::default() };
    // One that matches nothing goes wherever saves a round trip.
    let mut last = &targets[0].shard;
    for (candidate, place) in run.iter().zip(placed) {
        let worded = match place {
            Place::At(shard, worded) => {
                last = shard;
                worded
            }
            Place::Nowhere => candidate.statement.missing(),
        };
        segment.add(batch, candidate.index, last, worded, true);
        segment.notes.extend((!collection.moves.is_empty()).then(|| (KeySet::all(), Note::id(candidate.id))));
        segment.length += 1;
        if segment.is_full() {
            break;
        }
    }
    Ok((segment.length > 0).then_some((ticket, segment)))
}

/// The longest start of `pending` that may be a run.
fn candidates<'a>(catalog: &Catalog, batch: &'a Batch, pending: &[usize]) -> Vec<Candidate<'a>> {
    // Under a collation, bytes don't tell which `_id`s are equal.
    let suits = |it: &&Arc<Collection>| it.collation.is_none() && !effect::is_of_id(&it.key);
    let Some(collection) = catalog.collections.get(&batch.namespace).filter(suits) else { return Vec::new() };
    let mut ids = HashSet::new();
    let each = pending
        .iter()
        .map_while(|&index| Candidate::of(catalog, collection, index, batch.statement(index).ok()?));
    each.take_while(|candidate| ids.insert(order::encoded(candidate.id))).collect()
}

impl<'a> Candidate<'a> {
    fn of(
        catalog: &Catalog,
        collection: &Collection,
        index: usize,
        statement: Statement<'a>,
    ) -> Option<Candidate<'a>> {
        let id = effect::equality(statement.filter, "_id")
            .filter(|id| predicate::is_listable(*id) && id.bytes().len() <= MAX_ID_BYTES)?;
        let reach = Reach::of(catalog, collection, &statement).ok()?;
        let is_elsewhere = statement.multi || target::is_collated(collection, statement.collation);
        if is_elsewhere || reach.changes_terms || reach.is_direct(collection, &statement) {
            return None;
        }
        let result = match reach.changes_key || statement.upsert {
            true => Some(Spelled::by(collection, &statement, id)?),
            false => None,
        };
        let shards = reach.targets.iter().map(|target| target.shard.clone()).collect();
        Some(Candidate { index, statement, id, shards, home: reach.home(collection).clone(), result })
    }

    /// `None` ends the run.
    fn place<'r>(&'r self, collection: &Collection, found: &Found<'r>) -> Option<Place<'r>> {
        let statement = &self.statement;
        let as_is = |result: &'r Spelled| Some(Place::At(&result.owner, statement.fields.to_document()));
        match (found.get(&order::encoded(self.id)).map(Vec::as_slice), &self.result) {
            (None, Some(result)) if statement.upsert => as_is(result),
            (None, _) => Some(Place::Nowhere),
            (Some([(target, _)]), None) => Some(Place::At(
                &target.shard,
                statement.only(plan::visible(target, Document::default()).doc()),
            )),
            (Some([(target, stored)]), Some(result)) => {
                let keeps_key = collection.key.key_of(stored.doc()).ok()?.order() == result.order;
                as_is(result).filter(|_| keeps_key && target.shard == result.owner)
            }
            (Some(_), _) => None,
        }
    }
}

impl Place<'_> {
    fn writes(&self) -> bool {
        matches!(self, Place::At(..))
    }
}

impl Spelled {
    /// Only where the statement can go to the key's owner as it is, whatever it finds there.
    fn by(collection: &Collection, statement: &Statement<'_>, id: Value<'_>) -> Option<Spelled> {
        let (fields, pinned) = Pinned::spelled(statement.update?, &collection.key)?;
        let is_of_key =
            |name| name != "_id" && collection.key.fields().iter().any(|it| root(&it.path) == name);
        let document =
            Builder::new().put("_id", id).extend(fields.iter().filter(|it| is_of_key(it.key()))).finish();
        let mut order = Vec::new();
        let owner = plan::place(collection, document.doc(), &mut order).ok()?.clone();
        let is_still = collection.hidden.iter().all(|hidden| hidden.shard != owner)
            && collection.moves.iter().all(|plan| plan.from != owner);
        let has_no_other_terms = collection.indexes.iter().all(|index| index.ready && index.spec.is_id());
        let keeps = !effect::may_change_key(statement, &collection.key, Some(&pinned), statement.upsert);
        (is_still && has_no_other_terms && keeps).then_some(Spelled { document, order, owner })
    }
}

async fn find<'t>(
    write: Write<'_>,
    ticket: &Ticket,
    collection: &Collection,
    targets: &'t [Target],
    run: &[Candidate<'_>],
) -> Result<Found<'t>> {
    let ids = Vec::from_iter(run.iter().map(|candidate| candidate.id));
    let each =
        Vec::from_iter(targets.iter().map(|target| locate::ids(write, ticket, collection, target, &ids)));
    let mut found = Found::new();
    for (target, documents) in targets.iter().zip(try_join_all(each).await?) {
        for document in documents {
            let id = order::encoded(document.get("_id").unwrap_or(Value::NULL));
            found.entry(id).or_default().push((target, document));
        }
    }
    Ok(found)
}

/// Claims the `_id`s of the statements that write a key, so that no other write can meanwhile give one
/// to a document with another key. Returns how many of the statements may go.
async fn secure(
    write: Write<'_>,
    ticket: &Ticket,
    collection: &Collection,
    run: &[Candidate<'_>],
    placed: &[Place<'_>],
) -> Result<usize> {
    let writing = run.iter().enumerate().filter(|(at, _)| placed[*at].writes());
    let keyed = Vec::from_iter(writing.filter_map(|(at, it)| Some((at, it.result.as_ref()?))));
    let Some((_, first)) = keyed.first().filter(|_| !collection.indexes.is_empty()) else {
        return Ok(run.len());
    };
    let documents = Vec::from_iter(keyed.iter().map(|(_, result)| result.document.clone()));
    let guard = Guard::new(write.request, ticket, &first.owner, collection, "update").await?;
    let granted = match guard.screen(&documents, true).await? {
        Grant::Decided(verdicts, _) => verdicts.iter().take_while(|verdict| verdict.is_ok()).count(),
        Grant::Busy(_) => 0,
    };
    Ok(keyed.get(granted).map_or(run.len(), |(at, _)| *at))
}
