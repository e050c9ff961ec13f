//! What can be told of a statement without running it. Where in doubt, it may change anything.

use shardgate_protocol::{Builder, Doc, Element, Key, KeyField, KeyPattern, KeySet, Kind, Value, hash};

use super::statement::{Statement, Update};

/// The one key that all of a filter's documents have, and that an upsert starts from.
pub(super) struct Pinned<'a>(Vec<Value<'a>>);

impl<'a> Pinned<'a> {
    /// `keys` are those that the filter can match.
    pub fn by(filter: Doc<'a>, pattern: &KeyPattern, keys: &KeySet) -> Option<Pinned<'a>> {
        let [only] = keys.intervals() else { return None };
        let values: Vec<_> =
            pattern.fields().iter().map(|field| equality(filter, &field.path)).collect::<Option<_>>()?;
        let mut order = Vec::with_capacity(only.low.len());
        pattern.fields().iter().zip(&values).for_each(|(field, value)| field.encode(*value, &mut order));
        (only.is_prefix() && only.low == order).then_some(Pinned(values))
    }

    /// The key that `update` spells out in full, and the fields among which it stands.
    pub fn spelled(update: Update<'a>, pattern: &KeyPattern) -> Option<(Doc<'a>, Pinned<'a>)> {
        let within = |fields: Doc<'a>| {
            let values = pattern.fields().iter().map(|field| fields.get_path(&field.path));
            Some((fields, Pinned(values.collect::<Option<_>>()?)))
        };
        match update {
            Update::Replacement(document) => within(document),
            Update::Operators(all) => {
                ["$set", "$setOnInsert"].iter().find_map(|name| within(all.get_doc(name)?))
            }
            Update::Pipeline(_) => None,
        }
    }

    pub fn key(&self, pattern: &KeyPattern) -> Key {
        let mut key = Builder::new();
        for (field, value) in pattern.fields().iter().zip(&self.0) {
            if field.hashed {
                key.put(&field.path, hash::hash(*value));
            } else {
                key.put(&field.path, value);
            }
        }
        key.finish().into()
    }
}

/// The value that a filter requires `path` to equal.
pub(super) fn equality<'a>(filter: Doc<'a>, path: &str) -> Option<Value<'a>> {
    let found = filter.iter().find_map(|condition| match condition.key() {
        "$and" => condition.value.as_array()?.docs().find_map(|part| equality(part, path)),
        name if name != path => None,
        _ => match condition
            .value
            .as_doc()
            .filter(|value| value.first().is_some_and(|it| it.name.starts_with(b"$")))
        {
            Some(operators) => operators.get("$eq"),
            None => Some(condition.value).filter(|value| value.kind() != Kind::Regex),
        },
    });
    found.filter(|value| !matches!(value.kind(), Kind::Array | Kind::Undefined))
}

/// Whether a statement may give a document another key than it has or, if `inserting`, than the pinned one.
pub(super) fn may_change_key(
    statement: &Statement<'_>,
    pattern: &KeyPattern,
    pinned: Option<&Pinned<'_>>,
    inserting: bool,
) -> bool {
    let Some(update) = statement.update else { return false };
    let update = statement.supplied().filter(|_| inserting).map_or(update, Update::Replacement);
    let changes = |(place, field): (usize, &KeyField)| {
        let stays =
            |value: Value<'_>| pinned.is_some_and(|pinned| pinned.0[place] == value) && !is_stamped(value);
        !overlap("_id", &field.path) && changes(update, &field.path, inserting, stays)
    };
    pattern.fields().iter().enumerate().any(changes)
}

/// Whether `update` may change `path`, in a document that is there or, if `inserting`, in a new one.
/// `stays` says that a value is the one which the path already has.
pub(super) fn changes(
    update: Update<'_>,
    path: &str,
    inserting: bool,
    stays: impl Fn(Value<'_>) -> bool,
) -> bool {
    match update {
        Update::Replacement(document) => !document.get_path(path).is_some_and(stays),
        Update::Pipeline(stages) => {
            stages.docs().flatten().any(|stage| stage_changes(stage.key(), stage.value, path))
        }
        Update::Operators(operators) => operators.iter().any(|operator| {
            operator.value.as_doc().unwrap_or_default().iter().any(|target| match operator.key() {
                "$setOnInsert" if !inserting => false,
                "$rename" => {
                    overlap(target.key(), path) || target.value.as_str().is_some_and(|to| overlap(to, path))
                }
                _ if !overlap(target.key(), path) => false,
                "$set" | "$setOnInsert" => {
                    let value = match path.strip_prefix(target.key()) {
                        Some("") => Some(target.value),
                        Some(rest) => target.value.as_doc().and_then(|parent| parent.get_path(&rest[1..])),
                        None => None,
                    };
                    !value.is_some_and(&stays)
                }
                _ => true,
            })
        }),
    }
}

fn stage_changes(name: &str, argument: Value<'_>, path: &str) -> bool {
    let fields = argument.children().unwrap_or_default();
    match name {
        "$set" | "$addFields" => fields.iter().any(|field| overlap(field.key(), path)),
        "$unset" => {
            fields.values().chain([argument]).filter_map(Value::as_str).any(|field| overlap(field, path))
        }
        "$project" => {
            let is = |value: Value<'_>, on| {
                (value.kind() == Kind::Bool || value.kind().is_number()) && value.is_true() == on
            };
            match fields.iter().find(|field| overlap(field.key(), path)) {
                Some(field) => !(is(field.value, true) && field.name.len() <= path.len()),
                None => !fields.iter().any(|field| field.key() != "_id" && is(field.value, false)),
            }
        }
        "$replaceRoot" => fields.get("newRoot").is_none_or(|root| stage_changes("$replaceWith", root, path)),
        "$replaceWith" => {
            // `$mergeObjects` of the document itself and of fields that are spelled out.
            let parts = fields.get_array("$mergeObjects").unwrap_or_default();
            let is_root = |part: Value<'_>| part.as_str() == Some("$$ROOT");
            let is_apart = |field: Element<'_>| !field.name.starts_with(b"$") && !overlap(field.key(), path);
            let keeps =
                |part: Value<'_>| is_root(part) || part.as_doc().is_some_and(|it| it.iter().all(is_apart));
            !(parts.values().any(is_root) && parts.values().all(keeps))
        }
        _ => true,
    }
}

