use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use prometheus::{Registry, TextEncoder};
use shardgate_config_store::catalog::{Catalog, Change, OperationChange, Role};
use shardgate_config_store::{Client, Membership, Node, NodeOptions, Questions, Security};
use shardgate_protocol::{Id, Result, doc};
use tempfile::TempDir;
use tokio::net::TcpSocket;
use tokio::time::{sleep, timeout};

/// Nodes that can each be stopped and started again at the same address.
pub struct Group {
    root: TempDir,
    pub security: Security,
    /// Bound and never listening, which keeps other tests off the port while its node is down.
    ports: Vec<TcpSocket>,
    nodes: Vec<Option<(Node, Registry)>>,
    /// How many of the addresses are given as peers.
    pub size: usize,
}

impl Group {
    /// Has addresses for two nodes more than `size`. None is started.
    pub fn plan(size: usize, security: Security) -> Group {
        let reserve = |_| {
            let socket = TcpSocket::new_v4().unwrap();
            socket.set_reuseaddr(true).unwrap();
            socket.bind(SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
            socket
        };
        let (ports, nodes) = ((0..size + 2).map(reserve).collect(), (0..size + 2).map(|_| None).collect());
        Group { root: TempDir::new().unwrap(), security, ports, nodes, size }
    }

    pub async fn start(size: usize) -> Group {
        let mut group = Group::plan(size, Security::default());
        group.start_all().await;
        group
    }

    pub fn address(&self, node: usize) -> String {
        self.ports[node].local_addr().unwrap().to_string()
    }

    pub fn addresses(&self) -> Vec<String> {
        (0..self.size).map(|node| self.address(node)).collect()
    }

    pub fn dir(&self, node: usize) -> PathBuf {
        self.root.path().join(node.to_string())
    }

    pub fn options(&self, node: usize) -> NodeOptions {
        let security = self.security.clone();
        NodeOptions { listen: self.address(node), peers: self.addresses(), dir: self.dir(node), security }
    }

    pub fn client(&self) -> Client {
        Client::new(self.addresses(), self.security.clone())
    }

    pub async fn join(&self, role: Role) -> (Membership, Questions) {
        soon(self.client().join(role, "test".into())).await.unwrap()
    }

    pub async fn start_with(&mut self, node: usize, options: NodeOptions) -> Result<()> {
        let registry = Registry::new();
        self.nodes[node] = Some((soon(Node::start(options, &registry)).await?, registry));
        Ok(())
    }

    pub async fn start_node(&mut self, node: usize) {
        self.start_with(node, self.options(node)).await.unwrap();
    }

    pub async fn start_all(&mut self) {
        for node in 0..self.size {
            self.start_node(node).await;
        }
    }

    pub async fn stop(&mut self, node: usize) {
        if let Some((node, _)) = self.nodes[node].take() {
            soon(node.stop()).await;
        }
    }

    pub async fn stop_all(&mut self) {
        for node in 0..self.nodes.len() {
            self.stop(node).await;
        }
    }

    /// Stops the node and deletes its directory.
    pub async fn wipe(&mut self, node: usize) {
        self.stop(node).await;
        fs::remove_dir_all(self.dir(node)).unwrap();
    }

    /// Of a stopped node.
    pub fn copy_dir(&self, from: usize, to: usize) {
        fs::create_dir(self.dir(to)).unwrap();
        for file in fs::read_dir(self.dir(from)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), self.dir(to).join(file.file_name())).unwrap();
        }
    }

    /// Waits for exactly these nodes to vote and to have the leader's catalog.
    pub async fn settles_on(&self, nodes: &[usize]) {
        let client = self.client();
        let mut expected: Vec<String> = nodes.iter().map(|node| self.address(*node)).collect();
        expected.sort();
        eventually(async || {
            let reports = client.nodes().await.ok()?;
            let even = reports.iter().all(|node| node.voter && node.version == reports[0].version);
            (even && reports.iter().map(|node| &node.address).eq(&expected)).then_some(())
        })
        .await;
    }

    pub fn node(&self, node: usize) -> &Node {
        &self.nodes[node].as_ref().unwrap().0
    }

    /// `name` is without its `shardgate_config_` prefix, and with any labels.
    pub fn metric(&self, node: usize, name: &str) -> u64 {
        let text = TextEncoder.encode_to_string(&self.nodes[node].as_ref().unwrap().1.gather()).unwrap();
        let prefix = format!("shardgate_config_{name} ");
        text.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap().parse().unwrap()
    }

    pub async fn leader(&self) -> usize {
        let leads = |node: &usize| self.nodes[*node].is_some() && self.metric(*node, "leader") == 1;
        eventually(async || (0..self.nodes.len()).find(leads)).await
    }

    pub async fn until_metric(&self, node: usize, name: &str, condition: impl Fn(u64) -> bool) {
        eventually(async || condition(self.metric(node, name)).then_some(())).await;
    }
}

pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    timeout(Duration::from_secs(90), future).await.expect("timed out")
}

pub async fn eventually<T>(mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    soon(async {
        loop {
            match attempt().await {
                Some(value) => return value,
                None => sleep(Duration::from_millis(20)).await,
            }
        }
    })
    .await
}

/// A change that shows each time it is applied.
pub fn mark(number: i64) -> Change {
    Change::Log(doc! { "n" => number })
}

pub fn marks(catalog: &Catalog) -> Vec<i64> {
    catalog.changelog.iter().filter_map(|entry| entry.get_i64("n")).collect()
}

pub fn add_shard(uri: &str) -> Change {
    OperationChange::Submit { id: Id::random(), submitter: None, command: doc! { "addShard" => uri } }.into()
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, reason: &str) {
    let message = result.err().expect("it was not refused").message;
    assert!(message.contains(reason), "refused with: {message}");
}
