//! A private authority and a certificate from it for loopback.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::{fs, io};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::Resumption;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::scratch_dir;

#[derive(Clone, Debug)]
pub struct Certificates {
    /// The authority's certificate.
    pub ca: PathBuf,
    /// A certificate for `127.0.0.1` and `localhost`, then its key. Serves clients too.
    pub identity: PathBuf,
}

impl Certificates {
    /// The ones that every server with TLS uses.
    pub fn standard() -> &'static Certificates {
        static STANDARD: LazyLock<Certificates> = LazyLock::new(Certificates::generate);
        &STANDARD
    }

    /// From a new authority, which nothing else trusts.
    pub fn generate() -> Certificates {
        let (ca_pem, identity_pem) = issue().expect("valid parameters");
        let dir = scratch_dir("certificates");
        let certificates = Certificates { ca: dir.join("ca.pem"), identity: dir.join("identity.pem") };
        fs::write(&certificates.ca, ca_pem).expect("a scratch file");
        fs::write(&certificates.identity, identity_pem).expect("a scratch file");
        certificates
    }

    /// A full handshake, as drivers make, that trusts the standard authority.
    pub(crate) async fn connect(socket: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        static CONNECTOR: LazyLock<TlsConnector> = LazyLock::new(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(CertificateDer::from_pem_file(&Certificates::standard().ca));
            let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
            let builder = builder.with_safe_default_protocol_versions().expect("the provider has them");
            let mut config = builder.with_root_certificates(roots).with_no_client_auth();
            config.resumption = Resumption::disabled();
            Arc::new(config).into()
        });
        CONNECTOR.connect(socket.peer_addr()?.ip().into(), socket).await
    }
}

fn issue() -> Result<(String, String), rcgen::Error> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "Shardgate test authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

    let mut server = CertificateParams::new(["127.0.0.1".to_string(), "localhost".to_string()])?;
    server.distinguished_name.push(DnType::CommonName, "localhost");
    server.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;
    Ok((authority.pem(), server.signed_by(&key, &authority)?.pem() + &key.serialize_pem()))
}