/// Whether the key is made of `_id` alone, so that no update can change it.
pub(super) fn is_of_id(pattern: &KeyPattern) -> bool {
    pattern.fields().iter().all(|field| overlap("_id", &field.path))
}

/// Whether one dotted path is the other or lies inside it.
pub(super) fn overlap(a: &str, b: &str) -> bool {
    a.split('.').zip(b.split('.')).all(|(a, b)| a == b)
}

/// In a document's top level, `mongod` stores the present time in place of this value.
pub(super) fn is_stamped(value: Value<'_>) -> bool {
    value.kind() == Kind::Timestamp && value.bytes() == [0; 8]
}

/// Whether running `update` on the same document twice may give two results.
pub(super) fn varies(update: Update<'_>) -> bool {
    match update {
        Update::Replacement(_) => false,
        Update::Operators(operators) => operators.has("$currentDate"),
        Update::Pipeline(stages) => {
            mentions(stages, &["$rand", "$function", "$$NOW", "$$CLUSTER_TIME", "$createUUID"])
        }
    }
}

/// Whether any name or string, at any depth, is one of `words`.
pub(super) fn mentions(document: Doc<'_>, words: &[&str]) -> bool {
    document.iter().any(|field| {
        words.contains(&field.key())
            || field.value.as_str().is_some_and(|text| words.contains(&text))
            || field.value.children().is_some_and(|children| mentions(children, words))
    })
}

#[cfg(test)]
mod tests {
    use shardgate_protocol::{Document, Put, array, doc};

    use super::*;

    /// Whether the update may change `a.b`, which is 1.
    fn may_change(update: impl Put) -> bool {
        let update = doc! { "u" => update };
        changes(Update::read(update.get("u").unwrap()).unwrap(), "a.b", false, |value| {
            value.as_i64() == Some(1)
        })
    }

    fn op(name: &str, path: &str, value: impl Put) -> Document {
        doc! { name => doc! { path => value } }
    }

    #[test]
    fn an_operator_changes_the_paths_above_and_below_its_own() {
        assert!(["a", "a.b", "a.b.c"].iter().all(|path| may_change(op("$inc", path, 1))));
        assert!(!["ab", "a.bc", "b"].iter().any(|path| may_change(op("$inc", path, 1))));
        assert!(may_change(op("$rename", "x", "a.b")));
        assert!(!may_change(op("$setOnInsert", "a.b", 2)));
    }

    #[test]
    fn setting_the_value_that_is_there_changes_nothing() {
        assert!(!may_change(op("$set", "a.b", 1)));
        assert!(!may_change(op("$set", "a", doc! { "b" => 1, "c" => 2 })));
        assert!(!may_change(op("a", "b", 1)));
        assert!(may_change(op("$set", "a", doc! { "c" => 1 })));
        assert!(may_change(op("$set", "a.b.c", 1)));
        assert!(may_change(doc! {}));
    }

    #[test]
    fn a_projection_changes_what_it_does_not_keep() {
        assert!(!may_change([op("$project", "a", 1)]));
        assert!(!may_change([op("$project", "x", 0)]));
        assert!(may_change([op("$project", "x", 1)]));
        assert!(may_change([op("$project", "a.b.c", 1)]));
        assert!(may_change([op("$project", "a", "$x")]));
        assert!(may_change([doc! { "$unset" => ["x", "a"] }]));
        assert!(may_change([doc! { "$replaceWith" => "$x" }]));
    }

    #[test]
    fn merging_into_the_document_changes_the_fields_that_are_merged() {
        let merging =
            |other: &dyn Put| may_change([op("$replaceWith", "$mergeObjects", array!["$$ROOT", other])]);
        assert!(!merging(&doc! { "x" => "$a" }));
        assert!(merging(&doc! { "a" => doc! { "c" => 1 } }));
        assert!(merging(&"$x"));
        assert!(merging(&doc! { "$arrayToObject" => "$x" }));
    }
}
