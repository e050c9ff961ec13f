//! Holds: requests wait while something switches from one state to the next.

use serde::{Deserialize, Serialize};
use shardgate_protocol::{Code, Error, Id, KeyRange, Namespace, Result};

use super::{Catalog, Change, ShardName};

/// Which requests a hold or a barrier concerns.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    Cluster,
    Database(String),
    Collection(Namespace),
    /// Those that may touch a key in one of these ranges.
    Ranges(Namespace, Vec<KeyRange>),
}

impl Scope {
    /// Whether some request could concern both.
    pub fn overlaps(&self, other: &Scope) -> bool {
        use Scope::{Cluster, Collection, Database, Ranges};
        match (self, other) {
            (Cluster, _) | (_, Cluster) => true,
            (Database(a), Database(b)) => a == b,
            (Database(db), Collection(namespace) | Ranges(namespace, _))
            | (Collection(namespace) | Ranges(namespace, _), Database(db)) => namespace.db() == db,
            (Ranges(a, these), Ranges(b, those)) => {
                a == b && these.iter().any(|this| those.iter().any(|that| this.overlaps(that)))
            }
            (Collection(a) | Ranges(a, _), Collection(b) | Ranges(b, _)) => a == b,
        }
    }
}

/// Proxies queue new reads and writes in `scopes` until the hold is resolved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub attempt: Id,
    pub scopes: Vec<Scope>,
    /// The shard whose decision record settles the hold. A proxy that is tired of waiting inserts
    /// `abort` there and obeys whichever record won. Without one, only the catalog ends the hold.
    pub arbiter: Option<ShardName>,
    /// How long a proxy lets a request wait before it turns to the arbiter.
    pub patience_ms: u64,
    /// Applied if the hold commits. With an arbiter, nothing may make this fail while the hold stands.
    pub on_commit: Change,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Decision {
    Commit,
    Abort,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HoldChange {
    Place(Box<Hold>),
    Resolve {
        attempt: Id,
        decision: Decision,
    },
    /// Raises [`super::Marks::holds_placed`], once a restored catalog has been brought forward.
    CaughtUp(u64),
}

impl HoldChange {
    pub(super) fn edit(&self, catalog: &mut Catalog) -> Result<()> {
        match self {
            HoldChange::Place(hold) => {
                catalog.marks.holds_placed += 1;
                catalog.holds.insert(hold.attempt, (**hold).clone().into());
                Ok(())
            }
            HoldChange::CaughtUp(placed) => {
                catalog.marks.holds_placed = catalog.marks.holds_placed.max(*placed);
                Ok(())
            }
            HoldChange::Resolve { attempt, decision } => match (catalog.holds.remove(attempt), decision) {
                (Some(hold), Decision::Commit) => catalog.edit(&hold.on_commit),
                (Some(_), Decision::Abort) => Ok(()),
                (None, _) => {
                    Err(Error::new(Code::NO_SUCH_KEY, format!("hold {attempt} is already resolved")))
                }
            },
        }
    }
}
