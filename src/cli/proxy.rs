//! A proxy's flags.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use shardgate_config_store::tls::Identity;
use shardgate_proxy::{Limits, Options};

use super::security::tls_files;

#[derive(Args)]
#[command(next_help_heading = "Proxy")]
pub struct ProxySettings {
    /// Threads for client traffic [default: a quarter of the cores, at least 1]
    #[arg(long, env = "SHARDGATE_THREADS", value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Require TLS of clients, with this PEM certificate; the file is reloaded when it changes
    #[arg(long, env = "SHARDGATE_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its key [default: in the certificate's file]
    #[arg(long, env = "SHARDGATE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Require of clients a certificate from one of these authorities
    #[arg(long, env = "SHARDGATE_TLS_CA", value_name = "FILE", requires = "tls_cert")]
    tls_ca: Option<PathBuf>,
    /// Log requests that take longer, without their values
    #[arg(long, env = "SHARDGATE_SLOW_MS", value_name = "MS", default_value_t = Options::default().slow_request.as_millis() as u64)]
    slow_ms: u64,
    /// The longest that clients get to finish after SIGTERM
    #[arg(long, env = "SHARDGATE_DRAIN_SECONDS", value_name = "S", default_value_t = Options::default().drain.as_secs() as u32)]
    drain_seconds: u32,
    /// Where cursors that hold up a move are spooled [default: the temporary directory]
    #[arg(long, env = "SHARDGATE_SPOOL_DIR", value_name = "DIR")]
    spool_dir: Option<PathBuf>,
    /// The most that spooled cursors may take on disk
    #[arg(long, env = "SHARDGATE_MAX_SPOOL_MB", value_name = "MB", default_value_t = (Options::default().limits.spool_bytes >> 20) as u32)]
    max_spool_mb: u32,
    /// The most client connections
    #[arg(long, env = "SHARDGATE_MAX_CONNECTIONS", value_name = "N", default_value_t = Options::default().limits.connections)]
    max_connections: usize,
    /// The most open cursors
    #[arg(long, env = "SHARDGATE_MAX_CURSORS", value_name = "N", default_value_t = Options::default().limits.cursors)]
    max_cursors: usize,
    /// The most open transactions
    #[arg(long, env = "SHARDGATE_MAX_TRANSACTIONS", value_name = "N", default_value_t = Options::default().limits.transactions)]
    max_transactions: usize,
    /// The most memory for large requests and replies in transit
    #[arg(long, env = "SHARDGATE_MAX_BUFFERED_MB", value_name = "MB", default_value_t = (Options::default().limits.buffered_bytes >> 20) as u32)]
    max_buffered_mb: u32,
    /// How long a connection may be silent before its handshake, and before its login
    #[arg(long, env = "SHARDGATE_LOGIN_SECONDS", value_name = "S", default_value_t = Options::default().limits.login_time.as_secs() as u32)]
    login_seconds: u32,
    /// Close cursors that go unused for this long
    #[arg(long, env = "SHARDGATE_CURSOR_IDLE_SECONDS", value_name = "S", default_value_t = Options::default().limits.cursor_idle.as_secs() as u32)]
    cursor_idle_seconds: u32,
}

impl ProxySettings {
    /// A request costs a proxy a fraction of what it costs a mongod, with which it often shares a machine.
    pub fn threads(&self) -> usize {
        let quarter = || std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 4).max(1));
        self.threads.map_or_else(quarter, NonZeroUsize::get)
    }

    pub fn options(&self) -> Result<Options> {
        let seconds = |seconds: u32| Duration::from_secs(seconds.into());
        let tls = tls_files(&self.tls_cert, &self.tls_key, &self.tls_ca).map(Identity::load);
        Ok(Options {
            tls: tls.transpose().context("--tls-cert")?,
            limits: Limits {
                connections: self.max_connections,
                cursors: self.max_cursors,
                transactions: self.max_transactions,
                buffered_bytes: (self.max_buffered_mb as usize) << 20,
                spool_bytes: u64::from(self.max_spool_mb) << 20,
                login_time: seconds(self.login_seconds),
                cursor_idle: seconds(self.cursor_idle_seconds),
            },
            slow_request: Duration::from_millis(self.slow_ms),
            drain: seconds(self.drain_seconds),
            spool_dir: self.spool_dir.clone().unwrap_or_else(std::env::temp_dir),
            ..Options::default()
        })
    }
}
