//! Building global indexes while the collection is in use. The caller has locked the collection.
//!
//! From the barrier on every write claims its terms, and the scan lists the documents from before
//! beside those claims. So once the scan and the writes that overlapped it have ended, any
//! duplicate is an entry with two holders, and no new one can arise.

use std::time::{Duration, Instant};

use shardgate_backend::Counted;
use shardgate_backend::records::durable;
use shardgate_backend::records::entries::{self, Entry, EntryId};
use shardgate_config_store::catalog::{Change, Collection, IndexChange, Progress, Scope, ShardName};
use shardgate_config_store::question::WaitsFor;
use shardgate_protocol::index::Holder;
use shardgate_protocol::{Code, Document, Error, Id, KeyPattern, Namespace, Result, doc};

use super::{Subject, specs};
use crate::context::Context;
use crate::listing;
use crate::mover::is_transient;

const RECORD_EVERY: Duration = Duration::from_secs(1);

/// Gives a collection the global indexes that it needs to stay unique under `key`.
pub(crate) async fn adopt(cx: &Context, namespace: &Namespace, key: &KeyPattern) -> Result<()> {
    let collection = cx.catalog().collection(namespace)?.clone();
    let owner = &collection.chunks.find(&[]).owner;
    let listed = patiently(cx, namespace, || list_indexes(cx, owner, namespace)).await?;
    let adopted = complete(cx, namespace, specs::missing(&collection, key, &listed)?).await;
    if adopted.is_err() {
        // Some may have stopped being unique, and now no global index stands in for them.
        let unique =
            listed.iter().filter(|index| index.flag("unique")).filter_map(|index| index.get_str("name"));
        let unique: Vec<_> = unique.collect();
        patiently(cx, namespace, || set_unique(cx, &collection, &unique, true)).await?;
    }
    adopted
}

/// Makes `additions`, and builds every global index that isn't ready: all of them, or none.
pub(crate) async fn complete(cx: &Context, namespace: &Namespace, additions: Vec<Change>) -> Result<()> {
    if !additions.is_empty() {
        cx.propose(additions).await?;
    }
    let collection = cx.catalog().collection(namespace)?.clone();
    let unready: Vec<Id> =
        collection.indexes.iter().filter(|index| !index.ready).map(|index| index.id).collect();
    if unready.is_empty() {
        return Ok(());
    }
    let building = Vec::from_iter(unready.iter().map(|_| Counted::new(&cx.metrics.indexes.building)));
    let built = patiently(cx, namespace, || async {
        cx.barrier(cx.catalog().version, vec![Scope::Collection(namespace.clone())], WaitsFor::Writes)
            .await?;
        for id in &unready {
            build(cx, namespace, *id).await?;
        }
        set_unique(cx, &collection, &unique_names(&collection), false).await
    })
    .await;
    drop(building);
    let end = |id| match built {
        Ok(()) => Change::from(IndexChange::Ready { namespace: namespace.clone(), id }),
        Err(_) => IndexChange::Remove { namespace: namespace.clone(), id }.into(),
    };
    let version = cx.propose(unready.into_iter().map(end).collect::<Vec<_>>()).await?;
    // The reply may be followed by a request through any proxy.
    cx.barrier(version, vec![Scope::Collection(namespace.clone())], WaitsFor::Nothing).await?;
    built
}

/// Has the one shard that holds the whole collection enforce its unique indexes itself.
pub(crate) async fn localise(cx: &Context, namespace: &Namespace) -> Result<()> {
    let collection = cx.catalog().collection(namespace)?.clone();
    let names = unique_names(&collection);
    patiently(cx, namespace, || set_unique(cx, &collection, &names, true)).await
}

async fn build(cx: &Context, namespace: &Namespace, id: Id) -> Result<()> {
    let entries = Subject::now(cx, namespace, id)?.index.entries;
    let _entries = cx.lock(Scope::Collection(entries)).await;
    let subject = Subject::now(cx, namespace, id)?;
    subject.create_entries().await?;
    subject.backfill().await?;
    if subject.index.spec.unique {
        subject.drain().await?;
        subject.verify().await?;
    }
    Ok(())
}

