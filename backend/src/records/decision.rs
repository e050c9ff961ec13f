//! The one record that settles each hold: `{_id: attempt, verdict, details, at, format}`.

use std::time::SystemTime;

use shardgate_protocol::{Doc, Document, INTERNAL_DB, Id, Result, cursor, doc};

use crate::Shard;

pub const COLLECTION: &str = "decisions";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Commit,
    Abort,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub attempt: Id,
    pub verdict: Verdict,
    /// Whatever the winner gave.
    pub details: Document,
}

/// Proposes a verdict and returns the record that won, durably. After an error, call it again.
pub async fn decide(shard: &Shard, attempt: Id, proposal: Verdict, details: Document) -> Result<Record> {
    let fields = doc! { "verdict" => proposal.name(), "details" => details, "at" => SystemTime::now() };
    Record::parse(super::insert_once(shard, COLLECTION, attempt, fields).await?.doc())
}

/// Whether the primary has a record for `attempt`, durable or not. Only [`decide`] tells who won.
pub async fn exists(shard: &Shard, attempt: Id) -> Result<bool> {
    Ok(cursor::first(&shard.run(super::find_here(COLLECTION, attempt)).await?).is_some())
}

/// The commits that `cluster` made after it had placed more than `holds_placed` holds.
pub async fn commits_after(shard: &Shard, cluster: Id, holds_placed: u64) -> Result<Vec<Record>> {
    find(shard, later_commits(cluster, holds_placed)).await
}

/// The count of holds in the last of the [`commits_after`], or 0. It needs no majority, so that record may
/// not be durable.
pub async fn latest_commit(shard: &Shard, cluster: Id, holds_placed: u64) -> Result<u64> {
    let command = doc! {
        "find" => COLLECTION,
        "filter" => later_commits(cluster, holds_placed),
        "sort" => doc! { "details.sequence" => -1 },
        "limit" => 1,
        "readConcern" => doc! { "level" => "local" },
        "$db" => INTERNAL_DB,
    };
    let record = cursor::first(&shard.run(command).await?).map(Record::parse).transpose()?;
    Ok(record.and_then(|record| record.details.get_i64("sequence")).unwrap_or(0) as u64)
}

fn later_commits(cluster: Id, holds_placed: u64) -> Document {
    doc! {
        "verdict" => Verdict::Commit.name(),
        "details.cluster" => cluster,
        "details.sequence" => doc! { "$gt" => holds_placed },
    }
}

/// Keeps [`commits_after`] quick however many records there are. It works without this.
pub async fn prepare(shard: &Shard) -> Result<()> {
    super::create_index(
        shard,
        COLLECTION,
        doc! { "key" => doc! { "details.sequence" => 1 }, "name" => "sequence" },
    )
    .await
}

/// The majority-committed records that match `filter`.
pub async fn find(shard: &Shard, filter: Document) -> Result<Vec<Record>> {
    let concern = doc! { "level" => "majority" };
    let command =
        doc! { "find" => COLLECTION, "filter" => filter, "readConcern" => concern, "$db" => INTERNAL_DB };
    shard.read_all(command).await?.iter().map(|record| Record::parse(record.doc())).collect()
}

impl Verdict {
    /// As the record has it.
    pub fn name(self) -> &'static str {
        match self {
            Verdict::Commit => "commit",
            Verdict::Abort => "abort",
        }
    }
}

impl Record {
    fn parse(record: Doc<'_>) -> Result<Record> {
        super::check_format(COLLECTION, record)?;
        let read = || {
            let named = record.get_str("verdict")?;
            Some(Record {
                attempt: Id::from_value(record.get("_id")?)?,
                verdict: [Verdict::Commit, Verdict::Abort]
                    .into_iter()
                    .find(|verdict| verdict.name() == named)?,
                details: record.get_doc("details")?.to_document(),
            })
        };
        read().ok_or_else(|| super::damaged(COLLECTION))
    }
}
