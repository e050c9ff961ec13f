//! Sampling requests, so that the balancer knows which ranges are busy.

mod sampler;
mod statement;

use std::sync::Arc;

use shardgate_protocol::{Builder, Doc, Document, Result, doc};

pub(crate) use sampler::Sampler;
use statement::{Kind, Statement};

use crate::auth::{self, Resource};
use crate::commands::{Needs, Spec};
use crate::{Request, cluster};

pub(crate) const COMMANDS: &[Spec] =
    &[Spec::new("loadStatus", Needs::Cluster("serverStatus"), |request| Box::pin(status(request)))
        .admin_only()];

/// Called for each request that has been answered. Costs all but a few of them one random number.
pub(crate) fn observe(request: &Request, reply: &Document) {
    let sampler = &request.proxy.load;
    let Some(weight) = sampler.draw().filter(|_| reply.flag("ok")) else { return };
    statement::pick(request, |statement, share| {
        if statement.kind != Kind::Insert {
            let writes = statement.kind != Kind::Read;
            request.proxy.traffic.observe(&statement.namespace, statement.subject, writes, weight * share);
        }
        let catalog = request.proxy.gate.catalog();
        let key = catalog.sharded(&statement.namespace).ok().map(|collection| statement.key(collection));
        // One that goes to several shards loads them alike, wherever ranges are.
        if !matches!(key, Some(None)) {
            sampler.keep(statement, key.flatten(), weight * share);
        }
    });
}

/// The migrator's report. A key is data, so it is shown only to a user who may read its collection.
async fn status(request: Arc<Request>) -> Result<Document> {
    let report = cluster::ask_migrator(&request.proxy, doc! { "loadStatus" => 1 }).await?;
    let mut shown = Builder::new();
    for list in ["ranges", "findings"] {
        let mut items = Vec::new();
        for item in report.get_array(list).unwrap_or_default().docs().collect::<Vec<Doc<'_>>>() {
            let collection = Resource::named(item.get_str("ns").unwrap_or_default());
            let may_read = auth::allows(&request, collection, "find").await?;
            items.push(item.without(if may_read { &[] } else { &["min", "max", "key"] }).finish());
        }
        shown.put(list, items);
    }
    Ok(shown.extend(report.without(&["ranges", "findings"]).finish().iter()).finish())
}
