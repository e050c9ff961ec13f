//! BSON's total order, as bytes that compare the way their values do.
//!
//! Two values are equal to MongoDB (under the simple collation) exactly when their encodings are,
//! and no encoding is a prefix of another. So compound keys are concatenations, and a chunk map,
//! a merge or a set of distinct values needs nothing but `memcmp`.

mod number;

use std::cmp::Ordering;

pub(crate) use number::Decimal;

use crate::{Doc, Kind, Value};

pub fn compare(a: Value<'_>, b: Value<'_>) -> Ordering {
    encoded(a).cmp(&encoded(b))
}

pub fn equal(a: Value<'_>, b: Value<'_>) -> bool {
    a == b || compare(a, b).is_eq()
}

pub fn encoded(value: Value<'_>) -> Vec<u8> {
    let mut out = Vec::with_capacity(value.bytes().len() + 8);
    encode(value, &mut out);
    out
}

/// Appends `value`'s encoding. Inverting every byte of it gives the descending order.
pub fn encode(value: Value<'_>, out: &mut Vec<u8>) {
    out.push(tag(value.kind()));
    payload(value, out);
}

/// Appends what [`encode`] would for this integer.
pub fn encode_i64(number: i64, out: &mut Vec<u8>) {
    out.push(tag(Kind::Int64));
    number::integer(number, out);
}

/// The first byte of every encoding of this kind. Never 0, which ends a document, nor 255.
pub fn tag(kind: Kind) -> u8 {
    (kind.rank() + 2) as u8
}

fn payload(value: Value<'_>, out: &mut Vec<u8>) {
    const SIGN: u64 = 1 << 63;
    let bytes = value.bytes();
    match value.kind() {
        Kind::MinKey | Kind::MaxKey | Kind::Null | Kind::Undefined => {}
        Kind::Int32 | Kind::Int64 => number::integer(value.as_i64().unwrap_or_default(), out),
        Kind::Double => number::double(f64::from_bits(value.word()), out),
        Kind::Decimal => number::decimal(Decimal::read(bytes), out),
        Kind::String | Kind::Symbol | Kind::Code => text(value.text(), out),
        Kind::Document => elements(value.children().unwrap_or_default(), out),
        Kind::Array => {
            value.children().unwrap_or_default().values().for_each(|item| encode(item, out));
            out.push(0);
        }
        // These two compare by length first.
        Kind::Binary | Kind::DbPointer => {
            out.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
            out.extend_from_slice(&bytes[4..]);
        }
        Kind::ObjectId | Kind::Bool | Kind::Regex => out.extend_from_slice(bytes),
        Kind::Date => out.extend_from_slice(&(value.word() ^ SIGN).to_be_bytes()),
        Kind::Timestamp => out.extend_from_slice(&value.word().to_be_bytes()),
        Kind::CodeWithScope => {
            let (code, scope) = value.code_and_scope().unwrap_or_default();
            text(code, out);
            elements(scope, out);
        }
    }
}

/// Elements compare by type, then name, then value.
fn elements(doc: Doc<'_>, out: &mut Vec<u8>) {
    for element in doc {
        out.push(tag(element.value.kind()));
        out.extend_from_slice(element.name);
        out.push(0);
        payload(element.value, out);
    }
    out.push(0);
}

fn text(bytes: &[u8], out: &mut Vec<u8>) {
    for (index, run) in bytes.split(|&byte| byte == 0).enumerate() {
        if index > 0 {
            out.extend_from_slice(&[0, 1]);
        }
        out.extend_from_slice(run);
    }
    out.extend_from_slice(&[0, 0]);
}
