//! Removing the entries whose documents no longer hold their terms. They block nothing, but take room.

use std::time::{Duration, Instant};

use shardgate_backend::records::entries::{self, Entry};
use shardgate_config_store::catalog::Scope;
use shardgate_protocol::{Error, Result, doc};
use tokio::time::sleep;
use tracing::warn;

use super::Subject;
use crate::context::Context;

const SWEEP_EVERY: Duration = Duration::from_secs(300);
/// A background sweep rests this many times as long as it works.
const REST: u32 = 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Count,
    Remove,
    Background,
}

#[derive(Default)]
pub(super) struct Swept {
    pub entries: u64,
    pub stale: u64,
    pub removed: u64,
    pub duplicates: u64,
}

pub(super) async fn run(cx: &Context) {
    loop {
        sleep(SWEEP_EVERY).await;
        for collection in cx.catalog().collections.values() {
            for index in collection.indexes.iter().filter(|index| index.ready) {
                let Ok(subject) = Subject::now(cx, &collection.namespace, index.id) else { continue };
                if let Err(error) = subject.sweep(Mode::Background).await {
                    warn!(namespace = %collection.namespace, code = error.code.0, "cannot sweep a global index");
                }
            }
        }
    }
}

impl Subject<'_> {
    /// Entries that move meanwhile may be passed over, until the next sweep.
    pub(super) async fn sweep(&self, mode: Mode) -> Result<Swept> {
        let mut swept = Swept::default();
        for (name, _) in self.entries()?.chunks.owners().collect::<Vec<_>>() {
            let mut from = None;
            loop {
                let began = Instant::now();
                let (page, next) = self.again()?.entry_page(name, &doc! {}, from.as_ref()).await?;
                swept.entries += page.len() as u64;
                if self.index.spec.unique && mode != Mode::Background {
                    let shared = page.iter().filter(|entry| entry.holders.len() > 1).cloned().collect();
                    swept.duplicates += self.duplicates(shared).await?.len() as u64;
                }
                let stale = self.stale(page).await?;
                swept.stale += stale.len() as u64;
                let worked = began.elapsed();
                if mode != Mode::Count && !stale.is_empty() {
                    swept.removed += self.remove(stale).await?;
                }
                if mode == Mode::Background {
                    sleep(worked.min(Duration::from_secs(1)) * REST).await;
                }
                from = next;
                if from.is_none() {
                    break;
                }
            }
        }
        Ok(swept)
    }

    async fn stale(&self, entries: Vec<Entry>) -> Result<Vec<Entry>> {
        let living = self.living(&entries).await?;
        Ok(entries
            .into_iter()
            .zip(living)
            .filter(|(_, living)| living.is_empty())
            .map(|(it, _)| it)
            .collect())
    }

    async fn remove(&self, suspects: Vec<Entry>) -> Result<u64> {
        // An entry comes before its document. A write that starts after this changes the token.
        self.drain().await?;
        let stale = self.stale(suspects).await?;
        let _entries = self.cx.lock(Scope::Collection(self.index.entries.clone())).await;
        let mut removed = 0;
        for (_, reply) in self.again()?.send(stale, |entry| &entry.id, entries::remove).await? {
            Error::check_write(reply.doc())?;
            removed += reply.get_i64("n").unwrap_or(0) as u64;
        }
        self.cx.metrics.indexes.swept.inc_by(removed);
        Ok(removed)
    }
}
