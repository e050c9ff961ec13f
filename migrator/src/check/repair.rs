//! Takes stray documents to their owner or, on a conflict, to a collection beside theirs.
//!
//! A stray is deleted only once an identical copy is durable elsewhere, and only if it has not changed
//! since it was read. Nothing is overwritten. So a repair can be interrupted anywhere and run again.

use std::collections::{BTreeMap, HashMap};

use shardgate_config_store::catalog::{Collection, Hidden, MoveChange, Scope, ShardName};
use shardgate_config_store::question::WaitsFor;
use shardgate_protocol::{Code, Document, Error, Id, KeyRange, Namespace, Result, Value, doc, order};
use tracing::info;

use super::documents::{Strays, is_stray, placement, unindexed};
use crate::context::Context;
use crate::mover::{Requests, Side, id_of};
use crate::operations::mirror_collection;

/// Documents with one `_id` need a collection each. This many are tried.
const CONFLICT_COLLECTIONS: usize = 100;

/// Empties `range` on `side`. The caller has locked the collection.
pub(super) async fn range(
    cx: &Context,
    collection: &Collection,
    side: &Side,
    range: &KeyRange,
    strays: &mut Strays,
) -> Result<()> {
    let namespace = &collection.namespace;
    // A shard that owns other ranges shows its strays to broadcast reads, which must not see them twice.
    if side.index.is_some() {
        let hidden = Hidden { stranded: true, ..Hidden::new(side.name.clone(), range.clone(), Id::random()) };
        if !collection.hidden.iter().any(|it| it.shard == side.name && it.range.covers(range)) {
            cx.propose(MoveChange::Hide { namespace: namespace.clone(), hidden }).await?;
        }
        let scope = Scope::Ranges(namespace.clone(), vec![range.clone()]);
        cx.barrier(cx.catalog().version, vec![scope], WaitsFor::Everything).await?;
    }
    let mut scan = side.scan(range);
    while let Some(mut batch) = scan.next().await? {
        batch.retain(|document| is_stray(side, range, document));
        let conflicts = deliver(cx, collection, &side.name, &batch).await?;
        strays.delivered += (batch.len() - conflicts.len()) as u64;
        set_aside(cx, namespace, conflicts, strays).await?;
        strays.removed += side.delete_unchanged(&batch).await?;
    }
    info!(%namespace, shard = %side.name, documents = strays.removed, "repaired stray documents");
    if side.is_empty_in(range).await? {
        side.seal().await?;
        side.confirm().await?;
        let now = cx.catalog().collections.get(namespace).map(|it| it.hidden.clone()).unwrap_or_default();
        for hidden in
            now.into_iter().filter(|it| it.stranded && it.shard == side.name && range.covers(&it.range))
        {
            cx.propose(MoveChange::Unhide { namespace: namespace.clone(), hidden }).await?;
        }
    }
    Ok(())
}

/// Returns the documents that no owner can take.
async fn deliver(
    cx: &Context,
    collection: &Collection,
    from: &ShardName,
    documents: &[Document],
) -> Result<Vec<Document>> {
    // Only a proxy can claim a value in a unique global index. Other entries are added afterwards.
    if collection.indexes.iter().any(|index| index.spec.unique && !index.spec.is_id()) {
        return Ok(documents.to_vec());
    }
    let (catalog, plain, requests) = (cx.catalog(), unindexed(collection), Requests::new());
    let ids: Vec<Document> = documents.iter().map(|document| id_of(document.doc())).collect();
    let mut sides = BTreeMap::new();
    // The `_id` may be on any shard, as the stray's key may be what was changed.
    let mut namesakes: HashMap<Vec<u8>, Vec<(&ShardName, Document)>> = HashMap::new();
    for shard in catalog.shards.keys().filter(|shard| *shard != from) {
        let Some(side) = Side::open(cx, shard, &plain, &requests).await? else { continue };
        for found in side.with_ids(&ids).all().await? {
            namesakes.entry(id_order(&found)).or_default().push((shard, found));
        }
        sides.insert(shard, side);
    }
    let (mut conflicts, mut parcels) = (Vec::new(), BTreeMap::<&ShardName, Vec<Document>>::new());
    for document in documents {
        let owner =
            collection.key.key_of(document.doc()).ok().map(|key| &collection.chunks.find(key.order()).owner);
        match (owner, namesakes.get(&id_order(document))) {
            (Some(owner), None) => parcels.entry(owner).or_default().push(document.clone()),
            (Some(owner), Some(found)) if found.contains(&(owner, document.clone())) => {
                parcels.entry(owner).or_default();
            }
            _ => conflicts.push(document.clone()),
        }
    }
    for (owner, parcel) in parcels {
        let side = match sides.remove(owner) {
            Some(side) => side,
            None => {
                mirror_collection(cx, &collection.namespace, from, owner).await?;
                Side::require(cx, owner, &plain, &requests).await?
            }
        };
        conflicts.extend(keep(&side, &parcel).await?);
    }
    Ok(conflicts)
}

/// Keeps the documents, unchanged, in `NAME.shardgate_conflicts` or a numbered sibling. Those
/// are ordinary collections, open to whoever may read the database.
async fn set_aside(
    cx: &Context,
    source: &Namespace,
    mut documents: Vec<Document>,
    strays: &mut Strays,
) -> Result<()> {
    for number in 1..=CONFLICT_COLLECTIONS {
        if documents.is_empty() {
            return Ok(());
        }
        let suffix = if number == 1 { String::new() } else { number.to_string() };
        let namespace =
            Namespace::checked(source.db(), &format!("{}.shardgate_conflicts{suffix}", source.collection()))?;
        let catalog = cx.catalog();
        let Some(collection) = placement(&catalog, &namespace).filter(|it| it.id == Id::default()) else {
            continue;
        };
        // The lock on the source keeps the database's primary where it is.
        let primary = catalog.primary(source.db())?;
        match cx
            .shard(primary)?
            .run(doc! { "create" => namespace.collection(), "$db" => namespace.db() })
            .await
        {
            Err(error) if error.code != Code::NAMESPACE_EXISTS => return Err(error),
            _ => {}
        }
        let refused =
            keep(&Side::require(cx, primary, &collection, &Requests::new()).await?, &documents).await?;
        if refused.len() < documents.len() {
            *strays.set_aside.entry(namespace).or_default() += (documents.len() - refused.len()) as u64;
        }
        documents = refused;
    }
    let message = format!("empty the collections named {source}.shardgate_conflicts, and repair again");
    if documents.is_empty() { Ok(()) } else { Err(Error::new(Code::OPERATION_FAILED, message)) }
}

/// Inserts the documents, and makes durable whatever has been read there. Returns those that a unique
/// index refuses, unless it is their own copy that is in the way.
async fn keep(side: &Side, documents: &[Document]) -> Result<Vec<Document>> {
    let mut refused: Vec<Document> =
        side.insert(documents, false).await?.into_iter().map(|it| it.document).collect();
    if !refused.is_empty() {
        let present = side.with_ids(&Vec::from_iter(refused.iter().map(|it| id_of(it.doc())))).all().await?;
        refused.retain(|document| !present.contains(document));
    }
    side.seal().await?;
    side.confirm().await.map(|()| refused)
}

fn id_order(document: &Document) -> Vec<u8> {
    order::encoded(document.get("_id").unwrap_or(Value::NULL))
}
