//! BSON as bytes. Reading borrows and never panics; writing copies elements verbatim.
//!
//! Stored documents may hold duplicate names, invalid UTF-8 and deprecated types, and must arrive
//! byte for byte, so nothing here builds a tree or decodes more than it is asked for.

mod builder;
mod document;
mod validate;
mod value;

pub use builder::{Array, Builder, Put};
pub use document::{Doc, Document, Element, Elements};
pub use validate::MAX_DEPTH;
pub use value::{Kind, Value};

pub(crate) fn read_i32(bytes: &[u8]) -> Option<i32> {
    bytes.first_chunk().map(|word| i32::from_le_bytes(*word))
}

pub(crate) fn read_length(bytes: &[u8]) -> Option<usize> {
    usize::try_from(read_i32(bytes)?).ok()
}

pub(crate) fn find_nul(bytes: &[u8]) -> Option<usize> {
    bytes.iter().position(|&byte| byte == 0)
}
