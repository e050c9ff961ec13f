//! One borrowed BSON value.

use std::fmt;

use super::{Doc, Document, find_nul, read_i32, read_length};

/// A BSON type, numbered as on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Kind {
    Double = 1,
    String = 2,
    Document = 3,
    Array = 4,
    Binary = 5,
    Undefined = 6,
    ObjectId = 7,
    Bool = 8,
    Date = 9,
    Null = 10,
    Regex = 11,
    DbPointer = 12,
    Code = 13,
    Symbol = 14,
    CodeWithScope = 15,
    Int32 = 16,
    Timestamp = 17,
    Int64 = 18,
    Decimal = 19,
    MaxKey = 127,
    MinKey = 255,
}

impl Kind {
    pub(super) fn from_byte(byte: u8) -> Option<Kind> {
        use Kind::*;
        #[rustfmt::skip]
        const NUMBERED: [Kind; 19] = [
            Double, String, Document, Array, Binary, Undefined, ObjectId, Bool, Date, Null, Regex,
            DbPointer, Code, Symbol, CodeWithScope, Int32, Timestamp, Int64, Decimal,
        ];
        match byte {
            1..=19 => Some(NUMBERED[usize::from(byte - 1)]),
            127 => Some(MaxKey),
            255 => Some(MinKey),
            _ => None,
        }
    }

    /// MongoDB's canonical type: values of one rank compare with each other, others by rank.
    pub fn rank(self) -> i32 {
        match self {
            Kind::MinKey => -1,
            Kind::Undefined => 0,
            Kind::Null => 5,
            Kind::Double | Kind::Int32 | Kind::Int64 | Kind::Decimal => 10,
            Kind::String | Kind::Symbol => 15,
            Kind::Document => 20,
            Kind::Array => 25,
            Kind::Binary => 30,
            Kind::ObjectId => 35,
            Kind::Bool => 40,
            Kind::Date => 45,
            Kind::Timestamp => 47,
            Kind::Regex => 50,
            Kind::DbPointer => 55,
            Kind::Code => 60,
            Kind::CodeWithScope => 65,
            Kind::MaxKey => 127,
        }
    }

    pub fn is_number(self) -> bool {
        self.rank() == Kind::Double.rank()
    }

    /// The length of the value of this kind that starts `bytes`, if it is possible and fits.
    pub(super) fn measure(self, bytes: &[u8]) -> Option<usize> {
        let at_least = |least| read_length(bytes).filter(|&length| length >= least);
        let length = match self {
            Kind::Null | Kind::Undefined | Kind::MinKey | Kind::MaxKey => 0,
            Kind::Bool => 1,
            Kind::Int32 => 4,
            Kind::Double | Kind::Date | Kind::Timestamp | Kind::Int64 => 8,
            Kind::ObjectId => 12,
            Kind::Decimal => 16,
            Kind::String | Kind::Code | Kind::Symbol => 4 + at_least(1)?,
            Kind::DbPointer => 16 + at_least(1)?,
            Kind::Binary => 5 + at_least(0)?,
            Kind::Document | Kind::Array => at_least(5)?,
            Kind::CodeWithScope => at_least(14)?,
            Kind::Regex => {
                let options = find_nul(bytes)? + 1;
                options + find_nul(&bytes[options..])? + 1
            }
        };
        (length <= bytes.len()).then_some(length)
    }
}

/// A value's kind and its bytes. `==` is bytewise; MongoDB's equality is in [`crate::order`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Value<'a> {
    pub(super) kind: Kind,
    pub(super) bytes: &'a [u8],
}

impl<'a> Value<'a> {
    pub const NULL: Value<'static> = Value { kind: Kind::Null, bytes: &[] };
    pub const UNDEFINED: Value<'static> = Value { kind: Kind::Undefined, bytes: &[] };
    pub const MIN_KEY: Value<'static> = Value { kind: Kind::MinKey, bytes: &[] };
    pub const MAX_KEY: Value<'static> = Value { kind: Kind::MaxKey, bytes: &[] };

