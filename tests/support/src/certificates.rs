//! A private authority and a certificate from it for loopback.

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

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
