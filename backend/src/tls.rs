//! TLS to shards. Certificates are verified unless the URI says not to, and read again when they change.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use mongodb::options::Tls as InUri;
use parking_lot::Mutex;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use shardgate_protocol::{Error, Result};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tracing::warn;

use crate::Options;
use crate::error::{misconfigured, unreachable};

type Modified = [Option<SystemTime>; 2];

pub(crate) struct Tls {
    ca_file: Option<PathBuf>,
    certificate_key_file: Option<PathBuf>,
    verify: bool,
    loaded: Mutex<Option<(Modified, Arc<ClientConfig>)>>,
}

impl Tls {
    /// What the URI says, with `options` filling the gaps. `None` means plain TCP.
    pub fn choose(in_uri: Option<InUri>, options: &Options) -> Option<Tls> {
        let by_default =
            options.tls || options.tls_ca_file.is_some() || options.tls_certificate_key_file.is_some();
        let given = match in_uri {
            Some(InUri::Enabled(given)) => given,
            None if by_default => Default::default(),
            Some(InUri::Disabled) | None => return None,
        };
        Some(Tls {
            ca_file: given.ca_file_path.or_else(|| options.tls_ca_file.clone()),
            certificate_key_file: given
                .cert_key_file_path
                .or_else(|| options.tls_certificate_key_file.clone()),
            verify: given.allow_invalid_certificates != Some(true),
            loaded: Mutex::default(),
        })
    }

    pub async fn connect(&self, host: &str, tcp: TcpStream) -> Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(misconfigured)?;
        TlsConnector::from(self.config()?).connect(name, tcp).await.map_err(|error| {
            let refused = error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>());
            let message = format!("the TLS handshake failed: {error}");
            if refused { misconfigured(message) } else { unreachable(message) }
        })
    }

    fn config(&self) -> Result<Arc<ClientConfig>> {
        let modified = [&self.ca_file, &self.certificate_key_file]
            .map(|path| path.as_ref()?.metadata().and_then(|file| file.modified()).ok());
        let mut loaded = self.loaded.lock();
        match &*loaded {
            Some((when, config)) if *when == modified => Ok(Arc::clone(config)),
            earlier => {
                // A file may be caught half written.
                let kept = |error| earlier.as_ref().map(|(_, config)| Arc::clone(config)).ok_or(error);
                let config = self.load().map(Arc::new).or_else(|error| {
                    kept(error)
                        .inspect(|_| warn!("cannot read the new TLS files for shards; keeping the old ones"))
                })?;
                Ok(Arc::clone(&loaded.insert((modified, config)).1))
            }
        }
    }

    fn load(&self) -> Result<ClientConfig> {
        let provider = crypto::aws_lc_rs::default_provider();
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .map_err(misconfigured)?;
        let builder = if self.verify {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(match &self.ca_file {
                Some(path) => certificates(path)?,
                None => rustls_native_certs::load_native_certs().certs,
            });
            builder.with_root_certificates(roots)
        } else {
            builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate(algorithms)))
        };
        let Some(path) = &self.certificate_key_file else { return Ok(builder.with_no_client_auth()) };
        let key = PrivateKeyDer::from_pem_file(path).map_err(|_| unreadable(path, "private key"))?;
        builder.with_client_auth_cert(certificates(path)?, key).map_err(misconfigured)
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    all.ok().filter(|all| !all.is_empty()).ok_or_else(|| unreadable(path, "certificate"))
}

/// A PEM error may quote the file, and a client chose the path, so only the path is named.
fn unreadable(path: &Path, what: &str) -> Error {
    misconfigured(format!("cannot read a PEM {what} from {}", path.display()))
}

/// For `tlsAllowInvalidCertificates=true`.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
