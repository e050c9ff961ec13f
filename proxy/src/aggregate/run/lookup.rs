//! The queries that find a `$lookup`'s matches.

use std::collections::HashMap;

use shardgate_protocol::{Doc, Document, Kind, Result, Value, doc, order};

use super::path::matching_values;
use super::streams::read_up_to;
use super::{LARGE_BATCH, Run};
use crate::aggregate::constants::as_variables;
use crate::aggregate::plan::{Join, Lookup, Method};
use crate::aggregate::query::Query;
use crate::aggregate::stage::{Role, Stage};
use crate::cursor::BoxStream;

const BATCH_BYTES: usize = 8 << 20;
/// The most matches that one batch shares out, counting a document once for each key that it matches.
const BATCH_MATCHES: usize = 250_000;

/// The matches of one key.
pub(super) async fn fetch(run: &Run, join: &Join, key: &Document) -> Result<BoxStream> {
    let run =
        run.with_variables(as_variables(join.inputs.doc(), key.get_doc("inputs").unwrap_or_default()).doc());
    let mut values: Vec<Value<'_>> = values_of(key).values().collect();
    if values.is_empty() {
        values.push(Value::NULL);
    }
    run.open(query(join, &values), None).await
}

/// Whether a key's values match exactly the documents that hold them. Null also matches what is missing.
pub(super) fn is_batchable(key: &Document) -> bool {
    let values = values_of(key);
    !values.is_empty() && values.values().all(|value| !matches!(value.kind(), Kind::Null | Kind::Undefined))
}

/// The matches of each key, by one query, unless they are too many to hold.
pub(super) async fn fetch_batch(
    run: &Run,
    join: &Join,
    keys: &[Document],
) -> Result<Option<Vec<Vec<Document>>>> {
    let mut wanted_by = HashMap::<Vec<u8>, Vec<usize>>::new();
    let mut values = Vec::new();
    for (index, key) in keys.iter().enumerate() {
        for value in values_of(key).values() {
            let keys = wanted_by.entry(order::encoded(value)).or_default();
            values.extend(keys.is_empty().then_some(value));
            keys.push(index);
        }
    }
    let stream = run.open(query(join, &values), Some(LARGE_BATCH)).await?;
    let (documents, None) = read_up_to(stream, BATCH_BYTES).await? else { return Ok(None) };

    let mut matches = vec![Vec::new(); keys.len()];
    let (mut encoded, mut matched, mut count) = (Vec::new(), Vec::<usize>::new(), 0);
    for document in &documents {
        matching_values(document.doc(), foreign_field(join).unwrap_or_default(), &mut |value| {
            encoded.clear();
            order::encode(value, &mut encoded);
            matched.extend(wanted_by.get(&encoded).into_iter().flatten());
        });
        matched.sort_unstable();
        matched.dedup();
        count += matched.len();
        if count > BATCH_MATCHES {
            return Ok(None);
        }
        matched.drain(..).for_each(|key| matches[key].push(document.clone()));
    }
    Ok(Some(matches))
}

fn values_of(key: &Document) -> Doc<'_> {
    key.get_array("values").unwrap_or_default()
}

fn foreign_field(join: &Join) -> Option<&str> {
    match &join.method {
        Method::Lookup(Lookup { equality: Some((_, foreign)), .. }) => Some(foreign),
        _ => None,
    }
}

fn query(join: &Join, values: &[Value<'_>]) -> Query {
    let mut query = join.from.clone();
    if let Some(field) = foreign_field(join) {
        let must_lead =
            |first: &Stage| first.role == Role::Generates || matches!(first.name(), "$geoNear" | "$match");
        let at = usize::from(query.stages.first().is_some_and(must_lead));
        query.stages.insert(at, Stage::matching(equal_to_any(field, values).doc()));
    }
    query
}

pub(super) fn equal_to_any(field: &str, values: &[Value<'_>]) -> Document {
    let equal = |value: &Value<'_>| doc! { field => doc! { "$eq" => value } };
    // In `$in`, a regular expression is a pattern, and a document that starts with a dollar is an error.
    let is_special = |value: &Value<'_>| {
        value.kind() == Kind::Regex
            || value.as_doc().and_then(Doc::first).is_some_and(|first| first.name.starts_with(b"$"))
    };
    match values {
        [only] => equal(only),
        _ if values.iter().any(is_special) => doc! { "$or" => values.iter().map(equal).collect::<Vec<_>>() },
        _ => doc! { field => doc! { "$in" => values } },
    }
}
