//! MongoDB's own sharded cluster, to compare with.

use std::ops::Deref;

use bson::doc;
use futures::future::{join, join_all};
use mongodb::Client;
use shardgate_launcher::server_program;
use tokio::net::TcpStream;

use crate::{Access, Deployment, MongodOptions, Process, command, connect, free_address, mongodb_version};

/// A `mongos`, its config server and its shards `s0`, `s1` and so on, with the balancer stopped.
/// Dereferences to the `mongos` [`Process`].
pub struct Mongos {
    process: Process,
    pub address: String,
    pub access: Access,
    pub shards: Vec<Deployment>,
    pub config: Deployment,
}

impl Mongos {
    pub async fn start(shards: usize, options: MongodOptions) -> Mongos {
        let version = options.version.clone().or_else(|| mongodb_version(0));
        let replica_set = |role: &str| {
            let args = [&options.args[..], &[role.into()]].concat();
            Deployment::start(MongodOptions { members: options.members.max(1), args, ..options.clone() })
        };
        let shards = join_all((0..shards).map(|_| replica_set("--shardsvr")));
        let (config, shards) = join(replica_set("--configsvr"), shards).await;

        let address = free_address();
        let (host, port) = address.split_once(':').expect("host:port");
        let mut mongos = command(server_program("mongos", version.as_deref()).expect("mongos is available"));
        mongos.args(["--bind_ip", host, "--port", port, "--nounixsocket", "--quiet"]);
        mongos.args(["--configdb", &config.address()]);
        options.access.demand(&mut mongos);
        let process = Process::start("mongos", mongos);
        process.until("listens", || TcpStream::connect(&address)).await;

        let mongos = Mongos { process, address, access: options.access, shards, config };
        let admin = mongos.client().await.database("admin");
        admin.run_command(doc! { "balancerStop": 1 }).await.expect("the balancer stops");
        for (index, shard) in mongos.shards.iter().enumerate() {
            let add = doc! { "addShard": shard.address(), "name": format!("s{index}") };
            admin.run_command(add).await.expect("mongos takes the shard");
        }
        mongos
    }

    pub fn uri(&self) -> String {
        self.access.uri(&self.address, &[])
    }

    pub async fn client(&self) -> Client {
        connect(&self.uri()).await
    }
}

impl Deref for Mongos {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
