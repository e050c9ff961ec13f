//! The command lines. Every flag has a `SHARDGATE_` variable of the same name.

mod proxy;
mod security;
mod shards;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use shardgate_config_store::Client;

pub use proxy::ProxySettings;
pub use security::SecurityArgs;
pub use shards::ShardSettings;

use crate::operator::OperatorCommand;
use crate::operator::store::StoreCommand;

const DEFAULT_LISTEN: &str = "127.0.0.1:27017";

/// A sharding proxy for plain MongoDB servers.
#[derive(Parser)]
#[command(name = "shardgate", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub log: LogArgs,
}

#[derive(Subcommand)]
pub enum Command {
    /// Try Shardgate: `serve`, with mongods of its own
    Dev(DevArgs),
    /// Run all three roles in one process, in front of existing servers
    Serve(ServeArgs),
    /// Run one node of the config store, or look after the group
    #[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
    Config {
        #[command(subcommand)]
        manage: Option<StoreCommand>,
        #[command(flatten)]
        node: ConfigArgs,
    },
    /// Run a proxy; start any number
    Proxy(ProxyArgs),
    /// Run a migrator; start any number, and one is active
    Migrator(MigratorArgs),
    #[command(flatten)]
    Operator(OperatorCommand),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct DevArgs {
    /// Where clients connect
    #[arg(long, env = "SHARDGATE_LISTEN", value_name = "ADDR", default_value = DEFAULT_LISTEN)]
    pub listen: String,
    /// How many mongods to start; a restart never starts fewer than before
    #[arg(long, env = "SHARDGATE_SHARDS", value_name = "N", default_value_t = 2)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=64))]
    pub shards: u8,
    /// Make each shard a one-member replica set, which transactions and change streams need
    #[arg(long, env = "SHARDGATE_REPLICA_SETS", value_parser = clap::builder::BoolishValueParser::new())]
    pub replica_sets: bool,
    /// Where the data and the catalog are kept
    #[arg(long, env = "SHARDGATE_DIR", default_value = "shardgate-dev")]
    pub dir: PathBuf,
    /// Such as 7.0 [default: the mongod on PATH, else 8.0]
    #[arg(long, env = "SHARDGATE_MONGODB_VERSION", value_name = "VERSION")]
    pub mongodb_version: Option<String>,
    #[command(flatten)]
    pub roles: AllRoles,
}

#[derive(Args)]
pub struct ServeArgs {
    /// Where clients connect
    #[arg(long, env = "SHARDGATE_LISTEN", value_name = "ADDR", default_value = DEFAULT_LISTEN)]
    pub listen: String,
    /// A server to add unless it has been added: host:port, set/host:port,... or a URI. Repeat the
    /// flag for each, or separate them with spaces in the variable
    #[arg(long = "shard", env = "SHARDGATE_SHARD", value_name = "URI", hide_env_values = true)]
    #[arg(value_delimiter = ' ')]
    pub shards: Vec<String>,
    /// Where the catalog is kept
    #[arg(long, env = "SHARDGATE_DIR")]
    pub dir: PathBuf,
    #[command(flatten)]
    pub roles: AllRoles,
}

/// What `dev` and `serve` have in common.
#[derive(Args)]
pub struct AllRoles {
    /// Where other Shardgate processes reach the config store [default: a free port on loopback,
    /// kept across restarts]
    #[arg(long, env = "SHARDGATE_CONFIG_LISTEN", value_name = "ADDR")]
    pub config_listen: Option<String>,
    #[command(flatten)]
    pub metrics: MetricsArgs,
    #[command(flatten)]
    pub security: SecurityArgs,
    #[command(flatten)]
    pub proxy: ProxySettings,
    #[command(flatten)]
    pub shards: ShardSettings,
}

// What is required here is absent under a subcommand.
#[derive(Args)]
pub struct ConfigArgs {
    /// This node's address, as it appears in --peers
    #[arg(long, env = "SHARDGATE_LISTEN", value_name = "ADDR", required = true)]
    pub listen: Option<String>,
    /// Every node of the group, this one included; the same on each
    #[arg(long, env = "SHARDGATE_PEERS", value_name = "ADDR,...", value_delimiter = ',', required = true)]
    pub peers: Vec<String>,
    /// Where this node's copy of the catalog is kept
    #[arg(long, env = "SHARDGATE_DIR", required = true)]
    pub dir: Option<PathBuf>,
    #[command(flatten)]
    pub metrics: MetricsArgs,
    #[command(flatten)]
    pub security: SecurityArgs,
}

#[derive(Args)]
pub struct ProxyArgs {
    /// Where clients connect
    #[arg(long, env = "SHARDGATE_LISTEN", value_name = "ADDR", default_value = DEFAULT_LISTEN)]
    pub listen: String,
    #[command(flatten)]
    pub metrics: MetricsArgs,
    #[command(flatten)]
    pub store: StoreArgs,
    #[command(flatten)]
    pub proxy: ProxySettings,
    #[command(flatten)]
    pub shards: ShardSettings,
}

#[derive(Args)]
pub struct MigratorArgs {
    #[command(flatten)]
    pub metrics: MetricsArgs,
    #[command(flatten)]
    pub store: StoreArgs,
    #[command(flatten)]
    pub shards: ShardSettings,
}

/// How to reach the config store.
#[derive(Args)]
pub struct StoreArgs {
    /// The config store's nodes
    #[arg(long, env = "SHARDGATE_CONFIG", value_name = "ADDR,...", value_delimiter = ',', required = true)]
    pub config: Vec<String>,
    /// Use these addresses alone and not those that the nodes give, as when they are behind tunnels
    #[arg(long, env = "SHARDGATE_NO_CONFIG_DISCOVERY", value_parser = clap::builder::BoolishValueParser::new())]
    pub no_config_discovery: bool,
    #[command(flatten)]
    pub security: SecurityArgs,
}

impl StoreArgs {
    pub fn client(&self) -> anyhow::Result<Client> {
        let client = if self.no_config_discovery { Client::without_discovery } else { Client::new };
        Ok(client(self.config.clone(), self.security.load()?))
    }
}

#[derive(Args)]
pub struct MetricsArgs {
    /// Where to serve /metrics, /healthz and /readyz, or "off" [default: 127.0.0.1:9217 for dev and
    /// serve, else off]
    #[arg(long, env = "SHARDGATE_METRICS", value_name = "ADDR")]
    pub metrics: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Logging")]
pub struct LogArgs {
    /// error, warn, info or debug; or by module, such as info,shardgate_migrator=debug
    #[arg(long, global = true, env = "SHARDGATE_LOG", value_name = "LEVEL", default_value = "info")]
    pub log: String,
    /// The form of the log, which goes to standard error
    #[arg(long, global = true, env = "SHARDGATE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    /// The flags of `command` and of all below it, with their long names.
    fn flags(command: &clap::Command) -> Vec<(&str, &clap::Arg)> {
        let own = command.get_arguments().filter_map(|flag| Some((flag.get_long()?, flag)));
        own.chain(command.get_subcommands().flat_map(flags)).collect()
    }

    #[test]
    fn every_flag_has_a_variable_of_its_name() {
        Cli::command().debug_assert();
        for (name, flag) in flags(&Cli::command()) {
            let expected = format!("SHARDGATE_{}", name.to_uppercase().replace('-', "_"));
            assert_eq!(flag.get_env(), Some(expected.as_ref()), "--{name}");
        }
    }

    #[test]
    fn the_reference_has_every_flag_and_its_default() {
        let reference = include_str!("../../docs/reference.md");
        for (name, flag) in flags(&Cli::command()) {
            let defaults = flag.get_default_values().iter().map(|value| value.to_str().unwrap());
            let describes = |row: &str| {
                let named = row.strip_prefix("| `--").and_then(|rest| rest.split([' ', '`']).next());
                named == Some(name) && defaults.clone().all(|default| row.contains(default))
            };
            assert!(reference.lines().any(describes), "docs/reference.md lacks --{name} or its default");
        }
    }
}
