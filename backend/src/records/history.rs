//! From when a shard's oplog tells the whole story of an unsharded collection, and nothing else.
//!
//! Before that, writes went to other shards too, or a move's copies arrived. A change stream may not
//! start there.

use shardgate_protocol::{INTERNAL_DB, Result, cursor, doc};

use super::{FORMAT, check_format, durable};
use crate::Shard;

const COLLECTION: &str = "history";

/// Says that the history of `name`, a namespace or a whole database, starts now on this shard.
/// It must be called before the catalog says that `name` lives here unsharded.
pub async fn restart(shard: &Shard, name: &str) -> Result<()> {
    let change = doc! {
        "$currentDate" => doc! { "from" => doc! { "$type" => "timestamp" } },
        "$set" => doc! { "db" => name.split('.').next(), "format" => FORMAT },
    };
    let updates = [doc! { "q" => doc! { "_id" => name }, "u" => change, "upsert" => true }];
    let update = doc! { "update" => COLLECTION, "updates" => updates, "writeConcern" => durable(), "$db" => INTERNAL_DB };
    shard.write(update).await.map(drop)
}

/// The earliest time from which one collection, or all of a database, can be followed:
/// a BSON timestamp, with the seconds in the high half.
pub async fn start(shard: &Shard, db: &str, collection: Option<&str>) -> Result<Option<u64>> {
    let filter = match collection {
        Some(collection) => doc! { "_id" => doc! { "$in" => [db.to_owned(), format!("{db}.{collection}")] } },
        None => doc! { "db" => db },
    };
    let latest = doc! { "from" => -1 };
    let find = doc! { "find" => COLLECTION, "filter" => filter, "sort" => latest, "limit" => 1, "$db" => INTERNAL_DB };
    let reply = shard.run(find).await?;
    let Some(record) = cursor::first(&reply) else { return Ok(None) };
    check_format(COLLECTION, record)?;
    let from = record.get("from").and_then(|from| from.as_timestamp());
    from.map(|from| Some(u64::from(from.time) << 32 | u64::from(from.increment)))
        .ok_or_else(|| super::damaged(COLLECTION))
}
