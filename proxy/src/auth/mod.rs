//! Who a client is, and what it may ask of the proxy.

use std::sync::Arc;

use shardgate_backend::Login;
use shardgate_protocol::{Builder, Result};

use crate::commands::{Needs, Spec};
use crate::front::Client;
use crate::{Proxy, Request};

pub(crate) const COMMANDS: &[Spec] = &[];

#[derive(Default)]
pub(crate) struct State {}

/// Who is logged in on one connection.
#[derive(Default)]
pub(crate) struct Identity {}

impl Identity {
    pub fn login(&self) -> Login {
        Login::own()
    }

    /// `db.name`.
    pub fn user(&self) -> Option<Arc<str>> {
        None
    }
}

/// Runs before every handler.
pub(crate) async fn authorize(request: &Request) -> Result<()> {
    require(request, request.spec.needs).await
}

pub(crate) async fn require(_: &Request, _: Needs) -> Result<()> {
    Ok(())
}

/// Adds `saslSupportedMechs` and `speculativeAuthenticate` to the reply to `hello`.
pub(crate) async fn greet(_: &Request, _: &mut Builder) {}

/// Whether a client has logged in, or doesn't have to. Until then its time and messages are limited.
pub(crate) fn is_admitted(_: &Proxy, _: &Client) -> bool {
    true
}
