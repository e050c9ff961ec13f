//! Shardgate's own records on a shard, in the database [`INTERNAL_DB`]. Each kind has a module.

pub mod carried;
pub mod claims;
pub mod decision;
pub mod entries;
pub mod fence;
pub mod history;
pub mod identity;
pub mod leases;

use shardgate_protocol::{Doc, Document, Error, INTERNAL_DB, Put, Result, doc};

use crate::{ReadPreference, Shard};

/// The `format` field of every record.
pub const FORMAT: i32 = 1;

/// The write concern for a record that must survive a crash or an election. After a timeout the
/// outcome is unknown.
pub fn durable() -> Document {
    doc! { "w" => "majority", "j" => true, "wtimeout" => 30_000 }
}

/// Refuses a record that a later release wrote.
pub fn check_format(collection: &str, record: Doc<'_>) -> Result<()> {
    match record.get_i64("format") {
        Some(format) if format == i64::from(FORMAT) => Ok(()),
        _ => Err(Error::unsupported(format!(
            "the format of a record in {INTERNAL_DB}.{collection}: this release reads format {FORMAT}"
        ))),
    }
}

/// Durably inserts `fields` under `id` unless a record is there, and returns the one that stands.
///
/// A write that changes nothing still waits for its write concern, so the loser of a race never
/// acts on a winner that could be rolled back.
async fn insert_once(shard: &Shard, collection: &str, id: impl Put, fields: Document) -> Result<Document> {
    let command = doc! {
        "findAndModify" => collection,
        "query" => doc! { "_id" => id },
        "update" => doc! { "$setOnInsert" => fields.with("format", FORMAT) },
        "upsert" => true,
        "new" => true,
        "writeConcern" => durable(),
        "$db" => INTERNAL_DB,
    };
    let reply = shard.primary().await?.run_urgently(command).await?;
    Error::check_write(reply.doc())?;
    let record = reply.get_doc("value").ok_or_else(|| Error::internal("an upsert returned no record"))?;
    check_format(collection, record)?;
    Ok(reply.share(record))
}

/// Durably deletes the records that match.
pub async fn delete(shard: &Shard, collection: &str, filter: Document) -> Result<()> {
    let deletes = [doc! { "q" => filter, "limit" => 0 }];
    let command = doc! { "delete" => collection, "deletes" => deletes, "writeConcern" => durable(), "$db" => INTERNAL_DB };
    shard.write(command).await.map(drop)
}

async fn create_index(shard: &Shard, collection: &str, index: Document) -> Result<()> {
    let concern = doc! { "w" => 1 };
    // By default a build waits for every member, so one that is down would stall it.
    let quorum = shard.primary().await?.is_replica_set().then_some(1);
    let command = doc! { "createIndexes" => collection, "indexes" => [index], "commitQuorum" => quorum, "writeConcern" => concern, "$db" => INTERNAL_DB };
    shard.run(command).await.map(drop)
}

/// Finds a record as one server has it, primary or not, whatever the default read concern.
fn find_here(collection: &str, id: impl Put) -> Document {
    doc! {
        "find" => collection,
        "filter" => doc! { "_id" => id },
        "readConcern" => doc! { "level" => "local" },
        "$readPreference" => ReadPreference::PRIMARY_PREFERRED.to_document(),
        "$db" => INTERNAL_DB,
    }
}

fn damaged(collection: &str) -> Error {
    Error::internal(format!("a record in {INTERNAL_DB}.{collection} lacks a field"))
}
