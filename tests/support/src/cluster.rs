//! Shardgate in front of its shards, which are named `s0`, `s1` and so on.

use std::path::{Path, PathBuf};

use bson::{Document, doc};
use futures::future::join_all;
use mongodb::Client;

use crate::{
    Access, Certificates, Deployment, Member, MongodOptions, RawClient, Relay, connect, free_address,
    key_file, mongodb_version, scratch_dir,
};

/// By default: one `serve` process, two standalone shards, and the balancer stopped.
#[derive(Clone)]
pub struct ClusterBuilder {
    binary: PathBuf,
    shards: usize,
    spares: usize,
    mongod: MongodOptions,
    versions: Vec<String>,
    /// Config nodes, proxies and migrators.
    processes: Option<(usize, usize, usize)>,
    balancer: bool,
    args: Vec<(&'static str, String)>,
}

impl ClusterBuilder {
    pub fn new(binary: impl Into<PathBuf>) -> ClusterBuilder {
        ClusterBuilder {
            binary: binary.into(),
            shards: 2,
            spares: 0,
            mongod: MongodOptions::default(),
            versions: Vec::new(),
            processes: None,
            balancer: false,
            args: Vec::new(),
        }
    }

    pub fn shards(self, shards: usize) -> Self {
        ClusterBuilder { shards, ..self }
    }

    /// Starts this many more deployments, last in [`Cluster::shards`], without adding them.
    pub fn spares(self, spares: usize) -> Self {
        ClusterBuilder { spares, ..self }
    }

    /// Makes each shard a replica set of this size.
    pub fn replica_sets(mut self, members: usize) -> Self {
        self.mongod.members = members;
        self
    }

    /// Runs each role in processes of its own, in place of `serve`.
    pub fn separate(self, config_nodes: usize, proxies: usize, migrators: usize) -> Self {
        ClusterBuilder { processes: Some((config_nodes, proxies, migrators)), ..self }
    }

    /// Shards take these in turn, whatever the environment says.
    pub fn versions(self, versions: &[&str]) -> Self {
        ClusterBuilder { versions: versions.iter().map(|&version| version.into()).collect(), ..self }
    }

    /// Shards demand a login, and the config store a key.
    pub fn auth(mut self) -> Self {
        self.mongod.access.auth = true;
        self
    }

    /// Shards, proxies and the config store demand TLS.
    pub fn tls(mut self) -> Self {
        self.mongod.access.tls = true;
        self
    }

    /// Puts a relay before every mongod, and between each proxy or migrator and each config node.
    pub fn relayed(mut self) -> Self {
        self.mongod.relayed = true;
        self
    }

    /// Leaves the balancer running.
    pub fn balancer(self) -> Self {
        ClusterBuilder { balancer: true, ..self }
    }

    pub fn mongod(mut self, change: impl FnOnce(&mut MongodOptions)) -> Self {
        change(&mut self.mongod);
        self
    }

    /// More arguments for the processes of `role` ("config", "proxy" or "migrator"), and for `serve`.
    pub fn args(mut self, role: &'static str, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(|&arg| (role, arg.into())));
        self
    }

    pub async fn start(self) -> Cluster {
        let shards = join_all((0..self.shards + self.spares).map(|index| {
            let version = self.versions.iter().cycle().nth(index).cloned().or_else(|| mongodb_version(index));
            Deployment::start(MongodOptions { version, ..self.mongod.clone() })
        }));
        let shards = shards.await;
        self.start_on(shards).await
    }

    /// Like [`ClusterBuilder::start`], on deployments that are running already.
    pub async fn start_on(self, shards: Vec<Deployment>) -> Cluster {
        let added = shards.len() - self.spares;
        let mut cluster = Cluster {
            proxies: Vec::new(),
            migrators: Vec::new(),
            config_nodes: Vec::new(),
            shards,
            plan: self,
        };
        cluster.spawn_members();
        join_all(cluster.members().map(Member::ready)).await;
        if let Some(first) = cluster.shards[..added].first() {
            // The cluster has no users until it has a shard.
            let proxy = &cluster.proxies[0];
            let nobody = connect(&Access { auth: false, ..proxy.access }.uri(&proxy.address, &[])).await;
            let add = doc! { "addShard": first.uri(), "name": "s0" };
            nobody.database("admin").run_command(add).await.expect("the first shard is added");
        }
        for index in 1..added {
            cluster.add_shard(index).await;
        }
        if !cluster.plan.balancer {
            cluster.admin(doc! { "balancerStop": 1 }).await;
        }
        cluster
    }
}

pub struct Cluster {
    /// Under `serve`, that one process.
    pub proxies: Vec<Member>,
    pub migrators: Vec<Member>,
    pub config_nodes: Vec<Member>,
    pub shards: Vec<Deployment>,
    plan: ClusterBuilder,
}

impl Cluster {
    /// Names every proxy.
    pub fn uri(&self) -> String {
        let hosts: Vec<&str> = self.proxies.iter().map(|proxy| &*proxy.address).collect();
        self.proxies[0].access.uri(&hosts.join(","), &[])
    }

