//! One connection that sends exactly what it is told: no handshake, sessions or retries.

use std::io;

use bytes::BytesMut;
use shardgate_protocol::wire::{self, Envelope};
use shardgate_protocol::{Command, Document, Error};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub struct RawClient {
    stream: TcpStream,
    input: BytesMut,
    output: BytesMut,
    last_id: i32,
}

impl RawClient {
    pub async fn connect(address: &str) -> io::Result<RawClient> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(RawClient { stream, input: BytesMut::new(), output: BytesMut::new(), last_id: 0 })
    }

    /// Runs `body` on `db` and gives the reply, whatever its `ok`.
    pub async fn run(&mut self, db: &str, body: Document) -> Document {
        self.exchange(&body.with("$db", db).into()).await.expect("a reply")
    }

    /// Like [`RawClient::run`], and panics on an error, a write error included.
    pub async fn ok(&mut self, db: &str, body: Document) -> Document {
        let reply = self.run(db, body.clone()).await;
        assert!(Error::check_write(reply.doc()).is_ok(), "{body} failed: {reply}");
        reply
    }

    /// Sends a command that carries its own `$db`, and reads the reply.
    pub async fn exchange(&mut self, command: &Command) -> io::Result<Document> {
        self.send(Envelope::default(), command).await?;
        Ok(self.receive().await?.1.body)
    }

    /// Sends with `envelope`'s flags under a new id, which it returns.
    pub async fn send(&mut self, envelope: Envelope, command: &Command) -> io::Result<i32> {
        self.last_id = self.last_id.wrapping_add(1);
        self.output.clear();
        wire::encode(Envelope { id: self.last_id, ..envelope }, command, &mut self.output);
        self.stream.write_all(&self.output).await?;
        Ok(self.last_id)
    }

    pub async fn send_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await
    }

    pub async fn receive(&mut self) -> io::Result<(Envelope, Command)> {
        wire::parse(self.receive_frame().await?).map_err(io::Error::other)
    }

    /// One whole message, unparsed. A closed connection is `UnexpectedEof` or a reset.
    pub async fn receive_frame(&mut self) -> io::Result<bytes::Bytes> {
        loop {
            let length = wire::frame_length(&self.input).map_err(io::Error::other)?;
            match length {
                Some(length) if length <= self.input.len() => {
                    return Ok(self.input.split_to(length).freeze());
                }
                _ => self.input.reserve(length.map_or(4096, |length| length - self.input.len())),
            }
            if self.stream.read_buf(&mut self.input).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }
}
