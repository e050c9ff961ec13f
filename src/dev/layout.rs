//! Which mongods a `dev` directory has. The catalog names their ports, so a restart keeps them.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use shardgate_launcher::free_address;

use crate::cli::DevArgs;
use crate::state_dir::StateDir;

const FILE: &str = "dev.json";

#[derive(Serialize, Deserialize)]
pub struct Layout {
    pub replica_sets: bool,
    pub mongodb_version: Option<String>,
    pub shards: Vec<Shard>,
}

#[derive(Serialize, Deserialize)]
pub struct Shard {
    pub name: String,
    pub address: String,
}

impl Layout {
    /// What the directory had, and any more shards that `args` asks for.
    pub fn load(dir: &StateDir, args: &DevArgs) -> Result<Layout> {
        let path = dir.path().display();
        let saved = dir.load(FILE)?;
        ensure!(
            saved.is_some() || dir.path().read_dir()?.next().is_none(),
            "{path} holds files that `shardgate dev` did not make; give --dir a new or empty directory"
        );
        let fresh = Layout { replica_sets: args.replica_sets, mongodb_version: None, shards: Vec::new() };
        let mut layout = saved.unwrap_or(fresh);
        ensure!(
            layout.replica_sets || !args.replica_sets,
            "the shards in {path} are standalones; for --replica-sets, give --dir another directory"
        );
        for Shard { name, .. } in &layout.shards {
            ensure!(
                dir.path().join(name).is_dir(),
                "the data of {name} is missing from {path}; put it back, or remove the whole directory to start anew"
            );
        }
        layout.mongodb_version = args.mongodb_version.clone().or(layout.mongodb_version);
        for index in layout.shards.len()..args.shards.into() {
            layout.shards.push(Shard { name: format!("shard{index}"), address: free_address() });
        }
        Ok(layout)
    }

    pub fn save(&self, dir: &StateDir) -> Result<()> {
        for shard in &self.shards {
            std::fs::create_dir_all(dir.path().join(&shard.name))?;
        }
        dir.save(FILE, self)?;
        // The directory is often made inside somebody's repository.
        Ok(std::fs::write(dir.path().join(".gitignore"), "*\n")?)
    }
}