    /// A new client of every proxy, for the calling test alone.
    pub async fn client(&self) -> Client {
        self.members().for_each(|member| member.show_log_on_failure());
        connect(&self.uri()).await
    }

    /// A raw connection to the first proxy.
    pub async fn raw(&self) -> RawClient {
        self.members().for_each(|member| member.show_log_on_failure());
        self.proxies[0].raw().await
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.config_nodes.iter().chain(&self.migrators).chain(&self.proxies)
    }

    /// Runs a command on `admin` that must succeed.
    pub async fn admin(&self, command: Document) -> Document {
        self.try_admin(command.clone()).await.unwrap_or_else(|error| panic!("{command} failed: {error}"))
    }

    pub async fn try_admin(&self, command: Document) -> mongodb::error::Result<Document> {
        self.client().await.database("admin").run_command(command).await
    }

    /// Adds `shards[index]`.
    pub async fn add_shard(&self, index: usize) {
        self.admin(doc! { "addShard": self.shards[index].uri(), "name": format!("s{index}") }).await;
    }

    pub async fn shard_collection(&self, namespace: &str, key: Document) {
        self.admin(doc! { "shardCollection": namespace, "key": key }).await;
    }

    pub async fn split(&self, namespace: &str, middle: Document) {
        self.admin(doc! { "split": namespace, "middle": middle }).await;
    }

    /// Moves the chunk that holds `find`, and waits for its clean-up.
    pub async fn move_chunk(&self, namespace: &str, find: Document, to: &str) {
        self.admin(doc! { "moveChunk": namespace, "find": find, "to": to, "_waitForDelete": true }).await;
    }

    /// Starts one more "proxy" or "migrator" for the caller to keep. Needs `separate`.
    pub async fn start_member(&self, role: &str) -> Member {
        let member = self.spawn_member(role, &[]);
        member.ready().await;
        member
    }

    fn spawn_members(&mut self) {
        let dir = || scratch_dir("state").display().to_string();
        let Some((config_nodes, proxies, migrators)) = self.plan.processes else {
            self.proxies.push(self.spawn("serve", free_address(), vec!["--dir".into(), dir()]));
            return;
        };
        let peers: Vec<String> = (0..config_nodes).map(|_| free_address()).collect();
        for peer in &peers {
            let args = vec!["--dir".into(), dir(), "--peers".into(), peers.join(",")];
            self.config_nodes.push(self.spawn("config", peer.clone(), args));
        }
        self.proxies = (0..proxies).map(|_| self.spawn_member("proxy", &[])).collect();
        self.migrators = (0..migrators).map(|_| self.spawn_member("migrator", &[])).collect();
    }

    /// Like [`Cluster::start_member`], with more arguments and without waiting for it.
    pub fn spawn_member(&self, role: &str, more: &[&str]) -> Member {
        let mut nodes: Vec<&str> = self.config_nodes.iter().map(|node| &*node.address).collect();
        let mut relays = Vec::new();
        if self.plan.mongod.relayed {
            relays = nodes.iter().map(|node| Relay::start(node)).collect();
            nodes = relays.iter().map(Relay::address).collect();
        }
        let mut args = vec!["--config".into(), nodes.join(",")];
        args.extend(more.iter().map(|&arg| arg.into()));
        args.extend(self.plan.mongod.relayed.then(|| "--no-config-discovery".into()));
        let mut member = self.spawn(role, free_address(), args);
        member.config_relays = relays;
        member
    }

    fn spawn(&self, role: &str, address: String, mut args: Vec<String>) -> Member {
        let extra = self.plan.args.iter().filter(|(for_role, _)| role == "serve" || role == *for_role);
        args.extend(extra.map(|(_, arg)| arg.clone()));
        let access = self.plan.mongod.access;
        let mut flag = |name: &str, file: &Path| args.extend([name.into(), file.display().to_string()]);
        if access.tls && matches!(role, "serve" | "proxy") {
            flag("--tls-cert", &Certificates::standard().identity);
        }
        if access.tls && role != "serve" {
            flag("--config-tls-cert", &Certificates::standard().identity);
            flag("--config-tls-ca", &Certificates::standard().ca);
        } else if access.auth && role != "serve" {
            flag("--key-file", key_file());
        }
        let mut member = Member::spawn(&self.plan.binary, role, address, &args);
        member.access = access;
        member
    }
}
