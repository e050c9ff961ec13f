//! `serve`, with mongods of its own.

mod layout;
mod mongod;

use anyhow::Result;
use futures::future::{join_all, try_join_all};
use shardgate_launcher::{Family, Orphans, server_program};

use crate::cli::DevArgs;
use crate::first_shards::FirstShard;
use crate::monitor::Monitor;
use crate::process::listen;
use crate::serve::Serve;
use crate::state_dir::StateDir;
use layout::Layout;
use mongod::Mongod;

pub async fn run(args: DevArgs) -> Result<()> {
    let listener = listen("--listen", &args.listen).await?;
    let dir = StateDir::open(&args.dir)?;
    let layout = Layout::load(&dir, &args)?;
    // Before signals are caught, so that Ctrl-C simply ends an installation.
    let program = server_program("mongod", layout.mongodb_version.as_deref())?;
    layout.save(&dir)?;
    let monitor = Monitor::start("dev", &args.roles.metrics).await?;

    let family = Family::new(Orphans::Terminate)?;
    let start = |shard| Mongod::spawn(&family, &program, dir.path(), shard, layout.replica_sets);
    let mut mongods = layout.shards.iter().map(start).collect::<Result<Vec<_>>>()?;
    let served = async {
        let starting = try_join_all(mongods.iter_mut().map(Mongod::ready));
        let Some(addresses) = monitor.stop.run_until_cancelled(starting).await.transpose()? else {
            return Ok(());
        };
        let shards = addresses.iter().zip(&layout.shards);
        let shards = shards.map(|(address, shard)| FirstShard::new(address, Some(shard.name.clone())));
        let shards = shards.collect::<Result<_>>()?;
        Serve { listener, dir: &dir, monitor, shards, advice }.run(args.roles).await
    }
    .await;
    join_all(mongods.into_iter().map(Mongod::stop)).await;
    served
}

fn advice(uri: &str, _shards: usize) -> String {
    format!(
        r#"Next, in another terminal:

  mongosh {uri}/shop
  sh.shardCollection("shop.orders", {{ customer: "hashed" }})
  db.orders.insertMany(Array.from({{ length: 1000 }}, (_, i) => ({{ customer: i }})))
  db.orders.getShardDistribution()

Ctrl-C stops everything. The data stays for next time."#
    )
}
