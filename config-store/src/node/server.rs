//! Accepts connections, and runs each call on them as a task.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use shardgate_protocol::Result;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use super::relay::Session;
use super::{Core, requests};
use crate::rpc::{self, FromNode, HANDSHAKE_TIMEOUT, MAX_CALLS, Reader, ToNode};

const MAX_CONNECTIONS: usize = 4096;
/// Counted apart, so that strangers can't use up the memory or descriptors that members need.
const MAX_HANDSHAKES: usize = 256;
/// A peer that is silent for this long is disconnected.
const PATIENCE: Duration = Duration::from_secs(5);
const LOG_EVERY: Duration = Duration::from_secs(10);

/// Never returns. Dropping it closes every connection.
pub(super) async fn serve(core: &Arc<Core>, listener: TcpListener) -> Result<()> {
    let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
    let mut connections = JoinSet::new();
    loop {
        let accepted = listener.accept().await;
        while connections.try_join_next().is_some() {}
        match (accepted, Arc::clone(&handshakes).try_acquire_owned()) {
            (Ok((socket, from)), Ok(handshake)) if connections.len() < MAX_CONNECTIONS => {
                connections.spawn(connection(Arc::clone(core), socket, from, handshake));
            }
            (Ok((_, from)), _) => refused(core, from, &io::Error::other("too many connections")),
            (Err(error), _) => {
                warn!(%error, "the config store can't accept connections");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn connection(core: Arc<Core>, socket: TcpStream, from: SocketAddr, handshake: OwnedSemaphorePermit) {
    let accepted = timeout(HANDSHAKE_TIMEOUT, core.security.accept(socket)).await;
    drop(handshake);
    let stream = match accepted.map(|accepted| accepted.map_err(|error| core.security.explain(error))) {
        Ok(Ok(stream)) => stream,
        Ok(Err(error)) if error.kind() == io::ErrorKind::PermissionDenied => {
            return refused(&core, from, &error);
        }
        // Port checks, and clients that found the leader elsewhere first.
        _ => return,
    };
    let (reader, outbox, writer) = rpc::split(stream, PATIENCE);
    outbox.send(core.status()).await;
    tokio::select! {
        Err(error) = calls(&core, reader, Arc::new(Session::new(outbox))) => debug!(%from, %error, "disconnected"),
        () = writer => {}
    }
}

async fn calls(core: &Arc<Core>, mut reader: Reader, session: Arc<Session>) -> io::Result<()> {
    let mut tasks = JoinSet::new();
    let mut running: HashMap<u64, AbortHandle> = HashMap::new();
    loop {
        let message = reader.next().await?;
        while let Some(finished) = tasks.try_join_next() {
            finished.ok().and_then(|number| running.remove(&number));
        }
        match message {
            // A well-behaved client stays at half of this, plus calls that are just ending.
            ToNode::Call(..) if running.len() >= 2 * MAX_CALLS => {
                return Err(io::Error::other("too many calls"));
            }
            ToNode::Call(number, request) => {
                let (core, session) = (Arc::clone(core), Arc::clone(&session));
                let task = tasks.spawn(async move {
                    let reply = requests::answer(&core, &session, *request).await;
                    session.outbox().send(FromNode::Reply(number, reply)).await;
                    number
                });
                running.insert(number, task);
            }
            ToNode::Cancel(number) => running.remove(&number).iter().for_each(AbortHandle::abort),
            ToNode::Has(version) => session.has(version),
            ToNode::Answer(number, answer) => session.answered(number, answer),
        }
    }
}

fn refused(core: &Core, from: SocketAddr, error: &io::Error) {
    core.metrics.refusals.inc();
    let mut last = core.last_refusal.lock();
    if last.is_none_or(|last| last.elapsed() >= LOG_EVERY) {
        *last = Some(Instant::now());
        warn!(%from, %error, "the config store refused a connection");
    }
}
