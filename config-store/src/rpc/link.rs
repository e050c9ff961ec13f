//! The calling end of a connection to one node.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use shardgate_protocol::Error;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Caller, Event, Failure, FromNode, HANDSHAKE_TIMEOUT, MAX_CALLS, Reader, Request, Status, ToNode, split,
};
use crate::Security;
use crate::encoding::{decode, sized};

/// A node that is silent for this long is given up on. Replacing a leader takes about as long.
const PATIENCE: Duration = Duration::from_millis(1500);

type Replies = Caller<Result<Bytes, Failure>>;

/// The connection closes with the last clone.
#[derive(Clone)]
pub(crate) struct Link(Arc<Inner>);

struct Inner {
    status: Status,
    /// The latest log index that the node is known to have committed.
    index: AtomicU64,
    caller: Arc<Replies>,
    slots: Semaphore,
    _task: AbortOnDropHandle<()>,
}

impl Link {
    /// The error's kind is `PermissionDenied` if trying again won't help.
    pub async fn open(address: &str, security: &Security) -> io::Result<(Link, mpsc::Receiver<Event>)> {
        let handshake = async {
            let (mut reader, outbox, writer) = split(security.connect(address).await?, PATIENCE);
            io::Result::Ok((reader.next::<Status>().await?, reader, outbox, writer))
        };
        let opened = timeout(HANDSHAKE_TIMEOUT, handshake).await?;
        let (status, reader, outbox, writer) = opened.map_err(|error| security.explain(error))?;
        let caller = Arc::new(Caller::new(outbox));
        let (events, received) = mpsc::channel(64);
        let reading = dispatch(reader, Arc::clone(&caller), events);
        let task = tokio::spawn(async {
            tokio::select! {
                _ = reading => {}
                () = writer => {}
            }
        });
        let inner = Inner {
            index: AtomicU64::new(status.index),
            status,
            caller,
            slots: Semaphore::new(MAX_CALLS),
            _task: AbortOnDropHandle::new(task),
        };
        Ok((Link(Arc::new(inner)), received))
    }

    /// Connects only to hear the node's status.
    pub async fn probe(address: &str, security: &Security) -> io::Result<Status> {
        Ok(Link::open(address, security).await?.0.status().clone())
    }

    /// As it was when the connection opened.
    pub fn status(&self) -> &Status {
        &self.0.status
    }

    pub fn index(&self) -> u64 {
        self.0.index.load(Ordering::Relaxed)
    }

    pub fn saw_index(&self, index: u64) {
        self.0.index.fetch_max(index, Ordering::Relaxed);
    }

    /// [`Failure::Retry`] leaves the link closed.
    pub async fn call<T: DeserializeOwned + Send + 'static>(&self, request: Request) -> Result<T, Failure> {
        let _slot = self.0.slots.acquire().await;
        let reply = self.0.caller.call(|number| ToNode::Call(number, request.into()), ToNode::Cancel).await;
        let reply = reply.unwrap_or(Err(Failure::Retry));
        if matches!(reply, Err(Failure::Retry)) {
            self.close();
        }
        let reply = reply?;
        let decoded = sized(reply.len(), move || decode(&reply)).await;
        Ok(decoded
            .map_err(|error| Error::internal(format!("unreadable reply from a config node: {error}")))?)
    }

    pub fn tell(&self, message: ToNode) {
        self.0.caller.outbox.send_now(message);
    }

    pub fn is_open(&self) -> bool {
        !self.0.caller.outbox.closed.is_cancelled()
    }

    pub fn close(&self) {
        self.0.caller.outbox.closed.cancel();
    }
}

async fn dispatch(mut reader: Reader, caller: Arc<Replies>, events: mpsc::Sender<Event>) -> io::Result<()> {
    loop {
        match reader.next().await? {
            FromNode::Reply(number, reply) => caller.resolve(number, reply),
            FromNode::Event(event) => events.send(event).await.map_err(|_| io::ErrorKind::BrokenPipe)?,
        }
    }
}
