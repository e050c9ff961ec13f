//! Point reads that share one `$in`.
//!
//! A shared command only ever gives the plain answer. If it fails, or returns anything that can't be
//! told apart by `_id`, each request is sent again alone and gets what it would have had.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use shardgate_backend::Login;
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Builder, Doc, Document, Kind, Namespace, Result, Value, doc, order};
use smallvec::SmallVec;

use super::Read;
use crate::coalesce::{Flight, Item, Queue, Turn};
use crate::gate::Ticket;
use crate::target::Target;
use crate::{Request, cursor};

pub(crate) type PointReads = Queue<PointRead>;

pub(crate) struct PointRead {
    request: Arc<Request>,
    /// Keeps barriers waiting until the shared command has ended, even if the client has gone.
    ticket: Ticket,
    key: Key,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    shard: ShardName,
    namespace: Namespace,
    login: Login,
    /// The options that go on the shared command.
    options: Document,
}

pub(super) enum Outcome {
    Answered(Document),
    /// Send it alone, and hold the flight meanwhile.
    Alone(Option<Flight<PointRead>>),
}

pub(super) async fn share(read: &Read<'_>, target: &Target) -> Outcome {
    let request = read.request;
    let Some(options) = shareable(read).filter(|_| target.hidden.is_none()) else {
        return Outcome::Alone(None);
    };
    let (shard, namespace) = (target.shard.clone(), read.namespace.clone());
    let key = Key { shard, namespace, login: request.login.clone(), options };
    let item = || PointRead { request: request.clone(), ticket: read.ticket.clone(), key: key.clone() };
    match request.proxy.point_reads.enter(key.clone(), item).await {
        Turn::Alone(flight) => Outcome::Alone(Some(flight)),
        Turn::Shared(Some(reply)) => Outcome::Answered(reply),
        Turn::Shared(None) | Turn::Lost => Outcome::Alone(None),
    }
}

/// The options that others must have too, if this is a plain read of one `_id` from a primary.
fn shareable(read: &Read<'_>) -> Option<Document> {
    let request = read.request;
    // Only a sharded collection's default collation is known here.
    let by_bytes = read.route.collection.is_some() && !read.collated;
    match wanted_id(read.filter)?.kind() {
        _ if request.transaction.is_some() || !request.read_preference.is_primary() => return None,
        Kind::Int32 | Kind::Int64 | Kind::Double | Kind::ObjectId | Kind::Binary | Kind::Date => {}
        Kind::String if by_bytes => {}
        _ => return None,
    }
    let mut options = SmallVec::<[_; 4]>::new();
    for option in request.body().iter().skip(1) {
        let value = option.value;
        match option.name {
            b"filter" | b"lsid" | b"$db" | b"$clusterTime" | b"$readPreference" | b"maxTimeMS" => {}
            b"limit" | b"batchSize" if value.as_i64()? > 0 => {}
            b"singleBatch" if value.kind() == Kind::Bool => {}
            b"apiVersion" | b"apiStrict" | b"apiDeprecationErrors" => options.push(option),
            b"projection" if keeps_id(value.as_doc()?) => options.push(option),
            b"readConcern" if is_plain(value.as_doc()?) => options.push(option),
            _ => return None,
        }
    }
    Some(if options.is_empty() { Document::default() } else { Builder::new().extend(options).finish() })
}

/// The value in `{_id: value}` or `{_id: {$eq: value}}`.
fn wanted_id(filter: Doc<'_>) -> Option<Value<'_>> {
    fn only<'a>(doc: Doc<'a>, name: &[u8]) -> Option<Value<'a>> {
        let mut fields = doc.iter();
        fields.next().filter(|field| field.name == name && fields.next().is_none()).map(|field| field.value)
    }
    let value = only(filter, b"_id")?;
    value.as_doc().map_or(Some(value), |operators| only(operators, b"$eq"))
}

/// Whether a projection only includes or excludes fields, and leaves `_id` whole.
fn keeps_id(projection: Doc<'_>) -> bool {
    projection.iter().all(|field| {
        let is_flag = field.value.kind() == Kind::Bool || field.value.kind().is_number();
        let hides_id = field.name.starts_with(b"_id") && !(field.name == b"_id" && field.value.is_true());
        is_flag && !hides_id && !field.name.contains(&b'$')
    })
}

