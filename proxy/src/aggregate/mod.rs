//! Pipelines.

use std::sync::Arc;

use shardgate_protocol::{Document, Error, Result};

use crate::commands::Spec;
use crate::{Proxy, Request};

pub(crate) const COMMANDS: &[Spec] = &[];

/// `request` is the explained command: `aggregate`, or a `find`, `count` or `distinct` that
/// [`read_as_pipeline`] would answer.
pub(crate) async fn explain(request: Arc<Request>, _verbosity: String) -> Result<Document> {
    Err(Error::unsupported(format!("explain of {}", request.spec.name)))
}

/// Answers a `find`, `count` or `distinct`, in that command's reply shape, by running it as a pipeline:
/// on a view, or where the shards' sort keys can't be compared.
/// The caller holds no ticket.
pub(crate) async fn read_as_pipeline(request: Arc<Request>) -> Result<Document> {
    Err(Error::unsupported(format!("{} on a view of a sharded collection", request.spec.name)))
}

/// Runs beside the proxy for as long as it is a member.
pub(crate) async fn sweep(_: &Arc<Proxy>) {
    std::future::pending().await
}
