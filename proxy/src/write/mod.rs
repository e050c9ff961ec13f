//! Inserts, updates and deletes.

use std::sync::Arc;

use shardgate_protocol::{Document, Error, Result};

use crate::Request;
use crate::commands::Spec;

pub(crate) const COMMANDS: &[Spec] = &[];

#[derive(Default)]
pub(crate) struct State {}

impl State {
    pub fn written(&self) -> Vec<(shardgate_protocol::Namespace, u64)> {
        Default::default()
    }
}

/// `request` is the explained command.
pub(crate) async fn explain(request: Arc<Request>, _verbosity: String) -> Result<Document> {
    Err(Error::unsupported(format!("explain of {}", request.spec.name)))
}
