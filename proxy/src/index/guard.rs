//! One write's dealings with a collection's global indexes: what it needs, and whether it gets that.

use std::collections::HashSet;
use std::sync::Arc;

use shardgate_backend::records::entries::{BATCH, Claimant, EntryId};
use shardgate_config_store::catalog::{Collection, ShardName};
use shardgate_protocol::index::Holder;
use shardgate_protocol::{Document, Error, Id, Kind, Result};

use super::claim::Obstacle;
use super::journal::{HeldTerms, Journal};
use super::lease::Lease;
use super::store;
use super::wait::REMEMBERED;
use crate::Request;
use crate::auth::{self, Resource};
use crate::gate::Ticket;

pub(crate) struct Guard<'a> {
    pub(super) request: &'a Request,
    pub(super) ticket: &'a Ticket,
    /// Works out terms that take a server.
    shard: &'a ShardName,
    pub(super) collection: &'a Collection,
    pub(super) journal: Option<Arc<Journal>>,
}

pub(crate) enum Grant {
    /// For each of the first documents, at least one, whether it may be written. The claims last as
    /// long as the ticket, and longer if the lease is kept.
    Decided(Vec<Result<()>>, Arc<Lease>),
    /// Another write is claiming one of the first document's terms: [wait](super::Wait), and ask again.
    Busy(Claimant),
}

/// What one document needs before it is written.
pub(super) struct Wish {
    pub holder: Holder,
    /// Where it was, if its shard key changes.
    pub former: Option<Holder>,
    pub wanted: Vec<Wanted>,
    held: HeldTerms,
}

#[derive(Clone)]
pub(super) struct Wanted {
    pub index: Id,
    pub entry: EntryId,
    pub values: Document,
}