fn is_plain(concern: Doc<'_>) -> bool {
    concern
        .iter()
        .all(|field| field.name == b"level" && matches!(field.value.as_str(), Some("local" | "majority")))
}

impl PointRead {
    fn id(&self) -> Value<'_> {
        self.request.body().get_doc("filter").and_then(wanted_id).unwrap_or(Value::NULL)
    }
}

impl Item for PointRead {
    type Key = Key;
    /// The reply, unless the request has to be sent alone.
    type Outcome = Option<Document>;

    const SLOW: Duration = Duration::from_millis(8);

    fn bytes(&self) -> usize {
        self.id().bytes().len()
    }

    async fn run(reads: Vec<PointRead>) -> Vec<Option<Document>> {
        let ids: Vec<_> = reads.iter().map(PointRead::id).collect();
        let found =
            fetch(&reads, &ids).await.ok().and_then(|(batch, found)| Some((batch, by_id(&ids, found)?)));
        let Some((batch, found)) = found else { return vec![None; reads.len()] };
        batch.proxy.metrics.coalesced.inc_by(reads.len() as u64);
        let answer = |(read, found): (&PointRead, Option<Document>)| {
            read.request.note_reached(&read.key.shard);
            Some(cursor::whole_reply(&batch, &read.key.namespace, found.as_slice()))
        };
        reads.iter().zip(found).map(answer).collect()
    }
}

/// Runs the shared command, as a request of the same user that has no session and no deadline.
async fn fetch(reads: &[PointRead], ids: &[Value<'_>]) -> Result<(Arc<Request>, Vec<Document>)> {
    // The newest ticket knows of every move that a majority read must not be older than.
    let PointRead { request, ticket, key } =
        reads.iter().max_by_key(|read| read.ticket.catalog().version).expect("a batch is never empty");
    let mut command = Builder::with_capacity(160 + 24 * ids.len());
    command.put("find", key.namespace.collection()).put("filter", doc! { "_id" => doc! { "$in" => ids } });
    // One more than can match shows a view or a time series in which `_id` repeats.
    command.put("limit", ids.len() + 1).put("batchSize", ids.len() + 1);
    let command = command.extend(key.options.iter()).put("$db", key.namespace.db()).finish();
    let batch = Arc::new(request.derive(request.spec, command.clone())?);
    let found = cursor::collect(cursor::open(&batch, ticket, &key.shard, command).await?).await?;
    Ok((batch, found))
}

/// The document for each of `ids`, unless `found` has one that wasn't asked for or two with one `_id`.
fn by_id(ids: &[Value<'_>], found: Vec<Document>) -> Option<Vec<Option<Document>>> {
    let keys: Vec<_> = ids.iter().map(|id| order::encoded(*id)).collect();
    let mut documents: HashMap<&[u8], Option<Document>> = keys.iter().map(|key| (&key[..], None)).collect();
    let mut key = Vec::new();
    for document in found {
        key.clear();
        order::encode(document.get("_id")?, &mut key);
        if documents.get_mut(&key[..])?.replace(document).is_some() {
            return None;
        }
    }
    Some(keys.iter().map(|key| documents[&key[..]].clone()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_id_gets_the_document_that_equals_it() {
        let ids = doc! { "a" => 1, "b" => 2i64, "c" => 1.0 };
        let ids: Vec<_> = ids.doc().values().collect();
        let one = doc! { "_id" => 1i64, "x" => "y" };
        assert_eq!(by_id(&ids, vec![one.clone()]), Some(vec![Some(one.clone()), None, Some(one.clone())]));
        assert_eq!(by_id(&ids, vec![one.clone(), one]), None);
        assert_eq!(by_id(&ids, vec![doc! { "_id" => [1, 2] }]), None);
        assert_eq!(by_id(&ids, vec![doc! { "x" => 1 }]), None);
    }

    #[test]
    fn only_projections_that_keep_the_id_are_shared() {
        assert!(keeps_id(doc! { "a" => 1, "_id" => true }.doc()));
        assert!(keeps_id(doc! { "a.b" => 0 }.doc()));
        for other in [doc! { "_id" => 0 }, doc! { "_id.a" => 1 }, doc! { "a.$" => 1 }, doc! { "_id" => "$a" }]
        {
            assert!(!keeps_id(other.doc()), "{other}");
        }
    }
}
