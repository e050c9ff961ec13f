//! Reads a random sample of a collection as the client, with only the fields that are needed.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use rand::seq::SliceRandom;
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Array, Builder, Code, Doc, Document, Error, Namespace, Result, cursor, doc, order};

use crate::Request;
use crate::gate::Ticket;
use crate::request::wrong_type;
use crate::target::Target;

const DEFAULT_SIZE: usize = 10_000;
const MAX_SIZE: usize = 100_000;
/// A shard reads whole documents to sample them, so fewer large ones are taken.
const READ_BYTES: u64 = 256 << 20;
const MIN_SIZE: usize = 100;
/// The most that the proxy keeps of them.
const KEPT_BYTES: usize = 64 << 20;
/// How many whole documents are looked at for their fields.
const EXAMPLES: usize = 50;
const IDS_AT_ONCE: usize = 1000;

#[derive(Default)]
pub(super) struct Sample {
    pub rows: Vec<Document>,
    /// Those that the rows were read with.
    pub fields: Vec<String>,
    /// Whether `rows` is in the order of insertion, which a clustered collection doesn't keep.
    pub ordered: bool,
    /// In the whole collection.
    pub total: u64,
    pub bytes: u64,
    pub options: Document,
    pub indexes: Vec<Document>,
}

#[derive(Clone, Copy)]
pub(super) enum Size {
    Documents(usize),
    Share(f64),
}

impl Size {
    pub fn wanted(request: &Request) -> Result<Size> {
        let rate = request.body().get("sampleRate");
        let rate = rate
            .map(|rate| rate.as_f64().ok_or_else(|| wrong_type(request.spec.name, "sampleRate", "a number")));
        match (request.count_option("sampleSize")?, rate.transpose()?) {
            (None, None) => Ok(Size::Documents(DEFAULT_SIZE)),
            (Some(size @ 1..), None) => Ok(Size::Documents(size)),
            (None, Some(rate)) if rate > 0.0 && rate <= 1.0 => Ok(Size::Share(rate)),
            _ => {
                Err(Error::bad_value("give either a sampleSize above 0, or a sampleRate above 0 and up to 1"))
            }
        }
    }

    fn of(self, total: u64, bytes: u64) -> usize {
        let wanted = match self {
            Size::Documents(size) => size,
            Size::Share(share) => (total as f64 * share).ceil() as usize,
        };
        let affordable = (READ_BYTES / (bytes / total.max(1)).max(1)) as usize;
        wanted.min(affordable.clamp(MIN_SIZE, MAX_SIZE))
    }
}

/// `choose` names the fields to read, given the indexes and a few whole documents.
pub(super) async fn take(
    request: &Request,
    namespace: &Namespace,
    size: Size,
    choose: impl FnOnce(&[Document], &[Document]) -> Vec<String>,
) -> Result<Sample> {
    let (ticket, route) = request.route(namespace, Doc::EMPTY, None).await?;
    let (reader, targets) = (Reader { request, ticket: &ticket, namespace }, &route.targets);
    let first = &targets.first().ok_or_else(|| Error::internal("a collection has no owner"))?.shard;
    let options = reader.options(first).await?;
    let indexes = reader.read(first, doc! { "listIndexes" => namespace.collection() }).await?;
    let sizes = try_join_all(Vec::from_iter(targets.iter().map(|target| reader.size(&target.shard)))).await?;
    let (total, bytes) = sizes.iter().fold((0, 0), |sum, size| (sum.0 + size.0, sum.1 + size.1));
    let wanted = size.of(total, bytes) as u64;
    let draws = targets
        .iter()
        .zip(&sizes)
        .map(|(it, size)| reader.ids(&it.shard, (wanted * size.0).div_ceil(total.max(1))));
    let ids = try_join_all(Vec::from_iter(draws)).await?;

    let fullest =
        targets.iter().zip(&ids).max_by_key(|(_, ids)| ids.len()).filter(|(_, ids)| !ids.is_empty());
    let Some((target, drawn)) = fullest else {
        let message = format!("{namespace} is empty, so there is nothing to judge a shard key by");
        return Err(Error::new(Code::ILLEGAL_OPERATION, message));
    };
    let examples = reader.fetch(target, &drawn[..drawn.len().min(EXAMPLES)], &Document::default()).await?;
    let fields = choose(&indexes, &examples);
    let projection = projection(&fields);
    let reads = targets
        .iter()
        .zip(&ids)
        .map(|(it, ids)| reader.rows(it, ids, &projection, KEPT_BYTES / targets.len()));
    let by_shard = try_join_all(Vec::from_iter(reads)).await?;
    let ordered = by_shard.iter().flatten().all(|row| row.get_i64("$recordId").is_some());
    Ok(Sample { rows: oldest_first(by_shard), fields, ordered, total, bytes, options, indexes })
}

