//! One connection that sends exactly what it is told: no handshake, sessions or retries.

use std::collections::HashMap;
use std::io;
use std::sync::LazyLock;

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;
use shardgate_protocol::scram::{Greeting, Keys, Mechanism, Salt, random_nonce};
use shardgate_protocol::wire::{self, Envelope};
use shardgate_protocol::{Command, Document, Error, Value, doc};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::{Access, Certificates, ROOT_PASSWORD, ROOT_USER};

trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

pub struct RawClient {
    stream: Box<dyn Stream>,
    input: BytesMut,
    output: BytesMut,
    last_id: i32,
}

impl RawClient {
    pub async fn connect(address: &str) -> io::Result<RawClient> {
        RawClient::connect_with(address, Access::default()).await
    }

    /// Uses TLS and logs in as [`ROOT_USER`], where `access` demands it.
    pub async fn connect_with(address: &str, access: Access) -> io::Result<RawClient> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let stream: Box<dyn Stream> = match access.tls {
            true => Box::new(Certificates::connect(socket).await?),
            false => Box::new(socket),
        };
        let mut client = RawClient { stream, input: BytesMut::new(), output: BytesMut::new(), last_id: 0 };
        if access.auth {
            client.log_in("admin", ROOT_USER, ROOT_PASSWORD).await.map_err(io::Error::other)?;
        }
        Ok(client)
    }

    /// With SCRAM-SHA-256. A refusal is a [`shardgate_protocol::Error`].
    pub async fn log_in(&mut self, db: &str, user: &str, password: &str) -> anyhow::Result<()> {
        // As in a driver, the password is stretched once for all connections.
        static KEYS: LazyLock<Mutex<HashMap<(Salt, String), Keys>>> = LazyLock::new(Mutex::default);
        const MECHANISM: Mechanism = Mechanism::Sha256;

        let greeting = Greeting::new(user, random_nonce());
        let start = doc! {
            "saslStart" => 1, "mechanism" => MECHANISM.name(), "payload" => Bytes::from(greeting.message()),
            "options" => doc! { "skipEmptyExchange" => true }, "$db" => db,
        };
        let started = self.exchange(&start.into()).await?;
        let challenge = greeting.challenged(sasl_payload(&started)?)?;
        let derive = || Keys::derive(MECHANISM, user, password, challenge.salt()).expect("a valid password");
        let known = (challenge.salt().clone(), password.into());
        let (proof, expected) = challenge.prove(KEYS.lock().entry(known).or_insert_with(derive));
        let finish = doc! {
            "saslContinue" => 1, "conversationId" => started.get("conversationId"),
            "payload" => Bytes::from(proof), "$db" => db,
        };
        let finished = self.exchange(&finish.into()).await?;
        anyhow::ensure!(sasl_payload(&finished)? == expected.as_bytes(), "the server's proof is wrong");
        Ok(())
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
        self.stream.flush().await?;
        Ok(self.last_id)
    }

    pub async fn send_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }

    pub async fn receive(&mut self) -> io::Result<(Envelope, Command)> {
        wire::parse(self.receive_frame().await?).map_err(io::Error::other)
    }

    /// One whole message, unparsed. A closed connection is `UnexpectedEof` or a reset.
    pub async fn receive_frame(&mut self) -> io::Result<Bytes> {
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

fn sasl_payload(reply: &Document) -> anyhow::Result<&[u8]> {
    Error::check(reply.doc())?;
    Ok(reply.get("payload").and_then(Value::as_binary).map_or(&[], |(_, bytes)| bytes))
}

/// A document from JSON, in which single quotes stand for double ones.
pub fn json(text: &str) -> Document {
    Document::from_bson(&serde_json::from_str(&text.replace('\'', "\"")).expect(text)).expect(text)
}
