//! All three roles in one process.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};
use futures::future::join;
use shardgate_config_store::{Client, Node, NodeOptions};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::cli::{AllRoles, SecurityArgs, ServeArgs};
use crate::first_shards::{self, FirstShard};
use crate::monitor::Monitor;
use crate::process::{listen, reachable, say};
use crate::roles::Roles;
use crate::state_dir::StateDir;

const KEY: &str = "key";
const STORE_ADDRESS: &str = "config-address.json";

pub async fn run(args: ServeArgs) -> Result<()> {
    let shards = args.shards.iter().filter(|address| !address.is_empty());
    let shards = shards.map(|address| FirstShard::new(address, None)).collect::<Result<_>>()?;
    let listener = listen("--listen", &args.listen).await?;
    let dir = StateDir::open(&args.dir)?;
    let monitor = Monitor::start("serve", &args.roles.metrics).await?;
    let advice = |uri: &str, shards: usize| match shards {
        0 => format!("Add a shard:\n\n  mongosh '{uri}' --eval 'sh.addShard(\"host:port\")'"),
        _ => "Give clients this address in place of the server's own. Keep their credentials and options,\n\
              but drop replicaSet=, with which a driver only times out."
            .into(),
    };
    Serve { listener, dir: &dir, monitor, shards, advice }.run(args.roles).await
}

/// A client of the config store of the `serve` or `dev` that is running in `dir`.
pub fn store_of(dir: &Path, security: &SecurityArgs) -> Result<Client> {
    let read = || anyhow::Ok(serde_json::from_slice::<String>(&std::fs::read(dir.join(STORE_ADDRESS))?)?);
    let address =
        read().with_context(|| format!("{} is not the --dir of a `serve`; give --config", dir.display()))?;
    Ok(Client::new(vec![address], security.load_or_create_key(&dir.join(KEY))?))
}

/// The loopback address of the last start if it is free, since other processes may have been given it.
fn default_store_address(dir: &StateDir) -> Result<String> {
    let last = dir.load::<String>(STORE_ADDRESS)?.and_then(|address| address.parse::<SocketAddr>().ok());
    let usable = last.filter(|last| last.ip().is_loopback() && std::net::TcpListener::bind(last).is_ok());
    Ok(usable.map_or("127.0.0.1:0".into(), |address| address.to_string()))
}

pub struct Serve<'a> {
    pub listener: TcpListener,
    pub dir: &'a StateDir,
    pub monitor: Monitor,
    pub shards: Vec<FirstShard>,
    /// What to do next, given the clients' URI and the number of shards.
    pub advice: fn(&str, usize) -> String,
}

impl Serve<'_> {
    /// The proxy starts last and stops first, since its clients may be waiting on the other two.
    pub async fn run(self, args: AllRoles) -> Result<()> {
        let security = args.security.load_or_create_key(&self.dir.path().join(KEY))?;
        let proxy_options = args.proxy.options()?;
        let listen = args.config_listen.clone().map_or_else(|| default_store_address(self.dir), Ok)?;
        // Other nodes must know it by the name that its certificate has.
        let is_name = listen.parse::<SocketAddr>().is_err() && !listen.ends_with(":0");
        let options = NodeOptions {
            peers: Vec::from_iter(is_name.then(|| listen.clone())),
            listen: listen.clone(),
            dir: self.dir.path().join("config"),
            security: security.clone(),
        };
        let node = Node::start(options, &self.monitor.registry).await?;
        let address = if is_name { listen } else { reachable(node.address()).to_string() };
        self.dir.save(STORE_ADDRESS, &address)?;
        let store = Client::new(vec![address], security);
        let roles = Roles::new(self.monitor.clone(), store, &args.shards)?;

        let proxy_gone = CancellationToken::new();
        let proxy = async {
            let _when_done = proxy_gone.drop_guard_ref();
            self.serve_clients(&roles, proxy_options, args.proxy.threads()).await
        };
        let migrator = async {
            let _when_done = roles.monitor.stop.drop_guard_ref();
            roles.migrator(watch::Sender::new(false), proxy_gone.clone()).await
        };
        let outcome = tokio::select! {
            (served, migrated) = join(proxy, migrator) => migrated.and(served),
            error = node.failed() => Err(error.into()),
        };
        node.stop().await;
        outcome
    }

    async fn serve_clients(
        self,
        roles: &Roles,
        options: shardgate_proxy::Options,
        threads: usize,
    ) -> Result<()> {
        // No client is served before every shard is in, or it would take some of the data for all of it.
        let adding = first_shards::add(&roles.store, self.dir, &self.shards);
        let Some(catalog) = self.monitor.stop.run_until_cancelled(adding).await.transpose()? else {
            return Ok(());
        };

        let tls = if options.tls.is_some() { "/?tls=true" } else { "" };
        let uri = format!("mongodb://{}{tls}", reachable(self.listener.local_addr()?));
        let mut banner = format!("\nShardgate is ready at {uri}\n\n");
        for shard in catalog.shards.values() {
            banner += &format!(
                "  shard    {}  {}\n",
                shard.name.as_str().escape_debug(),
                shard.host.escape_debug()
            );
        }
        banner += &format!("  state    {}\n", self.dir.path().display());
        if let Some(address) = self.dir.load::<String>(STORE_ADDRESS)? {
            banner += &format!("  config   {address}\n");
        }
        if let Some(address) = self.monitor.address {
            banner += &format!("  metrics  http://{address}/metrics\n");
        }
        banner += &format!("\n{}\n", (self.advice)(&uri, catalog.shards.len()));
        let mut ready = self.monitor.ready.subscribe();
        tokio::spawn(async move {
            if ready.wait_for(|&ready| ready).await.is_ok() {
                say(&banner);
            }
        });
        roles.proxy(options, threads, self.listener).await
    }
}
