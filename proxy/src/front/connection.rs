//! One client's requests, in order.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use shardgate_protocol::wire::Envelope;
use shardgate_protocol::{Command, Document, Error};
use tokio::time::{Instant, timeout, timeout_at};

use super::Client;
use super::dispatch::dispatch;
use super::socket::{Received, Socket};
use crate::{Proxy, auth, cursor};

/// The largest message from a client that has yet to log in.
const BEFORE_LOGIN_BYTES: usize = 64 * 1024;
const REFUSE_WITHIN: Duration = Duration::from_secs(2);

pub(super) async fn serve(
    proxy: &Arc<Proxy>,
    client: &Arc<Client>,
    socket: &mut Socket<'_>,
) -> io::Result<()> {
    let mut first = true;
    loop {
        let admitted = auth::is_admitted(proxy, client);
        let receiving = socket.receive((!admitted).then_some(BEFORE_LOGIN_BYTES));
        // Drivers' monitors never log in, so what is limited is each silence, not the connection's age.
        let received = match first || !admitted {
            true => {
                Box::pin(timeout_at(Instant::now() + proxy.options.limits.login_time, receiving)).await??
            }
            false => receiving.await?,
        };
        first = false;
        match received {
            Received::Request(envelope, command, _charge) => {
                answer(proxy, client, socket, envelope, command).await?
            }
            Received::Refused(envelope, _) if envelope.more_to_come => {}
            Received::Refused(envelope, error) => {
                socket.reply(envelope, error.to_reply(), false).await?;
            }
            Received::Malformed(envelope, error) => {
                socket.reply(envelope, error.to_reply(), false).await?;
                return Err(io::Error::other(error));
            }
            Received::Closed => return Ok(()),
        }
    }
}

/// Answers a connection's first message with `why`.
pub(super) async fn refuse(socket: &mut Socket<'_>, why: &Error) -> io::Result<()> {
    if let Received::Request(envelope, ..) =
        timeout(REFUSE_WITHIN, socket.receive(Some(BEFORE_LOGIN_BYTES))).await??
    {
        socket.reply(envelope, why.to_reply(), false).await?;
    }
    Ok(())
}

/// One reply, or a run of them to an exhaust request.
async fn answer(
    proxy: &Arc<Proxy>,
    client: &Arc<Client>,
    socket: &mut Socket<'_>,
    mut envelope: Envelope,
    mut command: Command,
) -> io::Result<()> {
    loop {
        let repeatable = envelope.exhaust_allowed.then(|| command.clone());
        let Some(reply) = dispatch(proxy, client, envelope, command, socket).await else {
            return Err(io::ErrorKind::ConnectionAborted.into());
        };
        if envelope.more_to_come {
            return Ok(());
        }
        let next = repeatable.and_then(|command| follow_up(command, &reply));
        envelope = socket.reply(envelope, reply, next.is_some()).await?;
        let Some(next) = next else { return Ok(()) };
        command = next;
    }
}

/// The request that an exhaust client would have sent after `reply`.
fn follow_up(command: Command, reply: &Document) -> Option<Command> {
    match command.name() {
        "getMore" => (cursor::id(reply)? != 0).then_some(command),
        "hello" | "isMaster" | "ismaster" if command.body.has("maxAwaitTimeMS") && reply.flag("ok") => {
            Some(command.body.with("topologyVersion", reply.get("topologyVersion")?).into())
        }
        _ => None,
    }
}
