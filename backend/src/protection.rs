//! Whether the shards require a login.
//!
//! That is a start-up option of `mongod`, so each server's monitor finds out whenever it connects,
//! and the answer stands while the server is down.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use shardgate_protocol::{Code, Error, Result};

use crate::Server;
use crate::connection::Connection;
use crate::error::unreachable;
use crate::records::fence;

/// How many of a member's servers are open, and how many require a login.
#[derive(Default)]
pub(crate) struct Tally([AtomicUsize; 2]);

/// One server's place in a [`Tally`].
pub(crate) struct Finding {
    requires_login: bool,
    tally: Option<Arc<Tally>>,
}

impl Tally {
    /// One protected server is enough. `None` until some server has been heard.
    pub fn requires_login(&self) -> Option<bool> {
        // A server that becomes protected joins that count before it leaves the other.
        let [open, protected] = self.0.each_ref().map(|count| count.load(Ordering::SeqCst) > 0);
        (open || protected).then_some(protected)
    }
}

impl Drop for Finding {
    fn drop(&mut self) {
        if let Some(tally) = &self.tally {
            tally.0[usize::from(self.requires_login)].fetch_sub(1, Ordering::SeqCst);
        }
    }
}

impl Server {
    /// `None` until the server has been heard.
    pub fn requires_login(&self) -> Option<bool> {
        self.protection.lock().as_ref().map(|finding| finding.requires_login)
    }

    /// Tries a read on a connection that has not logged in.
    pub(crate) async fn test_protection(&self, connection: &mut Connection) -> Result<()> {
        let read = fence::query(self.site.member.id).into();
        match Error::check(connection.exchange(&read).await.map_err(unreachable)?.doc()) {
            Ok(()) => self.note_protection(false),
            Err(error) if error.code == Code::UNAUTHORIZED => self.note_protection(true),
            Err(_) => {}
        }
        Ok(())
    }

    pub(crate) fn note_protection(&self, requires_login: bool) {
        let tally = self.site.is_shard.then(|| Arc::clone(&self.site.member.protection));
        if let Some(tally) = &tally {
            tally.0[usize::from(requires_login)].fetch_add(1, Ordering::SeqCst);
        }
        *self.protection.lock() = Some(Finding { requires_login, tally });
    }

    /// An open server would let a user do what their roles forbid on the others.
    pub(crate) fn check_enforces_roles(&self) -> Result<()> {
        if self.requires_login() == Some(false) && self.site.member.protection.requires_login() == Some(true)
        {
            let why = "it runs without authentication, while other servers of the cluster require it";
            return Err(Error::new(Code::AUTHENTICATION_FAILED, why));
        }
        Ok(())
    }
}
