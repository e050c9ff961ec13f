//! The copy of a slice on the recipient: making it, and making it equal the donor again.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::{FutureExt, stream, try_join};
use parking_lot::Mutex;
use shardgate_protocol::{Code, Document, Error, Id, Key, KeyRange, Result};
use tokio::sync::mpsc;

use super::diff::Diff;
use super::pace::Pace;
use super::receipts::{Copied, Receipts};
use super::scan::{Scan, id_of};
use super::side::Side;
use super::write::Collision;
use crate::status::{Listed, Progress};

/// What a comparison may remember before it mends what it has found.
const DIFF_BYTES: usize = 32 << 20;
const MEND_BYTES: usize = 8 << 20;
const MEND_DOCUMENTS: usize = 512;
const KEYS_AT_ONCE: usize = 16;

pub(crate) struct Pair {
    pub by: Id,
    pub donor: Side,
    pub recipient: Side,
}

/// How much a slice takes before it ends at the next change of key.
#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub bytes: usize,
    pub documents: usize,
}

pub(super) struct Cut {
    pub slice: KeyRange,
    pub documents: usize,
    pub bytes: usize,
    /// Each `{_id}` that was refused. A scan is no snapshot, so the conflict may be with a stale copy.
    pub collided: Vec<Document>,
}

impl Pair {
    /// Copies the start of `range`, reading and inserting at once.
    pub(super) async fn copy(
        &self,
        range: &KeyRange,
        limit: Limit,
        pace: &mut Pace,
        progress: &Listed<Progress>,
    ) -> Result<Cut> {
        let (batches, mut scanned) = mpsc::channel(1);
        let read = async move {
            let (mut scan, mut cutter) = (self.donor.scan(range), Cutter::new(limit));
            while let Some(mut batch) = scan.next().await? {
                let before = cutter.bytes;
                let end = cutter.take(&self.donor, &mut batch)?;
                let (documents, bytes) = (batch.len() as u64, cutter.bytes - before);
                progress.update(|it| {
                    (it.documents, it.bytes) = (it.documents + documents, it.bytes + bytes as u64)
                });
                batches.send(batch).await.map_err(|_| Error::internal("the copy has stopped"))?;
                pace.rest(bytes, [&self.donor, &self.recipient]).await?;
                if let Some(end) = end {
                    return scan.close().await.map(|()| (end, cutter));
                }
            }
            Ok((range.max.clone(), cutter))
        };
        let collided = Mutex::new(Vec::new());
        let insert = |recipient: Arc<Side>, batch: Vec<Document>| {
            let collided = &collided;
            async move {
                let refused = self.put(&recipient, &range.min, &batch).await?;
                collided.lock().extend(refused.iter().map(|collision| id_of(collision.document.doc())));
                Ok(())
            }
        };
        let scanned = stream::poll_fn(|task| scanned.poll_recv(task).map(|batch| batch.map(Ok)));
        let inserts = self.recipient.write_each(scanned, insert).boxed();
        let ((max, Cutter { documents, bytes, .. }), ()) = try_join!(read, inserts)?;
        Ok(Cut {
            slice: KeyRange { min: range.min.clone(), max },
            documents,
            bytes,
            collided: collided.into_inner(),
        })
    }

    /// Compares all of `slice`. Returns the suspects that it has not mended on the way.
    pub(super) async fn compare(&self, slice: &KeyRange) -> Result<Vec<Document>> {
        self.diff(slice, [self.donor.scan(slice), self.recipient.scan(slice)]).await
    }

    pub(super) async fn compare_keys(&self, slice: &KeyRange, keys: &[Key]) -> Result<Vec<Document>> {
        let mut suspects = Vec::new();
        for keys in keys.chunks(KEYS_AT_ONCE) {
            suspects.extend(
                self.diff(slice, [self.donor.with_keys(keys), self.recipient.with_keys(keys)]).await?,
            );
        }
        Ok(suspects)
    }

