//! Query filters that select or exclude key ranges exactly.
//!
//! Ordinary comparisons stop at a type's edge and follow the collation. These cross types, read
//! missing as null and ignore collation. `mongod` refuses them in upserts and positional projections.

use crate::{Array, Doc, Document, KeyPattern, KeyRange, Kind, Value, array, doc};

/// A filter for the documents whose keys are in none of the ranges. A range that comes with an `_id`
/// excludes only that one of its documents.
///
/// `collated` says that the command may run under a collation, which needs a slower form.
pub fn excluding<'a>(
    pattern: &KeyPattern,
    parts: impl IntoIterator<Item = (&'a KeyRange, Option<Value<'a>>)>,
    collated: bool,
) -> Document {
    doc! { "$expr" => doc! { "$not" => [in_any(pattern, parts, collated)] } }
}

/// A filter for the documents whose keys are in one of `ranges`.
pub fn inside<'a>(
    pattern: &KeyPattern,
    ranges: impl IntoIterator<Item = &'a KeyRange>,
    collated: bool,
) -> Document {
    doc! { "$expr" => in_any(pattern, ranges.into_iter().map(|range| (range, None)), collated) }
}

/// A filter for what both match. `filter`'s own fields stay at the top, where `$near` and `$text` need them.
pub fn and(filter: Doc<'_>, extra: Doc<'_>) -> Document {
    if extra.is_empty() {
        return filter.to_document();
    }
    let mut both = filter.without(&[]);
    // mongod takes a repeated top-level name as one more condition.
    both.put("$and", [extra]).finish()
}

/// Whether `$in` takes `value` for itself, and not for a pattern or an operator.
pub fn is_listable(value: Value<'_>) -> bool {
    let is_operator = value.as_doc().and_then(Doc::first).is_some_and(|first| first.name.starts_with(b"$"));
    value.kind() != Kind::Regex && !is_operator
}

fn in_any<'a>(
    pattern: &KeyPattern,
    parts: impl IntoIterator<Item = (&'a KeyRange, Option<Value<'a>>)>,
    collated: bool,
) -> Document {
    let key: Array = (pattern.fields().iter())
        .map(|field| {
            let value = format!("${}", field.path);
            if field.hashed {
                return doc! { "$toHashedIndexKey" => value };
            }
            // `$ifNull` would misplace BSON undefined.
            let missing = doc! { "$eq" => array![doc! { "$type" => value }, "missing"] };
            doc! { "$cond" => array![missing, Value::NULL, value] }
        })
        .collect();
    let by_bytes = collated && pattern.fields().iter().any(|field| !field.hashed);
    let encoded = |values: Array| doc! { "$_internalKeyStringValue" => doc! { "input" => values } };
    let has_id = |id| doc! { "$eq" => [encoded(array!["$_id"]), encoded(array![doc! { "$literal" => id }])] };
    let below = |bound: Doc<'_>| {
        let bound = doc! { "$literal" => bound.values().collect::<Array>() };
        if !by_bytes {
            return doc! { "$lt" => array!["$$key", bound] };
        }
        // Binary values compare by length first; encoding both orders of the pair equalises it.
        doc! { "$lt" => [encoded(array!["$$key", bound]), encoded(array![bound, "$$key"])] }
    };
    let each: Array = (parts.into_iter())
        .map(|(range, id)| {
            let from = (!range.min.is_min()).then(|| doc! { "$not" => [below(range.min.doc())] });
            let until = (!range.max.is_max()).then(|| below(range.max.doc()));
            doc! { "$and" => [from, until, id.map(has_id)] }
        })
        .collect();
    doc! { "$let" => doc! { "vars" => doc! { "key" => key }, "in" => doc! { "$or" => each } } }
}
