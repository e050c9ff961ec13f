//! Reading documents from a side, in batches of bounded size.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use futures::stream::{self, BoxStream, StreamExt};
use shardgate_protocol::{
    Array, Builder, Doc, Document, Error, Key, KeyRange, Kind, Put, Result, Value, cursor, doc, predicate,
};

use super::side::Side;

const BATCH_BYTES: usize = 1 << 20;
const BATCH_DOCUMENTS: usize = 1024;
/// The size of the documents is not known before the first batch.
const FIRST_BATCH_DOCUMENTS: usize = 128;

/// The results of some `find` commands, one after the other.
pub(crate) struct Scan<'a> {
    side: &'a Side,
    finds: VecDeque<Document>,
    /// The open cursor, and the collection that it reads.
    cursor: Option<(i64, Document)>,
    batch: usize,
}

impl Side {
    /// The documents in `range`, in key order.
    pub fn scan(&self, range: &KeyRange) -> Scan<'_> {
        let Some(index) = &self.index else {
            return Scan::new(self, [self.command("find").put("hint", doc! { "$natural" => 1 }).finish()]);
        };
        let (min, max) = index.bounds(range);
        let below_max = self.indexed().put("min", min).put("max", max).finish();
        let can_be_max = range.max.is_max() && self.key.fields().iter().all(|field| !field.hashed);
        let at_max = can_be_max.then(|| self.indexed().put("filter", self.equal_to(&range.max)).finish());
        Scan::new(self, [below_max].into_iter().chain(at_max))
    }

    /// The documents with one of `keys`, which must be [findable](is_findable), and perhaps others.
    pub fn with_keys(&self, keys: &[Key]) -> Scan<'_> {
        let hashed = self.key.fields().iter().position(|field| field.hashed);
        let (Some(index), Some(hashed)) = (&self.index, hashed) else {
            let any: Array = keys.iter().map(|key| self.equal_to(key)).collect();
            return Scan::new(self, [self.indexed().put("filter", doc! { "$or" => any }).finish()]);
        };
        // No filter takes a hash, so each key needs a scan up to the next one.
        let finds = keys.iter().map(|key| {
            let mut next = Builder::new();
            next.extend(key.doc().iter().take(hashed));
            match key.doc().values().nth(hashed).and_then(Value::as_i64).and_then(|hash| hash.checked_add(1))
            {
                Some(hash) => next.put("", hash),
                None => next.put("", Value::MAX_KEY),
            };
            let (min, max) = (index.bound(key), index.bound(&Key::from(next.finish())));
            self.indexed().put("filter", self.equal_to(key)).put("min", min).put("max", max).finish()
        });
        Scan::new(self, finds)
    }

    /// The documents with one of `ids`, each given as `{_id: value}`.
    pub fn with_ids(&self, ids: &[Document]) -> Scan<'_> {
        let filter = id_filter(ids.iter().filter_map(|id| id.get("_id")));
        let mut scan = Scan::new(self, [self.command("find").put("filter", filter).finish()]);
        scan.batch = BATCH_DOCUMENTS;
        scan
    }

    pub async fn is_empty_in(&self, range: &KeyRange) -> Result<bool> {
        let mut scan = self.scan(range).with("projection", doc! { "_id" => 1 }).with("limit", 1);
        Ok(scan.next().await?.is_none())
    }

    /// Whether `document`, which was read here, has its key in `range`.
    pub fn holds_in(&self, range: &KeyRange, document: Doc<'_>) -> Result<bool> {
        Ok(range.contains(&self.order_of(document)?))
    }

    pub fn order_of(&self, document: Doc<'_>) -> Result<Vec<u8>> {
        let mut order = Vec::new();
        self.key.order_of(document, &mut order).map_err(|error| self.unplaceable(error, document))?;
        Ok(order)
    }

    pub fn unplaceable(&self, error: Error, document: Doc<'_>) -> Error {
        error.context(format_args!(
            "document {} of {} on shard {}",
            id_of(document),
            self.namespace,
            self.name
        ))
    }

    /// A `find` through the key's index. Without one, the key is `_id`, whose index has the default collation.
    fn indexed(&self) -> Builder {
        let mut find = self.command("find");
        if let Some(index) = &self.index {
            find.put("hint", &index.name).put("collation", doc! { "locale" => "simple" });
        }
        find
    }

    fn equal_to(&self, key: &Key) -> Document {
        let mut filter = Builder::new();
        for (field, value) in
            self.key.fields().iter().zip(key.doc().values()).filter(|(field, _)| !field.hashed)
        {
            filter.put(&field.path, doc! { "$eq" => value });
        }
        filter.finish()
    }
}

