//! Point reads, which ask for one value of one field, sharing one `$in`.
//!
//! A shared command only ever gives the plain answer. If it fails, is slow, or returns too much or anything
//! that wasn't asked for, each request is sent again alone and gets what it would have had.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use shardgate_backend::Login;
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Builder, Doc, Document, Kind, Namespace, Result, Value, doc, order};
use smallvec::SmallVec;

use super::Read;
use super::fields::{is_top_level, keeps};
use crate::coalesce::{Flight, Item, Queue, Turn};
use crate::gate::Ticket;
use crate::target::Target;
use crate::{Request, cursor};

/// With more documents than this for each value, sharing saves little and may read far more than limits ask.
const MATCHES_EACH: usize = 4;
/// No client can stop a shared command, so it must be short.
const SHARED_MILLIS: i32 = 1000;
/// How long reads of a shape go alone after a shared command has not suited them.
const SHUNNED_FOR: Duration = Duration::from_secs(10);
const MAX_SHUNNED: usize = 1024;

#[derive(Default)]
pub(crate) struct PointReads {
    queue: Queue<PointRead>,
    shunned: RwLock<HashMap<Shape, Instant>>,
}

/// What reads must have in common to share a command.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    namespace: Namespace,
    login: Login,
    field: SmallVec<[u8; 16]>,
    /// Those that go on the shared command.
    options: Document,
}

pub(crate) struct PointRead {
    request: Arc<Request>,
    /// Keeps barriers waiting until the shared command has ended, even if the client has gone.
    ticket: Ticket,
    key: (ShardName, Shape),
}

pub(super) enum Outcome {
    /// Every match on the shard, whatever the read's limit.
    Found(Vec<Document>),
    /// Send it alone, and hold the flight meanwhile.
    Alone(Option<Flight<PointRead>>),
}

pub(super) async fn share(read: &Read<'_>, shape: Option<&Shape>, target: &Target) -> Outcome {
    let Some(shape) = shape.filter(|_| target.hidden.is_none()) else { return Outcome::Alone(None) };
    let (request, key) = (read.request, || (target.shard.clone(), shape.clone()));
    let item = || PointRead { request: request.clone(), ticket: read.ticket.clone(), key: key() };
    match request.proxy.point_reads.queue.enter(key(), item).await {
        Turn::Alone(flight) => Outcome::Alone(Some(flight)),
        Turn::Shared(Some(found)) => Outcome::Found(found),
        Turn::Shared(None) | Turn::Lost => Outcome::Alone(None),
    }
}

/// `None` unless this is a plain point read from a primary.
pub(super) fn shape(read: &Read<'_>) -> Option<Shape> {
    let (request, (field, value)) = (read.request, wanted(read.filter)?);
    // Only a sharded collection's default collation is known here.
    let by_bytes = read.route.collection.is_some() && !read.collated;
    match value.kind() {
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
            b"projection" if keeps(value.as_doc()?, field) => options.push(option),
            b"readConcern" if is_plain(value.as_doc()?) => options.push(option),
            _ => return None,
        }
    }
    let options =
        if options.is_empty() { Document::default() } else { Builder::new().extend(options).finish() };
    let shape = Shape {
        namespace: read.namespace.clone(),
        login: request.login.clone(),
        field: field.into(),
        options,
    };
    let shunned = request.proxy.point_reads.shunned.read();
    shunned.get(&shape).is_none_or(|since| since.elapsed() > SHUNNED_FOR).then_some(shape)
}

/// The top-level field and the value in `{field: value}` or `{field: {$eq: value}}`.
fn wanted(filter: Doc<'_>) -> Option<(&[u8], Value<'_>)> {
    fn only(doc: Doc<'_>) -> Option<(&[u8], Value<'_>)> {
        let mut fields = doc.iter();
        fields.next().filter(|_| fields.next().is_none()).map(|field| (field.name, field.value))
    }
    let (field, value) = only(filter).filter(|(field, _)| is_top_level(field))?;
    match value.as_doc() {
        Some(operators) => {
            only(operators).filter(|(name, _)| name == b"$eq").map(|(_, value)| (field, value))
        }
        None => Some((field, value)),
    }
}

fn is_plain(concern: Doc<'_>) -> bool {
    concern
        .iter()
        .all(|field| field.name == b"level" && matches!(field.value.as_str(), Some("local" | "majority")))
}

