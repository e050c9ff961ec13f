//! Keeps shards' credentials out of a store that anyone on the machine can read.

use shardgate_protocol::{Code, Error, Result};

use crate::catalog::Catalog;

pub(crate) const REMEDY: &str = "start every config node, proxy and migrator with the same key file \
    (`shardgate config keygen` makes one), or with mutual TLS";

/// Fails if an unprotected store must not hold `catalog`.
pub(crate) fn forbid(catalog: &Catalog) -> Result<()> {
    let commands = catalog.operations.values().filter_map(|operation| operation.command.iter().next());
    let being_added = commands.filter_map(|first| first.value.as_str());
    if catalog.shards.values().map(|shard| shard.uri.as_str()).chain(being_added).any(has_credentials) {
        return Err(Error::new(
            Code::UNAUTHORIZED,
            format!("a config store without a key or TLS may not hold a shard's credentials; {REMEDY}"),
        ));
    }
    Ok(())
}

/// False if the encoded change names no URI, which saves trying it out.
pub(crate) fn may_add(change: &[u8]) -> bool {
    change.windows(3).any(|bytes| bytes == b"://")
}

fn has_credentials(uri: &str) -> bool {
    let Some(rest) = uri.strip_prefix("mongodb://").or_else(|| uri.strip_prefix("mongodb+srv://")) else {
        return false;
    };
    rest.contains('@') || rest.to_ascii_lowercase().contains("password=")
}
