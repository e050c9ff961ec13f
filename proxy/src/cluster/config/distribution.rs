//! `$shardedDataDistribution`: how much of each collection each shard owns, and how much it merely holds.

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use shardgate_config_store::catalog::{Catalog, Collection, ShardName};
use shardgate_protocol::{Code, Document, Error, Result, doc};

use super::documents::visible;
use crate::Request;
use crate::auth::{self, Resource};
use crate::cluster::current;

const COLLECTIONS_AT_ONCE: usize = 8;

pub(super) async fn report(request: &Request) -> Result<Vec<Document>> {
    if request.db != "admin" || !request.argument().kind().is_number() {
        let message = "$shardedDataDistribution must be run against the 'admin' database with {aggregate: 1}";
        return Err(Error::new(Code(6789102), message));
    }
    auth::require_on(request, Resource::Cluster, "shardedDataDistribution").await?;
    let catalog = current(&request.proxy).await;
    let sharded = visible(&catalog).filter(|collection| !collection.unsplittable);
    let each = Vec::from_iter(sharded.map(|collection| describe(request, &catalog, collection)));
    stream::iter(each).buffered(COLLECTIONS_AT_ONCE).try_collect().await
}

async fn describe(request: &Request, catalog: &Catalog, collection: &Collection) -> Result<Document> {
    let shards = catalog.shards.keys().filter(|shard| collection.involves(shard));
    let each = Vec::from_iter(shards.map(|shard| share(request, catalog, collection, shard)));
    Ok(doc! { "ns" => collection.namespace, "shards" => try_join_all(each).await? })
}

/// As on `mongos`, these are the server's running counts, and a hidden document is taken to be of average size.
async fn share(
    request: &Request,
    catalog: &Catalog,
    collection: &Collection,
    name: &ShardName,
) -> Result<Document> {
    let (shard, namespace) = (request.proxy.shard(catalog, name)?, &collection.namespace);
    let whole = doc! { "dataSize" => namespace, "estimate" => true, "$db" => namespace.db() };
    let measure = |command: Document| async {
        match shard.run(command).await {
            Ok(reply) => Ok(["numObjects", "size"].map(|field| reply.get_i64(field).unwrap_or(0))),
            // It is being dropped.
            Err(error) if error.code == Code::NAMESPACE_NOT_FOUND => Ok([0, 0]),
            Err(error) => Err(error),
        }
    };
    let [documents, bytes] = measure(whole.clone()).await?;
    let [mut orphans, mut orphaned_bytes] = [0, 0];
    for hidden in &collection.hidden {
        if hidden.shard == *name && hidden.document.is_none() {
            let mut command = whole.without(&[]);
            command
                .put("keyPattern", collection.key.ascending())
                .put("min", &hidden.range.min)
                .put("max", &hidden.range.max);
            let [documents, bytes] = measure(command.finish()).await?;
            [orphans, orphaned_bytes] = [orphans + documents, orphaned_bytes + bytes];
        }
    }
    Ok(doc! {
        "shardName" => name,
        "numOrphanedDocs" => orphans as usize,
        "numOwnedDocuments" => (documents - orphans).max(0) as usize,
        "ownedSizeBytes" => (bytes - orphaned_bytes).max(0) as usize,
        "orphanedSizeBytes" => orphaned_bytes as usize,
    })
}
