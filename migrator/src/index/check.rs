//! `checkGlobalIndexes`: compares entries with documents, and mends them on request.

use shardgate_backend::records::entries::{Entry, EntryId};
use shardgate_config_store::catalog::Scope;
use shardgate_protocol::index::Holder;
use shardgate_protocol::{Document, Id, Namespace, Result, doc};

use super::Subject;
use super::sweep::Mode;
use crate::context::Context;

/// Answers `{checkGlobalIndexes: namespace, repair}`.
pub(crate) async fn check(cx: &Context, command: &Document) -> Result<Document> {
    let namespace = Namespace::parse(command.get_str("checkGlobalIndexes").unwrap_or_default())?;
    let repair = command.flag("repair");
    cx.until_verified().await;
    let mut reports = Vec::new();
    for index in cx.catalog().sharded(&namespace)?.indexes.iter().filter(|index| index.ready) {
        let scopes = [&namespace, &index.entries].map(|locked| Scope::Collection(locked.clone()));
        let lock = cx.lock_all(scopes.into()).await;
        let subject = Subject::now(cx, &namespace, index.id)?;
        let (documents, missing) = subject.compare(repair).await?;
        // The sweep waits for key changes, which wait for the lock.
        drop(lock);
        let swept = subject.sweep(if repair { Mode::Remove } else { Mode::Count }).await?;
        reports.push(doc! {
            "name" => index.spec.name,
            "documents" => documents,
            "entries" => swept.entries,
            "missing" => missing,
            "stale" => swept.stale,
            "duplicates" => swept.duplicates,
            "repaired" => if repair { missing + swept.removed } else { 0 },
        });
    }
    Ok(doc! { "indexes" => reports, "ok" => 1.0 })
}

impl Subject<'_> {
    /// Counts the documents, and the entries that they lack.
    async fn compare(&self, repair: bool) -> Result<(u64, u64)> {
        let (mut documents, mut missing) = (0, 0);
        for (name, _) in self.collection.chunks.owners().collect::<Vec<_>>() {
            let mut from = None;
            loop {
                let page = self.documents(name, from.as_ref()).await?;
                let unlisted = self.unlisted(page.needed).await?;
                // The document may have given the term up since it was read.
                let unlisted = self.unlisted(self.still_held(unlisted).await?).await?;
                documents += page.documents;
                missing += unlisted.len() as u64;
                if repair {
                    self.add(unlisted).await?;
                }
                from = page.next;
                if from.is_none() {
                    break;
                }
            }
        }
        Ok((documents, missing))
    }

    async fn unlisted(&self, mut needed: Vec<(EntryId, Holder)>) -> Result<Vec<(EntryId, Holder)>> {
        let spec = &self.index.spec;
        // A lookup entry from before the shard key was refined is filed under the shorter key.
        let ids = |(id, document): &(EntryId, Holder)| {
            let mut ids = Vec::from_iter(document.prefixes().map(|it| EntryId::new(spec, id.term(), &it)));
            ids.dedup();
            ids
        };
        let found = self.find_entries(needed.iter().flat_map(ids).collect()).await?;
        needed.retain(|needed| {
            let entries = ids(needed).into_iter().filter_map(|id| found.get(&id));
            !entries.flat_map(|entry| &entry.holders).any(|holder| holder.names(&needed.1))
        });
        Ok(needed)
    }

    async fn still_held(&self, needed: Vec<(EntryId, Holder)>) -> Result<Vec<(EntryId, Holder)>> {
        let entry = |(id, holder)| Entry { id, holders: vec![holder], token: Id::default(), pending: None };
        let entries: Vec<_> = needed.iter().cloned().map(entry).collect();
        let living = self.living(&entries).await?;
        Ok(needed
            .into_iter()
            .zip(living)
            .filter(|(_, living)| !living.is_empty())
            .map(|(it, _)| it)
            .collect())
    }
}
