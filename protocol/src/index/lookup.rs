//! The index keys that a filter asks for. Whatever isn't understood gives none, and so a broadcast.

use super::{IndexSpec, has_text, is_simple, root};
use crate::{Doc, Document, Element, Kind, Value};

/// The most keys that one filter may ask for.
const MAX_KEYS: usize = 64;

/// Languages whose collations start from ICU's defaults for everything that makes strings equal.
const PLAIN_LOCALES: &[&str] =
    &["de", "en", "en_US", "es", "fr", "it", "ja", "nl", "pl", "pt", "ru", "sv", "tr", "zh"];

impl IndexSpec {
    /// Keys of which every document that matches `filter` under `collation` has one in this index.
    pub fn sought(&self, filter: Doc<'_>, collation: Option<Doc<'_>>) -> Option<Vec<Document>> {
        let conditions = conditions(filter);
        let collation = collation.filter(|collation| !is_simple(*collation));
        let comparable = collation.is_none_or(|collation| self.equates_like(collation));
        let mut keys = vec![Document::default()];
        for field in self.key.iter() {
            let on_field = conditions.iter().filter(|condition| condition.name == field.name);
            let values = on_field.filter_map(|condition| equal_to(condition.value)).min_by_key(Vec::len)?;
            let unlisted = |value: &Value<'_>| self.skips_object_ids && value.kind() == Kind::ObjectId;
            if keys.len() * values.len() > MAX_KEYS
                || values.iter().any(|value| unlisted(value) || (!comparable && has_text(*value)))
            {
                return None;
            }
            let extended =
                keys.iter().flat_map(|key| values.iter().map(|value| key.with(field.key(), value)));
            keys = extended.collect();
        }
        let same_collation = comparable && collation.is_some() == self.collation.is_some();
        (self.lists_every_match() && self.partial_follows(&conditions, &keys, same_collation)).then_some(keys)
    }

    /// A filter may match two fields in different items of one array, which no key pairs, and it
    /// reads a number in a path in more ways than an index does.
    fn lists_every_match(&self) -> bool {
        let paths: Vec<_> = self.key.iter().map(|field| field.key()).collect();
        let is_position = |name: &str| name.bytes().all(|byte| byte.is_ascii_digit());
        paths.iter().enumerate().all(|(at, path)| {
            !path.split('.').skip(1).any(is_position)
                && !paths[..at].iter().any(|other| root(other) == root(path))
        })
    }

    fn partial_follows(&self, given: &[Element<'_>], keys: &[Document], same_collation: bool) -> bool {
        let follows = |needed: Element<'_>| {
            let all = |holds: fn(Value<'_>) -> bool| {
                keys.iter().all(|key| key.get(needed.key()).is_some_and(holds))
            };
            let only = needed.value.as_doc().filter(|it| it.iter().count() == 1).unwrap_or_default();
            let repeated = given.iter().any(|it| it.name == needed.name && it.value == needed.value);
            (repeated && (same_collation || !has_text(needed.value)))
                || (only.flag("$exists") && all(|_| true))
                || (only.get_str("$type") == Some("string") && all(|value| value.kind() == Kind::String))
        };
        self.partial.as_ref().is_none_or(|partial| conditions(partial.doc()).into_iter().all(follows))
    }

    /// Whether strings that are equal under a command's collation are equal under the index's.
    fn equates_like(&self, given: Doc<'_>) -> bool {
        let Some(own) = &self.collation else { return false };
        let agrees = given
            .iter()
            .all(|field| own.get(field.key()).is_some_and(|value| crate::order::equal(value, field.value)));
        let plain = own.get_str("locale").is_some_and(|locale| PLAIN_LOCALES.contains(&locale));
        // What the command leaves out is the finest setting, but for the strength and the case level.
        let by_default = (given.has("strength") || own.get_i64("strength").is_some_and(|level| level <= 3))
            && (given.has("caseLevel") || !own.flag("caseLevel"))
            && (given.has("alternate") || own.get_str("alternate") != Some("shifted"));
        agrees && (given.iter().count() == own.iter().count() || (plain && by_default))
    }
}

