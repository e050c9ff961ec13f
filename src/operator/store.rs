//! `shardgate config nodes`, `add`, `backup` and the like: looking after the config store.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use shardgate_config_store::catalog::Catalog;
use shardgate_config_store::{Client, NodeReport, Security, backup};

use super::text::{Table, count};
use crate::cli::SecurityArgs;
use crate::process::say;
use crate::serve;

#[derive(Subcommand)]
pub enum StoreCommand {
    /// Make a key for Shardgate's processes to share
    Keygen { file: PathBuf },
    /// List the nodes; exits 1 if one is down
    Nodes(Group),
    /// Add a running node whose directory is empty
    Add {
        address: String,
        #[command(flatten)]
        group: Group,
    },
    /// Remove a node, running or not
    Remove {
        address: String,
        #[command(flatten)]
        group: Group,
    },
    /// Add a node and remove another in one step
    Replace {
        old: String,
        new: String,
        #[command(flatten)]
        group: Group,
    },
    /// Write the catalog to a file
    Backup {
        file: PathBuf,
        #[command(flatten)]
        group: Group,
    },
    /// Prepare an empty directory so that its node's new group starts from a backup
    Restore(Offline),
    /// Write a backup from the directory of a stopped node
    Salvage(Offline),
}

/// How to reach a running group.
#[derive(Args)]
pub struct Group {
    /// The config store's nodes; one that is up is enough
    #[arg(long, env = "SHARDGATE_CONFIG", value_name = "ADDR,...", value_delimiter = ',')]
    #[arg(required_unless_present = "dir")]
    config: Vec<String>,
    /// In place of --config and --key-file: the --dir of a running `serve` or `dev`
    #[arg(long, env = "SHARDGATE_DIR")]
    dir: Option<PathBuf>,
    #[command(flatten)]
    security: SecurityArgs,
}

#[derive(Args)]
pub struct Offline {
    /// The backup
    file: PathBuf,
    /// The node's directory; for `serve`, that is DIR/config
    #[arg(long, env = "SHARDGATE_DIR")]
    dir: PathBuf,
}

pub async fn run(command: StoreCommand) -> Result<ExitCode> {
    match command {
        StoreCommand::Keygen { file } => {
            ensure!(!file.exists(), "{} exists, and is left alone", file.display());
            Security::create_key_file(&file)?;
            say(&format!("Wrote {}. Give it to every Shardgate process as --key-file.", file.display()));
        }
        StoreCommand::Nodes(group) => {
            if !list(&group.client()?).await? {
                return Ok(ExitCode::FAILURE);
            }
        }
        StoreCommand::Add { address, group } => group.change(async |it| it.add_node(&address).await).await?,
        StoreCommand::Remove { address, group } => {
            group.change(async |it| it.remove_node(&address).await).await?;
        }
        StoreCommand::Replace { old, new, group } => {
            group.change(async |it| it.replace_node(&old, &new).await).await?;
        }
        StoreCommand::Backup { file, group } => save(&*group.client()?.read().await?, &file)?,
        StoreCommand::Salvage(Offline { file, dir }) => save(&backup::salvage(&dir)?, &file)?,
        StoreCommand::Restore(Offline { file, dir }) => {
            let catalog = backup::read(&file)?;
            backup::restore(&catalog, &dir)?;
            say(&format!("Restored {} into {}.", summary(&catalog), dir.display()));
            say("Start this node, and any others with empty directories. Then run `shardgate check`.");
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Group {
    fn client(&self) -> Result<Client> {
        Ok(match self.dir.as_deref().filter(|_| self.config.is_empty()) {
            Some(dir) => serve::store_of(dir, &self.security)?,
            None => Client::new(self.config.clone(), self.security.load()?),
        })
    }

    async fn change(&self, edit: impl AsyncFnOnce(&Client) -> shardgate_protocol::Result<()>) -> Result<()> {
        let client = self.client()?;
        edit(&client).await?;
        list(&client).await.map(drop)
    }
}

/// Returns whether every node answered.
async fn list(client: &Client) -> Result<bool> {
    let nodes = client.nodes().await?;
    let mut table = Table::new(["NODE", "ROLE", "STATE"]);
    for NodeReport { address, leader, voter, version, .. } in &nodes {
        let state = match version {
            Ok(version) => format!("at version {version}"),
            Err(why) => format!("down: {why}"),
        };
        let role = match (leader, voter) {
            (true, _) => "leader",
            (false, true) => "follower",
            (false, false) => "catching up",
        };
        table.row([address, role, &state]);
    }
    say(table.to_string().trim_end());
    if nodes.iter().filter(|node| node.voter).count() == 2 {
        say("\nA group of two stops when either node does. Add a third.");
    }
    Ok(nodes.iter().all(|node| node.version.is_ok()))
}

fn save(catalog: &Catalog, file: &Path) -> Result<()> {
    backup::write(file, catalog)?;
    say(&format!("Wrote {} to {}. It holds the shards' credentials.", summary(catalog), file.display()));
    Ok(())
}

fn summary(catalog: &Catalog) -> String {
    let sharded = catalog.collections.values().filter(|it| !it.unsplittable && !it.is_entries());
    let (shards, collections) = (catalog.shards.len() as u64, sharded.count() as u64);
    let (shards, collections) = (count(shards, "shard"), count(collections, "sharded collection"));
    format!("version {} of the catalog ({shards}, {collections})", catalog.version)
}
