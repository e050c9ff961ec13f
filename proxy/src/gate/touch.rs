//! What a request may read or write.

use shardgate_config_store::catalog::Scope;
use shardgate_protocol::{KeySet, Namespace};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Touch {
    Collection {
        namespace: Namespace,
        keys: KeySet,
    },
    /// Any collection of a database.
    Database(String),
}

impl Touch {
    pub fn keys(namespace: &Namespace, keys: KeySet) -> Touch {
        Touch::Collection { namespace: namespace.clone(), keys }
    }

    pub fn whole(namespace: &Namespace) -> Touch {
        Touch::keys(namespace, KeySet::all())
    }

    pub fn db(&self) -> &str {
        match self {
            Touch::Collection { namespace, .. } => namespace.db(),
            Touch::Database(db) => db,
        }
    }

    pub fn namespace(&self) -> Option<&Namespace> {
        match self {
            Touch::Collection { namespace, .. } => Some(namespace),
            Touch::Database(_) => None,
        }
    }

    pub fn is_within(&self, scopes: &[Scope]) -> bool {
        scopes.iter().any(|scope| self.within(scope))
    }

    fn within(&self, scope: &Scope) -> bool {
        match (scope, self) {
            (Scope::Cluster, _) => true,
            (Scope::Database(db), _) => self.db() == db,
            (Scope::Collection(held) | Scope::Ranges(held, _), Touch::Database(db)) => held.db() == db,
            (Scope::Collection(held), Touch::Collection { namespace, .. }) => held == namespace,
            (Scope::Ranges(held, ranges), Touch::Collection { namespace, keys }) => {
                held == namespace && ranges.iter().any(|range| keys.overlaps(range))
            }
        }
    }
}

pub(super) fn any_within(touches: &[Touch], scopes: &[Scope]) -> bool {
    touches.iter().any(|touch| touch.is_within(scopes))
}
