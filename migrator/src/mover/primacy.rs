//! Whether a server is still the primary that it was, and telling proxies which primaries to trust.

use shardgate_backend::records::{self, FORMAT};
use shardgate_backend::{Description, Reign, Server};
use shardgate_config_store::catalog::{Election, Feature, ShardName, TopologyChange};
use shardgate_protocol::{Code, Document, Error, INTERNAL_DB, Id, Result, doc};

use super::side::run;
use crate::context::Context;

/// Holds the one record that [`seal`] rewrites.
const SEALS: &str = "seals";

/// What a primary says of itself when it is asked, as a monitor's word may be old.
#[derive(Clone, PartialEq)]
pub(super) struct Primacy {
    reign: Reign,
    election: Option<Election>,
    pub has_peers: bool,
}

impl Primacy {
    pub async fn read(server: &Server) -> Result<Primacy> {
        let now = Description::read(run(server, doc! { "hello" => 1, "$db" => "admin" }, None).await?);
        let has_peers = now.hello.get_array("hosts").is_some_and(|hosts| hosts.iter().count() > 1);
        let primacy = Primacy { reign: now.reign(), election: now.election_id, has_peers };
        now.is_writable().then_some(primacy).ok_or_else(|| changed(server))
    }

    pub async fn confirm(&self, server: &Server) -> Result<()> {
        if Primacy::read(server).await? == *self { Ok(()) } else { Err(changed(server)) }
    }

    /// Tells proxies to use no earlier primary, which would lack what is about to be written here.
    pub async fn announce(&self, cx: &Context, shard: &ShardName) -> Result<()> {
        let catalog = cx.catalog();
        let is_news = self.has_peers && self.election > catalog.shard(shard)?.election;
        if let Some(election) = self.election.filter(|_| is_news && catalog.marks.allow(Feature::Elections)) {
            cx.propose(TopologyChange::Elected { shard: shard.clone(), election }).await?;
        }
        Ok(())
    }
}

/// Lets proxies use a primary from before the catalog's election, if a majority follows it after all.
pub(crate) async fn follow_election(cx: &Context, server: &Server) -> Result<()> {
    let name = ShardName::from(server.shard_name());
    let known = cx.catalog().shard(&name)?.election;
    if known.is_some() && Primacy::read(server).await?.election < known {
        Error::check_write(run(server, seal().with("writeConcern", records::durable()), None).await?.doc())?;
        // A server that has since won a later election proves nothing by that write.
        if Primacy::read(server).await?.election < known {
            cx.propose(TopologyChange::ForgetElection(name)).await?;
        }
    }
    Ok(())
}

/// A write that changes one record each time.
pub(super) fn seal() -> Document {
    let record = doc! { "_id" => "migrator", "format" => FORMAT, "token" => Id::random() };
    let update = doc! { "q" => doc! { "_id" => "migrator" }, "u" => record, "upsert" => true };
    doc! { "update" => SEALS, "updates" => [update], "$db" => INTERNAL_DB }
}

fn changed(server: &Server) -> Error {
    let message = format!("shard {} has had a restart or an election", server.shard_name());
    Error::new(Code::HOST_UNREACHABLE, message)
}
