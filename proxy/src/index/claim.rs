//! Getting a document its entries before it is written.
//!
//! One round claims what it can and never waits, and a write that must wait gives up its claims
//! first. So two writes that want each other's terms can't block each other for good.

use std::collections::{BTreeMap, HashMap, HashSet};

use futures::future::try_join_all;
use shardgate_backend::records::entries::{self, BATCH, Claimant, Entry, EntryId};
use shardgate_config_store::catalog::{Collection, GlobalIndex, ShardName};
use shardgate_protocol::index::{Holder, Term};
use shardgate_protocol::{Document, Error, Id, Interval, Key, Result};

use super::guard::{Guard, Wish};
use super::lease::Lease;
use super::store::{self, Store};
use super::verdict::{Ruling, Standing, rule};
use super::wait;
use crate::gate::{Access, Touch};

/// Why a document can't be written.
#[derive(Clone)]
pub(super) enum Obstacle {
    Duplicate(Error),
    Busy(Claimant),
}

/// One term of one document.
struct Claim<'a> {
    document: usize,
    wish: &'a Wish,
    values: &'a Document,
}

impl Guard<'_> {
    /// Claims the terms of each wish, no two of which may want one entry. Returns what stops each.
    pub(super) async fn claim(&self, lease: &Lease, wishes: &[&Wish]) -> Result<Vec<Option<Obstacle>>> {
        let indexes = self.collection.indexes.iter();
        let each: Vec<_> = indexes.map(|index| self.claim_in(index, lease, wishes)).collect();
        let mut obstacles = vec![None; wishes.len()];
        for (document, obstacle) in try_join_all(each).await?.into_iter().flatten() {
            // `mongod` reports the first index that objects.
            obstacles[document].get_or_insert(obstacle);
        }
        Ok(obstacles)
    }

    async fn claim_in(
        &self,
        index: &GlobalIndex,
        lease: &Lease,
        wishes: &[&Wish],
    ) -> Result<Vec<(usize, Obstacle)>> {
        let mut open = BTreeMap::new();
        for (document, wish) in wishes.iter().enumerate() {
            for wanted in wish.wanted.iter().filter(|wanted| wanted.index == index.id) {
                open.insert(wanted.entry.clone(), Claim { document, wish, values: &wanted.values });
            }
        }
        if open.is_empty() {
            return Ok(Vec::new());
        }
        lease.enter(index);
        self.request.proxy.metrics.indexes.claims.inc_by(open.len() as u64);
        let store = Store { proxy: &self.request.proxy, within: self.ticket, entries: &index.entries };
        if !index.spec.unique {
            let added = open.into_iter().map(|(id, claim)| (id, claim.wish.holder.clone())).collect();
            return store.write(added, |added| &added.0, entries::add).await.map(|()| Vec::new());
        }
        let (mut obstacles, mut standing) = (Vec::new(), HashMap::new());
        while !open.is_empty() {
            self.request.check_time()?;
            let puts = self.judge(index, lease, &open, &standing, &mut obstacles).await?;
            let lost: HashSet<_> = store.put(puts).await?.into_iter().collect();
            open.retain(|id, _| lost.contains(id));
            standing.clear();
            let spans: Vec<_> = lost.into_iter().map(|id| (id.clone(), id)).collect();
            for spans in spans.chunks(BATCH) {
                standing.extend(store.find(spans, BATCH).await?.into_iter().map(|it| (it.id.clone(), it)));
            }
        }
        Ok(obstacles)
    }

    /// The entries to store for the `open` claims, given the entries that stand in their places.
    async fn judge(
        &self,
        index: &GlobalIndex,
        lease: &Lease,
        open: &BTreeMap<EntryId, Claim<'_>>,
        standing: &HashMap<EntryId, Entry>,
        obstacles: &mut Vec<(usize, Obstacle)>,
    ) -> Result<Vec<(Option<Id>, Entry)>> {
        // Whether a write has ended is asked before its document is read, or it could end in between.
        wait::inquire(
            &self.request.proxy,
            Vec::from_iter(standing.values().filter_map(|entry| entry.pending)),
        )
        .await;
        let running: HashSet<_> = (standing.values().filter_map(|entry| entry.pending))
            .filter(|other| *other != lease.claimant && !wait::has_ended(&self.request.proxy, *other))
            .collect();
        let ruling = |id: &EntryId, claim: &Claim<'_>, seen: &Seen| {
            let Some(entry) = standing.get(id) else {
                return Ruling::Take { holders: vec![claim.wish.holder.clone()], dropped: Vec::new() };
            };
            let of = |holder: &Holder| self.standing(holder, claim.wish, (index.id, id.term()), seen);
            rule(entry, &claim.wish.holder, of, |other| !running.contains(&other))
        };
        let listed = standing.values().flat_map(|entry| entry.holders.clone()).collect();
        let mut seen = self.look_at(index, listed, false).await?;
        let dropped = open.iter().flat_map(|(id, claim)| match ruling(id, claim, &seen) {
            Ruling::Take { dropped, .. } => dropped,
            _ => Vec::new(),
        });
        let dropped = dropped.collect();
        for (id, found) in self.look_at(index, dropped, true).await? {
            seen.entry(id).or_default().extend(found);
        }
        let (mut puts, token) = (Vec::new(), Id::random());
        for (id, claim) in open {
            match ruling(id, claim, &seen) {
                Ruling::Duplicate => {
                    let error = index.spec.duplicate(&self.collection.namespace, claim.values.doc());
                    obstacles.push((claim.document, Obstacle::Duplicate(error)));
                }
                Ruling::Wait(other) => obstacles.push((claim.document, Obstacle::Busy(other))),
                Ruling::Take { holders, .. } => {
                    let entry = Entry { id: id.clone(), holders, token, pending: Some(lease.claimant) };
                    puts.push((standing.get(id).map(|entry| entry.token), entry));
                }
            }
        }
        Ok(puts)
    }

    fn standing(&self, holder: &Holder, wish: &Wish, term: (Id, Term), seen: &Seen) -> Standing {
        let is_own = |document: &Holder| *document == wish.holder || Some(document) == wish.former.as_ref();
        let found = seen.get(&holder.id).into_iter().flatten();
        let mut holding = found.filter(|(it, terms)| holder.names(it) && terms.contains(&term.1));
        let own =
            holder.names(&wish.holder) || wish.former.as_ref().is_some_and(|former| holder.names(former));
        match self.journal.as_ref().and_then(|journal| journal.holds(self.collection.id, holder, term)) {
            Some(true) if !own => Standing::Holds,
            Some(false) if !own => Standing::Freed,
            None if holding.any(|(document, _)| !is_own(document)) => Standing::Holds,
            None if !own => Standing::Lacks,
            _ => Standing::Own,
        }
    }

    /// Reads the documents of `holders`, as everyone outside a transaction sees them.
    async fn look_at(&self, index: &GlobalIndex, holders: Vec<Holder>, lasting: bool) -> Result<Seen> {
        if holders.is_empty() {
            return Ok(Seen::new());
        }
        let (proxy, namespace) = (&self.request.proxy, &self.collection.namespace);
        let keys = holders.iter().map(|holder| Interval::prefixed(holder.key.order().into())).collect();
        let ticket = proxy.admit_own(self.ticket, Access::Read, Touch::keys(namespace, keys)).await?;
        let catalog = ticket.catalog();
        let collection: &Collection = catalog.collection(namespace)?;
        let read = |name: ShardName, holders: Vec<Holder>| async move {
            let (shard, terms) =
                (proxy.shard(catalog, &name)?, store::terms(proxy, catalog, &index.spec, &name)?);
            let mut found = terms.held_on(&shard, namespace, &collection.key, &holders, lasting).await?;
            found.retain(|(document, _)| collection.shows(&name, document));
            Ok::<_, Error>(found)
        };
        let reads: Vec<_> =
            collection.by_shard(holders).into_iter().map(|(name, its)| read(name, its)).collect();
        let mut seen = Seen::new();
        for (document, held) in try_join_all(reads).await?.into_iter().flatten() {
            let terms = held.into_iter().map(|(term, _)| term).collect();
            seen.entry(document.id.clone()).or_default().push((document, terms));
        }
        Ok(seen)
    }
}

/// Documents and their terms, by `_id`.
type Seen = HashMap<Key, Vec<(Holder, HashSet<Term>)>>;
