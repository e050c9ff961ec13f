//! The proxies and migrators that barriers must wait for.

use std::sync::Arc;

use imbl::OrdSet;
use serde::{Deserialize, Serialize};
use shardgate_protocol::{Code, Error, Id, Result};

use super::{Catalog, ShardName, Version};

/// What moves and fencing have to remember about the whole cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Marks {
    /// When a proxy last left, taking its notes with it.
    pub proxy_left_at: Version,
    /// Decision records carry this count, so a higher one on a shard shows that this catalog is old.
    pub holds_placed: u64,
    /// The latest [format](super::FORMAT) whose additions are in use, or 0 for the first. Every member knows it.
    #[serde(default)]
    pub format: u32,
    /// Servers (`host:port`) that fencing doesn't wait for while they can't be reached.
    pub dead_servers: OrdSet<String>,
}

/// What a member of an earlier release would misread or ignore.
#[derive(Clone, Copy)]
pub enum Feature {
    Elections,
    Reservations,
    /// On replica sets, and with them deletes.
    SharedUpdates,
}

impl Marks {
    pub fn allow(&self, feature: Feature) -> bool {
        self.format
            >= match feature {
                Feature::Elections | Feature::Reservations => 2,
                Feature::SharedUpdates => 3,
            }
    }
}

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
    /// The latest [format](super::FORMAT) that it knows, or 0 for the first.
    #[serde(default)]
    pub format: u32,
}

impl Catalog {
    pub fn proxies(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.members.values().filter(|member| member.role == Role::Proxy)
    }

    /// False during an upgrade, when a change that came with `format` would stop some member.
    pub fn all_members_know(&self, format: u32) -> bool {
        self.members.values().all(|member| member.format >= format)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MemberChange {
    Join(Member),
    /// The member has nothing running on any shard and will start nothing: it stopped cleanly or was fenced.
    Leave(Id),
    /// [`MemberChange::Leave`] for a member that was fenced on these shards. Refused if there is another.
    Expel {
        member: Id,
        fenced_on: Vec<ShardName>,
    },
    /// Makes this migrator the active one, unless another is.
    Elect(Id),
    /// An operator's word that this server is off and will stay off until the members that it missed are gone.
    DeclareDead(String),
    /// A server that was declared dead has answered.
    Revive(String),
    /// Raises [`Marks::format`]. Refused while a member doesn't know it.
    UseFormat(u32),
}

impl MemberChange {
    pub(super) fn edit(&self, catalog: &mut Catalog) -> Result<()> {
        let conflict = |why: String| Err(Error::new(Code::CONFLICTING_OPERATION_IN_PROGRESS, why));
        match self {
            MemberChange::Join(member) if member.format < catalog.marks.format => {
                let message = format!(
                    "the cluster uses format {}, which needs a later release of Shardgate",
                    catalog.marks.format
                );
                return Err(Error::new(Code::ILLEGAL_OPERATION, message));
            }
            MemberChange::UseFormat(format) if !catalog.all_members_know(*format) => {
                return conflict(format!("a member doesn't know format {format}"));
            }
            MemberChange::UseFormat(format) => catalog.marks.format = catalog.marks.format.max(*format),
            MemberChange::Join(member) => {
                catalog.members.insert(member.id, member.clone().into());
            }
            MemberChange::Leave(member) => leave(catalog, member),
            MemberChange::Expel { member, fenced_on } => {
                if let Some(shard) = catalog.shards.keys().find(|shard| !fenced_on.contains(shard)) {
                    return conflict(format!("member {member} is not fenced on shard {shard}"));
                }
                leave(catalog, member);
            }
            MemberChange::Elect(member) => {
                if !catalog.members.contains_key(member)
                    || *catalog.migrator.get_or_insert(*member) != *member
                {
                    return conflict(format!("migrator {member} has left, or another one is active"));
                }
            }
            MemberChange::DeclareDead(address) => {
                catalog.marks.dead_servers.insert(address.to_lowercase());
            }
            MemberChange::Revive(address) => {
                catalog.marks.dead_servers.remove(address);
            }
        }
        Ok(())
    }
}

fn leave(catalog: &mut Catalog, id: &Id) {
    if catalog.members.remove(id).is_some_and(|member| member.role == Role::Proxy) {
        catalog.marks.proxy_left_at = catalog.version;
    }
    catalog.migrator.take_if(|active| active == id);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_format_is_used_once_all_members_know_it_and_then_no_other_joins() {
        let member = |format| Member {
            id: Id::random(),
            role: Role::Proxy,
            address: String::new(),
            started: 0,
            format,
        };
        let (old, upgrade) = (member(0), MemberChange::UseFormat(2).into());
        let catalog = Catalog::default().apply(&MemberChange::Join(old.clone()).into()).unwrap();
        assert!(catalog.apply(&upgrade).is_err());
        let catalog = catalog.apply(&MemberChange::Leave(old.id).into()).unwrap().apply(&upgrade).unwrap();
        assert!(catalog.apply(&MemberChange::Join(old).into()).unwrap_err().message.contains("format 2"));
        assert_eq!(catalog.apply(&MemberChange::Join(member(2)).into()).unwrap().members.len(), 1);
    }
}
