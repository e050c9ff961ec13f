//! Borrowed and shared documents.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Builder, Kind, Put, Value, find_nul, read_length, validate};
use crate::{Code, Error, Result};

const EMPTY: &[u8] = &[5, 0, 0, 0, 0];

/// A borrowed document or array. Iteration stops at the first malformed element.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Doc<'a>(pub(super) &'a [u8]);

/// A document that owns a share of its buffer, so cloning and [`Document::share`] copy nothing.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Document(pub(super) Bytes);

/// A name and a value, with the bytes of both for copying verbatim.
#[derive(Clone, Copy, Debug)]
pub struct Element<'a> {
    pub name: &'a [u8],
    pub value: Value<'a>,
    pub(super) raw: &'a [u8],
}

#[derive(Clone)]
pub struct Elements<'a>(pub(super) &'a [u8]);

impl<'a> Element<'a> {
    /// The name as text; one that is not UTF-8 reads as U+FFFD, which matches no keyword.
    pub fn key(&self) -> &'a str {
        str::from_utf8(self.name).unwrap_or("\u{fffd}")
    }
}

impl<'a> Iterator for Elements<'a> {
    type Item = Element<'a>;

    #[inline]
    fn next(&mut self) -> Option<Element<'a>> {
        let (&tag, rest) = self.0.split_first()?;
        let kind = Kind::from_byte(tag)?;
        let name = &rest[..find_nul(rest)?];
        let start = name.len() + 2;
        let (raw, rest) = self.0.split_at(start + kind.measure(&self.0[start..])?);
        self.0 = rest;
        Some(Element { name, value: Value { kind, bytes: &raw[start..] }, raw })
    }
}

impl<'a> IntoIterator for Doc<'a> {
    type Item = Element<'a>;
    type IntoIter = Elements<'a>;

    fn into_iter(self) -> Elements<'a> {
        self.iter()
    }
}

impl<'a> Doc<'a> {
    pub const EMPTY: Doc<'static> = Doc(EMPTY);

    /// Checks the length and the terminator only.
    pub fn framed(bytes: &'a [u8]) -> Option<Self> {
        (bytes.len() >= 5 && read_length(bytes) == Some(bytes.len()) && bytes.ends_with(&[0]))
            .then_some(Doc(bytes))
    }

    /// Checks every element at every depth, up to [`crate::MAX_DEPTH`].
    pub fn validate(self) -> Result<()> {
        validate::document(self, 1)
    }

    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    pub fn is_empty(self) -> bool {
        self.0.len() == EMPTY.len()
    }

    pub fn iter(self) -> Elements<'a> {
        Elements(&self.0[4..self.0.len() - 1])
    }

    pub fn first(self) -> Option<Element<'a>> {
        self.iter().next()
    }

    pub fn values(self) -> impl Iterator<Item = Value<'a>> + Clone {
        self.iter().map(|element| element.value)
    }

    /// The values that are documents.
    pub fn docs(self) -> impl Iterator<Item = Doc<'a>> + Clone {
        self.values().filter_map(Value::as_doc)
    }

    pub fn as_value(self) -> Value<'a> {
        Value { kind: Kind::Document, bytes: self.0 }
    }

    /// These elements as the items of an array.
    pub fn as_array_value(self) -> Value<'a> {
        Value { kind: Kind::Array, bytes: self.0 }
    }

    /// The first element of this name.
    pub fn get(self, name: &str) -> Option<Value<'a>> {
        self.iter().find(|element| element.name == name.as_bytes()).map(|element| element.value)
    }

    /// Follows a dotted path through documents (not arrays).
    pub fn get_path(self, path: &str) -> Option<Value<'a>> {
        path.split('.').try_fold(self.as_value(), |value, name| value.as_doc()?.get(name))
    }

    pub fn to_document(self) -> Document {
        Document(Bytes::copy_from_slice(self.0))
    }

    /// A copy without the named elements, open for more.
    pub fn without(self, names: &[&str]) -> Builder {
        let mut builder = Builder::with_capacity(self.0.len() + 64);
        builder.extend(self.iter().filter(|e| !names.iter().any(|name| name.as_bytes() == e.name)));
        builder
    }

    /// A copy with `name` replaced where it stands, or added last.
    pub fn with(self, name: &str, value: impl Put) -> Document {
        let mut builder = Builder::with_capacity(self.0.len() + 64);
        let mut elements = self.iter();
        builder.extend(elements.by_ref().take_while(|element| element.name != name.as_bytes()));
        builder.put(name, value);
        builder.extend(elements.filter(|element| element.name != name.as_bytes()));
        builder.finish()
    }

    pub fn to_bson(self) -> Result<bson::Document> {
        bson::Document::from_reader(self.0).map_err(|error| Error::new(Code::INVALID_BSON, error.to_string()))
    }
}

