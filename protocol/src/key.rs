//! Shard keys: the pattern, one document's key, and a range of keys.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Builder, Code, Doc, Document, Error, Kind, Put, Result, Value, hash, order};

/// The most fields in a shard key, as in an index.
const MAX_FIELDS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyField {
    /// Dotted.
    pub path: String,
    pub hashed: bool,
}

/// The fields that place a document. A descending field is placed like an ascending one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Document", into = "Document")]
pub struct KeyPattern {
    fields: Vec<KeyField>,
    declared: Document,
}

impl KeyPattern {
    pub fn parse(declared: Doc<'_>) -> Result<KeyPattern> {
        let refuse = |why: &str| Err(Error::bad_value(format!("invalid shard key {declared}: {why}")));
        let mut fields: Vec<KeyField> = Vec::new();
        for element in declared {
            let Ok(path) = str::from_utf8(element.name) else { return refuse("a field name is not UTF-8") };
            let hashed = element.value.as_str() == Some("hashed");
            if !hashed && !matches!(element.value.as_i64(), Some(1 | -1)) {
                return refuse("each field must be 1, -1 or \"hashed\"");
            }
            if path.split('.').any(|part| part.is_empty() || part.starts_with('$')) {
                return refuse("a field name is empty or starts with $");
            }
            if fields.iter().any(|earlier| earlier.path == path || (earlier.hashed && hashed)) {
                return refuse("a field is repeated, or more than one is hashed");
            }
            if fields.len() == MAX_FIELDS {
                return refuse("it has more than 32 fields");
            }
            fields.push(KeyField { path: path.into(), hashed });
        }
        if fields.is_empty() {
            return refuse("it has no fields");
        }
        Ok(KeyPattern { fields, declared: declared.to_document() })
    }

    /// `{_id: 1}`.
    pub fn by_id() -> KeyPattern {
        KeyPattern::parse(crate::doc! { "_id" => 1 }.doc()).expect("a valid key")
    }

    pub fn fields(&self) -> &[KeyField] {
        &self.fields
    }

    /// The pattern as the user wrote it.
    pub fn declared(&self) -> &Document {
        &self.declared
    }

    /// The pattern of an index whose order is the keys' order: `-1` becomes `1`.
    pub fn ascending(&self) -> Document {
        let mut index = Builder::new();
        for field in &self.fields {
            index.put(&field.path, if field.hashed { &"hashed" as &dyn Put } else { &1 });
        }
        index.finish()
    }

    /// Whether the index, as `listIndexes` gives it, lists every document once and in this key's order.
    pub fn is_served_by(&self, index: Doc<'_>) -> bool {
        let is_complete =
            !index.flag("sparse") && !index.flag("hidden") && !index.has("partialFilterExpression");
        let hashed = |value: Value<'_>| value.as_str() == Some("hashed");
        let mut fields = index.get_doc("key").unwrap_or_default().iter();
        let leads = self.fields.iter().all(|wanted| {
            fields.next().is_some_and(|field| {
                let ascends = field.value.as_f64().is_some_and(|direction| direction > 0.0);
                field.key() == wanted.path && if wanted.hashed { hashed(field.value) } else { ascends }
            })
        });
        is_complete
            && compares_bytes(index)
            && leads
            && fields
                .all(|it| !it.key().ends_with("$**") && (it.value.kind().is_number() || hashed(it.value)))
    }

    /// Whether each shard alone can keep the index unique, because equal entries have equal shard keys.
    /// As on `mongos`, `_id` is let through.
    pub fn can_enforce(&self, index: Doc<'_>) -> bool {
        let fields = Vec::from_iter(index.get_doc("key").unwrap_or_default().iter().map(|field| field.key()));
        let wanted = Vec::from_iter(self.fields.iter().map(|field| &*field.path));
        let is_unique = index.flag("unique") || index.flag("prepareUnique");
        !is_unique || fields == ["_id"] || (fields.starts_with(&wanted) && compares_bytes(index))
    }

    /// The key that places `document`.
    pub fn key_of(&self, document: Doc<'_>) -> Result<Key> {
        let mut values = Builder::new();
        for field in &self.fields {
            let value = field.value_in(document)?;
            if field.hashed {
                values.put(&field.path, hash::hash(value));
            } else {
                values.put(&field.path, value);
            }
        }
        Ok(Key::from(values.finish()))
    }

    /// Appends the [`Key::order`] of `document`'s key, without building the key.
    pub fn order_of(&self, document: Doc<'_>, out: &mut Vec<u8>) -> Result<()> {
        self.fields
            .iter()
            .try_for_each(|field| field.value_in(document).map(|value| field.encode(value, out)))
    }

    /// Reads a chunk bound as commands give it: every field by its dotted name, a hashed one as its hash.
    pub fn bound(&self, bound: Doc<'_>) -> Result<Key> {
        let refuse =
            |why| Err(Error::bad_value(format!("{bound} is not a bound for shard key {self}: {why}")));
        if bound.iter().count() != self.fields.len() {
            return refuse("it must name exactly the key's fields");
        }
        let mut values = Builder::new();
        for field in &self.fields {
            let Some(value) = bound.get(&field.path) else {
                return refuse("it must name exactly the key's fields");
            };
            match (value.kind(), value.as_i64()) {
                (Kind::Array, _) => return refuse("a value is an array"),
                (Kind::MinKey | Kind::MaxKey, _) => values.put(&field.path, value),
                (_, Some(hash)) if field.hashed => values.put(&field.path, hash),
                _ if field.hashed => return refuse("a hashed field takes a 64-bit hash"),
                _ => values.put(&field.path, value),
            };
        }
        Ok(Key::from(values.finish()))
    }

