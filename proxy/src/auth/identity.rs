//! Who is logged in on one connection.

use std::sync::Arc;

use parking_lot::Mutex;
use shardgate_backend::Login;
use shardgate_protocol::{Doc, Document, Result, doc};

use super::sasl::Conversation;
use super::user::User;
use crate::{Request, commands};

#[derive(Default)]
pub(crate) struct Identity {
    pub(super) user: Mutex<Option<Arc<User>>>,
    pub(super) conversation: Mutex<Option<Box<Conversation>>>,
}

impl Identity {
    /// Never Shardgate's own account, so a shard refuses whatever slips past the proxy's checks.
    pub fn login(&self) -> Login {
        self.user.lock().as_ref().map_or(Login::nobody(), |user| user.login())
    }

    /// `db.name`.
    pub fn user(&self) -> Option<Arc<str>> {
        self.user.lock().as_ref().map(|user| Arc::clone(&user.id))
    }

    pub(super) fn is_logged_in(&self) -> bool {
        self.user.lock().is_some()
    }

    /// Logs out a user who has been dropped.
    pub(super) async fn current(&self, request: &Request) -> Option<Arc<User>> {
        let user = self.user.lock().clone()?;
        user.keep_fresh(&request.proxy, request.received).await;
        if user.is_dropped() {
            self.user.lock().take();
            return None;
        }
        Some(user)
    }
}

pub(super) async fn logout(request: Arc<Request>) -> Result<Document> {
    request.client.identity.user.lock().take_if(|user| user.db == request.db);
    Ok(commands::ok())
}

pub(super) async fn status(request: Arc<Request>) -> Result<Document> {
    let user = request.client.identity.current(&request).await;
    let record = user.as_ref().map(|user| user.record());
    let list = |name| {
        record.as_ref().and_then(|record| record.entry.get_array(name)).unwrap_or(Doc::EMPTY).as_array_value()
    };
    let users = Vec::from_iter(user.iter().map(|user| doc! { "user" => &user.name, "db" => &user.db }));
    let info = doc! {
        "authenticatedUsers" => users,
        "authenticatedUserRoles" => list("inheritedRoles"),
        "authenticatedUserPrivileges" => request.body().flag("showPrivileges").then(|| list("inheritedPrivileges")),
    };
    Ok(doc! { "authInfo" => info, "ok" => 1.0 })
}
