//! What every command goes through, before and after its handler.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use shardgate_protocol::wire::Envelope;
use shardgate_protocol::{Code, Command, Document, Error, Result};
use tracing::warn;

use super::socket::{self, Socket};
use super::{Client, hello};
use crate::{Proxy, Request, auth, commands, cursor, transaction};

/// The reply to a command, or nothing if the client hung up on it.
pub(super) async fn dispatch(
    proxy: &Arc<Proxy>,
    client: &Arc<Client>,
    envelope: Envelope,
    command: Command,
    socket: &mut Socket<'_>,
) -> Option<Document> {
    let mut request = match read(proxy, client, envelope, command) {
        Ok(request) => request,
        Err(error) => return Some(error.to_reply()),
    };
    let is_hello = hello::is_hello(request.spec.name);
    client.working.store(!is_hello, Relaxed);
    let prepared = match check(&request).await {
        Ok(()) if request.txn_number.is_some() => transaction::join(&mut request).await,
        checked => checked.map(|()| None),
    };
    let request = Arc::new(request);
    let outcome = match prepared {
        Ok(Some(statement)) => Some(Box::pin(statement.run(&request)).await),
        Ok(None) => run(&request, socket).await,
        Err(error) => Some(Err(error)),
    };
    client.working.store(false, Relaxed);
    let outcome = outcome?.and_then(|reply| keep_if_room(&request, reply));
    if !is_hello {
        observe(&request, &outcome);
    }
    Some(finish(&request, outcome))
}

fn read(proxy: &Arc<Proxy>, client: &Arc<Client>, envelope: Envelope, command: Command) -> Result<Request> {
    command.validate()?;
    let command = commands::respell(command);
    let spec = commands::find(command.name())?;
    if envelope.legacy && !hello::is_hello(spec.name) {
        let message =
            format!("Unsupported OP_QUERY command: {}. The client driver may require an upgrade.", spec.name);
        return Err(Error::new(Code::UNSUPPORTED_OP_QUERY_COMMAND, message));
    }
    // Only writes look in document sequences, and a check of any other command must see all of it.
    let is_batch = matches!(spec.name, "insert" | "update" | "delete" | "bulkWrite");
    let command = if is_batch || command.sequences.is_empty() { command } else { command.inlined().into() };
    Request::new(proxy.clone(), client.clone(), spec, command)
}

async fn check(request: &Request) -> Result<()> {
    let spec = request.spec;
    if spec.admin_only && request.db != "admin" {
        return Err(Error::new(
            Code::UNAUTHORIZED,
            format!("{} may only be run against the admin database.", spec.name),
        ));
    }
    check_api(request)?;
    // A reply's size is unknown until it is here, so reads stop once slow clients have filled the room.
    if matches!(spec.name, "find" | "aggregate" | "distinct" | "getMore") {
        socket::check_room(&request.proxy, 0)?;
    }
    auth::authorize(request).await
}

fn check_api(request: &Request) -> Result<()> {
    let (given, name) = (request.api_parameters(), request.spec.name);
    match given.get("apiVersion").map(|version| version.as_str()) {
        None if given.has("apiStrict") || given.has("apiDeprecationErrors") => Err(Error::new(
            Code(4886600),
            "Provided apiStrict and/or apiDeprecationErrors without passing apiVersion",
        )),
        Some(Some("1")) if given.flag("apiStrict") && !commands::is_stable(name) => {
            let message = format!("Provided apiStrict:true, but the command {name} is not in API Version 1.");
            Err(Error::new(Code::API_STRICT_ERROR, message))
        }
        None | Some(Some("1")) => Ok(()),
        Some(_) => Err(Error::new(Code::API_VERSION_ERROR, "API version must be \"1\"")),
    }
}

async fn run(request: &Arc<Request>, socket: &mut Socket<'_>) -> Option<Result<Document>> {
    let work = (request.spec.handler)(request.clone());
    // Anything that writes runs to its end, as it would on mongod.
    if !request.spec.reads || writes_its_output(request) {
        return Some(work.await);
    }
    tokio::select! {
        biased;
        outcome = request.within(work) => Some(outcome),
        () = socket.closed() => None,
    }
}

fn writes_its_output(request: &Request) -> bool {
    let last_stage = || request.body().get_array("pipeline")?.docs().last();
    request.spec.name == "aggregate"
        && last_stage().is_some_and(|stage| stage.has("$out") || stage.has("$merge"))
}

/// Reads that were under way when the room filled up would otherwise all be held for slow clients.
fn keep_if_room(request: &Request, reply: Document) -> Result<Document> {
    let size = reply.as_bytes().len();
    if size <= socket::SMALL_BYTES || !request.spec.reads || writes_its_output(request) {
        return Ok(reply);
    }
    let Err(full) = socket::check_room(&request.proxy, size) else { return Ok(reply) };
    // Its next batch would follow a gap.
    if let Some(id) = cursor::id(&reply) {
        request.proxy.cursors.kill(id);
    }
    Err(full)
}

fn finish(request: &Request, outcome: Result<Document>) -> Document {
    let reply = outcome.unwrap_or_else(|error| {
        let resendable = request.txn_number.is_some() && transaction::may_be_resent(request);
        if resendable && error.code.is_retryable() { error.with_label("RetryableWriteError") } else { error }
            .to_reply()
    });
    match request.operation_time() {
        Some(time) if !reply.has("operationTime") => reply.with("operationTime", time),
        _ => reply,
    }
}

fn observe(request: &Request, outcome: &Result<Document>) {
    let (proxy, took, reached) = (&request.proxy, request.received.elapsed(), request.reached());
    proxy.clients.served.fetch_add(1, Relaxed);
    if let Ok(reply) = outcome {
        proxy.traffic.note(request, reply);
        crate::load::observe(request, reply);
    }
    if let Some(metrics) = proxy.options.measure.then(|| proxy.metrics.command(request.spec.name)).flatten() {
        metrics.requests.inc();
        if !outcome.as_ref().is_ok_and(|reply| reply.flag("ok")) {
            metrics.errors.inc();
        }
        metrics.seconds.observe(took.as_secs_f64());
    }
    let (route, counter) = match reached.len() {
        0 => ("proxy", None),
        1 => ("targeted", Some(&proxy.metrics.targeted)),
        _ => ("broadcast", Some(&proxy.metrics.broadcast)),
    };
    if let Some(counter) = counter.filter(|_| request.spec.in_transactions) {
        counter.inc();
    }
    // A tailable cursor waits on purpose.
    if took >= proxy.options.slow_request
        && !(request.spec.name == "getMore" && request.body().has("maxTimeMS"))
    {
        // Only a data command's first field is known to be a collection's name.
        let collection = request.argument().as_str().filter(|_| request.spec.in_transactions);
        warn!(
            command = request.spec.name,
            db = request.db,
            collection,
            route,
            shards = ?reached,
            client = %request.client.peer,
            application = request.client.application(),
            millis = took.as_millis() as u64,
            "slow request"
        );
    }
}
