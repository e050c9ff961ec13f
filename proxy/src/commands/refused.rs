//! Commands that MongoDB has and Shardgate refuses, each with what to do instead.

use shardgate_protocol::Error;

#[rustfmt::skip]
const REFUSED: &[(&str, &[&str])] = &[
    ("connect to the shard itself for that", &[
        "replSetGetStatus", "replSetGetConfig", "replSetInitiate", "replSetReconfig", "replSetStepDown", "replSetFreeze",
        "replSetMaintenance", "replSetResizeOplog", "replSetSyncFrom", "appendOplogNote", "top", "lockInfo", "shutdown",
        "logRotate", "rotateCertificates", "dropConnections", "configureFailPoint", "reIndex", "splitVector",
        "getDiagnosticData", "setFeatureCompatibilityVersion", "setParameter", "setClusterParameter",
        "setDefaultRWConcern", "setUserWriteBlockMode", "setQuerySettings", "removeQuerySettings",
    ]),
    ("it would write past the shard key", &["applyOps", "cloneCollectionAsCapped", "convertToCapped"]),
    ("its answer can't be combined across shards; use `shardgate check`", &["dbHash"]),
    ("it was removed from MongoDB", &["getLastError", "eval", "geoSearch", "parallelCollectionScan"]),
    ("it needs Atlas Search", &["createSearchIndexes", "dropSearchIndex", "updateSearchIndex", "listSearchIndexes"]),
    ("encrypted collections can't be maintained through it", &[
        "compactStructuredEncryptionData", "cleanupStructuredEncryptionData",
    ]),
];

pub(super) fn explain(name: &str) -> Option<Error> {
    let (why, _) = REFUSED.iter().find(|(_, names)| names.contains(&name))?;
    let error = Error::unsupported(format!("the command {name}: {why}"));
    // Tools tell a router by this field.
    let extra = shardgate_protocol::doc! { "info" => (name == "replSetGetStatus").then_some("mongos") };
    Some(Error { extra, ..error })
}

#[cfg(test)]
pub(super) fn names() -> impl Iterator<Item = &'static str> {
    REFUSED.iter().flat_map(|(_, names)| names.iter().copied())
}
