//! Keeping a read from seeing a shard's past.
//!
//! Each shard has a clock of its own, so a client's `afterClusterTime` means nothing to most of them.
//! A read that could lag is sent after the shard's primary's present time instead, which follows
//! every write that has ended there, through whichever proxy.

use dashmap::DashMap;
use shardgate_backend::Server;
use shardgate_config_store::catalog::{ShardName, Version};
use shardgate_protocol::{Builder, Doc, Document, Result, doc};

use super::Request;
use crate::gate::Ticket;

/// For each shard, a primary's reply that is no older than a catalog version. A secondary that has
/// reached it has every copy and clean-up that the version reflects.
#[derive(Default)]
pub(crate) struct Floors(DashMap<ShardName, (Version, Document)>);

impl Request {
    pub async fn add_read_concern(
        &self,
        ticket: &Ticket,
        shard: &ShardName,
        server: &Server,
        given: Doc<'_>,
        body: &mut Builder,
    ) -> Result<()> {
        let asked = given.get_doc("readConcern").or(self.read_concern());
        if asked.is_none() && server.is_primary() {
            return Ok(());
        }
        let mut concern = asked.unwrap_or_default().without(&["afterClusterTime"]);
        let level = asked.and_then(|asked| asked.get_str("level"));
        let causal = asked.is_some_and(|asked| asked.has("afterClusterTime"));
        // Even a primary's majority point may be behind a move's copy, after an election.
        let lags = !server.is_primary() || matches!(level, Some("majority" | "snapshot"));
        let pinned = asked.is_some_and(|asked| asked.has("atClusterTime"));
        if lags
            && !pinned
            && server.is_replica_set()
            && let Some(floor) = Box::pin(self.floor(ticket, shard, causal)).await?
        {
            if level == Some("available") {
                // It would refuse to wait. On a plain mongod it means the same as the default.
                concern = Builder::new();
            }
            concern.put("afterClusterTime", floor.get("operationTime"));
            body.put("$clusterTime", floor.get("$clusterTime"));
        }
        body.put("readConcern", Some(concern.finish()).filter(|concern| !concern.is_empty()));
        Ok(())
    }

    async fn floor(&self, ticket: &Ticket, shard: &ShardName, causal: bool) -> Result<Option<Document>> {
        let catalog = ticket.catalog();
        let placed_at = ticket.placed_at();
        if !causal {
            let known = self
                .proxy
                .floors
                .0
                .get(shard)
                .filter(|floor| floor.0 >= placed_at)
                .map(|floor| floor.1.clone());
            if known.is_some() || placed_at == 0 {
                return Ok(known);
            }
        }
        let now = self.proxy.shard(catalog, shard)?.run(doc! { "ping" => 1, "$db" => "admin" }).await?;
        // A hold decided on the shards has no version yet, so it is never taken as covered.
        self.proxy.floors.0.insert(shard.clone(), (catalog.version, now.doc().to_document()));
        Ok(Some(now))
    }
}
