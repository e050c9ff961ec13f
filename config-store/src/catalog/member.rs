//! The proxies and migrators that barriers must wait for.

use serde::{Deserialize, Serialize};
use shardgate_protocol::{Id, Result};

use super::Catalog;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Proxy,
    Migrator,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// New at each start.
    pub id: Id,
    pub role: Role,
    /// Where an operator can find it.
    pub address: String,
    /// Milliseconds since 1970, for display only.
    pub started: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MemberChange {
    Join(Member),
    /// The member has nothing running on any shard and will start nothing: it stopped cleanly or was fenced.
    Leave(Id),
}

impl MemberChange {
    pub(super) fn edit(&self, catalog: &mut Catalog) -> Result<()> {
        match self {
            MemberChange::Join(member) => {
                catalog.members.insert(member.id, member.clone().into());
            }
            MemberChange::Leave(id) => {
                catalog.members.remove(id);
                catalog.migrator.take_if(|active| active == id);
            }
        }
        Ok(())
    }
}
