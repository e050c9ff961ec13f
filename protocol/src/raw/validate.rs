//! The check that a peer's BSON is whole and not too deep, made once on the way in.

use super::{Doc, Kind, Value};
use crate::{Code, Error, Result};

/// The deepest nesting that `mongod` accepts in a command. It also bounds our recursion.
pub const MAX_DEPTH: usize = 200;

pub(super) fn document(doc: Doc<'_>, depth: usize) -> Result<()> {
    // mongod counts the levels below the top one.
    if depth > MAX_DEPTH + 1 {
        return Err(Error::new(Code::OVERFLOW, format!("BSON is nested more than {MAX_DEPTH} levels deep")));
    }
    let mut elements = doc.iter();
    for element in elements.by_ref() {
        value(element.value, depth)?;
    }
    if elements.0.is_empty() && doc.0.ends_with(&[0]) {
        Ok(())
    } else {
        Err(malformed("an element has an unknown type or a wrong length"))
    }
}

fn value(value: Value<'_>, depth: usize) -> Result<()> {
    let bytes = value.bytes;
    match value.kind {
        Kind::Document | Kind::Array => document(Doc(bytes), depth + 1),
        Kind::CodeWithScope => {
            let (_, scope) =
                value.code_and_scope().ok_or_else(|| malformed("a code value has a wrong length"))?;
            document(scope, depth + 1)
        }
        Kind::String | Kind::Symbol | Kind::Code if !bytes.ends_with(&[0]) => {
            Err(malformed("a string has no end"))
        }
        Kind::DbPointer if bytes[bytes.len() - 13] != 0 => Err(malformed("a DBPointer's name has no end")),
        Kind::Bool if bytes[0] > 1 => Err(malformed("a boolean is neither 0 nor 1")),
        _ => Ok(()),
    }
}

fn malformed(why: &str) -> Error {
    Error::new(Code::INVALID_BSON, format!("invalid BSON: {why}"))
}