impl<'a> Scan<'a> {
    pub fn new(side: &'a Side, finds: impl IntoIterator<Item = Document>) -> Scan<'a> {
        Scan { side, finds: finds.into_iter().collect(), cursor: None, batch: FIRST_BATCH_DOCUMENTS }
    }

    /// Adds an option to every `find`.
    pub fn with(mut self, option: &str, value: impl Put) -> Scan<'a> {
        self.finds.iter_mut().for_each(|find| *find = find.with(option, &value));
        self
    }

    /// The next documents, never none of them.
    pub async fn next(&mut self) -> Result<Option<Vec<Document>>> {
        loop {
            let (command, find) = match self.cursor.take() {
                Some((id, find)) => {
                    let (collection, db) = (find.get("find"), find.get("$db"));
                    (
                        doc! { "getMore" => id, "collection" => collection, "batchSize" => self.batch, "$db" => db },
                        find,
                    )
                }
                None => match self.finds.pop_front() {
                    Some(find) => (self.opening(&find), find),
                    None => return Ok(None),
                },
            };
            let reply = self.side.read(command).await?;
            let documents = cursor::documents(&reply)?;
            self.cursor = cursor::id(&reply).filter(|id| *id != 0).map(|id| (id, find));
            if let Some(largest) = documents.iter().map(|document| document.as_bytes().len()).max() {
                self.side.largest.fetch_max(largest, Relaxed);
                self.batch = (BATCH_BYTES * documents.len() / cursor::batch(&reply).as_bytes().len())
                    .clamp(1, BATCH_DOCUMENTS);
                return Ok(Some(documents));
            }
        }
    }

    /// A default read concern of `majority` would miss writes that have been acknowledged.
    fn opening(&self, find: &Document) -> Document {
        find.without(&[])
            .put("batchSize", self.batch)
            .put("readConcern", doc! { "level" => "local" })
            .finish()
    }

    pub fn batches(self) -> BoxStream<'a, Result<Vec<Document>>> {
        stream::try_unfold(self, |mut scan| async { Ok(scan.next().await?.map(|batch| (batch, scan))) })
            .boxed()
    }

    pub async fn all(mut self) -> Result<Vec<Document>> {
        let mut all = Vec::new();
        while let Some(batch) = self.next().await? {
            all.extend(batch);
        }
        Ok(all)
    }

    /// Stops before the end.
    pub async fn close(&mut self) -> Result<()> {
        self.finds.clear();
        let Some((id, find)) = self.cursor.take() else { return Ok(()) };
        let kill = doc! { "killCursors" => find.get("find"), "cursors" => [id], "$db" => find.get("$db") };
        self.side.read(kill).await.map(drop)
    }
}

/// `mongod` refuses to compare with `undefined`.
pub(super) fn is_findable(key: &Key) -> bool {
    key.doc().values().all(|value| value.kind() != Kind::Undefined)
}

/// `{_id: value}`, in a buffer of its own.
pub(crate) fn id_of(document: Doc<'_>) -> Document {
    doc! { "_id" => document.get("_id") }
}

/// Matches these `_id`s. Run under the collection's default collation, it uses the `_id` index.
pub(super) fn id_filter<'a>(ids: impl Iterator<Item = Value<'a>>) -> Document {
    let (mut plain, mut any) = (Array::new(), Array::new());
    for id in ids.filter(|id| !matches!(id.kind(), Kind::Array | Kind::Regex | Kind::Undefined)) {
        match predicate::is_listable(id) {
            true => plain.push(id),
            false => any.push(doc! { "_id" => doc! { "$eq" => id } }),
        };
    }
    let plain = doc! { "_id" => doc! { "$in" => plain } };
    if any.is_empty() {
        plain
    } else {
        doc! { "$or" => *any.push(plain) }
    }
}