    async fn diff(
        &self,
        slice: &KeyRange,
        [mut donor, mut recipient]: [Scan<'_>; 2],
    ) -> Result<Vec<Document>> {
        let (mut diff, mut ended, mut suspects) = (Diff::default(), [false; 2], Vec::new());
        while ended != [true; 2] {
            let [left, right] = &mut diff.queues;
            ended = try_join!(refill(&mut donor, left), refill(&mut recipient, right))?.into();
            diff.advance(ended);
            if diff.bytes() > DIFF_BYTES {
                let refused = self.mend(slice, &diff.take_suspects()).await?;
                suspects.extend(refused.iter().map(|collision| id_of(collision.document.doc())));
            }
        }
        suspects.extend(diff.take_suspects());
        Ok(suspects)
    }

    /// Makes a capped collection's copy equal the donor, in order too. Mending by `_id` would disturb that.
    pub(super) async fn mend_in_order(&self, slice: &KeyRange) -> Result<()> {
        let (mut donor, mut recipient) = (self.donor.scan(slice), self.recipient.scan(slice));
        let (mut wanted, mut present, mut stale) = (VecDeque::new(), VecDeque::new(), Vec::new());
        // Keep the copies that make up a start of the donor's sequence, and append the rest of it.
        while !refill(&mut recipient, &mut present).await? {
            refill(&mut donor, &mut wanted).await?;
            let copy = present.pop_front();
            if copy.as_ref() == wanted.front() {
                wanted.pop_front();
            } else {
                stale.extend(copy);
            }
            // Never the last of a batch, where the scan stands.
            if stale.len() >= MEND_DOCUMENTS && !present.is_empty() {
                self.remove(slice, &std::mem::take(&mut stale)).await?;
            }
        }
        self.remove(slice, &stale).await?;
        while !refill(&mut donor, &mut wanted).await? {
            if let Some(collision) =
                self.put(&self.recipient, &slice.min, &Vec::from_iter(wanted.drain(..))).await?.pop()
            {
                return Err(Error::new(Code::WRITE_CONFLICT, collision.error.message));
            }
        }
        Ok(())
    }

    /// Makes the recipient's `slice` agree with the donor's on each `{_id}`, but for the collisions returned.
    pub(super) async fn mend(&self, slice: &KeyRange, mut ids: &[Document]) -> Result<Vec<Collision>> {
        let mut collisions = Vec::new();
        while !ids.is_empty() {
            let fitting = MEND_BYTES / self.donor.largest.load(Relaxed).max(1);
            let (these, rest) = ids.split_at(fitting.clamp(1, MEND_DOCUMENTS).min(ids.len()));
            ids = rest;
            let (mut missing, mut stale) =
                try_join!(fetch(&self.donor, slice, these), fetch(&self.recipient, slice, these))?;
            let same: HashSet<Document> = HashSet::from_iter(&missing)
                .intersection(&HashSet::<&Document>::from_iter(&stale))
                .map(|&it| it.clone())
                .collect();
            missing.retain(|document| !same.contains(document));
            stale.retain(|document| !same.contains(document));
            self.remove(slice, &stale).await?;
            collisions.extend(self.put(&self.recipient, &slice.min, &missing).await?);
        }
        Ok(collisions)
    }

    async fn put(&self, recipient: &Side, slice_min: &Key, documents: &[Document]) -> Result<Vec<Collision>> {
        self.vouch(slice_min, documents, &[]).await?;
        let collisions = recipient.insert(documents, false).await?;
        let refused: Vec<Document> = collisions.iter().map(|collision| collision.document.clone()).collect();
        self.vouch(slice_min, &[], &refused).await.map(|()| collisions)
    }

    async fn remove(&self, slice: &KeyRange, stale: &[Document]) -> Result<()> {
        if stale.is_empty() {
            return Ok(());
        }
        if self.recipient.adopted {
            let copied = Copied::load(&self.recipient, self.by, slice).await?;
            if !stale.iter().all(|document| copied.contains(document))
                || self.recipient.delete_unchanged(stale).await? < stale.len() as u64
                    && !self.recipient.expires
            {
                return Err(foreign_documents(&self.recipient));
            }
        } else {
            self.recipient.delete_in(slice, stale).await?;
        }
        self.vouch(&slice.min, &[], stale).await
    }

    async fn vouch(&self, slice_min: &Key, added: &[Document], removed: &[Document]) -> Result<()> {
        let receipts = Receipts { by: self.by, slice_min };
        for side in [&self.donor, &self.recipient].into_iter().filter(|side| side.adopted) {
            receipts.record(side, added, removed).await?;
        }
        Ok(())
    }
}

pub(super) fn foreign_documents(side: &Side) -> Error {
    let message = format!(
        "shard {} holds documents of {} in the range that no move put there; \
         `shardgate check --repair` takes them to their owner",
        side.name, side.namespace
    );
    Error::new(Code::ILLEGAL_OPERATION, message)
}

/// Returns whether the scan has ended.
async fn refill(scan: &mut Scan<'_>, queue: &mut VecDeque<Document>) -> Result<bool> {
    if queue.is_empty() {
        queue.extend(scan.next().await?.unwrap_or_default());
    }
    Ok(queue.is_empty())
}

async fn fetch(side: &Side, slice: &KeyRange, ids: &[Document]) -> Result<Vec<Document>> {
    let mut documents = side.with_ids(ids).all().await?;
    // A key with an array is in no range. Where an index lists it in this one, it must stop the move.
    let mut failure = Ok(());
    documents.retain(|document| {
        side.holds_in(slice, document.doc()).unwrap_or_else(|error| {
            failure = Err(error);
            false
        })
    });
    failure.map(|()| documents)
}

/// Ends a slice between two keys, so that documents with one key move together.
struct Cutter {
    limit: Limit,
    bytes: usize,
    documents: usize,
    /// The key of the document that reached the limit.
    last_key: Option<Vec<u8>>,
}

impl Cutter {
    fn new(limit: Limit) -> Cutter {
        Cutter { limit, bytes: 0, documents: 0, last_key: None }
    }

    /// Counts `batch` in. If the slice ends within it, drops the rest and returns the bound.
    fn take(&mut self, donor: &Side, batch: &mut Vec<Document>) -> Result<Option<Key>> {
        for (place, document) in batch.iter().enumerate() {
            let document = document.doc();
            for field in donor.key.fields() {
                field.value_in(document).map_err(|error| donor.unplaceable(error, document))?;
            }
            if donor.index.is_some()
                && (self.bytes >= self.limit.bytes || self.documents >= self.limit.documents)
            {
                let key = donor.key.key_of(document)?;
                if key.order() > &self.last_key.get_or_insert_with(|| key.order().into())[..] && !key.is_max()
                {
                    batch.truncate(place);
                    return Ok(Some(key));
                }
            }
            self.bytes += document.as_bytes().len();
            self.documents += 1;
        }
        Ok(None)
    }
}
