//! Dotted paths, read and written as `mongod`'s joins do.

use shardgate_protocol::{Doc, Document, Put, Value};

/// The values that a join takes from a document. An array at the end of the path gives its items.
pub(super) fn local_values<'a>(document: Doc<'a>, path: &str) -> Vec<Value<'a>> {
    let mut values = Vec::new();
    visit(document.as_value(), Some(path), &mut |end| match end.as_array() {
        Some(items) => values.extend(items.values()),
        None => values.push(end),
    });
    values
}

/// The values other than null for which `{path: {$eq: value}}` matches. The path has no numbers in it.
pub(super) fn matching_values<'a>(document: Doc<'a>, path: &str, each: &mut impl FnMut(Value<'a>)) {
    visit(document.as_value(), Some(path), &mut |end| {
        each(end);
        end.as_array().unwrap_or_default().values().for_each(&mut *each);
    });
}

fn visit<'a>(value: Value<'a>, path: Option<&str>, at_end: &mut impl FnMut(Value<'a>)) {
    let Some(path) = path else { return at_end(value) };
    let (name, rest) = split(path);
    match (value.as_array(), name.parse::<usize>().ok().filter(|index| index.to_string() == name)) {
        (Some(items), Some(index)) => {
            items.values().nth(index).into_iter().for_each(|item| visit(item, rest, at_end))
        }
        (Some(items), None) => items.docs().for_each(|item| visit(item.as_value(), Some(path), at_end)),
        (None, _) => value
            .as_doc()
            .and_then(|inside| inside.get(name))
            .into_iter()
            .for_each(|next| visit(next, rest, at_end)),
    }
}

/// Sets a path, or removes it if `value` is `None`. Anything on the way that is no document becomes one.
pub(super) fn with_path(document: Doc<'_>, path: &str, value: &impl Put) -> Document {
    match split(path) {
        (name, None) => document.with(name, value),
        (name, Some(rest)) => {
            document.with(name, with_path(document.get_doc(name).unwrap_or_default(), rest, value))
        }
    }
}

fn split(path: &str) -> (&str, Option<&str>) {
    path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)))
}
