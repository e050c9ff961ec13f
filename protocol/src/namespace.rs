//! Database and collection names.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Code, Error, Kind, Put, Result};

/// The database that holds Shardgate's own records on each shard. Clients can neither see nor name it.
pub const INTERNAL_DB: &str = "shardgate";

/// Whether each server has a database of this name for itself.
pub fn is_system_db(db: &str) -> bool {
    matches!(db, "admin" | "config" | "local" | INTERNAL_DB)
}

/// `database.collection`. Cloning is cheap.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Namespace(Arc<str>);

impl Namespace {
    /// Joins two names without checking them; [`Namespace::checked`] is for a client's.
    pub fn new(db: &str, collection: &str) -> Namespace {
        Namespace([db, collection].join(".").into())
    }

    pub fn checked(db: &str, collection: &str) -> Result<Namespace> {
        Self::check_db(db)?;
        if collection.is_empty() || collection.starts_with('.') || collection.contains('\0') {
            let message = format!("Invalid namespace specified '{db}.{}'", collection.escape_debug());
            return Err(Error::new(Code::INVALID_NAMESPACE, message));
        }
        Ok(Namespace::new(db, collection))
    }

    pub fn parse(full: &str) -> Result<Namespace> {
        let (db, collection) = full.split_once('.').unwrap_or((full, ""));
        Self::checked(db, collection)
    }

    pub fn check_db(db: &str) -> Result<()> {
        if db.is_empty() || db.len() > 63 || db.contains(['/', '\\', '.', ' ', '"', '\0']) {
            return Err(Error::new(
                Code::INVALID_NAMESPACE,
                format!("Invalid database name: '{}'", db.escape_debug()),
            ));
        }
        Ok(())
    }

    pub fn db(&self) -> &str {
        self.0.split_once('.').map_or(&self.0, |(db, _)| db)
    }

    pub fn collection(&self) -> &str {
        self.0.split_once('.').map_or("", |(_, collection)| collection)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Put for Namespace {
    fn write(&self, out: &mut Vec<u8>) -> Option<Kind> {
        self.as_str().write(out)
    }
}
