//! Moves under way, and the copies that they leave hidden.

use serde::{Deserialize, Serialize};
use shardgate_protocol::{Id, KeyRange, Namespace, Result};

use super::{Catalog, ShardName};

/// A range in which `shard` may hold documents that it doesn't own. Proxies filter them out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hidden {
    pub shard: ShardName,
    pub range: KeyRange,
}

/// While a move is listed, proxies note their writes to its range.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    pub id: Id,
    /// What is still to be committed.
    pub range: KeyRange,
    pub from: ShardName,
    pub to: ShardName,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MoveChange {
    /// Lists the move and hides its range on the recipient.
    Begin { namespace: Namespace, plan: Move },
}

impl MoveChange {
    pub(super) fn edit(&self, catalog: &mut Catalog) -> Result<()> {
        let version = catalog.version;
        match self {
            MoveChange::Begin { namespace, plan } => {
                let collection = catalog.collection_mut(namespace)?;
                collection.hidden.push(Hidden { shard: plan.to.clone(), range: plan.range.clone() });
                collection.moves.push(plan.clone());
                collection.placed_at = version;
            }
        }
        Ok(())
    }
}
