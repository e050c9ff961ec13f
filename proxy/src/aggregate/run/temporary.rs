//! Collections that hold a merge's input on a shard.
//!
//! Each is named `shardgate.merge.<member>.<random>`. Its proxy drops it when it is done. Any proxy
//! drops one whose member has left the cluster, which covers a crash.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use shardgate_backend::Shard;
use shardgate_backend::records::durable;
use shardgate_protocol::{
    Code, Document, Error, INTERNAL_DB, Id, MAX_DOCUMENT_BYTES, Namespace, Result, doc,
};
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::streams::{Chunks, bytes_of};
use crate::Proxy;
use crate::cursor::{self, BoxStream};

const PREFIX: &str = "merge.";
/// Documents are stored many to a row, which costs a `mongod` far less than a row each.
const ROW_BYTES: usize = 256 << 10;
const INSERT_BYTES: usize = 2 << 20;
const SWEEP_EVERY: Duration = Duration::from_secs(60);

pub(super) struct Temporary {
    proxy: Arc<Proxy>,
    shard: Arc<Shard>,
    namespace: Namespace,
    uuid: Id,
}

impl Temporary {
    pub async fn fill(proxy: &Arc<Proxy>, shard: Arc<Shard>, input: BoxStream) -> Result<Temporary> {
        let name = format!("{PREFIX}{}.{}", proxy.membership.id(), Id::random());
        proxy.pipelines.temporaries.lock().insert(name.clone());
        let namespace = Namespace::new(INTERNAL_DB, &name);
        let mut temporary = Temporary { proxy: proxy.clone(), shard, namespace, uuid: Id::default() };
        let mut chunks = Chunks::new(input, ROW_BYTES);
        let mut count = 0_usize;
        while !chunks.is_done() {
            let mut rows = Vec::new();
            while !chunks.is_done() && bytes_of(&rows) < INSERT_BYTES {
                let row = doc! { "_id" => count, "d" => chunks.next(None).await? };
                count += 1;
                if bytes_of(&rows) + row.as_bytes().len() > MAX_DOCUMENT_BYTES {
                    temporary.insert(std::mem::take(&mut rows)).await?;
                }
                rows.push(row);
            }
            temporary.insert(rows).await?;
        }
        temporary.uuid = temporary.confirm(count).await?;
        Ok(temporary)
    }

    /// The stages that give back the documents, in their order.
    pub fn unpacking() -> [Document; 2] {
        [doc! { "$unwind" => "$d" }, doc! { "$replaceWith" => "$d" }]
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// A read that names this fails, instead of finding nothing, if the collection has been dropped.
    pub fn uuid(&self) -> Id {
        self.uuid
    }

    async fn insert(&self, rows: Vec<Document>) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        // After an election, the new primary must have every row. Before 8.0, a majority that doesn't
        // ask for the journal waits for its next flush, which is every 100 ms.
        let name = self.namespace.collection();
        let insert =
            doc! { "insert" => name, "documents" => rows, "writeConcern" => durable(), "$db" => INTERNAL_DB };
        self.shard
            .write(insert)
            .await
            .map(drop)
            .map_err(|error| error.context("cannot store a merge's input"))
    }

    /// An insert would have made the collection anew, had it been dropped meanwhile.
    async fn confirm(&self, rows: usize) -> Result<Id> {
        let name = self.namespace.collection();
        let listing = self.shard.run(listing(doc! { "name" => name }, false)).await?;
        let uuid = cursor::first(&listing).and_then(|entry| Id::from_value(entry.get_path("info.uuid")?));
        let first =
            doc! { "count" => name, "query" => doc! { "_id" => doc! { "$gte" => 0 } }, "$db" => INTERNAL_DB };
        let is_complete = self.shard.run(first).await?.get_i64("n") == Some(rows as i64);
        let lost = || {
            Error::new(Code::QUERY_PLAN_KILLED, format!("shard {} lost a merge's input", self.shard.name()))
        };
        uuid.filter(|_| is_complete).ok_or_else(lost)
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let (shard, name) = (self.shard.clone(), self.namespace.collection().to_owned());
        self.proxy.pipelines.temporaries.lock().remove(&name);
        // If this fails, the next sweep tries again.
        self.proxy.spawn(async move { drop(remove(&shard, &name).await) });
    }
}

/// Drops the collections that nobody uses, when a member leaves and now and then. Never returns.
pub(crate) async fn sweep(proxy: &Arc<Proxy>) {
    let mut catalogs = proxy.gate.watch();
    loop {
        let catalog = catalogs.borrow_and_update().clone();
        let shards = catalog.shards.keys().filter_map(|name| proxy.shard(&catalog, name).ok());
        join_all(shards.map(|shard| async move {
            if let Ok(Err(error)) = timeout(SWEEP_EVERY, sweep_shard(proxy, &shard)).await {
                debug!(
                    shard = shard.name(),
                    code = error.code.0,
                    "cannot look for abandoned merge collections"
                );
            }
        }))
        .await;
        let left_at = catalog.marks.proxy_left_at;
        tokio::select! {
            () = sleep(SWEEP_EVERY) => {}
            Some(()) = async { catalogs.wait_for(|now| now.marks.proxy_left_at != left_at).await.ok().map(drop) } => {}
        }
    }
}

async fn sweep_shard(proxy: &Proxy, shard: &Shard) -> Result<()> {
    let all = shard.read_all(listing(doc! {}, true)).await?;
    let names: Vec<&str> = all
        .iter()
        .filter_map(|entry| entry.get_str("name"))
        .filter(|name| name.starts_with(PREFIX))
        .collect();
    if names.is_empty() {
        return Ok(());
    }
    // A catalog from before the listing might not know a member that has just joined.
    proxy.membership.sync().await?;
    let catalog = proxy.membership.catalog();
    for name in names {
        let Some(member) = name[PREFIX.len()..].split('.').next().and_then(|id| id.parse::<Id>().ok()) else {
            continue;
        };
        let is_used = match member == proxy.membership.id() {
            true => proxy.pipelines.temporaries.lock().contains(name),
            false => catalog.members.contains_key(&member),
        };
        if !is_used {
            remove(shard, name).await?;
        }
    }
    Ok(())
}

fn listing(filter: Document, name_only: bool) -> Document {
    doc! { "listCollections" => 1, "filter" => filter, "nameOnly" => name_only, "$db" => INTERNAL_DB }
}

async fn remove(shard: &Shard, name: &str) -> Result<()> {
    match shard.run(doc! { "drop" => name, "$db" => INTERNAL_DB }).await {
        Err(error) if error.code != Code::NAMESPACE_NOT_FOUND => Err(error),
        _ => Ok(()),
    }
}
