//! One user, shared by all their connections and kept up to date while they send requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use shardgate_backend::Login;
use shardgate_protocol::scram::{Keys, Mechanism, Secret};
use shardgate_protocol::{Document, Result};
use tokio::time::{Instant, timeout};

use super::directory;
use super::privileges::Privileges;
use crate::Proxy;

/// A record of this age is read again in the background.
const REFRESH_AFTER: Duration = Duration::from_secs(1);
/// A record of this age is read again before it is used.
const STALE_AFTER: Duration = Duration::from_secs(3);
/// If no shard answers in this time the record stands, since nobody can have changed it through Shardgate.
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct User {
    pub db: String,
    pub name: String,
    /// `db.name`.
    pub id: Arc<str>,
    record: ArcSwap<Record>,
    dropped: AtomicBool,
    /// From the latest password that any of the user's clients has proved.
    login: Mutex<Option<(Keys, Login)>>,
    freshness: Mutex<Freshness>,
    /// When the read that gave `record` began. Held during a read, so that callers share one.
    read: tokio::sync::Mutex<Instant>,
}

struct Freshness {
    /// When the last attempt to read the record ended, unless it is known to be out of date.
    checked: Option<Instant>,
    refreshing: bool,
}

/// An entry of `usersInfo`.
pub(super) struct Record {
    pub entry: Document,
    pub privileges: Privileges,
}

impl Record {
    fn new(entry: Document) -> Record {
        let privileges = entry.get_array("inheritedPrivileges").map(|all| Privileges(entry.share(all)));
        Record { privileges: privileges.unwrap_or_default(), entry }
    }

    pub fn secret(&self, mechanism: Mechanism) -> Option<Secret> {
        Secret::read(self.entry.get_doc("credentials")?, mechanism)
    }

    pub fn accepts(&self, keys: &Keys) -> bool {
        self.secret(keys.mechanism()).is_some_and(|secret| secret.accepts(keys))
    }
}

impl User {
    pub fn new(db: &str, name: &str, entry: Document, read: Instant) -> User {
        User {
            db: db.into(),
            name: name.into(),
            id: format!("{db}.{name}").into(),
            record: ArcSwap::from_pointee(Record::new(entry)),
            dropped: AtomicBool::new(false),
            login: Mutex::default(),
            freshness: Mutex::new(Freshness { checked: Some(read), refreshing: false }),
            read: read.into(),
        }
    }

    pub fn record(&self) -> Arc<Record> {
        self.record.load_full()
    }

    /// For good: a new user of the same name is another [`User`].
    pub fn is_dropped(&self) -> bool {
        self.dropped.load(Ordering::Relaxed)
    }

    pub fn login(&self) -> Login {
        self.login.lock().as_ref().map_or(Login::nobody(), |(_, login)| login.clone())
    }

    /// All the user's clients share one pool, and after a change of password the first to log in
    /// with the new one keeps the others working, as they would on `mongod`.
    pub fn adopt(&self, keys: Keys) {
        let mut login = self.login.lock();
        if !login.as_ref().is_some_and(|(known, _)| self.record.load().accepts(known)) {
            *login = Some((keys.clone(), Login::user(&self.db, &self.name, keys)));
        }
    }

    pub fn expire(&self) {
        self.freshness.lock().checked = None;
    }

    /// Called for each request, and normally returns at once.
    pub async fn keep_fresh(self: &Arc<Self>, proxy: &Arc<Proxy>, now: Instant) {
        {
            let mut freshness = self.freshness.lock();
            let age = freshness.checked.map_or(STALE_AFTER, |checked| now.duration_since(checked));
            if age < STALE_AFTER {
                if age >= REFRESH_AFTER && !std::mem::replace(&mut freshness.refreshing, true) {
                    let (user, owner) = (Arc::clone(self), Arc::clone(proxy));
                    proxy.spawn(async move { user.refresh(&owner, now).await });
                }
                return;
            }
        }
        Box::pin(self.refresh(proxy, now)).await;
    }

    async fn refresh(&self, proxy: &Proxy, since: Instant) {
        let _ = timeout(PATIENCE, self.read_since(proxy, since)).await;
        *self.freshness.lock() = Freshness { checked: Some(Instant::now()), refreshing: false };
    }

    /// Makes the record reflect every change that ended before `since`.
    pub async fn read_since(&self, proxy: &Proxy, since: Instant) -> Result<()> {
        let mut read = self.read.lock().await;
        if *read < since {
            let began = Instant::now();
            let entry = directory::ask_shards(proxy, &self.db, &self.name).await?;
            match entry.filter(|entry| entry.get("userId") == self.record.load().entry.get("userId")) {
                Some(entry) => self.record.store(Record::new(entry).into()),
                None => self.dropped.store(true, Ordering::Relaxed),
            }
            *read = began;
            self.freshness.lock().checked = Some(Instant::now());
        }
        Ok(())
    }
}
