//! A shared key, turned into mutual TLS 1.3.
//!
//! Each side derives the same Ed25519 key pair from the shared key, presents its public half
//! (RFC 7250) and accepts no other. TLS then supplies the challenge, the encryption and forward
//! secrecy, and the shared key itself never travels.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};
use sha2::Sha256;
use shardgate_protocol::Result;

use super::reloading::Reloading;
use super::tls::{Configs, Identity, provider};
use crate::errors::at_path;
use crate::storage::file;

/// Whoever can connect sees the public key and can test guesses against it, so a password won't do.
const MIN_KEY_BYTES: usize = 32;
/// What precedes an Ed25519 seed in PKCS #8 (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// Does nothing if the file exists.
pub(super) fn create(path: &Path) -> Result<()> {
    if path.exists() {
        return Ok(());
    }
    let key = format!("{:032x}{:032x}\n", rand::random::<u128>(), rand::random::<u128>());
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    parent
        .map_or(Ok(()), file::create_private_dir)
        .and_then(|()| file::replace(path, &[key.as_bytes()]))
        .map_err(|error| at_path(path, error))
}

/// The file has a key on each line. The first is presented, and any is accepted.
pub(super) fn load(path: &Path) -> Result<Identity> {
    if fs::metadata(path).map_err(|error| at_path(path, error))?.permissions().mode() & 0o007 != 0 {
        return Err(at_path(path, "a key file must not be open to other users; run `chmod 600` on it"));
    }
    let path = path.to_owned();
    let reloading = Reloading::new(vec![path.clone()], move |contents| {
        let lines = contents[0].split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
        let keys: Vec<&[u8]> = lines.filter(|line| !line.is_empty()).collect();
        if keys.is_empty() || keys.iter().any(|key| key.len() < MIN_KEY_BYTES) {
            let rule = format!("each line must be a random key of at least {MIN_KEY_BYTES} characters");
            return Err(at_path(&path, rule));
        }
        configs(&keys).map_err(|error| at_path(&path, error))
    });
    Ok(Identity(Arc::new(reloading?)))
}

fn configs(keys: &[&[u8]]) -> Result<Configs, Error> {
    let pairs: Vec<Arc<CertifiedKey>> = keys.iter().map(|key| derive(key)).collect::<Result<_, _>>()?;
    let verifier = Arc::new(KnownKeys {
        public: pairs.iter().map(|pair| pair.cert[0].clone()).collect(),
        algorithms: provider().signature_verification_algorithms,
    });
    let server = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier.clone())
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(pairs[0].clone())));
    let client = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(pairs[0].clone())));
    Ok(Configs { server: server.into(), client: client.into() })
}

fn derive(key: &[u8]) -> Result<Arc<CertifiedKey>, Error> {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    let seed = mac.chain_update(b"shardgate config store key 1").finalize().into_bytes();
    let pkcs8 = PrivatePkcs8KeyDer::from([PKCS8_PREFIX, &seed].concat());
    let private = provider().key_provider.load_private_key(pkcs8.into())?;
    let public = private.public_key().expect("an Ed25519 key has a public half").to_vec();
    Ok(Arc::new(CertifiedKey::new(vec![public.into()], private)))
}

#[derive(Debug)]
struct KnownKeys {
    public: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl KnownKeys {
    fn check(&self, presented: &CertificateDer<'_>) -> Result<(), Error> {
        let known = self.public.iter().any(|key| key == presented);
        if known { Ok(()) } else { Err(CertificateError::ApplicationVerificationFailure.into()) }
    }
}

/// The methods that both verifier traits have.
macro_rules! verifies_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for KnownKeys {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }

    verifies_signatures!();
}

impl ClientCertVerifier for KnownKeys {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }

    verifies_signatures!();
}
