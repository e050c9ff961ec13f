//! What the proxy says about itself.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use shardgate_protocol::{Builder, Code, Document, Error, MAX_DOCUMENT_BYTES, Result, array, doc};

use super::{Needs, Spec, ok, on_any_shard};
use crate::{Request, front};

/// A command that is answered on the spot.
macro_rules! answers {
    ($name:literal, $needs:expr, $answer:expr) => {
        Spec::new($name, $needs, |request| {
            let answer: fn(&Request) -> Document = $answer;
            Box::pin(async move { Ok(answer(&request)) })
        })
    };
}

pub(super) const COMMANDS: &[Spec] = &[
    answers!("ping", Needs::Nothing, |_| ok()),
    Spec::new("buildInfo", Needs::Nothing, |request| Box::pin(guarded_build_info(request))),
    Spec::new("buildinfo", Needs::Nothing, |request| Box::pin(guarded_build_info(request))),
    answers!(
        "isdbgrid",
        Needs::Login,
        |request| doc! { "isdbgrid" => 1, "hostname" => request.proxy.address, "ok" => 1.0 }
    ),
    answers!(
        "whatsmyuri",
        Needs::Login,
        |request| doc! { "you" => request.client.peer.to_string(), "ok" => 1.0 }
    ),
    answers!("listCommands", Needs::Nothing, list_commands),
    answers!("serverStatus", Needs::Cluster("serverStatus"), server_status),
    answers!("getCmdLineOpts", Needs::Cluster("getCmdLineOpts"), command_line).admin_only(),
    Spec::new("getLog", Needs::Cluster("getLog"), |request| Box::pin(async move { get_log(&request) }))
        .admin_only(),
    Spec::new("getParameter", Needs::Login, |request| Box::pin(get_parameter(request))).reads().admin_only(),
];

fn version(request: &Request) -> (String, [i32; 4]) {
    let ([major, minor, patch], _) = front::oldest_shard(&request.proxy.gate.catalog());
    (format!("{major}.{minor}.{patch}"), [major as i32, minor as i32, patch as i32, 0])
}

/// The `serverInfo` of an `explain`.
pub(crate) fn server_info(request: &Request) -> Document {
    let local = request.client.local;
    doc! { "host" => local.ip().to_string(), "port" => i32::from(local.port()), "version" => version(request).0 }
}

/// From 8.1 on, a server tells its version only to those who have logged in.
async fn guarded_build_info(request: Arc<Request>) -> Result<Document> {
    if request.proxy.gate.catalog().shards.values().any(|shard| shard.server_version >= [8, 1, 0]) {
        crate::auth::require(&request, Needs::Login).await?;
    }
    Ok(build_info(&request))
}

/// Clients choose their options by the version, so it is the oldest shard's.
fn build_info(request: &Request) -> Document {
    let (version, parts) = version(request);
    doc! {
        "version" => version,
        "versionArray" => parts,
        "shardgateVersion" => env!("CARGO_PKG_VERSION"),
        "gitVersion" => "",
        "modules" => array![],
        "bits" => usize::BITS as usize,
        "debug" => false,
        "maxBsonObjectSize" => MAX_DOCUMENT_BYTES,
        "ok" => 1.0,
    }
}

fn list_commands(_: &Request) -> Document {
    let mut specs: Vec<_> = super::all().collect();
    specs.sort_by_key(|spec| spec.name);
    let each = |commands: &mut Builder| {
        for spec in specs {
            let described = doc! {
                "help" => "",
                "requiresAuth" => spec.needs != Needs::Nothing,
                "adminOnly" => spec.admin_only,
                "apiVersions" => [super::is_stable(spec.name).then_some("1")],
                "deprecatedApiVersions" => array![],
            };
            commands.put(spec.name, described);
        }
    };
    Builder::new().nest("commands", each).put("ok", 1.0).finish()
}

fn server_status(request: &Request) -> Document {
    let (proxy, clients, metrics) = (&request.proxy, &request.proxy.clients, &request.proxy.metrics);
    let count = |name| metrics.command(name).map_or(0, |command| command.requests.get());
    let counted = [
        ("insert", "insert"),
        ("query", "find"),
        ("update", "update"),
        ("delete", "delete"),
        ("getmore", "getMore"),
    ];
    let (mut operations, mut others) = (Builder::new(), clients.served());
    for (shown, command) in counted {
        operations.put(shown, count(command));
        others = others.saturating_sub(count(command));
    }
    doc! {
        "host" => request.client.local.to_string(),
        "version" => version(request).0,
        "process" => "mongos",
        "pid" => i64::from(std::process::id()),
        "uptime" => clients.uptime().as_secs() as f64,
        "uptimeMillis" => clients.uptime().as_millis() as u64,
        "uptimeEstimate" => clients.uptime().as_secs(),
        "localTime" => SystemTime::now(),
        "connections" => doc! {
            "current" => clients.count(),
            "available" => proxy.options.limits.connections.saturating_sub(clients.count()),
            "totalCreated" => clients.created.load(Relaxed) as usize,
            "active" => clients.working(),
        },
        "opcounters" => operations.put("command", others).finish(),
        "network" => doc! {
            "bytesIn" => clients.bytes_in.load(Relaxed),
            "bytesOut" => clients.bytes_out.load(Relaxed),
            "numRequests" => clients.served(),
        },
        "mem" => memory(),
        "metrics" => doc! { "cursor" => doc! { "open" => doc! { "total" => metrics.cursors.get() } } },
        "transactions" => doc! { "currentOpen" => metrics.transactions.get() },
        "ok" => 1.0,
    }
}

fn memory() -> Document {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let megabytes = |label| {
        let kilobytes =
            status.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?;
        Some(kilobytes.parse::<usize>().ok()? / 1024)
    };
    let (resident, mapped) = (megabytes("VmRSS:"), megabytes("VmSize:"));
    doc! { "bits" => usize::BITS as usize, "resident" => resident, "virtual" => mapped, "supported" => resident.is_some() }
}

/// The real arguments may hold a shard's password.
fn command_line(request: &Request) -> Document {
    let local = request.client.local;
    let net = doc! { "bindIp" => local.ip().to_string(), "port" => i32::from(local.port()) };
    doc! { "argv" => ["shardgate"], "parsed" => doc! { "net" => net }, "ok" => 1.0 }
}

fn get_log(request: &Request) -> Result<Document> {
    match request.argument().as_str() {
        Some("*") => Ok(doc! { "names" => ["startupWarnings"], "ok" => 1.0 }),
        Some("startupWarnings") => Ok(doc! { "totalLinesWritten" => 0, "log" => array![], "ok" => 1.0 }),
        _ => Err(Error::new(
            Code::OPERATION_FAILED,
            "Shardgate keeps no log in memory: read its standard error",
        )),
    }
}

/// The parameters that clients ask about are the shards'.
async fn get_parameter(request: Arc<Request>) -> Result<Document> {
    let reply = on_any_shard(&request, request.command.body.clone()).await?;
    Ok(if reply.get_bool("enableTestCommands").is_some() {
        reply.with("enableTestCommands", false)
    } else {
        reply
    })
}
