//! Certificates from PEM files, reloaded when the files change.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use shardgate_protocol::Result;

use super::reloading::Reloading;
use crate::errors::at_path;

#[derive(Clone, Debug)]
pub struct Files {
    /// This process's certificate, then any intermediates.
    pub certificate: PathBuf,
    /// May be the same file as `certificate`.
    pub key: PathBuf,
    /// If given, every peer must present a certificate that one of these authorities issued.
    pub authority: Option<PathBuf>,
}

/// What a process presents and whom it trusts. Cloning is cheap.
#[derive(Clone)]
pub struct Identity(pub(super) Arc<Reloading<Configs>>);

#[derive(Clone)]
pub(super) struct Configs {
    pub server: Arc<ServerConfig>,
    pub client: Arc<ClientConfig>,
}

impl Identity {
    pub fn load(files: Files) -> Result<Identity> {
        let paths = [&files.certificate, &files.key].into_iter().chain(&files.authority).cloned().collect();
        Ok(Identity(Arc::new(Reloading::new(paths, move |contents| configs(&files, contents))?)))
    }

    /// Call this for each new connection: it notices changed files within a second.
    pub fn server_config(&self) -> Arc<ServerConfig> {
        self.0.get().server
    }

    pub(super) fn client_config(&self) -> Arc<ClientConfig> {
        self.0.get().client
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Identity")
    }
}

pub(super) fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn configs(files: &Files, contents: &[Vec<u8>]) -> Result<Configs> {
    let chain = certificates(&files.certificate, &contents[0])?;
    let key = PrivateKeyDer::from_pem_slice(&contents[1])
        .map_err(|_| at_path(&files.key, "holds no unencrypted private key in PEM form"))?;
    let mut roots = RootCertStore::empty();
    let verifier = match &files.authority {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(path) => {
            for authority in certificates(path, &contents[2])? {
                roots.add(authority).map_err(|error| at_path(path, error))?;
            }
            let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider());
            verifier.build().map_err(|error| at_path(path, error))?
        }
    };
    let build = || -> Result<Configs, rustls::Error> {
        let server = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain.clone(), key.clone_key())?;
        let client = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        Ok(Configs { server: server.into(), client: client.into() })
    };
    build().map_err(|error| {
        at_path(&files.certificate, format!("can't be used with the key in {}: {error}", files.key.display()))
    })
}

fn certificates(path: &Path, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    all.ok().filter(|all| !all.is_empty()).ok_or_else(|| at_path(path, "holds no certificate in PEM form"))
}
