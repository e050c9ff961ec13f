//! The commands behind `shardgate status` and `shardgate check`.

mod check;
mod status;

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use shardgate_config_store::question::{Answer, Question};
use shardgate_protocol::{Code, Document, Error, Id, Result, doc};
use tokio::time::timeout;

use crate::Proxy;
use crate::commands::{Needs, Spec};

pub(crate) const COMMANDS: &[Spec] = &[
    Spec::new("checkMetadataConsistency", Needs::Login, |request| Box::pin(check::metadata(request))).reads(),
    Spec::new("shardgateCheck", Needs::Login, |request| Box::pin(check::step(request))).reads().admin_only(),
    Spec::new("shardgateStatus", Needs::Cluster("inprog"), |request| Box::pin(status::report(request)))
        .reads()
        .admin_only(),
];

/// How long a report waits for any one source. What is down must not hide the rest.
const PATIENCE: Duration = Duration::from_secs(3);

/// The replies of the proxies that answer in time.
pub(crate) async fn ask_other_proxies(proxy: &Proxy, command: Document) -> BTreeMap<Id, Document> {
    let (catalog, command) = (proxy.membership.catalog(), &command);
    let others = catalog.proxies().filter(|it| it.id != proxy.membership.id());
    let others: Vec<Id> = others.map(|member| member.id).collect();
    let asking = others
        .into_iter()
        .map(|id| async move { Some((id, briefly(ask(proxy, id, command.clone())).await.ok()?)) });
    join_all(asking).await.into_iter().flatten().collect()
}

/// Gives one shard's `{count, size}` of a collection.
pub(crate) fn size_pipeline() -> [Document; 2] {
    let fields = doc! { "count" => "$storageStats.count", "size" => "$storageStats.size" };
    [doc! { "$collStats" => doc! { "storageStats" => doc! {} } }, doc! { "$project" => fields }]
}

async fn ask(proxy: &Proxy, member: Id, command: Document) -> Result<Document> {
    match proxy.membership.ask(member, Question::Command(command)).await? {
        Some(Answer::Reply(reply)) => Error::check(reply.doc()).map(|()| reply),
        _ => Err(Error::new(Code::TEMPORARILY_UNAVAILABLE, "the proxy that was asked has left")),
    }
}

async fn briefly<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = || Error::new(Code::EXCEEDED_TIME_LIMIT, format!("no answer in {} s", PATIENCE.as_secs()));
    timeout(PATIENCE, work).await.unwrap_or_else(|_| Err(late()))
}
