//! One write's dealings with a collection's global indexes: what it needs, and waiting for it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use shardgate_backend::records::entries::{BATCH, Claimant, EntryId};
use shardgate_config_store::catalog::{Collection, ShardName};
use shardgate_config_store::question::{Answer, Question};
use shardgate_protocol::index::Holder;
use shardgate_protocol::{Code, Document, Error, Id, Kind, Result, doc};
use tokio::time::{Instant, sleep, timeout};

use super::claim::Obstacle;
use super::journal::{HeldTerms, Journal};
use super::lease::Lease;
use super::store;
use crate::Request;
use crate::auth::{self, Resource};
use crate::gate::Ticket;
use crate::request::out_of_time;

/// After this long, a pending entry's settling may have been lost, so its member is asked.
const ASK_AFTER: Duration = Duration::from_millis(100);
const ASK_WITHIN: Duration = Duration::from_secs(1);
/// Longer than a transaction may stay open by default.
const WAIT_LIMIT: Duration = Duration::from_secs(90);

pub(crate) struct Guard<'a> {
    pub(super) request: &'a Request,
    pub(super) ticket: &'a Ticket,
    /// Works out terms that take a server.
    shard: &'a ShardName,
    pub(super) collection: &'a Collection,
    pub(super) journal: Option<Arc<Journal>>,
    /// Other members' writes that are known to have ended.
    ended: Mutex<HashSet<Claimant>>,
}

/// What one document needs before it is written.
pub(super) struct Wish {
    pub holder: Holder,
    /// Where it was, if its shard key changes.
    pub former: Option<Holder>,
    pub wanted: Vec<Wanted>,
    held: HeldTerms,
}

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
        auth::require_on(request, Resource::Collection(namespace.db(), namespace.collection()), action)
            .await?;
        let begin = || Journal::new(proxy.indexes.leases.begin(proxy.membership.id()));
        let journal = request.transaction.as_ref().map(|transaction| transaction.journal(begin));
        Ok(Guard { request, ticket, shard, collection, journal, ended: Mutex::default() })
    }

    /// Claims what `after` needs to take the place of `before`, or says why it can't be stored.
    /// The claims last as long as the ticket, and longer if the lease is kept.
    pub async fn secure(&self, before: Option<&Document>, after: &Document) -> Result<Result<Arc<Lease>>> {
        let wishes = self.wishes(before, std::slice::from_ref(after)).await?;
        let (lease, mut verdicts) = self.grant(&wishes, true).await?;
        Ok(verdicts.remove(0).map(|()| lease))
    }

    /// Claims the terms of the first of `documents`, at least one, and says of each of those whether it
    /// may be inserted. The rest depend on what becomes of these. If it `stops`, none follows a refusal.
    pub async fn screen(&self, documents: &[Document], stops: bool) -> Result<Vec<Result<()>>> {
        let wishes = self.wishes(None, &documents[..documents.len().min(BATCH)]).await?;
        let mut wanted = HashSet::new();
        let is_apart = |wish: &&Result<Wish>| {
            wish.iter().flat_map(|wish| &wish.wanted).all(|it| wanted.insert((it.index, it.entry.clone())))
        };
        let apart = wishes.iter().take_while(is_apart).count();
        self.grant(&wishes[..apart], stops).await.map(|(_, verdicts)| verdicts)
    }

    /// Notes that a transaction is deleting these documents.
    pub fn free(&self, documents: &[Document]) -> Result<()> {
        for (journal, document) in
            self.journal.iter().flat_map(|it| documents.iter().map(move |doc| (it, doc)))
        {
            journal.record(
                self.collection.id,
                &Holder::of(&self.collection.key, document.doc())?,
                Vec::new(),
            );
        }
        Ok(())
    }

    /// A verdict on each wish up to the first that must wait for another write. The very first one waits here.
    async fn grant(&self, wishes: &[Result<Wish>], stops: bool) -> Result<(Arc<Lease>, Vec<Result<()>>)> {
        let (began, mut wishes) = (Instant::now(), wishes);
        loop {
            let lease = self.lease();
            let valid: Vec<&Wish> = wishes.iter().flatten().collect();
            let mut obstacles = self.claim(&lease, &valid).await?.into_iter();
            let (mut verdicts, mut busy) = (Vec::new(), None);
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
                    Ok((_, Some(Obstacle::Busy(other)))) => {
                        busy = Some(other);
                        break;
                    }
                });
                if stops && verdicts.last().is_some_and(Result::is_err) {
                    break;
                }
            }
            let Some(other) = busy.filter(|_| verdicts.is_empty()) else {
                self.ticket.keep(lease.clone());
                return Ok((lease, verdicts));
            };
            drop(lease);
            wishes = &wishes[..1];
            self.wait_for(other, began).await?;
        }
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

    pub(super) fn has_ended(&self, other: Claimant) -> bool {
        let proxy = &self.request.proxy;
        if other.member == proxy.membership.id() {
            return !proxy.indexes.leases.is_running(other.number);
        }
        self.ended.lock().contains(&other)
    }

    /// Pauses before another round, in a wait for `other` that began at `since`.
    async fn wait_for(&self, other: Claimant, since: Instant) -> Result<()> {
        let (proxy, waited) = (&self.request.proxy, since.elapsed());
        proxy.metrics.indexes.waits.inc();
        if waited >= ASK_AFTER {
            if self.ask_about(other).await {
                self.ended.lock().insert(other);
                return Ok(());
            }
            if self.journal.is_some() {
                let message = "another write is claiming the same value in a unique index";
                return Err(Error::new(Code::WRITE_CONFLICT, message).with_label("TransientTransactionError"));
            }
            if waited >= WAIT_LIMIT {
                let message = format!(
                    "a write through proxy {} is claiming the same value in a unique index and has not ended; \
                     see `shardgate status`",
                    other.member
                );
                return Err(Error::new(Code::LOCK_TIMEOUT, message));
            }
            // That write may be waiting for a hold that is waiting for this one.
            proxy.abort_holds_behind(self.ticket).await;
        }
        let pause = (waited / 2).clamp(Duration::from_millis(2), ASK_AFTER);
        sleep(pause.mul_f64(rand::random_range(0.5..1.5))).await;
        self.check_time()
    }

    pub(super) fn check_time(&self) -> Result<()> {
        if self.request.deadline.is_some_and(|at| at <= Instant::now()) { Err(out_of_time()) } else { Ok(()) }
    }

    /// Whether the write is known to have ended. A member that has left has nothing running.
    async fn ask_about(&self, other: Claimant) -> bool {
        let membership = &self.request.proxy.membership;
        if other.member == membership.id() {
            return self.has_ended(other);
        }
        let question = Question::Command(doc! { "indexLease" => other.number });
        match timeout(ASK_WITHIN, membership.ask(other.member, question)).await {
            Ok(Ok(Some(Answer::Reply(reply)))) => reply.flag("ended"),
            Ok(Ok(None)) => {
                // What it left to the migrator shows as a hold in the catalog that it left.
                self.request.proxy.gate.advance(membership.catalog());
                true
            }
            _ => false,
        }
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
