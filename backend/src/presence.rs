//! What a member still has on a server, according to `$currentOp`.

use std::collections::BTreeSet;

use shardgate_protocol::{Builder, Document, Id, Result, cursor, doc};

use crate::backends::member_named;
use crate::{ReadPreference, Server, app_name};

#[derive(Clone, Debug, Default)]
pub struct Presence {
    /// Idle ones included.
    pub connections: usize,
    /// Those of them whose request is waiting for a lock or for another write.
    pub blocked: usize,
    /// The `lsid` (`id` and `uid`) of each transaction that the member has open.
    pub transactions: Vec<Document>,
}

impl Server {
    pub async fn presence(&self, member: Id) -> Result<Presence> {
        let mut presence = Presence::default();
        for entry in self.current(doc! { "appName" => app_name(member) }).await? {
            presence.connections += usize::from(entry.get_str("type") != Some("idleSession"));
            presence.blocked +=
                usize::from(entry.flag("waitingForLock") || entry.get_i64("writeConflicts") > Some(0));
            if let (true, Some(lsid)) = (entry.has("transaction"), entry.get_doc("lsid")) {
                presence.transactions.push(lsid.to_document());
            }
        }
        Ok(presence)
    }

    /// Every member that has a connection or a transaction here.
    pub async fn members(&self) -> Result<BTreeSet<Id>> {
        let entries = self.current(doc! { "appName" => doc! { "$exists" => true } }).await?;
        Ok(entries.iter().filter_map(|entry| member_named(entry.get_str("appName")?)).collect())
    }

    /// Aborts the transactions of a [`Presence`].
    pub async fn abort_transactions(&self, sessions: &[Document]) -> Result<()> {
        // An empty list of patterns would kill every session on the server.
        if sessions.is_empty() {
            return Ok(());
        }
        let pattern =
            |lsid: &Document| doc! { "lsid" => doc! { "id" => lsid.get("id"), "uid" => lsid.get("uid") } };
        let patterns: Vec<_> = sessions.iter().map(pattern).collect();
        self.run_urgently(doc! { "killAllSessionsByPattern" => patterns, "$db" => "admin" }).await.map(drop)
    }

    /// Whether one of this member's own connections is still there.
    pub(crate) async fn lists_connection(&self, id: i64) -> Result<bool> {
        let filter = doc! { "appName" => app_name(self.site.member.id), "connectionId" => id };
        Ok(!self.current(filter).await?.is_empty())
    }

    /// The entries are small enough that one batch holds more than a server has connections.
    async fn current(&self, filter: Document) -> Result<Vec<Document>> {
        let mut command = Builder::new();
        command.put("aggregate", 1).put(
            "pipeline",
            [
                doc! { "$currentOp" => doc! { "allUsers" => true, "idleConnections" => true, "idleSessions" => true } },
                doc! { "$match" => filter },
                doc! { "$project" => doc! { "type" => 1, "appName" => 1, "lsid" => 1, "waitingForLock" => 1, "writeConflicts" => 1, "transaction.parameters.txnNumber" => 1 } },
            ],
        );
        command.put("cursor", doc! { "batchSize" => i32::MAX });
        command.put("$readPreference", ReadPreference::PRIMARY_PREFERRED.to_document()).put("$db", "admin");
        cursor::documents(&self.run_urgently(command.finish()).await?)
    }
}
