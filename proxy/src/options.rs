//! What an operator can set.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use prometheus::Registry;
use tokio::sync::watch;

#[derive(Clone)]
pub struct Options {
    /// Set while the proxy has a catalog and takes new clients.
    pub ready: watch::Sender<bool>,
    pub backend: shardgate_backend::Options,
    pub backend_metrics: Arc<shardgate_backend::Metrics>,
    /// With this, clients must use TLS.
    pub tls: Option<shardgate_config_store::tls::Identity>,
    /// Whether requests are counted and timed.
    pub measure: bool,
    pub limits: Limits,
    /// A request that takes longer is logged, without its values.
    pub slow_request: Duration,
    /// The longest that clients get to finish after the process is asked to stop.
    pub drain: Duration,
    /// Where a cursor that holds up a move is spooled.
    pub spool_dir: PathBuf,
}

/// Past any of these, the proxy refuses at once and says which.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub connections: usize,
    pub cursors: usize,
    /// Open transactions. Any other session costs the proxy nothing while it is idle.
    pub transactions: usize,
    /// Large requests being read and large replies being written, over all clients.
    pub buffered_bytes: usize,
    /// All spooled cursors together.
    pub spool_bytes: u64,
    /// How long a connection may be silent before its handshake, and before its login where one is needed.
    pub login_time: Duration,
    /// An unused cursor is closed after this.
    pub cursor_idle: Duration,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            ready: watch::Sender::new(false),
            backend: Default::default(),
            backend_metrics: shardgate_backend::Metrics::new(&Registry::new()).into(),
            tls: None,
            measure: true,
            limits: Limits::default(),
            slow_request: Duration::from_millis(500),
            drain: Duration::from_secs(15),
            spool_dir: std::env::temp_dir(),
        }
    }
}

impl Default for Limits {
    fn default() -> Limits {
        Limits {
            connections: 20_000,
            cursors: 50_000,
            transactions: 20_000,
            buffered_bytes: 1 << 30,
            spool_bytes: 4 << 30,
            login_time: Duration::from_secs(30),
            cursor_idle: Duration::from_secs(600),
        }
    }
}
