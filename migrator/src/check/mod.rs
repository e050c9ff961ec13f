//! Compares the shards with the catalog and with each other, for `shardgate check`.
//!
//! Every check first looks without a lock, so that a healthy cluster is never held up. A move or DDL
//! under way looks like a fault, so what is found is looked at again under the lock before it is reported.

pub(crate) mod direct;
mod documents;
mod metadata;
mod repair;
mod specs;
mod users;

use shardgate_config_store::catalog::{Scope, ShardName};
use shardgate_protocol::{Code, Document, Error, Kind, Namespace, Put, Result, doc};

use crate::context::Context;

/// Answers `checkMetadata` and `checkDocuments`. Either can be repeated.
pub(crate) async fn answer(cx: &Context, command: &Document) -> Result<Document> {
    if cx.catalog().migrator != Some(cx.membership.id()) {
        return Err(Error::new(Code::TEMPORARILY_UNAVAILABLE, "this migrator is not the active one"));
    }
    match command.get_str("checkDocuments") {
        Some(namespace) => {
            let namespace = Namespace::parse(namespace)?;
            documents::step(cx, &namespace, command.get_doc("resume"), command.flag("repair")).await
        }
        None => metadata::report(cx, command.get_str("db"), command.get_str("collection")).await,
    }
}

/// Something that is not as it should be.
#[derive(Clone, Debug, PartialEq)]
struct Finding {
    /// As `checkMetadataConsistency` names it, where `mongos` has a name for it.
    kind: &'static str,
    description: String,
    /// A collection or a database.
    namespace: Option<String>,
    shard: Option<ShardName>,
    more: Document,
}

impl Finding {
    fn new(kind: &'static str, description: String) -> Finding {
        Finding { kind, description, namespace: None, shard: None, more: Document::default() }
    }

    /// What could not be looked at must not pass for sound.
    fn unchecked(what: impl std::fmt::Display, shard: &ShardName, error: &Error) -> Finding {
        Finding::new("NotChecked", format!("could not check {what} on shard {shard}: {error}")).on(shard)
    }

    fn about(self, namespace: impl ToString) -> Finding {
        Finding { namespace: Some(namespace.to_string()), ..self }
    }

    fn on(self, shard: &ShardName) -> Finding {
        Finding { shard: Some(shard.clone()), ..self }
    }
}

impl Put for Finding {
    fn write(&self, out: &mut Vec<u8>) -> Option<Kind> {
        let details =
            self.more.without(&[]).put("namespace", &self.namespace).put("shard", &self.shard).finish();
        doc! { "type" => self.kind, "description" => self.description, "details" => details }.write(out)
    }
}

/// What `look` finds once nothing else is at work in `scope`.
async fn confirmed<F>(cx: &Context, scope: Scope, look: impl Fn() -> F) -> Vec<Finding>
where
    F: Future<Output = Vec<Finding>>,
{
    let first = look().await;
    if first.iter().all(|finding| finding.kind == "NotChecked") {
        return first;
    }
    let _lock = cx.lock(scope).await;
    look().await
}
