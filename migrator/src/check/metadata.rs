//! Chunks cover their key space, and each collection is where the catalog says, the same on every shard.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use shardgate_config_store::catalog::{Catalog, Collection, Scope, ShardName, in_database};
use shardgate_protocol::{Code, Document, Namespace, Result, doc, is_system_db};

use super::specs::{Spec, Specs, compare};
use super::{Finding, confirmed, users};
use crate::context::Context;
use crate::listing;
use crate::mover::KeyIndex;

/// A shard's `listCollections` entries for one database, by name.
type Listing = BTreeMap<String, Document>;

/// For the cluster, one database or one collection.
pub(super) async fn report(cx: &Context, db: Option<&str>, collection: Option<&str>) -> Result<Document> {
    let mut findings = Vec::new();
    let databases = match db {
        Some(db) => BTreeSet::from([db.to_owned()]),
        None => {
            findings = confirmed(cx, Scope::Database("admin".into()), || users::look(cx)).await;
            databases(cx, &mut findings).await
        }
    };
    for db in &databases {
        findings.extend(confirmed(cx, Scope::Database(db.clone()), || look(cx, db, collection)).await);
    }
    Ok(doc! { "findings" => findings, "ok" => 1.0 })
}

/// Those in the catalog and those on any shard.
async fn databases(cx: &Context, findings: &mut Vec<Finding>) -> BTreeSet<String> {
    let catalog = cx.catalog();
    let mut names: BTreeSet<String> = catalog.databases.keys().cloned().collect();
    for shard in catalog.shards.keys() {
        match async { listing::databases(&*cx.shard(shard)?).await }.await {
            Ok(listed) => names.extend(listed),
            Err(error) => findings.push(Finding::unchecked("the databases", shard, &error)),
        }
    }
    names
}

async fn look(cx: &Context, db: &str, only: Option<&str>) -> Vec<Finding> {
    if is_system_db(db) {
        return Vec::new();
    }
    let catalog = cx.catalog();
    let list_all = catalog.shards.keys().map(|shard| async move { (shard, list(cx, shard, db, only).await) });
    let (mut findings, mut listings) = (Vec::new(), BTreeMap::new());
    for (shard, listing) in join_all(list_all).await {
        match listing {
            Ok(listing) => drop(listings.insert(shard, listing)),
            Err(error) => findings.push(Finding::unchecked(db, shard, &error).about(db)),
        }
    }
    for (namespace, collection) in in_database(&catalog.collections, db) {
        if only.is_none_or(|only| only == namespace.collection()) {
            let mut found = Vec::from_iter(check_chunks(&catalog, collection));
            found.extend(check_copies(cx, &catalog, collection, &listings).await);
            findings.extend(found.into_iter().map(|finding| finding.about(namespace)));
        }
    }
    findings.extend(check_unsharded(cx, &catalog, db, &listings).await);
    findings
}

async fn list(cx: &Context, shard: &ShardName, db: &str, only: Option<&str>) -> Result<Listing> {
    let command = doc! { "listCollections" => 1, "filter" => doc! { "name" => only }, "$db" => db };
    let entries = cx.shard(shard)?.read_all(command).await?;
    let named = entries.into_iter().filter_map(|entry| Some((entry.get_str("name")?.to_owned(), entry)));
    Ok(named.filter(|(name, _)| !name.starts_with("system.")).collect())
}

fn check_chunks(catalog: &Catalog, collection: &Collection) -> Option<Finding> {
    let whole = collection.key.whole_range();
    let mut reached = &whole.min;
    for chunk in collection.chunks.iter() {
        if chunk.range.min != *reached || chunk.range.max <= *reached {
            let kind =
                if chunk.range.min > *reached { "RoutingTableRangeGap" } else { "RoutingTableRangeOverlap" };
            return Some(Finding::new(kind, "the chunks do not cover each key exactly once".into()));
        }
        if !catalog.shards.contains_key(&chunk.owner) {
            let description = format!("a chunk belongs to {}, which is not a shard", chunk.owner);
            return Some(Finding::new("ChunkOnUnknownShard", description));
        }
        reached = &chunk.range.max;
    }
    (*reached != whole.max)
        .then(|| Finding::new("RoutingTableMissingMaxKey", "the chunks end before the greatest key".into()))
}