impl Subject<'_> {
    /// A move needs its donor to have the collection.
    async fn create_entries(&self) -> Result<()> {
        let entries = &self.index.entries;
        let create =
            doc! { "create" => entries.collection(), "writeConcern" => durable(), "$db" => entries.db() };
        for (name, _) in self.entries()?.chunks.owners() {
            match self.cx.shard(name)?.write(create.clone()).await {
                Err(error) if error.code != Code::NAMESPACE_EXISTS => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    async fn backfill(&self) -> Result<()> {
        let (cx, namespace) = (self.cx, &self.collection.namespace);
        let Progress { next: resumed, mut scanned, .. } = self.index.progress.clone();
        let owners: Vec<_> = self.collection.chunks.owners().map(|(name, _)| name.clone()).collect();
        let mut total = 0;
        for name in &owners {
            let count = doc! { "count" => namespace.collection(), "$db" => namespace.db() };
            total += cx.shard(name)?.run(count).await?.get_i64("n").unwrap_or(0) as u64;
        }
        let mut recorded = Instant::now();
        for name in owners.iter().filter(|name| resumed.as_ref().is_none_or(|(at, _)| *name >= at)) {
            let mut from = resumed.clone().filter(|(at, _)| at == name).map(|(_, id)| id);
            loop {
                let page = self.documents(name, from.as_ref()).await?;
                self.store(page.needed).await?;
                scanned += page.documents;
                cx.metrics.indexes.backfilled.inc_by(page.documents);
                let Some(next) = page.next else { break };
                if recorded.elapsed() >= RECORD_EVERY {
                    let progress = Progress { next: Some((name.clone(), next.clone())), scanned, total };
                    cx.propose(IndexChange::Progress {
                        namespace: namespace.clone(),
                        id: self.index.id,
                        progress,
                    })
                    .await?;
                    recorded = Instant::now();
                }
                from = Some(next);
            }
        }
        Ok(())
    }

    /// Inserts are several times cheaper than upserts, and nearly every entry is new.
    async fn store(&self, needed: Vec<(EntryId, Holder)>) -> Result<()> {
        let token = Id::random();
        let new = |(id, holder)| (None, Entry { id, holders: vec![holder], token, pending: None });
        let mut taken = Vec::new();
        for (sent, reply) in
            self.send(needed.into_iter().map(new).collect(), |put| &put.1.id, entries::put).await?
        {
            let lost = entries::lost(&reply)?.into_iter().filter_map(|at| sent.get(at));
            taken.extend(lost.map(|(_, entry)| (entry.id.clone(), entry.holders[0].clone())));
        }
        self.add(taken).await
    }

    /// Fails with an example if two documents hold one term.
    async fn verify(&self) -> Result<()> {
        let shared = doc! { "holders.1" => doc! { "$exists" => true } };
        for (name, _) in self.entries()?.chunks.owners().collect::<Vec<_>>() {
            let mut from = None;
            loop {
                let (page, next) = self.entry_page(name, &shared, from.as_ref()).await?;
                if let Some(values) = self.duplicates(page).await?.first() {
                    let duplicate = self.index.spec.duplicate(&self.collection.namespace, values.doc());
                    return Err(duplicate.context("Index build failed"));
                }
                from = next;
                if from.is_none() {
                    break;
                }
            }
        }
        Ok(())
    }

    /// The values of those entries that two documents hold at once.
    pub(super) async fn duplicates(&self, mut entries: Vec<Entry>) -> Result<Vec<Document>> {
        let mut duplicates = Vec::new();
        while !entries.is_empty() {
            let living = self.living(&entries).await?;
            let suspects: Vec<_> =
                entries.into_iter().zip(living).filter(|(_, living)| living.len() > 1).collect();
            // The documents were read one after the other, so the term may have changed hands between.
            let mut now =
                self.again()?.find_entries(suspects.iter().map(|(it, _)| it.id.clone()).collect()).await?;
            entries = Vec::new();
            for (entry, mut living) in suspects {
                match now.remove(&entry.id) {
                    Some(now) if now.token == entry.token => duplicates.push(living.remove(0).1),
                    changed => entries.extend(changed),
                }
            }
        }
        Ok(duplicates)
    }
}

fn unique_names(collection: &Collection) -> Vec<&str> {
    let specs = collection.indexes.iter().map(|index| &index.spec);
    specs.filter(|spec| spec.unique && !spec.is_id()).map(|spec| &spec.name[..]).collect()
}

/// Makes the shards' own indexes with these names unique, or not.
async fn set_unique(cx: &Context, collection: &Collection, names: &[&str], unique: bool) -> Result<()> {
    if names.is_empty() {
        return Ok(());
    }
    let (namespace, catalog) = (&collection.namespace, cx.catalog());
    let steps: &[&str] = if unique { &["prepareUnique", "unique"] } else { &["forceNonUnique"] };
    // A move brings any other shard's copy up to date before it uses it.
    let primary = catalog.primary(namespace.db())?;
    for shard in catalog.shards.keys().filter(|shard| *shard == primary || collection.involves(shard)) {
        for index in list_indexes(cx, shard, namespace).await?.iter().filter(|it| it.flag("unique") != unique)
        {
            let Some(name) = index.get_str("name").filter(|name| names.contains(name)) else { continue };
            for step in steps {
                let change = doc! {
                    "collMod" => namespace.collection(),
                    "index" => doc! { "name" => name, step => true },
                    "writeConcern" => durable(),
                    "$db" => namespace.db(),
                };
                cx.shard(shard)?.write(change).await?;
            }
        }
    }
    Ok(())
}

async fn list_indexes(cx: &Context, shard: &ShardName, namespace: &Namespace) -> Result<Vec<Document>> {
    listing::indexes(&*cx.shard(shard)?, namespace).await
}

/// Tries again for as long as the failure is one that passes.
async fn patiently<T, F>(cx: &Context, namespace: &Namespace, attempt: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let passes = |error: &Error| is_transient(error) || shardgate_config_store::is_unavailable(error);
    cx.outlast(&format!("build a global index on {namespace}"), passes, attempt).await
}
