//! Terms, and the documents that hold them.

use sha2::{Digest, Sha256};

use crate::{Builder, Doc, Key, KeyPattern, Result, Value, doc, order};

/// A digest of an index key. Keys that `mongod` takes for equal have the same one, and terms
/// spread evenly whatever the values are. Stored entries depend on how it is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term(pub [u8; Term::BYTES]);

impl Term {
    pub const BYTES: usize = 16;

    /// `collated` gives the collation key of a value that has one.
    pub fn of<'a>(key: Doc<'a>, mut collated: impl FnMut(Value<'a>) -> Option<Value<'a>>) -> Term {
        let mut bytes = Vec::with_capacity(key.as_bytes().len());
        for value in key.values() {
            let replaced = collated(value);
            bytes.push(u8::from(replaced.is_some()));
            order::encode(replaced.unwrap_or(value), &mut bytes);
        }
        Term(digest(&bytes))
    }
}

/// Where to find one document.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Holder {
    /// Its shard key, or the start of it if the key has been refined since.
    pub key: Key,
    /// `{_id: value}`.
    pub id: Key,
}

impl Holder {
    pub fn of(pattern: &KeyPattern, document: Doc<'_>) -> Result<Holder> {
        Ok(Holder { key: pattern.key_of(document)?, id: Key::from(doc! { "_id" => document.get("_id") }) })
    }

    /// Whether this leads to the document that `found` was made of.
    pub fn names(&self, found: &Holder) -> bool {
        self.id == found.id && found.key.order().starts_with(self.key.order())
    }

    /// Every holder that [names](Holder::names) this document.
    pub fn prefixes(&self) -> impl Iterator<Item = Holder> {
        (1..=self.key.doc().iter().count()).map(|fields| Holder {
            key: Key::from(Builder::new().extend(self.key.doc().iter().take(fields)).finish()),
            id: self.id.clone(),
        })
    }

    pub fn digest(&self) -> [u8; Term::BYTES] {
        digest(&[self.id.order(), self.key.order()].concat())
    }
}

fn digest(bytes: &[u8]) -> [u8; Term::BYTES] {
    *Sha256::digest(bytes).first_chunk().expect("SHA-256 has 32 bytes")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Document;

    fn term(key: Document) -> Term {
        Term::of(key.doc(), |_| None)
    }

    #[test]
    fn equal_numbers_of_different_types_are_one_term() {
        assert_eq!(term(doc! { "a" => 1 }), term(doc! { "a" => 1.0 }));
        assert_eq!(term(doc! { "a" => doc! { "b" => 0 } }), term(doc! { "a" => doc! { "b" => -0.0 } }));
        assert_ne!(term(doc! { "a" => (1_i64 << 53) + 1 }), term(doc! { "a" => (1_i64 << 53) as f64 }));
    }
}