    /// Every key there is.
    pub fn whole_range(&self) -> KeyRange {
        KeyRange { min: self.pad(Doc::EMPTY, Value::MIN_KEY), max: self.pad(Doc::EMPTY, Value::MAX_KEY) }
    }

    /// The key whose first values are `prefix`'s and whose others are `filler`.
    pub fn pad(&self, prefix: Doc<'_>, filler: Value<'_>) -> Key {
        let mut given = prefix.values();
        let mut values = Builder::new();
        for field in &self.fields {
            match given.next() {
                Some(value) => values.put(&field.path, value),
                None => values.put(&field.path, filler),
            };
        }
        Key::from(values.finish())
    }
}

fn compares_bytes(index: Doc<'_>) -> bool {
    index.get_path("collation.locale").and_then(Value::as_str).is_none_or(|locale| locale == "simple")
}

impl KeyField {
    /// This field's value in `document`, before hashing. Missing is null.
    pub fn value_in<'a>(&self, document: Doc<'a>) -> Result<Value<'a>> {
        let mut value = document.as_value();
        for name in self.path.split('.') {
            value = value.as_doc().and_then(|doc| doc.get(name)).unwrap_or(Value::NULL);
            if value.kind() == Kind::Array {
                let message = format!("shard key field '{}' cannot be an array or lie inside one", self.path);
                return Err(Error::new(Code::SHARD_KEY_NOT_FOUND, message));
            }
        }
        Ok(value)
    }

    /// Appends this field's part of a key's order, hashing `value` if the field is hashed.
    pub fn encode(&self, value: Value<'_>, out: &mut Vec<u8>) {
        if self.hashed { order::encode_i64(hash::hash(value), out) } else { order::encode(value, out) }
    }
}

impl TryFrom<Document> for KeyPattern {
    type Error = Error;

    fn try_from(declared: Document) -> Result<KeyPattern> {
        KeyPattern::parse(declared.doc())
    }
}

impl From<KeyPattern> for Document {
    fn from(pattern: KeyPattern) -> Document {
        pattern.declared
    }
}

impl fmt::Display for KeyPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.declared.fmt(f)
    }
}

/// A point in the key space. Keys compare as MongoDB orders their values.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "Document", into = "Document")]
pub struct Key {
    order: Bytes,
    values: Document,
}

impl Key {
    /// The values under their dotted names, a hashed field's as its hash.
    pub fn doc(&self) -> Doc<'_> {
        self.values.doc()
    }

    /// Bytes that compare as the key does: see [`crate::order`].
    pub fn order(&self) -> &[u8] {
        &self.order
    }

    pub fn is_min(&self) -> bool {
        self.order.iter().all(|&byte| byte == order::tag(Kind::MinKey))
    }

    pub fn is_max(&self) -> bool {
        self.order.iter().all(|&byte| byte == order::tag(Kind::MaxKey))
    }
}

/// Takes the values as they stand; [`KeyPattern::bound`] checks a client's.
impl From<Document> for Key {
    fn from(values: Document) -> Key {
        let mut bytes = Vec::with_capacity(values.as_bytes().len());
        values.doc().values().for_each(|value| order::encode(value, &mut bytes));
        // Copied to size, as a catalog keeps a great many keys for a long time.
        Key { order: Bytes::copy_from_slice(&bytes), values: values.doc().to_document() }
    }
}

impl From<Key> for Document {
    fn from(key: Key) -> Document {
        key.values
    }
}

impl Put for Key {
    fn write(&self, out: &mut Vec<u8>) -> Option<Kind> {
        self.values.write(out)
    }
}

impl Borrow<[u8]> for Key {
    fn borrow(&self) -> &[u8] {
        &self.order
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Key) -> bool {
        self.order == other.order
    }
}

impl Eq for Key {}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Key) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Key {
    fn cmp(&self, other: &Key) -> Ordering {
        self.order.cmp(&other.order)
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.order().hash(state);
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.values, f)
    }
}

/// The keys in `[min, max)`. A range that ends at the greatest key holds that key too.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct KeyRange {
    pub min: Key,
    pub max: Key,
}

impl KeyRange {
    /// Whether the key with this [`Key::order`] is in the range.
    pub fn contains(&self, order: &[u8]) -> bool {
        self.min.order() <= order && (order < self.max.order() || self.max.is_max())
    }

    pub fn overlaps(&self, other: &KeyRange) -> bool {
        self.contains(other.min.order()) || other.contains(self.min.order())
    }

    pub fn covers(&self, other: &KeyRange) -> bool {
        self.min <= other.min && other.max <= self.max
    }

    pub fn intersection(&self, other: &KeyRange) -> Option<KeyRange> {
        self.overlaps(other).then(|| KeyRange {
            min: (&self.min).max(&other.min).clone(),
            max: (&self.max).min(&other.max).clone(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doc;

    #[test]
    fn a_unique_index_must_start_with_the_key_and_compare_bytes() {
        let key = KeyPattern::parse(doc! { "a" => "hashed" }.doc()).unwrap();
        let unique = |pattern: Document| doc! { "key" => pattern, "unique" => true };
        assert!(key.can_enforce(unique(doc! { "a" => -1, "b" => 1 }).doc()));
        assert!(key.can_enforce(doc! { "key" => doc! { "b" => 1 } }.doc()));
        assert!(!key.can_enforce(unique(doc! { "b" => 1, "a" => 1 }).doc()));
        assert!(!key.can_enforce(unique(doc! { "_id" => 1, "b" => 1 }).doc()));
        assert!(
            !key.can_enforce(unique(doc! { "a" => 1 }).with("collation", doc! { "locale" => "en" }).doc())
        );
    }
}