struct Reader<'a> {
    request: &'a Request,
    ticket: &'a Ticket,
    namespace: &'a Namespace,
}

impl Reader<'_> {
    async fn options(&self, shard: &ShardName) -> Result<Document> {
        let (namespace, filter) = (self.namespace, doc! { "name" => self.namespace.collection() });
        let listed = self.read(shard, doc! { "listCollections" => 1, "filter" => filter }).await?.pop();
        let missing = || Error::new(Code::NAMESPACE_NOT_FOUND, format!("there is no collection {namespace}"));
        let entry = listed.ok_or_else(missing)?;
        match entry.get_str("type") {
            Some("view") => {
                let message = format!("{namespace} is a view; shard the collection that it reads");
                Err(Error::new(Code::COMMAND_NOT_SUPPORTED_ON_VIEW, message))
            }
            Some("timeseries") => Err(Error::unsupported("sharding a time-series collection")),
            _ => Ok(entry.get_doc("options").unwrap_or_default().to_document()),
        }
    }

    /// Documents and bytes.
    async fn size(&self, shard: &ShardName) -> Result<(u64, u64)> {
        let stats =
            self.aggregate(shard, crate::inspect::size_pipeline(), 1).await?.pop().unwrap_or_default();
        Ok((stats.get_i64("count").unwrap_or(0) as u64, stats.get_i64("size").unwrap_or(0) as u64))
    }

    /// Each as `{_id: value}`, once, in no order.
    async fn ids(&self, shard: &ShardName, count: u64) -> Result<Vec<Document>> {
        let pipeline = [
            doc! { "$sample" => doc! { "size" => count.max(1) } },
            doc! { "$project" => doc! { "_id" => 1 } },
        ];
        let mut ids = self.aggregate(shard, pipeline, count.max(1)).await?;
        let mut seen = BTreeSet::new();
        ids.retain(|id| seen.insert(order::encoded(id.doc().as_value())));
        ids.shuffle(&mut rand::rng());
        Ok(ids)
    }

    async fn rows(
        &self,
        target: &Target,
        ids: &[Document],
        projection: &Document,
        room: usize,
    ) -> Result<Vec<Document>> {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        for some in ids.chunks(IDS_AT_ONCE) {
            let batch = self.fetch(target, some, projection).await?;
            bytes += batch.iter().map(|row| row.as_bytes().len()).sum::<usize>();
            rows.extend(batch);
            if bytes > room {
                break;
            }
        }
        Ok(rows)
    }

    /// `$sample` doesn't tell a document's place in the collection, and `find` does.
    async fn fetch(&self, target: &Target, ids: &[Document], projection: &Document) -> Result<Vec<Document>> {
        let any: Array = ids.iter().map(|id| id.get("_id")).collect();
        let find = doc! {
            "find" => self.namespace.collection(),
            "filter" => target.filter(doc! { "_id" => doc! { "$in" => any } }.doc()),
            "projection" => projection,
            "showRecordId" => true,
            "batchSize" => ids.len(),
            "singleBatch" => true,
        };
        self.read(&target.shard, find).await
    }

    async fn aggregate(
        &self,
        shard: &ShardName,
        pipeline: [Document; 2],
        most: u64,
    ) -> Result<Vec<Document>> {
        let (collection, cursor) = (self.namespace.collection(), doc! { "batchSize" => most + 1 });
        self.read(shard, doc! { "aggregate" => collection, "pipeline" => pipeline, "cursor" => cursor }).await
    }

    /// The first batch.
    async fn read(&self, shard: &ShardName, command: Document) -> Result<Vec<Document>> {
        let reply = self.request.run(self.ticket, shard, command.with("$db", self.namespace.db())).await?;
        cursor::documents(&reply)
    }
}

/// `mongod` refuses a path beside its own ancestor.
fn projection(paths: &[String]) -> Document {
    let paths: BTreeSet<&str> = paths.iter().map(String::as_str).chain(["_id"]).collect();
    let mut projection = Builder::new();
    for path in
        paths.iter().filter(|path| !path.match_indices('.').any(|(end, _)| paths.contains(&path[..end])))
    {
        projection.put(path, 1);
    }
    projection.finish()
}

/// Record ids count up on each shard by itself, so the shards are interleaved by relative age.
fn oldest_first(by_shard: Vec<Vec<Document>>) -> Vec<Document> {
    let mut aged = Vec::new();
    for mut rows in by_shard {
        rows.sort_by_cached_key(|row| row.get_i64("$recordId"));
        let count = rows.len() as f64;
        aged.extend(rows.into_iter().enumerate().map(|(place, row)| (place as f64 / count, row)));
    }
    aged.sort_by(|a, b| a.0.total_cmp(&b.0));
    aged.into_iter().map(|(_, row)| row).collect()
}
