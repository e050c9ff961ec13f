//! Carries out the steps of one move of a range.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::try_join;
use shardgate_config_store::catalog::{
    Collection, Decision, Hold, HoldChange, Move, MoveChange, Scope, Version,
};
use shardgate_config_store::question::{Barrier, Notes, NotesWanted, WaitsFor};
use shardgate_protocol::{Code, Document, Error, Id, Key, KeyRange, Result, doc};

use super::copy::{Limit, Pair, foreign_documents};
use super::cutover::{PATIENCE_MS, Steps, drive};
use super::machine::{Action, Event, Extent, Migration, Noted, Outcome, Slice};
use super::pace::Pace;
use super::scan::{id_of, is_findable};
use super::sessions::Sessions;
use super::side::{Requests, Side};
use super::write::Collision;
use super::{MoveOptions, Moved};
use crate::context::Context;
use crate::operations::mirror_collection;
use crate::status::{Listed, Progress};

/// A slice that a hold has time to compare in full.
const SMALL_SLICE: Limit = Limit { bytes: 2 << 20, documents: 8_000 };
/// While notes are enough, larger slices need fewer holds. But no copying overlaps the last one's clean-up.
const LARGE_SLICE: Limit = Limit { bytes: 8 << 20, documents: 32_000 };
/// Notes that a hold mends in a few milliseconds.
const FEW_NOTES: usize = 64;
/// Beyond this many, looking keys up costs more than a full comparison.
const MAX_NOTED_KEYS: usize = 2_000;
const MAX_ABORTED_HOLDS: u8 = 20;
/// The longest that proxies are asked to wait for a slice that can't be made smaller.
const MAX_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Transfer<'a> {
    cx: &'a Context,
    collection: Arc<Collection>,
    /// Its range is what is still to be committed.
    plan: Move,
    requests: Requests,
    progress: Listed<Progress>,
    pace: Pace,
    sessions: Sessions,
    pair: Option<Arc<Pair>>,
    /// The catalog's version after our latest change.
    version: Version,
    round: u64,
    proxy_left_at: Version,
    /// For the next slice.
    limit: Limit,
    slice: KeyRange,
    copied: Moved,
    /// What may differ within the slice: each `{_id}`, and keys.
    ids: HashSet<Document>,
    keys: BTreeSet<Key>,
    hold: Option<Hold>,
    patience: Duration,
    /// How long the latest hold spent on mending.
    sealing: Duration,
    /// A key of the chunk that the latest commit cut in two.
    joins: Option<Key>,
    cuts: Option<Key>,
    commits: u64,
    pub moved: Moved,
}

