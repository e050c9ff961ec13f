//! One of `dev`'s mongods.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bson::doc;
use mongodb::Client;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use shardgate_launcher::Family;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::time::sleep;

use super::layout::Shard;

const POLL: Duration = Duration::from_millis(50);

pub struct Mongod {
    child: Child,
    address: String,
    set: Option<String>,
    log: PathBuf,
}

impl Mongod {
    pub fn spawn(
        family: &Family,
        program: &Path,
        dir: &Path,
        shard: &Shard,
        replica_set: bool,
    ) -> Result<Mongod> {
        let Shard { name, address } = shard;
        let (host, port) = address.split_once(':').with_context(|| format!("{address} is not host:port"))?;
        // Whatever listens there would be taken for this shard.
        std::net::TcpListener::bind(address)
            .with_context(|| format!("{name} needs {address} again; stop what is using it"))?;
        let (data, log) = (dir.join(name), dir.join(format!("{name}.log")));
        let output = File::create(&log)?;

        let mut mongod = Command::new(program);
        family.adopt(mongod.as_std_mut());
        mongod.args(["--bind_ip", host, "--port", port, "--nounixsocket", "--quiet", "--dbpath"]).arg(data);
        mongod.args(["--wiredTigerCacheSizeGB", "0.5"]).stdout(output.try_clone()?).stderr(output);
        if replica_set {
            mongod.args(["--replSet", name, "--oplogSize", "512"]);
            mongod.args(["--setParameter", "shutdownTimeoutMillisForSignaledShutdown=0"]);
        }
        let child = mongod.spawn().with_context(|| format!("cannot run {}", program.display()))?;
        Ok(Mongod { child, address: address.clone(), set: replica_set.then(|| name.clone()), log })
    }

    /// Waits until it takes writes, and gives its address as `addShard` takes it.
    pub async fn ready(&mut self) -> Result<String> {
        tokio::select! {
            status = self.child.wait() => {
                let log = fs::read_to_string(&self.log).unwrap_or_default();
                let why = why_it_ended(&log).escape_debug().to_string().replace("\\\"", "\"");
                bail!("mongod ended ({}). From {}:\n{why}", status?, self.log.display())
            }
            writable = writable(&self.address, self.set.as_deref()) => {
                writable.with_context(|| format!("mongod did not start; see {}", self.log.display()))?;
            }
        }
        Ok(self.set.as_ref().map_or_else(|| self.address.clone(), |set| format!("{set}/{}", self.address)))
    }

    pub async fn stop(mut self) {
        // There is an id only until the child has been reaped, so it can't be another process's.
        if let Some(id) = self.child.id() {
            let _ = kill(Pid::from_raw(id as i32), Signal::SIGTERM);
            let _ = self.child.wait().await;
        }
    }
}

async fn writable(address: &str, set: Option<&str>) -> Result<()> {
    while TcpStream::connect(address).await.is_err() {
        sleep(POLL).await;
    }
    let Some(set) = set else { return Ok(()) };
    let client = Client::with_uri_str(format!("mongodb://{address}/?directConnection=true")).await?;
    let admin = client.database("admin");
    let stored_config = client.database("local").collection::<bson::Document>("system.replset");
    if stored_config.estimated_document_count().await? == 0 {
        admin
            .run_command(
                doc! { "replSetInitiate": { "_id": set, "members": [{ "_id": 0, "host": address }] } },
            )
            .await?;
    }
    while !admin.run_command(doc! { "hello": 1 }).await?.get_bool("isWritablePrimary")? {
        sleep(POLL).await;
    }
    client.shutdown().await;
    Ok(())
}

/// The first fatal or error line of mongod's log, else its last line.
fn why_it_ended(log: &str) -> &str {
    let severe = log.lines().find(|line| line.contains(r#""s":"F""#) || line.contains(r#""s":"E""#));
    severe.or(log.lines().last()).unwrap_or("it wrote nothing")
}
