//! Proof of what a move has copied, kept on a shard where clients may write past the proxy.
//!
//! Clean-up there deletes a document only if a receipt has its digest. Receipts are written before
//! the copy that they describe, so they outlive a crash of the migrator.

use bytes::Bytes;
use md5::{Digest, Md5};
use shardgate_backend::records::{self, FORMAT};
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Document, Error, INTERNAL_DB, Id, Key, KeyRange, Result, Value, doc};
use tracing::debug;

use super::scan::Scan;
use super::side::Side;
use crate::context::Context;

const COLLECTION: &str = "receipts";

/// Names the receipts of one slice.
#[derive(Clone, Copy)]
pub(crate) struct Receipts<'a> {
    pub by: Id,
    pub slice_min: &'a Key,
}

/// The digests of the documents that the receipts vouch for.
pub(crate) struct Copied(Vec<u64>);

impl Receipts<'_> {
    /// Vouches for `added`, and no longer for `removed`.
    pub async fn record(self, side: &Side, added: &[Document], removed: &[Document]) -> Result<()> {
        if added.is_empty() && removed.is_empty() {
            return Ok(());
        }
        let pack = |documents: &[Document]| -> Bytes {
            documents.iter().flat_map(|document| digest(document).to_le_bytes()).collect()
        };
        let record = doc! {
            "_id" => Id::random(),
            "format" => FORMAT,
            "by" => self.by,
            "slice" => sortable(self.slice_min),
            "added" => pack(added),
            "removed" => pack(removed),
        };
        let reply = side
            .write(doc! { "insert" => COLLECTION, "documents" => [record], "$db" => INTERNAL_DB })
            .await?;
        Error::check_write(reply.doc())
    }
}

impl Copied {
    /// Reads the receipts of the slices that start in `range`.
    pub async fn load(side: &Side, by: Id, range: &KeyRange) -> Result<Copied> {
        let filter = doc! { "by" => by, "slice" => doc! { "$gte" => sortable(&range.min), "$lt" => sortable(&range.max) } };
        let mut scan =
            Scan::new(side, [doc! { "find" => COLLECTION, "filter" => filter, "$db" => INTERNAL_DB }]);
        let (mut added, mut removed) = (Vec::new(), Vec::new());
        while let Some(records) = scan.next().await? {
            for record in records {
                records::check_format(COLLECTION, record.doc())?;
                added.extend(unpack(&record, "added"));
                removed.extend(unpack(&record, "removed"));
            }
        }
        Ok(Copied::net(added, removed))
    }

    /// Each removal cancels one addition, since a document may return to an earlier state.
    fn net(mut added: Vec<u64>, mut removed: Vec<u64>) -> Copied {
        added.sort_unstable();
        removed.sort_unstable();
        let mut removed = removed.into_iter().peekable();
        added.retain(|digest| {
            while removed.next_if(|gone| gone < digest).is_some() {}
            removed.next_if_eq(digest).is_none()
        });
        Copied(added)
    }

    pub fn contains(&self, document: &Document) -> bool {
        self.0.binary_search(&digest(document)).is_ok()
    }
}

/// Deletes the receipts of the moves that `by` matches. Any that it misses are only litter.
pub(super) async fn discard(cx: &Context, shards: &[ShardName], by: Document) {
    let delete = doc! { "q" => doc! { "by" => by }, "limit" => 0 };
    let delete = doc! { "delete" => COLLECTION, "deletes" => [delete], "$db" => INTERNAL_DB };
    for shard in shards {
        if let Err(error) = async { cx.shard(shard)?.run(delete.clone()).await }.await {
            debug!(%shard, code = error.code.0, "could not delete spent receipts");
        }
    }
}

fn digest(document: &Document) -> u64 {
    u64::from_le_bytes(*Md5::digest(document.as_bytes()).first_chunk().expect("MD5 has 16 bytes"))
}

fn unpack<'a>(record: &'a Document, field: &str) -> impl Iterator<Item = u64> + use<'a> {
    let (_, bytes) = record.get(field).and_then(Value::as_binary).unwrap_or_default();
    bytes.as_chunks().0.iter().map(|digest| u64::from_le_bytes(*digest))
}

/// Text that sorts as the key does. `mongod` would sort binary values by length first.
fn sortable(key: &Key) -> String {
    key.order().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_removal_cancels_one_addition() {
        assert_eq!(Copied::net(vec![7, 3, 7, 5, 9], vec![9, 7, 1, 3]).0, [5, 7]);
    }
}