impl<'a> Transfer<'a> {
    pub fn new(
        cx: &'a Context,
        collection: Arc<Collection>,
        plan: Move,
        options: MoveOptions,
    ) -> Transfer<'a> {
        Transfer {
            cx,
            requests: Requests::new(),
            progress: cx.board.progress(plan.id, &collection.namespace, &plan.from, Some(&plan.to)),
            pace: Pace::new(options),
            sessions: Sessions::default(),
            pair: None,
            version: 0,
            round: 0,
            proxy_left_at: 0,
            limit: SMALL_SLICE,
            slice: plan.range.clone(),
            copied: Moved::default(),
            ids: HashSet::new(),
            keys: BTreeSet::new(),
            hold: None,
            patience: Duration::from_millis(PATIENCE_MS),
            sealing: Duration::ZERO,
            joins: None,
            cuts: None,
            commits: 0,
            moved: Moved::default(),
            collection,
            plan,
        }
    }

    pub async fn run(&mut self) -> Result<()> {
        let requests = self.requests.clone();
        match drive(self.cx, Migration::new(MAX_ABORTED_HOLDS), self, &requests).await? {
            Outcome::Moved => Ok(()),
            Outcome::Stopped | Outcome::Starved => Err(Error::new(
                Code::LOCK_BUSY,
                format!(
                    "long writes or transactions outlasted {MAX_ABORTED_HOLDS} holds in a row; try again later"
                ),
            )),
        }
    }

    pub fn has_committed(&self) -> bool {
        self.commits > 0
    }

    async fn begin(&mut self) -> Result<()> {
        let (cx, collection, Move { id, from, to, range }) = (self.cx, &*self.collection, &self.plan);
        let donor = Side::require(cx, from, collection, &self.requests).await?;
        mirror_collection(cx, &collection.namespace, from, to).await?;
        let recipient = Side::require(cx, to, collection, &self.requests).await?;
        // From here on, clean-up may take whatever is in the range for a copy.
        if !recipient.is_empty_in(range).await? {
            return Err(foreign_documents(&recipient));
        }
        self.pair = Some(Arc::new(Pair { by: *id, donor, recipient }));
        let namespace = collection.namespace.clone();
        self.version = cx.propose(MoveChange::Begin { namespace, plan: self.plan.clone() }).await?;
        self.proxy_left_at = cx.catalog().marks.proxy_left_at;
        Ok(())
    }

    async fn copy(&mut self, pair: &Pair) -> Result<Slice> {
        if self.commits == 1 || (self.commits == 0 && self.collection.unsplittable) {
            let left = estimate_bytes(&pair.donor, &self.plan.range).await;
            self.progress.update(|progress| progress.total_bytes = left.map(|left| progress.bytes + left));
        }
        let copying = pair.copy(&self.plan.range, self.limit, &mut self.pace, &self.progress);
        let (cut, ()) = try_join!(copying, self.sessions.carry(pair))?;
        self.copied = Moved { documents: cut.documents as u64, bytes: cut.bytes as u64 };
        self.cx.metrics.copied_documents.inc_by(self.copied.documents);
        self.cx.metrics.copied_bytes.inc_by(self.copied.bytes);
        (self.slice, self.ids) = (cut.slice, cut.collided.into_iter().collect());
        if !is_unnoted(pair) {
            self.limit.bytes = LARGE_SLICE.bytes.min(self.limit.bytes * 2);
            self.limit.documents = LARGE_SLICE.documents.min(self.limit.documents * 2);
        }
        Ok(Slice {
            last: self.slice.max == self.plan.range.max,
            large: cut.bytes > 2 * SMALL_SLICE.bytes || cut.documents > 2 * SMALL_SLICE.documents,
            unnoted: is_unnoted(pair),
        })
    }

    /// Notes on later slices are dropped: those writes have ended, so the copy will see them.
    async fn collect(&mut self, waits_for: WaitsFor) -> Result<Noted> {
        self.round += 1;
        let notes = Some(NotesWanted { move_id: self.plan.id, round: self.round });
        let barrier = Barrier { version: self.version, scopes: self.scopes(&self.slice), waits_for, notes };
        let mut all = self.cx.pass(barrier).await?;
        let left_at = self.cx.catalog().marks.proxy_left_at;
        all.extend((std::mem::replace(&mut self.proxy_left_at, left_at) != left_at).then(Notes::lost));
        let anything = all.iter().any(|notes| notes.anything);
        for notes in all {
            self.sessions.note(&notes);
            self.ids.extend(notes.ids);
            self.keys.extend(notes.keys.into_iter().filter(|key| self.slice.contains(key.order())));
        }
        if anything || self.keys.len() > MAX_NOTED_KEYS || !self.keys.iter().all(is_findable) {
            self.keys.clear();
            self.limit = SMALL_SLICE;
            return Ok(Noted::Anything);
        }
        Ok(if self.ids.len() + self.keys.len() > FEW_NOTES { Noted::Many } else { Noted::Few })
    }

    /// Returns the documents that still collide, whose `_id`s stay on the list.
    async fn mend(&mut self, pair: &Pair, extent: Extent, held: bool) -> Result<Vec<Collision>> {
        let (mut ids, keys) = (std::mem::take(&mut self.ids), Vec::from_iter(std::mem::take(&mut self.keys)));
        if pair.donor.capped {
            return pair.mend_in_order(&self.slice).await.map(|()| Vec::new());
        }
        ids.extend(match extent {
            Extent::Noted => pair.compare_keys(&self.slice, &keys).await?,
            Extent::Everything => {
                self.cx.metrics.comparisons.inc();
                pair.compare(&self.slice).await?
            }
        });
        let refused = |all: &[Collision]| all.iter().map(|it| id_of(it.document.doc())).collect::<Vec<_>>();
        let mut collisions = pair.mend(&self.slice, &Vec::from_iter(ids)).await?;
        if held {
            // Every stale copy is gone now, so what collides again is a true conflict.
            collisions = pair.mend(&self.slice, &refused(&collisions)).await?;
        }
        self.ids.extend(refused(&collisions));
        Ok(collisions)
    }

    async fn place_hold(&mut self) -> Result<()> {
        let (namespace, catalog) = (self.collection.namespace.clone(), self.cx.catalog());
        let last =
            catalog.collection(&namespace).ok().and_then(|it| it.chunks.overlapping(&self.slice).last());
        self.cuts = (last.filter(|chunk| chunk.range.max > self.slice.max))
            .map(|chunk| (&chunk.range.min).max(&self.slice.min).clone());
        let (id, slice, joins) = (self.plan.id, self.slice.clone(), self.joins.clone());
        let hold = self.hold.insert(Hold {
            attempt: Id::random(),
            scopes: vec![Scope::Ranges(namespace.clone(), vec![slice.clone()])],
            arbiter: Some(self.plan.from.clone()),
            patience_ms: self.patience.as_millis() as u64,
            on_commit: MoveChange::Commit { namespace, id, slice, joins }.into(),
        });
        self.version = self.cx.propose(HoldChange::Place(Box::new(hold.clone()))).await?;
        Ok(())
    }

    /// Brings the documents and the sessions up to the notes.
    async fn catch_up(&mut self, pair: &Pair, extent: Extent, held: bool) -> Result<Vec<Collision>> {
        let mut sessions = std::mem::take(&mut self.sessions);
        let (collisions, ()) = try_join!(self.mend(pair, extent, held), sessions.carry(pair))?;
        self.sessions = sessions;
        Ok(collisions)
    }

    async fn seal(&mut self, pair: &Pair, extent: Extent) -> Result<()> {
        let started = Instant::now();
        let (mut collisions, ()) = try_join!(self.catch_up(pair, extent, true), pair.donor.prove_primary())?;
        try_join!(pair.donor.confirm(), pair.recipient.confirm())?;
        self.sealing = started.elapsed();
        collisions.pop().map_or(Ok(()), |collision| Err(self.conflict(collision)))
    }

    fn conflict(&self, Collision { document, error }: Collision) -> Error {
        let (catalog, to) = (self.cx.catalog(), &self.plan.to);
        // The other document may be a copy that clean-up is about to delete.
        let passing = catalog.passing_copies(&self.collection.namespace, to, self.plan.id).next().is_some();
        let message = format!(
            "document {} conflicts with another on shard {to}, and both are left where they are: {error}",
            id_of(document.doc())
        );
        Error { code: if passing { Code::WRITE_CONFLICT } else { error.code }, message, ..error }
    }

    fn scopes(&self, range: &KeyRange) -> Vec<Scope> {
        vec![Scope::Ranges(self.collection.namespace.clone(), vec![range.clone()])]
    }
}

