//! The flags for connections to shards.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::{BoolishValueParser, RangedU64ValueParser};
use shardgate_backend::Options;

#[derive(Args)]
#[command(next_help_heading = "Shards")]
pub struct ShardSettings {
    /// Holds user:password, Shardgate's own account on shards whose URI names none
    #[arg(long, env = "SHARDGATE_SHARD_CREDENTIALS_FILE", value_name = "FILE")]
    shard_credentials_file: Option<PathBuf>,
    /// Use TLS for shards whose URI doesn't say; either of the next two implies it
    #[arg(long, env = "SHARDGATE_SHARD_TLS", value_parser = BoolishValueParser::new())]
    shard_tls: bool,
    /// The authorities to trust in place of the system's
    #[arg(long, env = "SHARDGATE_SHARD_TLS_CA", value_name = "FILE")]
    shard_tls_ca: Option<PathBuf>,
    /// The PEM certificate and key to present to shards
    #[arg(long, env = "SHARDGATE_SHARD_TLS_CERT", value_name = "FILE")]
    shard_tls_cert: Option<PathBuf>,
    /// Requests that one user runs on one server at a time; up to four times this while they are slow
    #[arg(long, env = "SHARDGATE_POOL_SIZE", value_name = "N", default_value_t = Options::default().pool_size)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=100_000))]
    pool_size: usize,
    /// The most connections to one server
    #[arg(long, env = "SHARDGATE_MAX_SHARD_CONNECTIONS", value_name = "N")]
    #[arg(default_value_t = Options::default().max_connections)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(2..=1_000_000))]
    max_shard_connections: usize,
    /// The most requests that wait for a connection to one server
    #[arg(long, env = "SHARDGATE_MAX_QUEUED", value_name = "N", default_value_t = Options::default().max_waiters)]
    max_queued: usize,
    /// How long a request waits for a shard to have a suitable server, as during an election
    #[arg(long, env = "SHARDGATE_FAILOVER_SECONDS", value_name = "S")]
    #[arg(default_value_t = Options::default().selection_timeout.as_secs() as u32)]
    failover_seconds: u32,
}

impl ShardSettings {
    pub fn options(&self) -> Result<Options> {
        // They are read at each connection, which is too late to report a wrong path well.
        for file in
            [&self.shard_credentials_file, &self.shard_tls_ca, &self.shard_tls_cert].into_iter().flatten()
        {
            std::fs::File::open(file).with_context(|| format!("cannot read {}", file.display()))?;
        }
        Ok(Options {
            credentials_file: self.shard_credentials_file.clone(),
            tls: self.shard_tls,
            tls_ca_file: self.shard_tls_ca.clone(),
            tls_certificate_key_file: self.shard_tls_cert.clone(),
            pool_size: self.pool_size,
            max_connections: self.max_shard_connections,
            max_waiters: self.max_queued,
            selection_timeout: Duration::from_secs(self.failover_seconds.into()),
            ..Options::default()
        })
    }
}
