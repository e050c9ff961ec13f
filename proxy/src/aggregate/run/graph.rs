//! `$graphLookup`: a breadth-first search with one query for each level.

use std::collections::HashSet;

use shardgate_protocol::{Code, Doc, Document, Error, Kind, Result, Value, doc, order};

use super::lookup::equal_to_any;
use super::path::{local_values, with_path};
use super::streams::{bytes_of, read_up_to};
use super::{LARGE_BATCH, Run};
use crate::aggregate::plan::Graph;
use crate::aggregate::query::Query;
use crate::aggregate::stage::Stage;

const SEARCH_BYTES: usize = 32 << 20;
/// The most values in one query.
const QUERY_VALUES: usize = 5000;

/// Every document that can be reached from the key's start.
pub(super) async fn search(run: &Run, from: &Query, graph: &Graph, key: &Document) -> Result<Vec<Document>> {
    let start = key.get_path("inputs.start");
    let mut frontier = match start.and_then(Value::as_array) {
        Some(items) => items.to_document(),
        None => doc! { "0" => start },
    };
    let (mut reached, mut bytes) = (Vec::new(), 0);
    let (mut asked, mut visited) = (HashSet::new(), HashSet::new());
    for depth in 0..=graph.max_depth.unwrap_or(i64::MAX) {
        let values: Vec<Value<'_>> =
            frontier.doc().values().filter(|value| asked.insert(order::encoded(*value))).collect();
        if values.is_empty() {
            break;
        }
        let mut next = shardgate_protocol::Builder::new();
        for values in values.chunks(QUERY_VALUES) {
            let stages = vec![Stage::matching(filter(graph, values).doc())];
            let stream =
                run.open(Query { namespace: from.namespace.clone(), stages }, Some(LARGE_BATCH)).await?;
            let (documents, rest) = read_up_to(stream, SEARCH_BYTES).await?;
            for document in documents {
                if !visited.insert(order::encoded(document.get("_id").unwrap_or(document.doc().as_value()))) {
                    continue;
                }
                for value in local_values(document.doc(), &graph.connect_from) {
                    next.put("", value);
                }
                // The copy lets go of the reply, most of which may be documents that were seen before.
                let kept = match &graph.depth_field {
                    Some(path) => with_path(document.doc(), path, &depth),
                    None => document.doc().to_document(),
                };
                bytes += bytes_of(std::slice::from_ref(&kept));
                reached.push(kept);
            }
            if rest.is_some() || bytes > SEARCH_BYTES {
                let message =
                    "$graphLookup across shards reached its limit of 32 MB for one document's search";
                return Err(Error::new(Code::EXCEEDED_MEMORY_LIMIT, message));
            }
        }
        frontier = next.finish();
    }
    Ok(reached)
}

fn filter(graph: &Graph, values: &[Value<'_>]) -> Document {
    let connected = equal_to_any(&graph.connect_to, values);
    // Null connects to null, but not to a missing field.
    let has_null = values.iter().any(|value| value.kind() == Kind::Null);
    let present = has_null.then(|| doc! { graph.connect_to => doc! { "$exists" => true } });
    let restriction = Some(graph.restriction.doc()).filter(|filter| *filter != Doc::EMPTY);
    doc! { "$and" => shardgate_protocol::array![connected, present, restriction] }
}