impl<'a> Guard<'a> {
    /// Entries are written with Shardgate's account, so the user must first have `action` on the collection.
    pub async fn new(
        request: &'a Request,
        ticket: &'a Ticket,
        shard: &'a ShardName,
        collection: &'a Collection,
        action: &str,
    ) -> Result<Guard<'a>> {
        let (proxy, namespace) = (&request.proxy, &collection.namespace);
        auth::require_on(request, Resource::of(namespace), action).await?;
        let begin = || Journal::new(proxy.indexes.leases.begin(proxy.membership.id()));
        let journal = request.transaction.as_ref().map(|transaction| transaction.journal(begin));
        Ok(Guard { request, ticket, shard, collection, journal })
    }

    /// Claims what `after` needs to take the place of `before`.
    pub async fn secure(&self, before: Option<&Document>, after: &Document) -> Result<Grant> {
        self.grant(&self.wishes(before, std::slice::from_ref(after)).await?, true).await
    }

    /// Claims the terms of documents to insert, up to one that depends on what becomes of an earlier one.
    /// If it `stops`, none follows a refusal.
    pub async fn screen(&self, documents: &[Document], stops: bool) -> Result<Grant> {
        let wishes = self.wishes(None, &documents[..documents.len().min(BATCH)]).await?;
        let mut wanted = HashSet::new();
        let is_apart = |wish: &&Result<Wish>| {
            wish.iter().flat_map(|wish| &wish.wanted).all(|it| wanted.insert((it.index, it.entry.clone())))
        };
        let apart = wishes.iter().take_while(is_apart).count();
        self.grant(&wishes[..apart], stops).await
    }

    /// Notes that a transaction is deleting these documents.
    pub fn free(&self, documents: &[Document]) -> Result<()> {
        let Some(journal) = &self.journal else { return Ok(()) };
        for document in documents {
            let holder = Holder::of(&self.collection.key, document.doc())?;
            journal.record(self.collection.id, &holder, Vec::new());
        }
        Ok(())
    }

    async fn grant(&self, wishes: &[Result<Wish>], stops: bool) -> Result<Grant> {
        let (lease, contested) = (self.lease(), &self.request.proxy.indexes.contested);
        let is_contested = |wish: &Wish| wish.wanted.iter().any(|it| contested.lock().contains(&it.entry));
        let (wishes, obstacles) = match wishes {
            [Ok(first), ..] if is_contested(first) => {
                (&wishes[..1], vec![self.claim_in_turn(&lease, first).await?])
            }
            _ => (wishes, self.claim(&lease, &Vec::from_iter(wishes.iter().flatten())).await?),
        };
        let mut obstacles = obstacles.into_iter();
        let mut verdicts = Vec::new();
        for wish in wishes {
            verdicts.push(match wish.as_ref().map(|wish| (wish, obstacles.next().flatten())) {
                Err(error) => Err(error.clone()),
                Ok((wish, None)) => {
                    self.record(wish);
                    Ok(())
                }
                Ok((_, Some(Obstacle::Duplicate(error)))) => {
                    self.request.proxy.metrics.indexes.duplicates.inc();
                    Err(error)
                }
                Ok((wish, Some(Obstacle::Busy(other)))) if verdicts.is_empty() => {
                    let mut contested = contested.lock();
                    if contested.len() >= REMEMBERED {
                        contested.clear();
                    }
                    contested.extend(wish.wanted.iter().map(|wanted| wanted.entry.clone()));
                    return Ok(Grant::Busy(other));
                }
                Ok((_, Some(Obstacle::Busy(_)))) => break,
            });
            if stops && verdicts.last().is_some_and(Result::is_err) {
                break;
            }
        }
        self.ticket.keep(lease.clone());
        Ok(Grant::Decided(verdicts, lease))
    }

    /// Rivals that claim several terms at once may each get some, give them up, and meet again for ever.
    /// Taken one by one in a common order, the first term decides which of them goes on.
    async fn claim_in_turn(&self, lease: &Lease, wish: &Wish) -> Result<Option<Obstacle>> {
        let mut wanted = wish.wanted.clone();
        let place = |id: Id| self.collection.indexes.iter().position(|index| index.id == id);
        wanted.sort_by_cached_key(|wanted| (place(wanted.index), wanted.entry.clone()));
        for wanted in wanted {
            let (holder, former) = (wish.holder.clone(), wish.former.clone());
            let one = Wish { holder, former, wanted: vec![wanted], held: Vec::new() };
            if let Some(obstacle) = self.claim(lease, &[&one]).await?.remove(0) {
                return Ok(Some(obstacle));
            }
        }
        let mut contested = self.request.proxy.indexes.contested.lock();
        for wanted in &wish.wanted {
            contested.remove(&wanted.entry);
        }
        Ok(None)
    }

    /// What each of `documents` needs. `before` is the one that a single document replaces.
    async fn wishes(&self, before: Option<&Document>, documents: &[Document]) -> Result<Vec<Result<Wish>>> {
        let (proxy, key) = (&self.request.proxy, &self.collection.key);
        let was = before.map(|before| Holder::of(key, before.doc())).transpose()?;
        let begin = |document: &Document| {
            self.check_timestamps(document)?;
            let holder = Holder::of(key, document.doc())?;
            let former = was.clone().filter(|was| *was != holder);
            Ok(Wish { holder, former, wanted: Vec::new(), held: Vec::new() })
        };
        let mut wishes: Vec<Result<Wish>> = documents.iter().map(begin).collect();
        let all: Vec<_> = documents.iter().chain(before).cloned().collect();
        let catalog = proxy.gate.catalog();
        for index in &self.collection.indexes {
            let mut terms = store::terms(proxy, &catalog, &index.spec, self.shard)?.of(&all).await?;
            let had = terms.split_off(documents.len()).into_iter().flatten().flatten();
            let had: HashSet<_> = had.map(|(term, _)| term).collect();
            for (slot, terms) in wishes.iter_mut().zip(terms) {
                match (slot.as_mut(), terms) {
                    (Err(_), _) => {}
                    (Ok(_), Err(error)) => *slot = Err(error),
                    (Ok(wish), Ok(terms)) => {
                        for (term, values) in terms {
                            wish.held.push((index.id, term));
                            if wish.former.is_some() || !had.contains(&term) {
                                let entry = EntryId::new(&index.spec, term, &wish.holder);
                                wish.wanted.push(Wanted { index: index.id, entry, values });
                            }
                        }
                    }
                }
            }
        }
        Ok(wishes)
    }

    fn lease(&self) -> Arc<Lease> {
        let proxy = &self.request.proxy;
        let own = || proxy.indexes.leases.begin(proxy.membership.id());
        self.journal.as_ref().map_or_else(own, |journal| journal.lease.clone())
    }

    fn record(&self, wish: &Wish) {
        let Some(journal) = &self.journal else { return };
        if let Some(former) = &wish.former {
            journal.record(self.collection.id, former, Vec::new());
        }
        journal.record(self.collection.id, &wish.holder, wish.held.clone());
    }

    /// `mongod` replaces an empty timestamp with its own time, so the term can't be known before.
    fn check_timestamps(&self, document: &Document) -> Result<()> {
        let empty =
            document.iter().filter(|it| it.value.kind() == Kind::Timestamp && it.value.bytes() == [0; 8]);
        for field in empty.filter(|field| field.name != b"_id") {
            if self.collection.indexes.iter().any(|index| index.spec.paths().contains(&field.key())) {
                return Err(Error::unsupported("Timestamp(0, 0) in a field of a global index"));
            }
        }
        Ok(())
    }
}
