//! Checks a client's rights, and passes its check on to the migrator, which can keep moves out of the way.

use std::collections::BTreeSet;
use std::sync::Arc;

use shardgate_protocol::{Code, Doc, Document, Error, Namespace, Result, Value, doc};

use crate::commands::Needs;
use crate::{Request, auth, cluster, cursor};

/// A reply stays well within a message with this many. A later check shows the rest.
const MAX_FINDINGS: usize = 10_000;

/// `checkMetadataConsistency`, for the cluster, a database or a collection.
pub(super) async fn metadata(request: Arc<Request>) -> Result<Document> {
    const ACTION: &str = "checkMetadataConsistency";
    let collection = request.argument().as_str().map(|_| request.namespace()).transpose()?;
    let db = Some(&request.db).filter(|db| *db != "admin" || collection.is_some());
    let needs = match (db, &collection) {
        (None, _) => Needs::Cluster(ACTION),
        (Some(_), None) => Needs::Database(ACTION),
        (Some(_), Some(_)) => Needs::Collection(ACTION),
    };
    authorize(&request, needs).await?;
    let only = collection.as_ref().map(Namespace::collection);
    let reply = ask(&request, doc! { "checkMetadata" => 1, "db" => db, "collection" => only }).await?;
    let findings: Vec<Document> = findings(&reply).map(Doc::to_document).collect();
    let namespace = collection.unwrap_or_else(|| Namespace::new(&request.db, "$cmd.aggregate"));
    Ok(cursor::whole_reply(&request, &namespace, &findings))
}

/// `{shardgateCheck: 1}` checks the metadata, and lists the collections whose documents are to be
/// checked. `{shardgateCheck: "db.collection", repair, resume}` does a part of that.
pub(super) async fn step(request: Arc<Request>) -> Result<Document> {
    authorize(&request, Needs::Cluster("checkMetadataConsistency")).await?;
    let Some(namespace) = request.argument().as_str() else { return plan(&request).await };
    let repair = request.body().flag("repair");
    if repair {
        auth::require(&request, Needs::Namespace("moveChunk")).await?;
    }
    let command =
        doc! { "checkDocuments" => namespace, "repair" => repair, "resume" => request.doc_option("resume")? };
    let mut reply = ask(&request, command).await?;
    if !reply.has("resume") {
        reply = with_global_indexes(&request, &Namespace::parse(namespace)?, repair, reply).await?;
    }
    if auth::require(&request, Needs::Namespace("find")).await.is_ok() {
        return Ok(reply);
    }
    let without_ids = |it: Doc<'_>| {
        it.with("details", it.get_doc("details").unwrap_or_default().without(&["ids"]).finish())
    };
    Ok(reply.with("findings", Vec::from_iter(findings(&reply).map(without_ids))))
}

/// A document that was written past the proxy has no entries, and neither has one that a repair has moved.
async fn with_global_indexes(
    request: &Request,
    namespace: &Namespace,
    repair: bool,
    reply: Document,
) -> Result<Document> {
    let catalog = request.proxy.membership.catalog();
    let Some(collection) = catalog.collections.get(namespace).filter(|it| !it.indexes.is_empty()) else {
        return Ok(reply);
    };
    if !repair && collection.hidden.iter().any(|hidden| !hidden.stranded) {
        return Ok(reply.with("note", "its global indexes were not checked, since it is moving"));
    }
    let mut all = Vec::from_iter(findings(&reply).map(Doc::to_document));
    let mut add = |kind: &str, description: String, repaired: Option<bool>| {
        let details = doc! { "namespace" => namespace, "repaired" => repaired };
        all.push(doc! { "type" => kind, "description" => description, "details" => details });
    };
    let checked = ask(request, doc! { "checkGlobalIndexes" => namespace, "repair" => repair }).await;
    match &checked {
        Err(error) => add("NotChecked", format!("could not check the global indexes: {error}"), None),
        Ok(checked) => {
            for index in checked.get_array("indexes").unwrap_or_default().docs() {
                let name = index.get_str("name").unwrap_or_default();
                if let Some(missing @ 1..) = index.get_i64("missing") {
                    let verb = if repair { "added to" } else { "missing from" };
                    add(
                        "MissingIndexEntries",
                        format!("entries {verb} the global index {name}: {missing}"),
                        Some(repair),
                    );
                }
                if let Some(shared @ 1..) = index.get_i64("duplicates") {
                    add(
                        "DuplicateIndexValues",
                        format!("values that are not unique in the global index {name}: {shared}"),
                        None,
                    );
                }
            }
        }
    }
    Ok(reply.with("findings", all))
}

async fn plan(request: &Request) -> Result<Document> {
    let reply = ask(request, doc! { "checkMetadata" => 1 }).await?;
    let (misplaced, others): (Vec<_>, Vec<_>) =
        findings(&reply).partition(|finding| finding.get_str("type") == Some("MisplacedCollection"));
    let catalog = request.proxy.membership.catalog();
    let misplaced =
        misplaced.iter().filter_map(|it| it.get_path("details.namespace").and_then(Value::as_str));
    let collections: BTreeSet<&str> =
        catalog.collections.keys().map(Namespace::as_str).chain(misplaced).collect();
    Ok(doc! {
        "findings" => others,
        "collections" => Vec::from_iter(collections),
        "shards" => catalog.shards.len(),
        "ok" => 1.0,
    })
}

fn findings(reply: &Document) -> impl Iterator<Item = Doc<'_>> {
    reply.get_array("findings").unwrap_or_default().docs().take(MAX_FINDINGS)
}

/// A check may wait long for a move, so it has no deadline for as long as a migrator is heard from.
async fn ask(request: &Request, command: Document) -> Result<Document> {
    tokio::select! {
        reply = cluster::ask_any_migrator(&request.proxy, command) => reply,
        () = migrator_falls_silent(request) => Err(Error::new(
            Code::TEMPORARILY_UNAVAILABLE,
            "a check needs the config store and an active migrator; `shardgate status` shows which is missing",
        )),
    }
}

async fn migrator_falls_silent(request: &Request) {
    let membership = &request.proxy.membership;
    // Just after an election, or while one migrator fences another, none is heard.
    let mut misses = 0;
    while misses < 3 {
        tokio::time::sleep(super::PATIENCE).await;
        let connected = super::briefly(membership.connected()).await.unwrap_or_default();
        let is_heard = connected.iter().any(|(id, _)| Some(*id) == membership.catalog().migrator);
        misses = if is_heard { 0 } else { misses + 1 };
    }
}

/// Servers before 7.0 don't know the action. There it takes `addShard`, which `clusterManager` has too.
async fn authorize(request: &Request, needs: Needs) -> Result<()> {
    let is_old = request.proxy.gate.catalog().shards.values().any(|shard| shard.server_version[0] < 7);
    match auth::require(request, needs).await {
        Err(_) if is_old => auth::require(request, Needs::Cluster("addShard")).await,
        Err(_) => auth::require(request, Needs::Cluster("checkMetadataConsistency")).await,
        outcome => outcome,
    }
}
