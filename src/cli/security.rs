//! The flags with which Shardgate's own processes recognise each other.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use shardgate_config_store::Security;
use shardgate_config_store::tls::Files;

#[derive(Args)]
#[command(next_help_heading = "Config store access")]
pub struct SecurityArgs {
    /// The key that all of Shardgate's processes share [default for dev and serve: one made in --dir]
    #[arg(long, env = "SHARDGATE_KEY_FILE", value_name = "FILE", conflicts_with = "config_tls_cert")]
    key_file: Option<PathBuf>,
    /// Use mutual TLS in place of a key, with this PEM certificate
    #[arg(long, env = "SHARDGATE_CONFIG_TLS_CERT", value_name = "FILE", requires = "config_tls_ca")]
    config_tls_cert: Option<PathBuf>,
    /// Its key [default: in the certificate's file]
    #[arg(long, env = "SHARDGATE_CONFIG_TLS_KEY", value_name = "FILE", requires = "config_tls_cert")]
    config_tls_key: Option<PathBuf>,
    /// The authority that issues certificates to Shardgate's processes, and to nobody else
    #[arg(long, env = "SHARDGATE_CONFIG_TLS_CA", value_name = "FILE", requires = "config_tls_cert")]
    config_tls_ca: Option<PathBuf>,
}

impl SecurityArgs {
    pub fn load(&self) -> Result<Security> {
        Ok(self.given()?.unwrap_or_default())
    }

    /// Without flags, uses the key at `path`, which is made if it is missing.
    pub fn load_or_create_key(&self, path: &Path) -> Result<Security> {
        Ok(self.given()?.map_or_else(|| Security::create_key_file(path), Ok)?)
    }

    fn given(&self) -> Result<Option<Security>> {
        match tls_files(&self.config_tls_cert, &self.config_tls_key, &self.config_tls_ca) {
            Some(files) => Security::tls(files).map(Some).context("--config-tls-cert"),
            None => self.key_file.as_deref().map(Security::key_file).transpose().context("--key-file"),
        }
    }
}

pub(super) fn tls_files(
    certificate: &Option<PathBuf>,
    key: &Option<PathBuf>,
    ca: &Option<PathBuf>,
) -> Option<Files> {
    let certificate = certificate.clone()?;
    Some(Files {
        key: key.clone().unwrap_or_else(|| certificate.clone()),
        certificate,
        authority: ca.clone(),
    })
}
