//! Sort keys, by which the proxy merges the shards' sorted streams.

use shardgate_protocol::{Array, Doc, Document, Value, array, doc};

use super::fields::{is_name, is_path};
use crate::aggregate::rewrite::{literal, mentions};
use crate::aggregate::stage::Stage;
use crate::cursor::SORT_KEY;

/// The specification of a `$sort` by fields alone.
pub(super) fn by_fields(stage: &Stage) -> Option<Doc<'_>> {
    stage.spec("$sort").filter(|spec| is_by_fields(*spec))
}

pub(super) fn is_by_fields(spec: Doc<'_>) -> bool {
    !spec.is_empty() && spec.iter().all(|by| is_path(by.key()) && matches!(by.value.as_i64(), Some(1 | -1)))
}

/// Attaches the key that `mongod` sorted by. It gives the right one only if nothing but `filters` came first.
pub(super) fn own_key(filters: &[Document]) -> Document {
    let key = doc! { "$meta" => "sortKey" };
    // A lookup by `_id` isn't sorted, and its one document has no key.
    match filters.iter().any(|filter| mentions(filter, &["_id"])) {
        true => attach(doc! { "$ifNull" => array![key, Array::new()] }),
        false => attach(key),
    }
}

/// Attaches one piece of metadata as the key.
pub(super) fn metadata_key(name: &str) -> Document {
    attach([doc! { "$meta" => name }])
}

/// Attaches a key that is worked out from the document, for the simple collation.
/// A dotted path has none, since it may pass through arrays in ways that no expression follows.
pub(super) fn computed_key(spec: Doc<'_>) -> Option<Document> {
    let mut parts = Array::new();
    for by in spec {
        if by.value.as_doc().is_some() {
            parts.push(by.value);
            continue;
        }
        let field = format!("${}", Some(by.key()).filter(|name| is_name(name))?);
        // An array sorts by its least item, or its greatest if descending; an empty one below null.
        let items = doc! { "$sortArray" => doc! { "input" => field, "sortBy" => 1 } };
        let item = doc! { if by.value.as_i64()? < 0 { "$last" } else { "$first" } => items };
        let of_array = doc! { "$cond" => array![doc! { "$size" => field }, item, literal(Value::UNDEFINED)] };
        parts.push(doc! { "$cond" => array![doc! { "$isArray" => field }, of_array, field] });
    }
    Some(attach(parts))
}

fn attach(key: impl shardgate_protocol::Put) -> Document {
    doc! { "$set" => doc! { SORT_KEY => key } }
}
