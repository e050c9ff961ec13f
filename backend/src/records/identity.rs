//! Which shard of which cluster a server is: `{_id: "identity", cluster, shard, format}`.

use shardgate_protocol::{Doc, Document, Id, Result, cursor, doc};

use crate::Shard;
use crate::error::misconfigured;

const COLLECTION: &str = "identity";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub cluster: Id,
    pub shard: String,
}

pub async fn read(shard: &Shard) -> Result<Option<Identity>> {
    cursor::first(&shard.run(query()).await?).map(Identity::parse).transpose()
}

/// Records `identity` unless the server has one, and returns the one that stands.
pub async fn claim(shard: &Shard, identity: &Identity) -> Result<Identity> {
    let fields = doc! { "cluster" => identity.cluster, "shard" => &identity.shard };
    Identity::parse(super::insert_once(shard, COLLECTION, COLLECTION, fields).await?.doc())
}

/// Frees the server to join a cluster again, if it has this identity.
pub async fn release(shard: &Shard, identity: &Identity) -> Result<()> {
    super::delete(shard, COLLECTION, doc! { "cluster" => identity.cluster, "shard" => &identity.shard }).await
}

pub(crate) fn query() -> Document {
    super::find_here(COLLECTION, COLLECTION)
}

impl Identity {
    fn parse(record: Doc<'_>) -> Result<Identity> {
        super::check_format(COLLECTION, record)?;
        let fields = record.get("cluster").and_then(Id::from_value).zip(record.get_str("shard"));
        let (cluster, shard) = fields.ok_or_else(|| super::damaged(COLLECTION))?;
        Ok(Identity { cluster, shard: shard.into() })
    }

    /// Fails unless a server's `record` is this identity.
    pub(crate) fn confirm(&self, record: Option<Doc<'_>>) -> Result<()> {
        let found = match record.map(Identity::parse).transpose()? {
            Some(found) if found == *self => return Ok(()),
            Some(found) => format!("it is shard {} of cluster {}", found.shard, found.cluster),
            None => "it has no identity record, so it has lost its data or is another server".into(),
        };
        Err(misconfigured(format!("expected shard {} of cluster {}, but {found}", self.shard, self.cluster)))
    }
}
