//! Splits, merges and moves chunks unaided.

use prometheus::Registry;
use shardgate_protocol::{Document, Error};

use crate::context::Context;

pub(crate) struct Balancer;

impl Balancer {
    pub fn new(_registry: &Registry) -> Balancer {
        Balancer
    }

    /// Answers a proxy's question.
    pub async fn answer(&self, _cx: &Context, _command: Document) -> Document {
        Error::unsupported("balancing").to_reply()
    }
}

/// Runs for as long as this migrator is the active one.
pub(crate) async fn run(_cx: Context) {}
