//! MongoDB's wire messages, raw BSON, value order and shard keys. No sockets and no clocks.

mod code;
mod compression;
pub mod cursor;
mod error;
pub mod hash;
mod id;
pub mod index;
mod key;
mod key_set;
mod namespace;
pub mod order;
pub mod predicate;
mod raw;
pub mod scram;
pub mod wire;

pub use code::Code;
pub use compression::Compressor;
pub use error::{Error, Result};
pub use id::Id;
pub use key::{Key, KeyField, KeyPattern, KeyRange};
pub use key_set::{Interval, KeySet};
pub use namespace::{INTERNAL_DB, Namespace, is_system_db};
pub use raw::{Array, Builder, Doc, Document, Element, Elements, Kind, MAX_DEPTH, Put, Value};
pub use wire::{Command, Sequence};

/// The largest document that a user may store.
pub const MAX_DOCUMENT_BYTES: usize = 16 * 1024 * 1024;
/// The largest message that either side may send.
pub const MAX_MESSAGE_BYTES: usize = 48_000_000;
/// The most statements that one write command may carry.
pub const MAX_WRITE_BATCH: usize = 100_000;
