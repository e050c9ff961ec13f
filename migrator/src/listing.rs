//! Asking a shard's primary what it has, and reading what it says of an index.

use shardgate_backend::Shard;
use shardgate_protocol::{Doc, Document, Namespace, Result, Value, doc};

/// The server's own are among them.
pub(crate) async fn databases(shard: &Shard) -> Result<Vec<String>> {
    let reply = shard.run(doc! { "listDatabases" => 1, "nameOnly" => true, "$db" => "admin" }).await?;
    let listed = reply.get_array("databases").unwrap_or_default().docs();
    Ok(listed.filter_map(|entry| entry.get_str("name")).map(String::from).collect())
}

pub(crate) async fn indexes(shard: &Shard, namespace: &Namespace) -> Result<Vec<Document>> {
    shard.read_all(doc! { "listIndexes" => namespace.collection(), "$db" => namespace.db() }).await
}

/// Whether one of the [`indexes`] comes and goes with its collection.
pub(crate) fn is_built_in(index: &Document) -> bool {
    index.get_str("name") == Some("_id_") || index.flag("clustered")
}

/// Whether a query plan reads an index that has seen an array. Nothing else shows that.
pub(crate) fn shows_multikey(plan: Doc<'_>) -> bool {
    plan.flag("isMultiKey") || plan.values().filter_map(Value::children).any(shows_multikey)
}