    /// Wraps `bytes` if they have the length that a value of `kind` needs.
    pub fn new(kind: Kind, bytes: &'a [u8]) -> Option<Self> {
        (kind.measure(bytes) == Some(bytes.len())).then_some(Value { kind, bytes })
    }

    pub fn kind(self) -> Kind {
        self.kind
    }

    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    pub fn as_str(self) -> Option<&'a str> {
        (self.kind == Kind::String).then(|| str::from_utf8(self.text()).ok())?
    }

    /// The bytes of a string, symbol or code value, which need not be UTF-8. Empty for other kinds.
    pub fn text(self) -> &'a [u8] {
        match self.kind {
            Kind::String | Kind::Symbol | Kind::Code => &self.bytes[4..self.bytes.len() - 1],
            _ => &[],
        }
    }

    pub fn as_doc(self) -> Option<Doc<'a>> {
        (self.kind == Kind::Document).then_some(Doc(self.bytes))
    }

    /// An array, as the document that holds its items: see [`Doc::values`] and [`Doc::docs`].
    pub fn as_array(self) -> Option<Doc<'a>> {
        (self.kind == Kind::Array).then_some(Doc(self.bytes))
    }

    /// The elements of a document or an array.
    pub fn children(self) -> Option<Doc<'a>> {
        self.as_doc().or(self.as_array())
    }

    pub fn as_bool(self) -> Option<bool> {
        (self.kind == Kind::Bool).then(|| self.bytes[0] != 0)
    }

    /// Any number that is whole and fits, since clients send counts as any numeric type.
    pub fn as_i64(self) -> Option<i64> {
        match self.kind {
            Kind::Int32 => read_i32(self.bytes).map(i64::from),
            Kind::Int64 => Some(self.word() as i64),
            _ => self.as_f64().filter(|x| x.fract() == 0.0 && x.abs() < i64::MAX as f64).map(|x| x as i64),
        }
    }

    /// Any number, rounded to the nearest double.
    pub fn as_f64(self) -> Option<f64> {
        match self.kind {
            Kind::Double => Some(f64::from_bits(self.word())),
            Kind::Int32 | Kind::Int64 => self.as_i64().map(|n| n as f64),
            Kind::Decimal => Some(crate::order::Decimal::read(self.bytes).to_f64()),
            _ => None,
        }
    }

    /// Milliseconds since 1970.
    pub fn as_date(self) -> Option<i64> {
        (self.kind == Kind::Date).then(|| self.word() as i64)
    }

    pub fn as_timestamp(self) -> Option<bson::Timestamp> {
        (self.kind == Kind::Timestamp)
            .then(|| bson::Timestamp { time: (self.word() >> 32) as u32, increment: self.word() as u32 })
    }

    /// The subtype and the bytes.
    pub fn as_binary(self) -> Option<(u8, &'a [u8])> {
        (self.kind == Kind::Binary).then(|| (self.bytes[4], &self.bytes[5..]))
    }

    /// MongoDB's reading of a flag: false, zero, null and undefined are off.
    pub fn is_true(self) -> bool {
        match self.kind {
            Kind::Null | Kind::Undefined => false,
            Kind::Bool => self.bytes[0] != 0,
            _ => self.as_f64() != Some(0.0),
        }
    }

    /// The code and the scope of a code-with-scope value, if its inner lengths agree.
    pub(crate) fn code_and_scope(self) -> Option<(&'a [u8], Doc<'a>)> {
        let inner = self.bytes.get(4..)?;
        let (code, scope) = inner.split_at(Kind::String.measure(inner)?);
        Some((code[4..].strip_suffix(&[0])?, Doc::framed(scope)?))
    }

    pub(crate) fn word(self) -> u64 {
        self.bytes.first_chunk().map_or(0, |word| u64::from_le_bytes(*word))
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let wrapped: Document = crate::doc! { "v" => *self };
        match wrapped.to_bson().ok().and_then(|mut document| document.remove("v")) {
            Some(value) => write!(f, "{value}"),
            None => write!(f, "<{:?} of {} bytes>", self.kind, self.bytes.len()),
        }
    }
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
