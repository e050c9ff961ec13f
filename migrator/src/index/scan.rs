//! The migrator's reads and writes of a global index's documents and entries, a page at a time.

use std::collections::{BTreeMap, HashMap};

use futures::future::try_join_all;
use shardgate_backend::records::entries::{self, BATCH, Entry, EntryId};
use shardgate_backend::terms::{Held, read_lasting};
use shardgate_config_store::catalog::{Catalog, Scope, ShardName};
use shardgate_config_store::question::{Answer, Question};
use shardgate_protocol::index::Holder;
use shardgate_protocol::{Code, Command, Document, Error, Key, Kind, Namespace, Result, doc};

use super::Subject;

/// Some of a shard's documents.
pub(super) struct Page {
    /// The entries that they need.
    pub needed: Vec<(EntryId, Holder)>,
    pub documents: u64,
    /// Where the next page starts, unless this is the last.
    pub next: Option<Document>,
}

/// For each entry, the documents that hold its term, with their values.
pub(super) type Living = Vec<Vec<(Holder, Document)>>;

impl Subject<'_> {
    /// The page that starts at `{_id: value}`, or the first. The collection must be locked.
    pub async fn documents(&self, name: &ShardName, from: Option<&Document>) -> Result<Page> {
        let (collection, terms) = (&self.collection, self.terms()?);
        let find =
            page_query(&collection.namespace, from).with("projection", terms.projection(&collection.key));
        let mut found = read_lasting(&*self.cx.shard(name)?, find).await?;
        let next = split_next(&mut found).map(|next| match next.get("_id").map(|id| id.kind()) {
            // Booleans come right after them.
            Some(Kind::ObjectId) if self.index.spec.skips_object_ids => doc! { "_id" => false },
            _ => next,
        });
        let mut held = terms.holdings(&collection.key, &found).await?;
        held.retain(|(document, _)| collection.shows(name, document));
        let entry = |document: &Holder, (term, _): &Held| {
            (EntryId::new(&self.index.spec, *term, document), document.clone())
        };
        let needed = held.iter().flat_map(|(document, terms)| terms.iter().map(|term| entry(document, term)));
        Ok(Page { needed: needed.collect(), documents: held.len() as u64, next })
    }

    /// A page of the entries on a shard that match `filter`, and where the next one starts.
    pub async fn entry_page(
        &self,
        name: &ShardName,
        filter: &Document,
        from: Option<&Document>,
    ) -> Result<(Vec<Entry>, Option<Document>)> {
        let find = page_query(&self.index.entries, from).with("filter", filter);
        let mut found = self.cx.shard(name)?.read_all(find).await?;
        let next = split_next(&mut found);
        let mut entries =
            found.iter().map(|record| Entry::parse(record.doc())).collect::<Result<Vec<_>>>()?;
        let chunks = &self.entries()?.chunks;
        entries.retain(|entry| chunks.find(entry.id.key().order()).owner == *name);
        Ok((entries, next))
    }

    pub async fn find_entries(&self, ids: Vec<EntryId>) -> Result<HashMap<EntryId, Entry>> {
        let mut found = HashMap::new();
        for (name, ids) in self.place(ids, |id| id)? {
            let spans: Vec<_> = ids.into_iter().map(|id| (id.clone(), id)).collect();
            for record in
                self.cx.shard(&name)?.read_all(entries::find(&self.index.entries, &spans, BATCH)).await?
            {
                let entry = Entry::parse(record.doc())?;
                found.insert(entry.id.clone(), entry);
            }
        }
        Ok(found)
    }

    /// Sends each shard its part of `items`. The entries must be locked.
    pub async fn send<T: Clone>(
        &self,
        items: Vec<T>,
        id: fn(&T) -> &EntryId,
        command: fn(&Namespace, &[T]) -> Command,
    ) -> Result<Vec<(Vec<T>, Document)>> {
        let mut writes = Vec::new();
        for (name, batch) in self.place(items, id)? {
            let (shard, command) = (self.cx.shard(&name)?, command(&self.index.entries, &batch));
            writes.push(async move { Ok::<_, Error>((batch, shard.run(command).await?)) });
        }
        try_join_all(writes).await
    }

    /// Lists each holder, beside any others. The entries must be locked.
    pub async fn add(&self, needed: Vec<(EntryId, Holder)>) -> Result<()> {
        let replies = self.send(needed, |needed| &needed.0, entries::add).await?;
        replies.iter().try_for_each(|(_, reply)| Error::check_write(reply.doc()))
    }

    /// Which holders hold their entry's term, for good. Takes no lock: it reads again if data has moved.
    pub async fn living(&self, entries: &[Entry]) -> Result<Living> {
        let namespace = &self.collection.namespace;
        let scope = Scope::Collection(namespace.clone());
        let is_held = |catalog: &Catalog| {
            let mut scopes = catalog.holds.values().flat_map(|hold| &hold.scopes);
            scopes.any(|held| held.overlaps(&scope))
        };
        loop {
            self.cx.catalog_where(|catalog| !is_held(catalog)).await;
            let before = self.again()?;
            let living = before.read_living(entries).await?;
            let after = self.again()?;
            if !is_held(&after.catalog) && after.collection.placed_at == before.collection.placed_at {
                return Ok(living);
            }
        }
    }

    /// Waits until every write that has a claim in the index now has ended.
    pub async fn drain(&self) -> Result<()> {
        let catalog = self.cx.membership.sync().await?;
        let question = Question::Command(doc! { "drainIndex" => self.index.id });
        for proxy in catalog.proxies() {
            match self.cx.membership.ask(proxy.id, question.clone()).await? {
                Some(Answer::Reply(reply)) => Error::check(reply.doc())?,
                Some(_) => return Err(Error::new(Code::PROTOCOL_ERROR, "a proxy misunderstood a question")),
                None => {}
            }
        }
        Ok(())
    }

    async fn read_living(&self, entries: &[Entry]) -> Result<Living> {
        let (collection, terms) = (&self.collection, self.terms()?);
        let mut by_id: HashMap<Key, Vec<(Holder, Vec<Held>)>> = HashMap::new();
        for (name, holders) in collection.by_shard(entries.iter().flat_map(|entry| entry.holders.clone())) {
            let shard = self.cx.shard(&name)?;
            for found in terms.held_on(&shard, &collection.namespace, &collection.key, &holders, true).await?
            {
                if collection.shows(&name, &found.0) {
                    by_id.entry(found.0.id.clone()).or_default().push(found);
                }
            }
        }
        let living = |entry: &Entry| {
            let mut living: Vec<(Holder, Document)> = Vec::new();
            for holder in &entry.holders {
                for (document, held) in by_id.get(&holder.id).into_iter().flatten() {
                    let is_new = holder.names(document) && living.iter().all(|(known, _)| known != document);
                    let values = held.iter().find(|(term, _)| is_new && *term == entry.id.term());
                    living.extend(values.map(|(_, values)| (document.clone(), values.clone())));
                }
            }
            living
        };
        Ok(entries.iter().map(living).collect())
    }

    /// `items` in batches, each for one shard.
    fn place<T: Clone>(&self, items: Vec<T>, id: fn(&T) -> &EntryId) -> Result<Vec<(ShardName, Vec<T>)>> {
        let (chunks, mut groups) = (&self.entries()?.chunks, BTreeMap::<_, Vec<T>>::new());
        for item in items {
            groups.entry(&chunks.find(id(&item).key().order()).owner).or_default().push(item);
        }
        let batches =
            groups.iter().flat_map(|(name, all)| all.chunks(BATCH).map(|it| ((*name).clone(), it.to_vec())));
        Ok(batches.collect())
    }
}

/// Asks for one document more than a page, which starts the next.
fn page_query(namespace: &Namespace, from: Option<&Document>) -> Document {
    doc! {
        "find" => namespace.collection(),
        "hint" => doc! { "_id" => 1 },
        "min" => from,
        "limit" => BATCH + 1,
        "batchSize" => BATCH + 2,
        "readConcern" => doc! { "level" => "local" },
        "$db" => namespace.db(),
    }
}

fn split_next(found: &mut Vec<Document>) -> Option<Document> {
    (found.len() > BATCH).then(|| found.pop())?.map(|next| doc! { "_id" => next.get("_id") })
}
