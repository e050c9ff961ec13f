//! Writing documents and arrays.

use std::io::Write;

use super::{Doc, Document, Element, Kind, Value};

/// Builds a [`Document`]: `doc! { "find" => name, "filter" => doc! {} }`. A `None` value adds nothing.
#[macro_export]
macro_rules! doc {
    () => { $crate::Document::default() };
    ($($name:expr => $value:expr),+ $(,)?) => {{
        let mut builder = $crate::Builder::new();
        $(builder.put(&$name, &$value);)+
        builder.finish()
    }};
}

/// Builds an [`Array`] of values of any types.
#[macro_export]
macro_rules! array {
    () => { $crate::Array::new() };
    ($($value:expr),+ $(,)?) => {{
        let mut array = $crate::Array::new();
        $(array.push(&$value);)+
        array
    }};
}

/// A document being written.
#[derive(Clone, Debug)]
pub struct Builder(Vec<u8>);

impl Builder {
    pub fn new() -> Self {
        Self::with_capacity(128)
    }

    pub fn with_capacity(bytes: usize) -> Self {
        let mut buffer = Vec::with_capacity(bytes);
        buffer.extend_from_slice(&[0; 4]);
        Builder(buffer)
    }

    /// Appends an element. A name ends at its first NUL, so that no text can forge an element.
    pub fn put(&mut self, name: impl AsRef<[u8]>, value: impl Put) -> &mut Self {
        let name = name.as_ref();
        let start = self.0.len();
        self.0.push(0);
        self.0.extend_from_slice(&name[..super::find_nul(name).unwrap_or(name.len())]);
        self.0.push(0);
        match value.write(&mut self.0) {
            Some(kind) => self.0[start] = kind as u8,
            None => self.0.truncate(start),
        }
        self
    }

    /// Appends an element verbatim.
    pub fn copy(&mut self, element: Element<'_>) -> &mut Self {
        self.0.extend_from_slice(element.raw);
        self
    }

    pub fn extend<'a>(&mut self, elements: impl IntoIterator<Item = Element<'a>>) -> &mut Self {
        for element in elements {
            self.copy(element);
        }
        self
    }

    /// Appends a document written in place by `fill`.
    pub fn nest(&mut self, name: &str, fill: impl FnOnce(&mut Builder)) -> &mut Self {
        self.put(name, Doc::EMPTY);
        self.0.pop();
        let start = self.0.len() - 4;
        fill(self);
        close(&mut self.0, start);
        self
    }

    /// The size in bytes that the document would have if finished now.
    pub fn size(&self) -> usize {
        self.0.len() + 1
    }

    /// Takes the document and leaves the builder unusable, so that it can end a chain of calls.
    pub fn finish(&mut self) -> Document {
        let mut bytes = std::mem::take(&mut self.0);
        close(&mut bytes, 0);
        Document(bytes.into())
    }
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

fn close(out: &mut Vec<u8>, start: usize) {
    out.push(0);
    let length = (out.len() - start) as i32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

fn put_item(builder: &mut Builder, index: usize, value: impl Put) -> bool {
    let mut digits = [0; 20];
    write!(&mut digits[..], "{index}").expect("20 digits hold any index");
    let before = builder.size();
    builder.put(digits, value).size() > before
}

/// An array being written. Slices and vectors are written as arrays too.
#[derive(Clone, Debug, Default)]
pub struct Array {
    items: Builder,
    len: usize,
}

impl Array {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn push(&mut self, value: impl Put) -> &mut Self {
        self.len += usize::from(put_item(&mut self.items, self.len, value));
        self
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.items.size()
    }
}

impl<T: Put> FromIterator<T> for Array {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        let mut array = Array::new();
        for value in values {
            array.push(value);
        }
        array
    }
}

/// Something that can be an element's value.
pub trait Put {
    /// Appends the value's bytes and returns its kind, or `None` to leave the element out.
    fn write(&self, out: &mut Vec<u8>) -> Option<Kind>;
}

impl<T: Put + ?Sized> Put for &T {
    fn write(&self, out: &mut Vec<u8>) -> Option<Kind> {
        (**self).write(out)
    }
}

impl<T: Put> Put for Option<T> {
    fn write(&self, out: &mut Vec<u8>) -> Option<Kind> {
        self.as_ref()?.write(out)
    }
}

impl<T: Put> Put for [T] {
    fn write(&self, out: &mut Vec<u8>) -> Option<Kind> {
        let start = out.len();
        out.extend_from_slice(&[0; 4]);
        let mut items = Builder(std::mem::take(out));
        self.iter().fold(0, |index, value| index + usize::from(put_item(&mut items, index, value)));
        *out = items.0;
        close(out, start);
        Some(Kind::Array)
    }
}

impl<T: Put> Put for Vec<T> {
    fn write(&self, out: &mut Vec<u8>) -> Option<Kind> {
        self[..].write(out)
    }
}

impl<T: Put, const N: usize> Put for [T; N] {
    fn write(&self, out: &mut Vec<u8>) -> Option<Kind> {
        self[..].write(out)
    }
}

impl Put for Array {
    fn write(&self, out: &mut Vec<u8>) -> Option<Kind> {
        let start = out.len();
        out.extend_from_slice(&self.items.0);
        close(out, start);
        Some(Kind::Array)
    }
}

/// Implements [`Put`] for types whose bytes are a few slices in a row.
macro_rules! put {
    ($($type:ty: |$this:ident| $kind:expr, [$($part:expr),+];)+) => { $(
        impl Put for $type {
            fn write(&self, out: &mut Vec<u8>) -> Option<Kind> {
                let $this = self;
                $(out.extend_from_slice(&$part[..]);)+
                Some($kind)
            }
        }
    )+ };
}

fn length(bytes: usize) -> [u8; 4] {
    (bytes as i32).to_le_bytes()
}

put! {
    Value<'_>: |v| v.kind, [v.bytes];
    Doc<'_>: |v| Kind::Document, [v.0];
    Document: |v| Kind::Document, [v.0];
    bool: |v| Kind::Bool, [[u8::from(*v)]];
    i32: |v| Kind::Int32, [v.to_le_bytes()];
    i64: |v| Kind::Int64, [v.to_le_bytes()];
    u64: |v| Kind::Int64, [i64::try_from(*v).unwrap_or(i64::MAX).to_le_bytes()];
    f64: |v| Kind::Double, [v.to_le_bytes()];
    str: |v| Kind::String, [length(v.len() + 1), v.as_bytes(), [0]];
    String: |v| Kind::String, [length(v.len() + 1), v.as_bytes(), [0]];
    bytes::Bytes: |v| Kind::Binary, [length(v.len()), [0], v];
    crate::Id: |v| Kind::Binary, [length(16), [4], v.as_bytes()];
    bson::DateTime: |v| Kind::Date, [v.timestamp_millis().to_le_bytes()];
    bson::Timestamp: |v| Kind::Timestamp, [v.increment.to_le_bytes(), v.time.to_le_bytes()];
    bson::oid::ObjectId: |v| Kind::ObjectId, [v.bytes()];
}

/// A count: 32 bits where it fits, as `mongod` writes them.
impl Put for usize {
    fn write(&self, out: &mut Vec<u8>) -> Option<Kind> {
        match i32::try_from(*self) {
            Ok(small) => small.write(out),
            Err(_) => (*self as u64).write(out),
        }
    }
}

impl Put for std::time::SystemTime {
    fn write(&self, out: &mut Vec<u8>) -> Option<Kind> {
        bson::DateTime::from_system_time(*self).write(out)
    }
}
