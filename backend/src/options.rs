//! Limits, deadlines and credentials that apply to every shard.

use std::path::PathBuf;
use std::time::Duration;

use shardgate_protocol::Id;

#[derive(Clone, Debug)]
pub struct Options {
    /// When set, a server is used only if its identity record names this cluster and its shard.
    pub cluster: Option<Id>,
    /// Requests that one login runs on one server at a time. While slow requests keep others
    /// waiting, it may grow to four times this.
    pub pool_size: usize,
    /// Connections to one server, over all logins. Half may be waiting on tailable cursors.
    pub max_connections: usize,
    /// Requests that may wait for a connection to one server. Further ones are refused at once.
    pub max_waiters: usize,
    /// How long a request waits for a connection before it is refused.
    pub wait_timeout: Duration,
    /// How long an unused connection is kept.
    pub idle_timeout: Duration,
    /// How long a server may take over a handshake or a heartbeat before it counts as down.
    pub connect_timeout: Duration,
    /// How long a request waits for a replica set to have a suitable member, as during an election.
    pub selection_timeout: Duration,
    /// Holds `user:password` for a user of `admin`: Shardgate's account on shards whose URI names
    /// none. It is read at each login, so it can be replaced without a restart.
    pub credentials_file: Option<PathBuf>,
    /// Use TLS for shards whose URI doesn't say. Either file below implies it.
    pub tls: bool,
    /// The authorities to trust instead of the system's, unless the URI has `tlsCAFile`.
    pub tls_ca_file: Option<PathBuf>,
    /// The certificate and key to present, unless the URI has `tlsCertificateKeyFile`.
    pub tls_certificate_key_file: Option<PathBuf>,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            cluster: None,
            pool_size: 64,
            max_connections: 1000,
            max_waiters: 10_000,
            wait_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(60),
            connect_timeout: Duration::from_secs(10),
            selection_timeout: Duration::from_secs(30),
            credentials_file: None,
            tls: false,
            tls_ca_file: None,
            tls_certificate_key_file: None,
        }
    }
}
