//! Logging a client in with SCRAM, from the keys that the shards store.

use std::sync::Arc;

use bytes::Bytes;
use shardgate_protocol::scram::{Challenge, Greeting, Mechanism, random_nonce};
use shardgate_protocol::{Builder, Code, Doc, Document, Error, Namespace, Result, doc};
use tokio::time::timeout;
use tracing::info;

use super::restrictions;
use super::user::User;
use crate::Request;
use crate::request::out_of_time;

/// A connection has one conversation at a time.
const CONVERSATION_ID: i32 = 1;
/// Longer names are cut short in logs and errors.
const SHOWN_CHARACTERS: usize = 100;

pub(super) enum Conversation {
    Challenged {
        user: Arc<User>,
        mechanism: Mechanism,
        challenge: Challenge,
        skip_empty_exchange: bool,
    },
    /// Older drivers send one more, empty, message.
    Proved,
}

/// Adds `saslSupportedMechs` and `speculativeAuthenticate` to the reply to `hello`. Where either
/// is left out, the driver goes on with an ordinary login, and hears why that fails.
pub(crate) async fn greet(request: &Request, reply: &mut Builder) {
    let body = request.body();
    // Holding the user lets the login below share this look-up.
    let mut asked_about = None;
    if let Some((db, name)) = body.get_str("saslSupportedMechs").and_then(|id| id.split_once('.')) {
        asked_about = find(request, db, name).await.ok().flatten();
    }
    if let Some(user) = &asked_about {
        let mechanisms = Mechanism::ALL.into_iter().filter(|it| user.record().secret(*it).is_some());
        reply.put("saslSupportedMechs", Vec::from_iter(mechanisms.map(Mechanism::name)));
    }
    if let Some(first) = body.get_doc("speculativeAuthenticate").filter(|first| first.has("saslStart")) {
        let answer = challenge(request, first.get_str("db").unwrap_or(&request.db), first).await;
        reply.put("speculativeAuthenticate", answer.ok().map(|answer| answer.without(&["ok"]).finish()));
    }
}

pub(super) async fn start(request: Arc<Request>) -> Result<Document> {
    challenge(&request, &request.db, request.body()).await.map_err(|error| refuse(&request, error))
}

pub(super) async fn proceed(request: Arc<Request>) -> Result<Document> {
    let conversation = request.client.identity.conversation.lock().take();
    match conversation.map(|conversation| *conversation) {
        None => Err(Error::new(Code::PROTOCOL_ERROR, "No SASL session state found")),
        Some(Conversation::Proved) => Ok(step("", true)),
        Some(Conversation::Challenged { user, mechanism, challenge, skip_empty_exchange }) => {
            let verified = verify(&request, &user, mechanism, &challenge);
            let last = verified.map_err(|error| refuse(&request, error.context(shown(&user.id))))?;
            request.proxy.metrics.logins.inc();
            if !skip_empty_exchange {
                *request.client.identity.conversation.lock() = Some(Conversation::Proved.into());
            }
            Ok(step(&last, skip_empty_exchange))
        }
    }
}

/// The command of logins by certificate.
pub(super) async fn authenticate(request: Arc<Request>) -> Result<Document> {
    Err(refuse(&request, unavailable(request.body().get_str("mechanism").unwrap_or("MONGODB-CR"))))
}

async fn challenge(request: &Request, db: &str, first: Doc<'_>) -> Result<Document> {
    request.client.identity.conversation.lock().take();
    let named = first.get_str("mechanism").unwrap_or_default();
    let mechanism = Mechanism::from_name(named).ok_or_else(|| unavailable(named))?;
    let greeting = Greeting::parse(payload(first)?)?;
    let id = shown(&format!("{db}.{}", greeting.user));
    let user =
        find(request, db, &greeting.user).await?.ok_or_else(|| failed(format!("{id}: no such user")))?;
    let secret =
        user.record().secret(mechanism).ok_or_else(|| failed(format!("{id} has no keys for {named}")))?;
    let challenge = greeting.challenge(secret.salt(), &random_nonce());
    let reply = step(challenge.message(), false);
    let skip_empty_exchange =
        first.get_doc("options").is_some_and(|options| options.flag("skipEmptyExchange"));
    let conversation = Conversation::Challenged { user, mechanism, challenge, skip_empty_exchange };
    *request.client.identity.conversation.lock() = Some(conversation.into());
    Ok(reply)
}

/// Logs the user in, and gives the server's proof.
fn verify(
    request: &Request,
    user: &Arc<User>,
    mechanism: Mechanism,
    challenge: &Challenge,
) -> Result<String> {
    let (client, record) = (&request.client, user.record());
    let secret = record
        .secret(mechanism)
        .filter(|_| !user.is_dropped())
        .ok_or_else(|| failed("the user has changed"))?;
    let (keys, last) = challenge.verify(&secret, payload(request.body())?)?;
    if !restrictions::admit(record.entry.doc(), client.peer.ip(), client.local.ip()) {
        return Err(failed("the user's authenticationRestrictions exclude this connection"));
    }
    let mut current = client.identity.user.lock();
    if current.as_ref().is_some_and(|current| current.id != user.id && !current.is_dropped()) {
        return Err(Error::new(
            Code::UNAUTHORIZED,
            "another user is logged in on this connection; log out first",
        ));
    }
    user.adopt(keys);
    *current = Some(Arc::clone(user));
    Ok(last)
}

async fn find(request: &Request, db: &str, name: &str) -> Result<Option<Arc<User>>> {
    if Namespace::check_db(db).is_err() || name.contains('\0') {
        return Ok(None);
    }
    let proxy = &request.proxy;
    let finding = Box::pin(proxy.auth.directory.find(proxy, db, name, request.received));
    timeout(proxy.options.limits.login_time, finding).await.unwrap_or_else(|_| Err(out_of_time()))
}

/// Logs why a login failed. The client, who may be anybody, learns nothing about users or shards.
fn refuse(request: &Request, error: Error) -> Error {
    request.proxy.metrics.failed_logins.inc();
    info!(client = %request.client.peer, reason = error.message, "a login failed");
    match error.code {
        Code::MECHANISM_UNAVAILABLE | Code::UNAUTHORIZED => error,
        Code::AUTHENTICATION_FAILED if request.proxy.gate.catalog().shards.is_empty() => {
            failed("Authentication failed: the cluster has no shard yet, and so no users")
        }
        Code::AUTHENTICATION_FAILED => failed("Authentication failed."),
        _ => {
            Error::new(Code::HOST_UNREACHABLE, "no shard could be asked about the user; see the proxy's log")
        }
    }
}

fn step(payload: &str, done: bool) -> Document {
    let payload = Bytes::copy_from_slice(payload.as_bytes());
    doc! { "conversationId" => CONVERSATION_ID, "done" => done, "payload" => payload, "ok" => 1.0 }
}

fn payload(command: Doc<'_>) -> Result<&[u8]> {
    let binary = command.get("payload").and_then(|payload| payload.as_binary());
    binary.map(|(_, bytes)| bytes).ok_or_else(|| failed("the payload is not binary"))
}

fn failed(why: impl Into<String>) -> Error {
    Error::new(Code::AUTHENTICATION_FAILED, why)
}

fn unavailable(mechanism: &str) -> Error {
    let message = format!(
        "Shardgate does not support the login mechanism '{}'; use SCRAM-SHA-256 or SCRAM-SHA-1",
        shown(mechanism)
    );
    Error::new(Code::MECHANISM_UNAVAILABLE, message)
}

fn shown(text: &str) -> String {
    text.chars().take(SHOWN_CHARACTERS).flat_map(char::escape_debug).collect()
}
