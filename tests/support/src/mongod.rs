//! One `mongod` process.

use std::fs;
use std::io::Write;
use std::ops::Deref;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use mongodb::Client;
use mongodb::options::ClientOptions;
use shardgate_launcher::server_program;
use tokio::net::TcpStream;

use crate::{Certificates, PATIENCE, Process, RawClient, Relay, command, free_address, scratch_dir};

/// The administrator on every server with authentication.
pub const ROOT_USER: &str = "root";
pub const ROOT_PASSWORD: &str = "correct-horse-battery";

/// What a server demands of its clients.
#[derive(Clone, Copy, Debug, Default)]
pub struct Access {
    pub auth: bool,
    /// With [`Certificates::standard`].
    pub tls: bool,
}

impl Access {
    /// A connection string that satisfies it, as [`ROOT_USER`]. `options` are `name=value`.
    pub fn uri(self, hosts: &str, options: &[&str]) -> String {
        let login = if self.auth { format!("{ROOT_USER}:{ROOT_PASSWORD}@") } else { String::new() };
        let tls = self.tls.then(|| format!("tls=true&tlsCAFile={}", Certificates::standard().ca.display()));
        let options: Vec<&str> = options.iter().copied().chain(tls.as_deref()).collect();
        format!("mongodb://{login}{hosts}/{}{}", if options.is_empty() { "" } else { "?" }, options.join("&"))
    }

    /// Makes a `mongod` or `mongos` demand it.
    pub(crate) fn demand(self, server: &mut Command) {
        if self.auth {
            server.arg("--keyFile").arg(key_file());
        }
        if self.tls {
            let Certificates { ca, identity } = Certificates::standard();
            server.args(["--tlsMode", "requireTLS", "--tlsAllowConnectionsWithoutCertificates"]);
            server.arg("--tlsCertificateKeyFile").arg(identity).arg("--tlsCAFile").arg(ca);
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct MongodOptions {
    /// The size of the replica set, or 0 for a standalone.
    pub members: usize,
    /// By default, `mongodb_version(0)`.
    pub version: Option<String>,
    pub access: Access,
    /// Puts a [`Relay`] before each server, at the address that everyone else is given.
    pub relayed: bool,
    /// Leaves mongod's own settings alone, for measurements, instead of making it quick to start.
    pub stock: bool,
    pub args: Vec<String>,
}

/// The version for shard number `index` under `SHARDGATE_TEST_MONGODB`, if that is set.
pub fn mongodb_version(index: usize) -> Option<String> {
    let versions = std::env::var("SHARDGATE_TEST_MONGODB").ok().filter(|versions| !versions.is_empty())?;
    versions.split(',').cycle().nth(index).map(Into::into)
}

/// A driver client with default settings, except that it is patient with a loaded machine.
pub async fn connect(uri: &str) -> Client {
    let mut options = ClientOptions::parse(uri).await.expect("a valid connection string");
    options.server_selection_timeout.get_or_insert(PATIENCE);
    options.connect_timeout.get_or_insert(PATIENCE);
    Client::with_options(options).expect("valid options")
}

/// Started by [`Deployment`](crate::Deployment). Dereferences to its [`Process`].
pub struct Mongod {
    process: Process,
    listen: String,
    relay: Option<Relay>,
    pub(crate) access: Access,
    dir: PathBuf,
}

impl Mongod {
    pub(crate) async fn start(options: &MongodOptions, set: Option<&str>) -> Mongod {
        let version = options.version.clone().or_else(|| mongodb_version(0));
        let program = server_program("mongod", version.as_deref()).expect("mongod is available");
        let (listen, dir) = (free_address(), scratch_dir("data"));
        let (host, port) = listen.split_once(':').expect("host:port");

        let mut mongod = command(program);
        mongod.args(["--bind_ip", host, "--port", port, "--nounixsocket", "--dbpath"]).arg(&dir);
        if !options.stock {
            make_lean(&mut mongod, set.is_some());
        }
        if let Some(set) = set {
            mongod.args(["--replSet", set]);
        }
        options.access.demand(&mut mongod);
        mongod.args(&options.args);

        let process = Process::start(&format!("mongod-{port}"), mongod);
        let relay = options.relayed.then(|| Relay::start(&listen));
        let mongod = Mongod { process, listen, relay, access: options.access, dir };
        mongod.listening().await;
        mongod
    }

    /// `host:port`; its relay's, if it has one.
    pub fn address(&self) -> &str {
        self.relay.as_ref().map_or(&self.listen, Relay::address)
    }

    pub fn relay(&self) -> &Relay {
        self.relay.as_ref().expect("started with `relayed`")
    }

    /// Reaches this server alone, past its relay.
    pub fn uri(&self) -> String {
        self.uri_with(self.access)
    }

    pub(crate) fn uri_with(&self, access: Access) -> String {
        access.uri(&self.listen, &["directConnection=true"])
    }

    pub async fn client(&self) -> Client {
        connect(&self.uri()).await
    }

    pub async fn raw(&self) -> RawClient {
        RawClient::connect_with(&self.listen, self.access).await.expect("mongod is listening")
    }

    /// Kills it if it is running, and starts it again with the same data and port.
    pub async fn restart(&self) {
        self.process.respawn();
        self.listening().await;
    }

    async fn listening(&self) {
        self.process.until("listens", || TcpStream::connect(&self.listen)).await;
    }
}

impl Deref for Mongod {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Drop for Mongod {
    fn drop(&mut self) {
        self.process.kill();
        let _ = fs::remove_dir_all(&self.dir);
    }
}

fn make_lean(mongod: &mut Command, replicated: bool) {
    mongod.args(["--quiet", "--wiredTigerCacheSizeGB", "0.25", "--slowms", "10000"]);
    mongod.args(["--wiredTigerEngineConfigString", "log=(prealloc=false,file_max=10MB)"]);
    for parameter in ["enableTestCommands=1", "diagnosticDataCollectionEnabled=false"] {
        mongod.args(["--setParameter", parameter]);
    }
    if replicated {
        mongod.args(["--oplogSize", "200", "--setParameter", "shutdownTimeoutMillisForSignaledShutdown=0"]);
    }
}

/// The key that secured replica sets and config stores use.
pub fn key_file() -> &'static Path {
    static FILE: LazyLock<PathBuf> = LazyLock::new(|| {
        let path = scratch_dir("key").join("key");
        let file = fs::File::options().write(true).create_new(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(&b"aKeyForTestsOnly".repeat(4))).expect("a scratch file");
        path
    });
    &FILE
}
