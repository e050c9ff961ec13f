//! The handshake, which presents the proxy as a `mongos` as old as the oldest shard.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use shardgate_config_store::catalog::Catalog;
use shardgate_protocol::{
    Builder, Code, Compressor, Document, Error, MAX_DOCUMENT_BYTES, MAX_MESSAGE_BYTES, MAX_WRITE_BATCH,
    Result, doc,
};
use tokio::time::timeout;

use crate::commands::{Needs, Spec};
use crate::{Request, auth};

pub(crate) const COMMANDS: &[Spec] = &[named("hello"), named("isMaster"), named("ismaster")];

pub(crate) const SESSION_MINUTES: i32 = 30;
const MAX_METADATA_BYTES: usize = 1024;

const fn named(name: &'static str) -> Spec {
    Spec::new(name, Needs::Nothing, |request| Box::pin(hello(request))).reads()
}

pub(super) fn is_hello(name: &str) -> bool {
    COMMANDS.iter().any(|spec| spec.name == name)
}

/// Its version and its wire version. With no shard yet, those of the oldest that could be added.
pub(crate) fn oldest_shard(catalog: &Catalog) -> ([u32; 3], i32) {
    let versions = catalog.shards.values().map(|shard| (shard.server_version, shard.max_wire_version));
    versions.min().unwrap_or(([6, 0, 0], 17))
}

async fn hello(request: Arc<Request>) -> Result<Document> {
    let (proxy, client, body) = (&request.proxy, &request.client, request.body());
    if let Some(metadata) = request.doc_option("client")? {
        if metadata.as_bytes().len() > MAX_METADATA_BYTES {
            let message = format!("The client metadata document must be at most {MAX_METADATA_BYTES} bytes");
            return Err(Error::new(Code(185), message));
        }
        let again =
            |_| Error::new(Code(186), "The client metadata document may only be sent in the first hello");
        client.metadata.set(metadata.to_document()).map_err(again)?;
    }
    await_change(&request).await?;
    let version = |counter: i64| doc! { "processId" => proxy.clients.process_id, "counter" => counter };
    // A driver behind a balancer has no monitor, and a failed handshake would fail its operation.
    if proxy.draining.is_cancelled() && !body.flag("loadBalanced") {
        let extra = doc! { "topologyVersion" => version(1) };
        return Err(Error { extra, ..Error::new(Code::SHUTDOWN_IN_PROGRESS, "this proxy is shutting down") });
    }

    let mut reply = Builder::with_capacity(512);
    reply
        .put(if request.spec.name == "hello" { "isWritablePrimary" } else { "ismaster" }, true)
        .put("helloOk", body.flag("helloOk").then_some(true))
        .put("msg", "isdbgrid")
        .put("topologyVersion", version(0))
        .put("maxBsonObjectSize", MAX_DOCUMENT_BYTES)
        .put("maxMessageSizeBytes", MAX_MESSAGE_BYTES)
        .put("maxWriteBatchSize", MAX_WRITE_BATCH)
        .put("localTime", SystemTime::now())
        .put("logicalSessionTimeoutMinutes", SESSION_MINUTES)
        .put("connectionId", client.id as usize)
        .put("minWireVersion", 0)
        .put("maxWireVersion", oldest_shard(&proxy.gate.catalog()).1);
    let offered = body.get_array("compression").unwrap_or_default().values().filter_map(|name| name.as_str());
    let shared: Vec<_> = offered.filter(|name| Compressor::from_name(name).is_some()).collect();
    reply.put("compression", (!shared.is_empty()).then_some(shared));
    if body.flag("loadBalanced") {
        client.load_balanced.store(true, Relaxed);
        reply.put("serviceId", proxy.clients.process_id);
    }
    auth::greet(&request, &mut reply).await;
    Ok(reply.put("ok", 1.0).finish())
}

/// Holds a monitor's `hello` until there is news for it, so that it hears of a shutdown at once.
async fn await_change(request: &Request) -> Result<()> {
    let proxy = &request.proxy;
    let (known, millis) =
        match (request.doc_option("topologyVersion")?, request.count_option("maxAwaitTimeMS")?) {
            (Some(known), Some(millis)) => (known, millis),
            (None, None) => return Ok(()),
            _ => {
                return Err(Error::new(
                    Code(31368),
                    "topologyVersion and maxAwaitTimeMS must be given together",
                ));
            }
        };
    if known.get("processId").is_some_and(|id| id.bytes() == proxy.clients.process_id.bytes()) {
        let wait = Duration::from_millis(millis as u64).min(proxy.options.limits.login_time);
        let _ = timeout(wait, proxy.draining.cancelled()).await;
    }
    Ok(())
}
