//! Whole messages from and to one client. An idle connection holds one small buffer; anything larger
//! counts toward the proxy's limit of buffered bytes and must keep moving.

use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use shardgate_protocol::wire::{self, Envelope};
use shardgate_protocol::{Code, Command, Document, Error};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::Proxy;
use crate::metrics::Limit;

const BUFFER_BYTES: usize = 2048;
/// A message up to this size is never refused for lack of room.
pub(super) const SMALL_BYTES: usize = 16 * 1024;
/// Enough of a message's start to answer it and to know its expanded size.
const HEAD_BYTES: usize = 24;
/// A client that sends or takes nothing of a message for this long loses its connection.
const STALL: Duration = Duration::from_secs(60);

pub(super) trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

pub(super) struct Socket<'a> {
    proxy: &'a Proxy,
    transport: Box<dyn Transport>,
    input: BytesMut,
    last_id: i32,
}

pub(super) enum Received<'a> {
    Request(Envelope, Command, Charge<'a>),
    /// It was skipped, and the next message can be read.
    Refused(Envelope, Error),
    /// Nothing after it can be trusted.
    Malformed(Envelope, Error),
    Closed,
}

/// Bytes that count toward the limit until this is dropped.
pub(super) struct Charge<'a>(&'a Proxy, usize);

impl<'a> Charge<'a> {
    fn new(proxy: &'a Proxy, bytes: usize) -> Self {
        let bytes = if bytes > SMALL_BYTES { bytes } else { 0 };
        if bytes > 0 {
            proxy.metrics.buffered_bytes.add(bytes as i64);
        }
        Charge(proxy, bytes)
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        if self.1 > 0 {
            self.0.metrics.buffered_bytes.sub(self.1 as i64);
        }
    }
}

/// Refuses to take on `more` bytes past the limit.
pub(super) fn check_room(proxy: &Proxy, more: usize) -> Result<(), Error> {
    let (held, limit) = (proxy.metrics.buffered_bytes.get() as usize, proxy.options.limits.buffered_bytes);
    // Whatever the limit, one message at a time gets through.
    if held > 0 && held + more > limit {
        Err(proxy.metrics.refuse(Limit::BufferedBytes, limit))
    } else {
        Ok(())
    }
}

impl<'a> Socket<'a> {
    pub fn new(proxy: &'a Proxy, transport: Box<dyn Transport>) -> Self {
        Socket { proxy, transport, input: BytesMut::new(), last_id: 0 }
    }

    /// The next message. `before_login` is the size limit for a client that hasn't logged in.
    pub async fn receive(&mut self, before_login: Option<usize>) -> io::Result<Received<'a>> {
        let length = loop {
            match wire::frame_length(&self.input) {
                Ok(Some(length)) if self.input.len() >= length.min(HEAD_BYTES) => break length,
                Ok(_) if self.fill().await? == 0 => return Ok(Received::Closed),
                Ok(_) => {}
                Err(error) => return Ok(Received::Malformed(wire::peek_envelope(&self.input), error)),
            }
        };
        self.proxy.clients.bytes_in.fetch_add(length as u64, Relaxed);
        let head = &self.input[..length.min(HEAD_BYTES)];
        let (peeked, size) = (wire::peek_envelope(head), length.max(wire::expanded_length(head)));
        let allowed = match before_login {
            Some(limit) if size > limit => Err(Error::new(
                Code::UNAUTHORIZED,
                format!("a message of over {limit} bytes requires authentication"),
            )),
            _ if size > SMALL_BYTES && size <= shardgate_protocol::MAX_MESSAGE_BYTES => {
                check_room(self.proxy, size)
            }
            _ => Ok(()),
        };
        if let Err(error) = allowed {
            Box::pin(self.skip(length)).await?;
            return Ok(Received::Refused(peeked, error));
        }
        let charge = Charge::new(self.proxy, size.min(shardgate_protocol::MAX_MESSAGE_BYTES));
        let frame = match self.input.len() >= length {
            true => self.input.split_to(length).freeze(),
            false => Box::pin(self.read_rest(length)).await?,
        };
        Ok(match wire::parse(frame) {
            Ok((envelope, command)) => Received::Request(envelope, command, charge),
            Err(error) => Received::Malformed(peeked, error),
        })
    }

    /// Resolves if the client hangs up before it sends anything more.
    pub async fn closed(&mut self) {
        if !self.input.is_empty() || self.fill().await.is_ok_and(|read| read > 0) {
            std::future::pending().await
        }
    }

    /// Answers `request`. Returns what a further reply must answer, if `more_to_come`.
    pub async fn reply(
        &mut self,
        request: Envelope,
        body: Document,
        more_to_come: bool,
    ) -> io::Result<Envelope> {
        self.last_id = self.last_id.wrapping_add(1);
        let envelope = Envelope { more_to_come, ..request.reply(self.last_id) };
        let _charge = Charge::new(self.proxy, body.as_bytes().len());
        let mut message = wire::encode_shared(envelope, body);
        self.proxy.clients.bytes_out.fetch_add(message.remaining() as u64, Relaxed);
        while message.has_remaining() {
            if timeout(STALL, self.transport.write_buf(&mut message)).await?? == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
        }
        timeout(STALL, self.transport.flush()).await??;
        Ok(Envelope { id: self.last_id, ..request })
    }

    async fn fill(&mut self) -> io::Result<usize> {
        if self.input.capacity() - self.input.len() < BUFFER_BYTES / 4 {
            self.input.reserve(BUFFER_BYTES);
        }
        self.transport.read_buf(&mut self.input).await
    }

    /// Reads a message into a buffer of its own, which goes when the request does.
    async fn read_rest(&mut self, length: usize) -> io::Result<Bytes> {
        let mut frame = Vec::with_capacity(length);
        frame.extend_from_slice(&self.input.split());
        while let missing @ 1.. = length - frame.len() {
            if timeout(STALL, self.transport.read_buf(&mut (&mut frame).limit(missing))).await?? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(frame.into())
    }

    async fn skip(&mut self, mut length: usize) -> io::Result<()> {
        while length > self.input.len() {
            length -= self.input.len();
            self.input.clear();
            if timeout(STALL, self.fill()).await?? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        self.input.advance(length);
        Ok(())
    }
}
