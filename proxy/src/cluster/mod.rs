//! Cluster commands, DDL and the `config` database.

use crate::commands::Spec;

pub(crate) const COMMANDS: &[Spec] = &[];

pub(crate) async fn submit(
    _: &crate::Request,
    _: shardgate_protocol::Document,
) -> shardgate_protocol::Result<shardgate_protocol::Document> {
    Err(shardgate_protocol::Error::unsupported("cluster operations"))
}

pub(crate) mod config {
    use std::sync::Arc;

    use shardgate_protocol::{Document, Error, Result};

    use crate::Request;

    /// `find`, `count`, `distinct`, `aggregate`, `listCollections` or `listIndexes` on the `config` database.
    pub(crate) async fn read(_: Arc<Request>) -> Result<Document> {
        Err(Error::unsupported("reading config"))
    }

    /// `insert`, `update`, `delete` or `findAndModify` on the `config` database.
    pub(crate) async fn write(_: Arc<Request>) -> Result<Document> {
        Err(Error::unsupported("writing config"))
    }
}
