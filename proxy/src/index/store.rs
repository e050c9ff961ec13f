//! Reading and writing one global index's entries, wherever they are now.
//!
//! Entries move like any data, so each step takes a short ticket of its own. It runs with
//! Shardgate's account and outside the client's session and transaction.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use shardgate_backend::records::entries::{self, BATCH, Entry, EntryId};
use shardgate_backend::terms::Terms;
use shardgate_backend::{Login, ReadPreference};
use shardgate_config_store::catalog::{Catalog, Collection, ShardName};
use shardgate_protocol::index::IndexSpec;
use shardgate_protocol::{Command, Document, Error, Id, Interval, KeySet, Namespace, Result, doc};

use crate::Proxy;
use crate::gate::{Access, Note, Ticket, Touch};

/// The first and the last of some entries.
pub(super) type Span = (EntryId, EntryId);

#[derive(Clone, Copy)]
pub(super) struct Store<'a> {
    pub proxy: &'a Proxy,
    /// The ticket of the request that this is done for.
    pub within: &'a Ticket,
    pub entries: &'a Namespace,
}

impl Store<'_> {
    /// See [`entries::put`]. Returns the entries that were not stored.
    pub async fn put(self, puts: Vec<(Option<Id>, Entry)>) -> Result<Vec<EntryId>> {
        let mut lost = Vec::new();
        for (sent, reply) in self.send(puts, |put| &put.1.id, entries::put).await? {
            lost.extend(entries::lost(&reply)?.into_iter().filter_map(|at| Some(sent.get(at)?.1.id.clone())));
        }
        Ok(lost)
    }

    pub async fn write<T: Clone>(
        self,
        items: Vec<T>,
        id: fn(&T) -> &EntryId,
        command: fn(&Namespace, &[T]) -> Command,
    ) -> Result<()> {
        self.send(items, id, command).await?.iter().try_for_each(|(_, reply)| Error::check_write(reply.doc()))
    }

    /// At most `limit` entries from each shard.
    pub async fn find(self, spans: &[Span], limit: usize) -> Result<Vec<Entry>> {
        let ticket = self.admit(Access::Read, spans.iter().map(keys_in).collect()).await?;
        let mut reads = Vec::new();
        for (shard, spans) in by_shard(ticket.catalog().collection(self.entries)?, spans) {
            let shard = self.proxy.shard(ticket.catalog(), &shard)?;
            let find = entries::find(self.entries, &spans, limit);
            reads.push(async move { shard.read_all(find).await });
        }
        try_join_all(reads).await?.iter().flatten().map(|record| Entry::parse(record.doc())).collect()
    }

    async fn send<T: Clone>(
        self,
        items: Vec<T>,
        id: fn(&T) -> &EntryId,
        command: fn(&Namespace, &[T]) -> Command,
    ) -> Result<Vec<(Vec<T>, Document)>> {
        if items.is_empty() {
            return Ok(Vec::new());
        }
        let point = |item| Interval::prefixed(id(item).key().order().into());
        let ticket = self.admit(Access::Write, items.iter().map(point).collect()).await?;
        let (catalog, moving) = (ticket.catalog(), ticket.is_moving(self.entries));
        let chunks = &catalog.collection(self.entries)?.chunks;
        ticket.note_nothing();
        let mut groups: BTreeMap<_, Vec<T>> = BTreeMap::new();
        for item in &items {
            let key = id(item).key();
            if moving {
                let note = Note::Id(doc! { "_id" => id(item).bytes() });
                ticket.note(self.entries, &KeySet::point(key.order().into()), note);
            }
            groups.entry(&chunks.find(key.order()).owner).or_default().push(item.clone());
        }
        let (mut writes, pin) = (Vec::new(), &ticket.pin());
        for (shard, group) in groups {
            for batch in group.chunks(BATCH) {
                let shard = self.proxy.shard(catalog, shard)?;
                let (sent, command) = (batch.to_vec(), command(self.entries, batch));
                writes.push(async move {
                    let reply =
                        shard.send(&ReadPreference::PRIMARY, &Login::own(), &command, Some(pin)).await?;
                    Ok::<_, Error>((sent, reply.1))
                });
            }
        }
        try_join_all(writes).await
    }

    async fn admit(self, access: Access, keys: KeySet) -> Result<Ticket> {
        self.proxy.admit_own(self.within, access, Touch::keys(self.entries, keys)).await
    }
}

/// The spans that each shard may have an entry of.
fn by_shard(entries: &Collection, spans: &[Span]) -> BTreeMap<ShardName, Vec<Span>> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for span in spans {
        for shard in entries.chunks.owners_of(&KeySet::from_iter([keys_in(span)])) {
            groups.entry(shard).or_default().push(span.clone());
        }
    }
    groups
}

fn keys_in((first, last): &Span) -> Interval {
    Interval { low: first.key().order().into(), high: Interval::prefixed(last.key().order().into()).high }
}

/// Works out terms for `spec`, on `nearest` if it takes a server.
pub(super) fn terms<'a>(
    proxy: &Proxy,
    catalog: &Catalog,
    spec: &'a IndexSpec,
    nearest: &ShardName,
) -> Result<Terms<'a>> {
    let others = catalog.shards.keys().filter(|name| *name != nearest);
    let names = std::iter::once(nearest).chain(others).take_while(|_| spec.needs_server());
    let evaluators = names.map(|name| proxy.unvetted_shard(catalog, name)).collect::<Result<_>>()?;
    Ok(Terms { spec, evaluators })
}
