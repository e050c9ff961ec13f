//! MongoDB's hash of a value: what a hashed index holds and `$toHashedIndexKey` returns.

use md5::{Digest, Md5};

use crate::order::Decimal;
use crate::{Doc, Kind, Value};

pub fn hash(value: Value<'_>) -> i64 {
    digest(value.kind(), |md5| payload(value, md5))
}

/// The hash of any number that MongoDB reduces to this integer.
pub fn hash_i64(number: i64) -> i64 {
    digest(Kind::Int64, |md5| md5.update(number.to_le_bytes()))
}

fn digest(kind: Kind, payload: impl FnOnce(&mut Md5)) -> i64 {
    let mut md5 = Md5::new();
    md5.update([0; 4]);
    md5.update(kind.rank().to_le_bytes());
    payload(&mut md5);
    i64::from_le_bytes(*md5.finalize().first_chunk().expect("MD5 has 16 bytes"))
}

fn payload(value: Value<'_>, md5: &mut Md5) {
    match value.kind() {
        Kind::Int32 | Kind::Int64 => md5.update(value.as_i64().unwrap_or_default().to_le_bytes()),
        Kind::Double => {
            let number = f64::from_bits(value.word());
            // Every other double saturates, but this one wraps, and stored indexes depend on it.
            let whole = if number == i64::MAX as f64 { i64::MIN } else { number as i64 };
            md5.update(whole.to_le_bytes());
        }
        Kind::Decimal => md5.update(Decimal::read(value.bytes()).round().to_le_bytes()),
        Kind::Document | Kind::Array => elements(value.children().unwrap_or_default(), md5),
        Kind::CodeWithScope => {
            let (code, scope) = value.code_and_scope().unwrap_or_default();
            md5.update(code);
            md5.update([0]);
            elements(scope, md5);
        }
        _ => md5.update(value.bytes()),
    }
}

fn elements(doc: Doc<'_>, md5: &mut Md5) {
    for element in doc {
        md5.update(element.value.kind().rank().to_le_bytes());
        md5.update(element.name);
        md5.update([0]);
        payload(element.value, md5);
    }
    md5.update([0; 4]);
}