/// The conditions that must all hold.
fn conditions(filter: Doc<'_>) -> Vec<Element<'_>> {
    let flatten = |condition| match condition {
        Element { name: b"$and", value, .. } => {
            value.as_array().unwrap_or_default().docs().flat_map(conditions).collect()
        }
        _ => vec![condition],
    };
    filter.iter().flat_map(flatten).collect()
}

/// The values of which a field must have one. Null, arrays and patterns match more than their own key.
fn equal_to(condition: Value<'_>) -> Option<Vec<Value<'_>>> {
    let operators =
        condition.as_doc().filter(|it| it.first().is_some_and(|first| first.name.starts_with(b"$")));
    let values = match operators {
        None => vec![condition],
        Some(operators) => match operators.get("$eq") {
            Some(value) => vec![value],
            None => operators.get_array("$in")?.values().take(MAX_KEYS + 1).collect(),
        },
    };
    let loose =
        |value: &Value<'_>| matches!(value.kind(), Kind::Null | Kind::Undefined | Kind::Array | Kind::Regex);
    (!values.iter().any(loose)).then_some(values)
}

#[cfg(test)]
mod tests {
    use super::super::tests::spec;
    use crate::{Value, array, doc};

    #[test]
    fn equality_and_in_give_every_combination() {
        let index = spec(doc! { "a" => 1, "b" => 1 }, doc! {});
        let filter = doc! { "$and" => [doc! { "b" => doc! { "$in" => [1, 2] } }], "a" => "x", "c" => 1 };
        let expected = vec![doc! { "a" => "x", "b" => 1 }, doc! { "a" => "x", "b" => 2 }];
        assert_eq!(index.sought(filter.doc(), None), Some(expected));
        assert_eq!(index.sought(doc! { "a" => "x" }.doc(), None), None);
    }

    #[test]
    fn values_that_match_more_than_their_key_are_not_looked_up() {
        let index = spec(doc! { "a" => 1 }, doc! {});
        for filter in [
            doc! { "a" => Value::NULL },
            doc! { "a" => [1] },
            doc! { "a" => doc! { "$in" => array![1, Value::NULL] } },
            doc! { "a" => doc! { "$gt" => 1 } },
            doc! { "$or" => [doc! { "a" => 1 }, doc! { "b" => 1 }] },
        ] {
            assert_eq!(index.sought(filter.doc(), None), None, "{filter}");
        }
        let paired = spec(doc! { "a.x" => 1, "a.y" => 1 }, doc! {});
        assert_eq!(paired.sought(doc! { "a.x" => 1, "a.y" => 2 }.doc(), None), None);
    }

    #[test]
    fn a_partial_index_serves_only_filters_that_imply_its_own() {
        let partial = doc! { "a" => doc! { "$type" => "string" }, "live" => true };
        let index = spec(doc! { "a" => 1 }, doc! { "partialFilterExpression" => partial });
        assert!(index.sought(doc! { "a" => "x", "live" => true }.doc(), None).is_some());
        assert!(index.sought(doc! { "a" => 1, "live" => true }.doc(), None).is_none());
        assert!(index.sought(doc! { "a" => "x" }.doc(), None).is_none());
    }

    #[test]
    fn strings_are_looked_up_only_under_a_collation_that_equates_no_more() {
        let own = doc! { "locale" => "en", "strength" => 2, "caseLevel" => false, "version" => "57.1" };
        let collated = spec(doc! { "a" => 1 }, doc! { "collation" => own });
        let filter = doc! { "a" => "x" };
        let under = |strength: i32| doc! { "locale" => "en", "strength" => strength };
        assert!(collated.sought(filter.doc(), None).is_some());
        assert!(collated.sought(filter.doc(), Some(under(2).doc())).is_some());
        assert!(collated.sought(filter.doc(), Some(under(1).doc())).is_none());
        assert!(spec(doc! { "a" => 1 }, doc! {}).sought(filter.doc(), Some(under(2).doc())).is_none());
    }
}
