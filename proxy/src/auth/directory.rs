//! Looking users up. They live on the shards, so logins need no config store.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use shardgate_backend::{ReadPreference, Shard};
use shardgate_protocol::{Document, Result, doc};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::user::User;
use crate::Proxy;

/// How long one shard gets to answer before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(250);
/// Anybody can cause a look-up, and it runs on the connections of Shardgate's own account.
const STRANGERS_AT_ONCE: usize = 8;

pub(super) struct Directory {
    /// Those who are logged in, by `db.name`.
    users: Mutex<HashMap<Arc<str>, Weak<User>>>,
    strangers: Semaphore,
}

impl Default for Directory {
    fn default() -> Directory {
        Directory { users: Mutex::default(), strangers: Semaphore::new(STRANGERS_AT_ONCE) }
    }
}

impl Directory {
    /// The user as of `since` or later.
    pub async fn find(
        &self,
        proxy: &Proxy,
        db: &str,
        name: &str,
        since: Instant,
    ) -> Result<Option<Arc<User>>> {
        let id = format!("{db}.{name}");
        let known =
            |users: &HashMap<Arc<str>, Weak<User>>| users.get(&*id)?.upgrade().filter(|it| !it.is_dropped());
        loop {
            let Some(user) = ({ known(&self.users.lock()) }) else {
                let _turn = self.strangers.acquire().await;
                let began = Instant::now();
                let Some(entry) = ask_shards(proxy, db, name).await? else { return Ok(None) };
                let mut users = self.users.lock();
                if known(&users).is_some() {
                    continue;
                }
                let user = Arc::new(User::new(db, name, entry, began));
                users.retain(|_, user| user.strong_count() > 0);
                users.insert(Arc::clone(&user.id), Arc::downgrade(&user));
                return Ok(Some(user));
            };
            user.read_since(proxy, since).await?;
            if !user.is_dropped() {
                return Ok(Some(user));
            }
        }
    }

    /// Has each user read again before their next request.
    pub fn expire(&self) {
        self.users.lock().values().filter_map(Weak::upgrade).for_each(|user| user.expire());
    }
}

/// The user's entry of `usersInfo`, from the first shard that answers.
pub(super) async fn ask_shards(proxy: &Proxy, db: &str, name: &str) -> Result<Option<Document>> {
    let catalog = proxy.gate.catalog();
    let mut shards = proxy.unvetted_shards(&catalog)?;
    shards.sort_by_key(|shard| shard.selected(&ReadPreference::PRIMARY).is_none());
    let command = doc! {
        "usersInfo" => doc! { "user" => name, "db" => db },
        "showCredentials" => true,
        "showPrivileges" => true,
        "showAuthenticationRestrictions" => true,
        "showCustomData" => false,
        "$db" => "admin",
    };
    let (mut unasked, mut asked) = (shards.into_iter(), FuturesUnordered::new());
    let mut failure = None;
    loop {
        asked.extend(unasked.next().map(|shard| ask(shard, command.clone())));
        match timeout(HEAD_START, asked.next()).await {
            Ok(Some(Ok(entry))) => return Ok(entry),
            Ok(Some(Err(error))) => failure = Some(error.context("cannot look up the user")),
            Ok(None) => return failure.map_or(Ok(None), Err),
            Err(_) => {}
        }
    }
}

async fn ask(shard: Arc<Shard>, command: Document) -> Result<Option<Document>> {
    let reply = shard.select(&ReadPreference::PRIMARY_PREFERRED).await?.run(command).await?;
    Ok(reply.get_array("users").and_then(|users| users.docs().next()).map(|entry| reply.share(entry)))
}
