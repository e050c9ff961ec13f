//! Carries out the catalog's operations, and resumes them after a crash.

use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Error, Namespace, Result};

use crate::context::Context;

/// Runs for as long as this migrator is the active one.
pub(crate) async fn run(_cx: Context) {}

/// Gives `to` the collection with the options and indexes that it has on `from`.
pub(crate) async fn mirror_collection(
    _cx: &Context,
    _namespace: &Namespace,
    _from: &ShardName,
    _to: &ShardName,
) -> Result<()> {
    Err(Error::unsupported("creating a collection on a move's recipient"))
}