/// Typed look-ups, the same on both kinds of document. A value of another type reads as absent.
macro_rules! getters {
    ($life:lifetime, $($this:tt)+) => {
        getters!(@each ($($this)+)
            get_str -> Option<&$life str> = as_str;
            get_doc -> Option<Doc<$life>> = as_doc;
            get_array -> Option<Doc<$life>> = as_array;
            get_i64 -> Option<i64> = as_i64;
            get_f64 -> Option<f64> = as_f64;
            get_bool -> Option<bool> = as_bool;
        );
    };
    (@each $this:tt $($name:ident -> $out:ty = $read:ident;)+) => { $(getters!(@one $this $name $out, $read);)+ };
    (@one ($($this:tt)+) $name:ident $out:ty, $read:ident) => {
        pub fn $name(self: $($this)+, name: &str) -> $out {
            self.get(name)?.$read()
        }
    };
}

impl<'a> Doc<'a> {
    getters!('a, Self);

    pub fn has(self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// Whether `name` is there and [true](Value::is_true).
    pub fn flag(self, name: &str) -> bool {
        self.get(name).is_some_and(Value::is_true)
    }
}

impl<'a> Document {
    getters!('a, &'a Self);
}

impl Document {
    /// Checks the length and the terminator only; see [`Doc::validate`].
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self> {
        let bytes = bytes.into();
        match Doc::framed(&bytes) {
            Some(_) => Ok(Document(bytes)),
            None => Err(Error::new(Code::INVALID_BSON, "a BSON document's length does not match its bytes")),
        }
    }

    pub fn from_bson(document: &bson::Document) -> Result<Self> {
        Self::from_bytes(
            document.to_vec().map_err(|error| Error::new(Code::INVALID_BSON, error.to_string()))?,
        )
    }

    pub fn doc(&self) -> Doc<'_> {
        Doc(&self.0)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn into_bytes(self) -> Bytes {
        self.0
    }

    /// Keeps `part` without copying if it lies inside this document, which keeps the whole buffer alive.
    pub fn share(&self, part: Doc<'_>) -> Document {
        if self.0.as_ptr_range().contains(&part.0.as_ptr()) {
            Document(self.0.slice_ref(part.0))
        } else {
            part.to_document()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.doc().is_empty()
    }

    pub fn iter(&self) -> Elements<'_> {
        self.doc().iter()
    }

    pub fn get(&self, name: &str) -> Option<Value<'_>> {
        self.doc().get(name)
    }

    pub fn get_path(&self, path: &str) -> Option<Value<'_>> {
        self.doc().get_path(path)
    }

    pub fn has(&self, name: &str) -> bool {
        self.doc().has(name)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.doc().flag(name)
    }

    pub fn without(&self, names: &[&str]) -> Builder {
        self.doc().without(names)
    }

    pub fn with(&self, name: &str, value: impl Put) -> Document {
        self.doc().with(name, value)
    }

    pub fn to_bson(&self) -> Result<bson::Document> {
        self.doc().to_bson()
    }
}

impl Default for Document {
    fn default() -> Self {
        Document(Bytes::from_static(EMPTY))
    }
}

impl Default for Doc<'_> {
    fn default() -> Self {
        Doc::EMPTY
    }
}

macro_rules! shown_as_value {
    ($($format:ident for $type:ty),+) => { $(
        impl fmt::$format for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&Doc(&self.0[..]).as_value(), f)
            }
        }
    )+ };
}
shown_as_value!(Display for Doc<'_>, Debug for Doc<'_>, Display for Document, Debug for Document);

impl Serialize for Document {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let document = Document::from_bytes(Bytes::deserialize(deserializer)?);
        document.and_then(|d| d.doc().validate().map(|()| d)).map_err(serde::de::Error::custom)
    }
}
