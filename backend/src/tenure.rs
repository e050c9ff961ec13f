//! A server's time as the primary, in which it loses no write that it has acknowledged.
//!
//! A write that isn't durable can be lost in a restart or a rollback. Both close the server's connections, and
//! it takes writes again only as another process or after another election. So a request that travels on a
//! connection from one reign finds every earlier write of that reign, however long its sender was paused.

use std::sync::Arc;

use shardgate_protocol::{Command, Document};

use crate::pool::Lane;
use crate::{Login, Pin, Reign, SendError, Server};

#[derive(Clone)]
pub struct Tenure {
    pub server: Arc<Server>,
    pub reign: Reign,
}

impl Tenure {
    /// Take it before the write that a later one will rely on.
    pub fn of(server: Arc<Server>) -> Tenure {
        Tenure { reign: server.reign(), server }
    }

    /// [`Server::send`], but once the reign is over, the command is not sent.
    pub async fn send(
        &self,
        login: &Login,
        command: &Command,
        pin: Option<&Pin>,
    ) -> Result<Document, SendError> {
        self.server.send_in(Lane::Ordinary, Some(self.reign), login, command, pin).await
    }
}