impl PointRead {
    fn value(&self) -> Value<'_> {
        self.request.body().get_doc("filter").and_then(wanted).map_or(Value::NULL, |(_, value)| value)
    }
}

impl Item for PointRead {
    type Key = (ShardName, Shape);
    /// Its matches, unless it has to be sent alone.
    type Outcome = Option<Vec<Document>>;

    const SLOW: Duration = Duration::from_millis(8);

    fn bytes(&self) -> usize {
        self.value().bytes().len()
    }

    async fn run(reads: Vec<PointRead>) -> Vec<Option<Vec<Document>>> {
        let (proxy, (shard, shape)) = (&reads[0].request.proxy, &reads[0].key);
        let values: Vec<_> = reads.iter().map(PointRead::value).collect();
        let limit = MATCHES_EACH * values.len() + 1;
        let fetched = fetch(&reads, &values, limit).await.ok().filter(|(_, found)| found.len() < limit);
        let Some((time, each)) =
            fetched.and_then(|(time, found)| Some((time, sort_out(&shape.field, &values, found)?)))
        else {
            let mut shunned = proxy.point_reads.shunned.write();
            if shunned.len() == MAX_SHUNNED {
                shunned.clear();
            }
            shunned.insert(shape.clone(), Instant::now());
            return vec![None; reads.len()];
        };
        proxy.metrics.coalesced.inc_by(reads.len() as u64);
        for read in &reads {
            read.request.note_reached(shard);
            read.request.note_time(time.doc());
        }
        each.into_iter().map(Some).collect()
    }
}

/// Runs the shared command, as a request of the same user that has no session. Returns its time too.
async fn fetch(reads: &[PointRead], values: &[Value<'_>], limit: usize) -> Result<(Document, Vec<Document>)> {
    // The newest ticket knows of every move that a majority read must not be older than.
    let PointRead { request, ticket, key: (shard, shape) } =
        reads.iter().max_by_key(|read| read.ticket.catalog().version).expect("a batch is never empty");
    let mut command = Builder::with_capacity(192 + 24 * values.len());
    command.put("find", shape.namespace.collection());
    command.put("filter", doc! { shape.field => doc! { "$in" => values } });
    command.put("limit", limit).put("batchSize", limit).put("maxTimeMS", SHARED_MILLIS);
    let command = command.extend(shape.options.iter()).put("$db", shape.namespace.db()).finish();
    let batch = Arc::new(request.derive(request.spec, command.clone())?);
    let found = cursor::collect(cursor::open(&batch, ticket, shard, command).await?).await?;
    Ok((doc! { "operationTime" => batch.operation_time() }, found))
}

/// The documents whose `field` is or lists each of `values`, unless one of `found` matches none.
fn sort_out(field: &[u8], values: &[Value<'_>], found: Vec<Document>) -> Option<Vec<Vec<Document>>> {
    let keys: Vec<_> = values.iter().map(|value| order::encoded(*value)).collect();
    let mut places: HashMap<&[u8], SmallVec<[usize; 2]>> =
        keys.iter().map(|key| (&key[..], SmallVec::new())).collect();
    let mut key = Vec::new();
    for (place, document) in found.iter().enumerate() {
        let held = document.iter().find(|element| element.name == field)?.value;
        let mut is_wanted = false;
        for value in held.as_array().unwrap_or_default().values().chain([held]) {
            key.clear();
            order::encode(value, &mut key);
            if let Some(places) = places.get_mut(&key[..]).filter(|places| places.last() != Some(&place)) {
                places.push(place);
                is_wanted = true;
            }
        }
        is_wanted.then_some(())?;
    }
    let matches = |key: &Vec<u8>| places[&key[..]].iter().map(|&place| found[place].clone()).collect();
    Some(keys.iter().map(matches).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_value_gets_the_documents_that_hold_it_once() {
        let values = doc! { "a" => 1, "b" => 2i64, "c" => 1.0, "d" => 3 };
        let values: Vec<_> = values.doc().values().collect();
        let (one, both) = (doc! { "x" => 1i64 }, doc! { "x" => [2, 1, 2] });
        let ones = vec![one.clone(), both.clone()];
        let expected = vec![ones.clone(), vec![both], ones.clone(), vec![]];
        assert_eq!(sort_out(b"x", &values, ones), Some(expected));
        for stranger in [doc! { "x" => [[1]] }, doc! { "y" => 1 }, doc! { "x" => 4 }] {
            assert_eq!(sort_out(b"x", &values, vec![one.clone(), stranger]), None);
        }
    }
}
