//! Searching and changing the expressions in a stage.

use shardgate_protocol::{Array, Builder, Doc, Document, Kind, Value, doc};

/// Whether `test` holds for the name and value of any element, at any depth.
pub(super) fn any<'a>(document: Doc<'a>, test: &mut impl FnMut(&'a str, Value<'a>) -> bool) -> bool {
    document.iter().any(|element| {
        test(element.key(), element.value) || element.value.children().is_some_and(|inside| any(inside, test))
    })
}

/// Whether any of these operators, or of these `$$variables`, may be used in `document`.
pub(super) fn mentions(document: &Document, words: &[&str]) -> bool {
    any(document.doc(), &mut |name, value| {
        words.contains(&name) || variable(value).is_some_and(|(variable, _)| words.contains(&variable))
    })
}

/// Splits `"$$name.path"` into `"$$name"` and `".path"`.
pub(super) fn variable(value: Value<'_>) -> Option<(&str, &str)> {
    let text = value.as_str().filter(|text| text.starts_with("$$"))?;
    Some(text.split_at(text.find('.').unwrap_or(text.len())))
}

/// What stands in for an expression, as the only value of a document.
pub(super) type Replacement = Option<Document>;

pub(super) fn replacement(value: impl shardgate_protocol::Put) -> Replacement {
    Some(doc! { "" => value })
}

/// A stage with each expression that `replace` knows replaced. Text that is only text stays:
/// that in `$literal`, and in a filter outside `$expr`.
pub(super) fn expressions(stage: Doc<'_>, replace: &impl Fn(Value<'_>) -> Replacement) -> Document {
    within(stage, false, "", replace)
}

fn within(
    document: Doc<'_>,
    in_filter: bool,
    parent: &str,
    replace: &impl Fn(Value<'_>) -> Replacement,
) -> Document {
    let mut out = Builder::with_capacity(document.as_bytes().len());
    for element in document {
        let (name, value) = (element.key(), element.value);
        let is_filter = match (in_filter, parent, name) {
            (true, _, "$expr") => false,
            (true, ..) => true,
            (_, _, "$match") | (_, "$geoNear", "query") | (_, "$graphLookup", "restrictSearchWithMatch") => {
                true
            }
            _ => false,
        };
        let is_text = matches!(name, "$literal" | "$const");
        match ((!is_filter && !is_text).then(|| replace(value)).flatten(), value.children()) {
            (Some(new), _) => out.put(element.name, new.get("")),
            (None, Some(children)) if !is_text => {
                let changed = within(children, is_filter, name, replace);
                match value.kind() {
                    Kind::Array => out.put(element.name, changed.doc().values().collect::<Array>()),
                    _ => out.put(element.name, changed),
                }
            }
            (None, _) => out.copy(element),
        };
    }
    out.finish()
}

pub(super) fn literal(value: impl shardgate_protocol::Put) -> Document {
    doc! { "$literal" => value }
}