impl Steps for Transfer<'_> {
    async fn perform(&mut self, action: Action) -> Result<Event> {
        self.progress.update(|progress| progress.phase = phase(action));
        match (action, self.pair.clone()) {
            (Action::Begin, _) => self.begin().await?,
            (Action::AwaitReaders, _) => {
                self.cx.barrier(self.version, self.scopes(&self.plan.range), WaitsFor::Everything).await?;
            }
            (Action::Copy, Some(pair)) => return self.copy(&pair).await.map(Event::Copied),
            (Action::Collect, _) => return self.collect(WaitsFor::Nothing).await.map(Event::Noted),
            (Action::Mend(extent), Some(pair)) => drop(self.catch_up(&pair, extent, false).await?),
            (Action::Hold, _) => self.place_hold().await?,
            (Action::AwaitWriters, _) => return self.collect(WaitsFor::Writes).await.map(Event::Noted),
            (Action::Seal(extent), Some(pair)) => self.seal(&pair, extent).await?,
            (Action::End, _) if self.version == 0 => {}
            (Action::End, _) => {
                self.cx
                    .record(MoveChange::End {
                        namespace: self.collection.namespace.clone(),
                        id: self.plan.id,
                    })
                    .await;
            }
            _ => return Err(Error::internal(format!("a move cannot {action:?} now"))),
        }
        Ok(Event::Done)
    }

    fn hold(&self) -> Option<&Hold> {
        self.hold.as_ref()
    }

    fn decided(&mut self, winner: Decision) {
        let usual = Duration::from_millis(PATIENCE_MS);
        if winner == Decision::Abort {
            // Ask for more patience only where our own work needs it, never for a client's long write.
            self.patience = (self.sealing * 2).clamp(usual, MAX_PATIENCE);
            return;
        }
        self.moved.documents += self.copied.documents;
        self.moved.bytes += self.copied.bytes;
        self.commits += 1;
        (self.plan.range.min, self.joins, self.patience) = (self.slice.max.clone(), self.cuts.take(), usual);
    }
}

fn is_unnoted(Pair { donor, .. }: &Pair) -> bool {
    donor.expires || donor.adopted || donor.capped
}

fn phase(action: Action) -> &'static str {
    match action {
        Action::Begin => "preparing the recipient",
        Action::AwaitReaders => "waiting for older requests and cursors",
        Action::Copy => "copying",
        Action::Collect | Action::Mend(Extent::Noted) => "catching up with writes",
        Action::Mend(Extent::Everything) => "comparing the copy",
        Action::End => "undoing",
        _ => "committing",
    }
}

/// Only for showing progress, so it may fail.
async fn estimate_bytes(donor: &Side, range: &KeyRange) -> Option<u64> {
    let (min, max) = donor.index.as_ref().map(|index| index.bounds(range)).unzip();
    let size = doc! {
        "dataSize" => donor.namespace,
        "keyPattern" => donor.index.as_ref().map(|index| &index.pattern),
        "min" => min,
        "max" => max,
        "estimate" => true,
        "maxTimeMS" => 2000,
        "$db" => donor.namespace.db(),
    };
    donor.read(size).await.ok()?.get_i64("size").map(|size| size as u64)
}
