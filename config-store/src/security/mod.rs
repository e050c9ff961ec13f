//! Who may talk to the config store.
//!
//! A connection opens with six bytes each way, in clear: `SGCS`, the protocol version and the kind
//! of protection. They serve only to explain a mismatch: each side does what it was configured to.

pub(crate) mod credentials;
mod key;
mod reloading;
pub mod tls;

use std::io;
use std::path::Path;

use rustls::pki_types::ServerName;
use shardgate_protocol::Result;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::errors::invalid_options;
use tls::Identity;

const MAGIC: &[u8; 4] = b"SGCS";
/// Nodes and members apply the same changes, so this goes up whenever applying one changes too,
/// unless the difference waits for [`crate::catalog::Marks::format`].
const PROTOCOL: u8 = 1;
const KINDS: [&str; 3] = ["neither a key nor TLS", "a shared key", "mutual TLS"];

/// How nodes and their clients prove themselves to each other. The default is not at all, which a
/// node accepts only on loopback and while the catalog holds no credentials.
#[derive(Clone, Debug, Default)]
pub struct Security(Protection);

#[derive(Clone, Debug, Default)]
enum Protection {
    #[default]
    None,
    Key(Identity),
    Tls(Identity),
}

pub(crate) trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}
pub(crate) type Stream = Box<dyn Transport>;

impl Security {
    /// A key that every process shares. It authenticates both ends and encrypts the link.
    pub fn key_file(path: &Path) -> Result<Security> {
        Ok(Security(Protection::Key(key::load(path)?)))
    }

    /// Like [`Security::key_file`], and first writes a random key if the file doesn't exist.
    pub fn create_key_file(path: &Path) -> Result<Security> {
        key::create(path)?;
        Security::key_file(path)
    }

    /// Mutual TLS. A node's certificate must name the host in its address.
    pub fn tls(files: tls::Files) -> Result<Security> {
        if files.authority.is_none() {
            return Err(invalid_options("mutual TLS needs the certificate of the authority to trust"));
        }
        Ok(Security(Protection::Tls(Identity::load(files)?)))
    }

    pub(crate) fn is_protected(&self) -> bool {
        self.identity().is_some()
    }

    pub(crate) async fn connect(&self, address: &str) -> io::Result<Stream> {
        let mut socket = TcpStream::connect(address).await?;
        self.greet(&mut socket).await?;
        let Some(identity) = self.identity() else { return Ok(Box::new(socket)) };
        let name = match self.0 {
            Protection::Tls(_) => ServerName::try_from(host(address).to_owned()).map_err(io::Error::other)?,
            _ => socket.peer_addr()?.ip().into(),
        };
        Ok(Box::new(TlsConnector::from(identity.client_config()).connect(name, socket).await?))
    }

    pub(crate) async fn accept(&self, mut socket: TcpStream) -> io::Result<Stream> {
        self.greet(&mut socket).await?;
        let Some(identity) = self.identity() else { return Ok(Box::new(socket)) };
        Ok(Box::new(TlsAcceptor::from(identity.server_config()).accept(socket).await?))
    }

    /// Gives a failed TLS handshake the kind `PermissionDenied`, like other lasting refusals.
    pub(crate) fn explain(&self, error: io::Error) -> io::Error {
        match (error.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>()), &self.0) {
            (None, _) => error,
            (Some(_), Protection::Key(_)) => refusal("its key is not the same as this process's".into()),
            (Some(cause), _) => refusal(format!("TLS failed: {cause}")),
        }
    }

    async fn greet(&self, socket: &mut TcpStream) -> io::Result<()> {
        let ours = match self.0 {
            Protection::None => 0,
            Protection::Key(_) => 1,
            Protection::Tls(_) => 2,
        };
        socket.set_nodelay(true)?;
        socket.write_all(&[&MAGIC[..], &[PROTOCOL, ours]].concat()).await?;
        let mut greeting = [0; 6];
        socket.read_exact(&mut greeting).await?;
        let [magic @ .., protocol, theirs] = greeting;
        match KINDS.get(usize::from(theirs)) {
            _ if magic != *MAGIC => Err(io::Error::other("it doesn't speak the config store's protocol")),
            Some(_) if protocol == PROTOCOL && theirs == ours => Ok(()),
            Some(kind) if protocol == PROTOCOL => {
                Err(refusal(format!("it uses {kind}, and this process has {}", KINDS[usize::from(ours)])))
            }
            _ => Err(refusal(format!("it speaks protocol version {protocol}, and this process {PROTOCOL}"))),
        }
    }

    fn identity(&self) -> Option<&Identity> {
        match &self.0 {
            Protection::None => None,
            Protection::Key(identity) | Protection::Tls(identity) => Some(identity),
        }
    }
}

fn refusal(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, why)
}

/// Of `host:port` or `[host]:port`.
pub(crate) fn host(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']'])
}
