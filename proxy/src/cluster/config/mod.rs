//! The `config` database, which exists only as a view of the catalog.

mod distribution;
mod documents;
mod read;
mod update;
mod write;

pub(super) use documents::shards as shard_documents;
pub(crate) use read::read;
pub(crate) use write::write;
