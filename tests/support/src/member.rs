//! One `shardgate` process.

use std::ops::Deref;
use std::path::Path;

use mongodb::Client;

use crate::{Access, Process, RawClient, Relay, command, connect, free_address, http_get};

/// Dereferences to its [`Process`].
pub struct Member {
    process: Process,
    /// Where it takes clients or, for a config node, peers. A migrator listens nowhere.
    pub address: String,
    pub metrics_address: String,
    /// One to each config node, in a cluster built with `relayed`.
    pub config_relays: Vec<Relay>,
    pub access: Access,
}

impl Member {
    /// Runs `shardgate ROLE --listen ADDRESS ARGS` with metrics on, and returns without waiting for it.
    pub fn spawn(binary: &Path, role: &str, address: String, args: &[String]) -> Member {
        let metrics_address = free_address();
        let mut shardgate = command(binary);
        shardgate.arg(role).env("SHARDGATE_METRICS", &metrics_address);
        if role != "migrator" {
            shardgate.args(["--listen", &address]);
        }
        shardgate.args(args);
        let process = Process::start(&format!("{role}-{}", address.replace("127.0.0.1:", "")), shardgate);
        process.show_log_on_failure();
        Member { process, address, metrics_address, config_relays: Vec::new(), access: Access::default() }
    }

    /// Waits for `/readyz` to say yes.
    pub async fn ready(&self) {
        let ask = || async {
            let (status, body) = http_get(&self.metrics_address, "/readyz").await?;
            anyhow::ensure!(status == 200, "{body}");
            Ok(())
        };
        self.process.until("is ready", ask).await;
    }

    /// Kills it if it is running, starts it again on the same ports and waits until it is ready.
    pub async fn restart(&self) {
        self.process.respawn();
        self.ready().await;
    }

    pub fn uri(&self) -> String {
        self.access.uri(&self.address, &[])
    }

    pub async fn client(&self) -> Client {
        self.process.show_log_on_failure();
        connect(&self.uri()).await
    }

    pub async fn raw(&self) -> RawClient {
        self.process.show_log_on_failure();
        RawClient::connect_with(&self.address, self.access).await.expect("the proxy is listening")
    }

    /// The text of `/metrics`.
    pub async fn metrics(&self) -> String {
        http_get(&self.metrics_address, "/metrics").await.expect("metrics are served").1
    }

    /// The sum of the samples of `name` whose line holds each of `labels`, such as `shard="s0"`.
    pub async fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let text = self.metrics().await;
        let samples = text.lines().filter(|line| {
            line.split(['{', ' ']).next() == Some(name) && labels.iter().all(|label| line.contains(label))
        });
        samples.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
    }
}

impl Deref for Member {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
