//! Messages on a stream, each a big-endian `u32` length and MessagePack.
//!
//! An idle side sends empty frames, so silence means that the peer is paused or cut off, however
//! long its calls take.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::{BufMut, Bytes};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter, ReadHalf, WriteHalf};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::encoding::{decode, encode};
use crate::security::Stream;

pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// The most calls that one connection has in flight. Further ones wait.
pub(crate) const MAX_CALLS: usize = 1024;
const KEEPALIVE: Duration = Duration::from_millis(400);
/// The catalog travels in one frame: this is room for some millions of chunks.
const MAX_FRAME_BYTES: usize = 1 << 30;

/// The future writes what is put in the outbox, until it fails or the outbox is closed. The reader
/// fails once it has heard nothing for `patience`.
pub(crate) fn split(stream: Stream, patience: Duration) -> (Reader, Outbox, impl Future<Output = ()>) {
    let (input, output) = tokio::io::split(stream);
    let (queue, frames) = mpsc::channel(4 * MAX_CALLS);
    let closed = CancellationToken::new();
    let outbox = Outbox { queue, closed: closed.clone() };
    let guard = closed.clone().drop_guard();
    let writer = async move {
        let _guard = guard;
        closed.run_until_cancelled(write_frames(BufWriter::new(output), frames)).await;
    };
    (Reader { input: BufReader::new(input), patience }, outbox, writer)
}

async fn write_frames(
    mut output: BufWriter<WriteHalf<Stream>>,
    mut frames: mpsc::Receiver<Bytes>,
) -> io::Result<()> {
    while let Some(frame) = timeout(KEEPALIVE, frames.recv()).await.unwrap_or(Some(Bytes::new())) {
        output.write_u32(u32::try_from(frame.len()).map_err(io::Error::other)?).await?;
        output.write_all(&frame).await?;
        if frames.is_empty() {
            output.flush().await?;
        }
    }
    Ok(())
}

pub(crate) struct Reader {
    input: BufReader<ReadHalf<Stream>>,
    patience: Duration,
}

impl Reader {
    /// Dropping this future may lose part of a frame, so the connection must end with it.
    pub async fn next<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut length = 0;
        while length == 0 {
            length = timeout(self.patience, self.input.read_u32()).await?? as usize;
        }
        if length > MAX_FRAME_BYTES {
            return Err(io::Error::other(format!("a frame of {length} bytes is too large")));
        }
        // The buffer grows with what arrives, not with what the length claims.
        let mut frame = Vec::new();
        while frame.len() < length {
            let missing = length - frame.len();
            frame.reserve(missing.min(64 * 1024));
            if timeout(self.patience, self.input.read_buf(&mut (&mut frame).limit(missing))).await?? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        decode(&frame)
    }
}

/// What is sent on a closed connection is dropped.
#[derive(Clone)]
pub(crate) struct Outbox {
    queue: mpsc::Sender<Bytes>,
    pub closed: CancellationToken,
}

impl Outbox {
    /// Waits for room, and returns the message's size.
    pub async fn send(&self, message: impl Serialize) -> usize {
        let frame = encode(&message);
        let size = frame.len();
        self.queue.send(frame).await.ok();
        size
    }

    /// Closes the connection if there is no room, so that no message goes missing unnoticed.
    pub fn send_now(&self, message: impl Serialize) {
        if self.queue.try_send(encode(&message)).is_err() {
            self.closed.cancel();
        }
    }
}

/// Numbers the calls that one side makes, and hands each its reply.
pub(crate) struct Caller<T> {
    pub outbox: Outbox,
    next: AtomicU64,
    waiting: Mutex<HashMap<u64, oneshot::Sender<T>>>,
}

impl<T> Caller<T> {
    pub fn new(outbox: Outbox) -> Caller<T> {
        Caller { outbox, next: AtomicU64::new(0), waiting: Mutex::default() }
    }

    /// `None` if the connection closes first. Dropping the future sends `cancel`.
    pub async fn call<M: Serialize>(&self, call: impl FnOnce(u64) -> M, cancel: fn(u64) -> M) -> Option<T> {
        let number = self.next.fetch_add(1, Ordering::Relaxed);
        let (sender, reply) = oneshot::channel();
        self.waiting.lock().insert(number, sender);
        let _abandon = Abandon { caller: self, number, cancel };
        self.outbox.send(call(number)).await;
        self.outbox.closed.run_until_cancelled(reply).await?.ok()
    }

    pub fn resolve(&self, number: u64, reply: T) {
        if let Some(sender) = self.waiting.lock().remove(&number) {
            sender.send(reply).ok();
        }
    }
}

struct Abandon<'a, T, M: Serialize> {
    caller: &'a Caller<T>,
    number: u64,
    cancel: fn(u64) -> M,
}

impl<T, M: Serialize> Drop for Abandon<'_, T, M> {
    fn drop(&mut self) {
        if self.caller.waiting.lock().remove(&self.number).is_some() {
            self.caller.outbox.send_now((self.cancel)(self.number));
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::duplex;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(2);

    #[tokio::test(start_paused = true)]
    async fn an_idle_peer_is_waited_for_and_a_silent_one_is_not() {
        let (ours, theirs) = duplex(64);
        let (mut reader, _outbox, _writer) = split(Box::new(ours), PATIENCE);
        let (_unread, outbox, writer) = split(Box::new(theirs), PATIENCE);
        let writer = tokio::spawn(writer);
        let long = "x".repeat(1000);
        let late = async {
            tokio::time::sleep(10 * PATIENCE).await;
            outbox.send(&long).await
        };
        assert_eq!(tokio::join!(reader.next::<String>(), late).0.unwrap(), long);
        writer.abort();
        assert_eq!(reader.next::<String>().await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }

    #[tokio::test]
    async fn a_malformed_frame_is_an_error() {
        let deep = [&[0, 0, 4, 0][..], &[0x91; 1023], &[0xc0]].concat();
        for bytes in [&[0xff; 4][..], &[0, 0, 0, 9, 1], &[0, 0, 0, 1, 0xc1], &deep] {
            let (ours, mut theirs) = duplex(2048);
            theirs.write_all(bytes).await.unwrap();
            drop(theirs);
            let (mut reader, _outbox, _writer) = split(Box::new(ours), PATIENCE);
            assert!(reader.next::<serde::de::IgnoredAny>().await.is_err());
        }
    }
}
