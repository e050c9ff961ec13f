//! Keys for a shard's sample of a whole collection.
//!
//! Such a sample comes from a random cursor, whose own keys MongoDB 6.0 doesn't give out.

use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Namespace, Result, doc};

use super::detached;
use crate::Request;
use crate::cursor::{self, BoxStream, SORT_KEY};
use crate::gate::Ticket;

/// Gives the documents the highest, in falling order, of the numbers that all of the shard's would
/// have drawn. The highest over all shards are then a fair sample.
pub(super) async fn with_keys(
    sample: BoxStream,
    request: &Request,
    ticket: &Ticket,
    shard: &ShardName,
    namespace: &Namespace,
) -> Result<BoxStream> {
    let count = doc! { "count" => namespace.collection() };
    let reply = detached(request, request.deadline)?.run(ticket, shard, count).await?;
    let (mut left, mut key) = (reply.get_f64("n").unwrap_or_default(), 1.0);
    Ok(cursor::filter_map(sample, move |document| {
        key *= rand::random::<f64>().powf(1.0 / left.max(1.0));
        left -= 1.0;
        Some(document.with(SORT_KEY, [key]))
    }))
}
