//! One socket to a server, carrying one request at a time.

use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use shardgate_protocol::wire::{self, Envelope};
use shardgate_protocol::{Command, Document, Error, Result};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use crate::address;
use crate::error::unreachable;
use crate::tls::Tls;

/// What a connection keeps between requests. A larger message gets a buffer of its own.
const BUFFER_BYTES: usize = 16 * 1024;
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));

pub(crate) struct Connection {
    stream: Either<TcpStream, Box<TlsStream<TcpStream>>>,
    buffer: BytesMut,
    request: i32,
    stage: Stage,
}

/// How far the current exchange has come. It outlives a dropped future.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Idle,
    /// The server has at most a part of the request, and won't run it.
    Writing,
    /// The server may have the whole request.
    Sent,
}

impl Connection {
    pub async fn open(address: &str, tls: Option<&Tls>) -> Result<Connection> {
        let (host, port) = address::split(address);
        let tcp = TcpStream::connect((host, port)).await.map_err(unreachable)?;
        tcp.set_nodelay(true).map_err(unreachable)?;
        SockRef::from(&tcp).set_tcp_keepalive(&KEEPALIVE).map_err(unreachable)?;
        let stream = match tls {
            Some(tls) => Either::Right(Box::new(tls.connect(host, tcp).await?)),
            None => Either::Left(tcp),
        };
        Ok(Connection {
            stream,
            buffer: BytesMut::with_capacity(BUFFER_BYTES),
            request: 0,
            stage: Stage::Idle,
        })
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    /// Whether the server has neither closed an idle connection nor spoken out of turn.
    /// The runtime already knows, so this normally makes no system call.
    pub fn is_quiet(&self) -> bool {
        self.tcp().try_read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// An exchange for the handshake and the monitor, in which `ok: 0` is an error.
    pub async fn run(&mut self, body: Document) -> Result<Document> {
        let reply = self.exchange(&body.into()).await.map_err(unreachable)?;
        Error::check(reply.doc())?;
        Ok(reply)
    }

    pub async fn exchange(&mut self, command: &Command) -> io::Result<Document> {
        self.request = self.request.wrapping_add(1);
        self.buffer.clear();
        wire::encode(Envelope { id: self.request, ..Envelope::default() }, command, &mut self.buffer);
        self.stage = Stage::Writing;
        let written = self.stream.write_all(&self.buffer).await;
        self.reset_buffer();
        // TLS may report a failure after it has passed on the last byte.
        if written.is_ok() || matches!(self.stream, Either::Right(_)) {
            self.stage = Stage::Sent;
        }
        written?;
        self.reply().await
    }

    /// Reads the reply to the request that was sent. If dropped, it can be called again.
    pub async fn reply(&mut self) -> io::Result<Document> {
        self.stream.flush().await?;
        let length = loop {
            match wire::frame_length(&self.buffer).map_err(io::Error::other)? {
                Some(length) if length <= self.buffer.len() => break length,
                Some(length) => self.buffer.reserve(length - self.buffer.len()),
                None => {}
            }
            if self.stream.read_buf(&mut self.buffer).await? == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed the connection"));
            }
        };
        // A small reply is copied, since a slice of the buffer would keep all of it from reuse.
        let frame = if length <= BUFFER_BYTES {
            Bytes::copy_from_slice(&self.buffer)
        } else {
            std::mem::replace(&mut self.buffer, BytesMut::with_capacity(BUFFER_BYTES)).freeze()
        };
        let whole = frame.len() == length;
        let (envelope, reply) = wire::parse(frame).map_err(io::Error::other)?;
        if !whole || envelope.response_to != self.request || envelope.more_to_come {
            return Err(io::Error::other("the server answered out of turn"));
        }
        self.stage = Stage::Idle;
        Ok(reply.body)
    }

    /// Tells the server that nobody is waiting, which ends a read. Its reply can still arrive.
    pub async fn hang_up(&mut self) -> io::Result<()> {
        self.stream.shutdown().await
    }

    fn reset_buffer(&mut self) {
        if self.buffer.capacity() > BUFFER_BYTES {
            self.buffer = BytesMut::with_capacity(BUFFER_BYTES);
        }
        self.buffer.clear();
    }

    fn tcp(&self) -> &TcpStream {
        match &self.stream {
            Either::Left(tcp) => tcp,
            Either::Right(tls) => tls.get_ref().0,
        }
    }
}

impl Drop for Connection {
    /// After an ordinary close the kernel goes on delivering a request, perhaps minutes later.
    fn drop(&mut self) {
        if self.stage != Stage::Idle {
            let _ = SockRef::from(self.tcp()).set_linger(Some(Duration::ZERO));
        }
    }
}