/// Compares the copies on the collection's owners and on its database's primary.
async fn check_copies(
    cx: &Context,
    catalog: &Catalog,
    collection: &Collection,
    listings: &BTreeMap<&ShardName, Listing>,
) -> Vec<Finding> {
    let (namespace, mut findings, mut copies) = (&collection.namespace, Vec::new(), Vec::new());
    for (&shard, listing) in listings {
        let owns = collection.chunks.owners().any(|(owner, _)| owner == shard);
        match listing.get(namespace.collection()) {
            None if owns => {
                let description = format!("shard {shard} owns chunks but does not have the collection");
                findings.push(Finding::new("MissingLocalCollection", description).on(shard));
            }
            Some(entry) if owns || catalog.primary(namespace.db()) == Ok(shard) => {
                match indexes(cx, shard, collection, &mut findings).await {
                    Ok(indexes) => {
                        copies.push((shard, Spec::of(entry.get_doc("options").unwrap_or_default()), indexes))
                    }
                    Err(error) => findings.push(Finding::unchecked("the indexes", shard, &error)),
                }
            }
            _ => {}
        }
    }
    for (name, fault) in compare(&Vec::from_iter(copies.iter().map(|(shard, _, indexes)| (*shard, indexes))))
    {
        findings.push(Finding::new("InconsistentIndex", format!("index {name} {fault}")));
    }
    if let [(first, reference, _), others @ ..] = &copies[..] {
        for (shard, options, _) in others.iter().filter(|(_, options, _)| options != reference) {
            let fields = reference.differences(options).join(", ");
            let description = format!("the options differ between shards {first} and {shard} in {fields}");
            findings.push(Finding::new("CollectionOptionsMismatch", description).on(shard));
        }
    }
    findings
}

async fn indexes(
    cx: &Context,
    shard: &ShardName,
    collection: &Collection,
    findings: &mut Vec<Finding>,
) -> Result<Specs> {
    let (backend, namespace) = (cx.shard(shard)?, &collection.namespace);
    if !collection.unsplittable {
        match KeyIndex::find(&backend, namespace, &collection.key).await {
            Err(error) if error.code == Code::INDEX_NOT_FOUND => {
                findings.push(Finding::new("MissingShardKeyIndex", error.message).on(shard));
            }
            found => drop(found?),
        }
    }
    let listed = listing::indexes(&backend, namespace).await?;
    Ok(listed.iter().map(|it| (it.get_str("name").unwrap_or_default().into(), Spec::of(it.doc()))).collect())
}

/// Whatever isn't placed by chunks belongs on the primary alone.
async fn check_unsharded(
    cx: &Context,
    catalog: &Catalog,
    db: &str,
    listings: &BTreeMap<&ShardName, Listing>,
) -> Vec<Finding> {
    let Ok(primary) = catalog.primary(db) else {
        // One that a single shard has is listed when a client first names it.
        let holders = listings.iter().filter(|(_, listing)| !listing.is_empty());
        let holders: Vec<&str> = holders.map(|(shard, _)| shard.as_str()).collect();
        let description = format!("the database was created past Shardgate on shards {}", holders.join(", "));
        return Vec::from_iter(
            (holders.len() > 1).then(|| Finding::new("MisplacedDatabase", description).about(db)),
        );
    };
    let is_spread = in_database(&catalog.collections, db).next().is_some();
    let mut findings = Vec::new();
    for (&shard, listing) in listings {
        for (name, entry) in listing {
            let namespace = Namespace::new(db, name);
            let finding = if entry.get_str("type") == Some("view") {
                let description = "the view was made past Shardgate, which can't tell what it reads; \
                                   drop it and create it through a proxy";
                (is_spread && !catalog.views.contains_key(&namespace))
                    .then(|| Finding::new("UnlistedView", description.into()))
            } else if shard == primary || catalog.collections.contains_key(&namespace) {
                None
            } else {
                misplaced(cx, shard, primary, &namespace).await
            };
            findings.extend(finding.map(|finding| finding.about(&namespace).on(shard)));
        }
    }
    findings
}

async fn misplaced(
    cx: &Context,
    shard: &ShardName,
    primary: &ShardName,
    namespace: &Namespace,
) -> Option<Finding> {
    let any = doc! { "find" => namespace.collection(), "limit" => 1, "$db" => namespace.db() };
    match async { cx.shard(shard)?.read_all(any).await }.await {
        Ok(found) if found.is_empty() => None,
        Ok(_) => {
            let description =
                format!("shard {shard} has documents of this collection, which lives on {primary}");
            Some(Finding::new("MisplacedCollection", description))
        }
        Err(error) => Some(Finding::unchecked("the collection", shard, &error)),
    }
}

#[cfg(test)]
mod tests {
    use shardgate_config_store::catalog::Shard;
    use shardgate_protocol::{Id, Key, KeyPattern};

    use super::*;

    #[test]
    fn chunks_must_cover_the_keys_and_belong_to_shards() {
        let key = KeyPattern::parse(doc! { "k" => 1 }.doc()).unwrap();
        let mut collection = Collection::new(Namespace::new("db", "c"), Id::random(), key, "a".into());
        [1, 2].iter().for_each(|at| collection.chunks.split(&Key::from(doc! { "k" => at }), 1));
        let mut catalog = Catalog::default();
        assert_eq!(check_chunks(&catalog, &collection).unwrap().kind, "ChunkOnUnknownShard");
        catalog.shards.insert("a".into(), Shard::new("a".into(), String::new(), String::new()).into());
        assert_eq!(check_chunks(&catalog, &collection), None);
        let mut chunks: Vec<_> = collection.chunks.iter().cloned().collect();
        chunks.remove(1);
        collection.chunks = chunks.into();
        assert_eq!(check_chunks(&catalog, &collection).unwrap().kind, "RoutingTableRangeGap");
    }
}
