//! Members that must stop using the shard: `{_id: member, at, format}`.
//!
//! A record of any format fences, so that an older release obeys a newer one.

use std::time::SystemTime;

use shardgate_protocol::{Document, Id, Result, cursor, doc};

use crate::{Server, Shard};

const COLLECTION: &str = "fences";

/// Durable once this returns, but a given secondary may not have it yet: see [`is_visible`].
pub async fn write(shard: &Shard, member: Id) -> Result<()> {
    super::insert_once(shard, COLLECTION, member, doc! { "at" => SystemTime::now() }).await.map(drop)
}

/// Once this is true, no connection that the member opens to `server` will carry a request.
pub async fn is_visible(server: &Server, member: Id) -> Result<bool> {
    Ok(cursor::first(&server.run_urgently(query(member)).await?).is_some())
}

pub(crate) fn query(member: Id) -> Document {
    super::find_here(COLLECTION, member)
}
