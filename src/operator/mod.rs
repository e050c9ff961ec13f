//! The commands that an operator runs against a live cluster. All but [`store`] are clients of a
//! proxy, so they need no more than its address and a login.

mod advise;
mod check;
mod status;
pub mod store;
mod text;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bson::{Bson, Document};
use clap::{Args, Subcommand};
use mongodb::error::ErrorKind;
use mongodb::options::ClientOptions;
use mongodb::{Client, Database};
use shardgate_protocol::Code;

use crate::process::say;
use text::printable;

const CONNECT_WITHIN: Duration = Duration::from_secs(5);

#[derive(Subcommand)]
pub enum OperatorCommand {
    /// Show shards, members, data, moves and whatever holds a move up
    Status(status::StatusArgs),
    /// Verify that every document is on its owner and that the shards agree; exits 1 on a finding
    Check(check::CheckArgs),
    /// Rank shard keys for a collection; changes nothing
    Advise(advise::AdviseArgs),
}

#[derive(Args)]
struct CommonArgs {
    /// A proxy, with a login if the shards need one
    #[arg(long, env = "SHARDGATE_URI", default_value = "mongodb://127.0.0.1:27017", hide_env_values = true)]
    uri: String,
    /// Print JSON
    #[arg(long, env = "SHARDGATE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
}

pub async fn run(command: OperatorCommand) -> Result<ExitCode> {
    match command {
        OperatorCommand::Status(args) => status::run(args).await.map(|()| ExitCode::SUCCESS),
        OperatorCommand::Check(args) => check::run(args).await,
        OperatorCommand::Advise(args) => advise::run(args).await.map(|()| ExitCode::SUCCESS),
    }
}

/// The `admin` database of a proxy.
struct Admin {
    database: Database,
    hosts: String,
}

impl Admin {
    async fn connect(uri: &str) -> Result<Admin> {
        let uri = if uri.contains("://") { uri.into() } else { format!("mongodb://{uri}") };
        // The driver's own message may quote the password.
        let invalid = |_| {
            anyhow!("--uri is not a usable connection string, such as mongodb://user:password@host:27017")
        };
        let mut options = ClientOptions::parse(uri).await.map_err(invalid)?;
        options.server_selection_timeout.get_or_insert(CONNECT_WITHIN);
        options.app_name.get_or_insert("shardgate".into());
        let hosts = Vec::from_iter(options.hosts.iter().map(ToString::to_string)).join(",");
        Ok(Admin { database: Client::with_options(options).context("--uri")?.database("admin"), hosts })
    }

    /// The reply, without the fields that every reply has.
    async fn run(&self, command: Document) -> Result<Document> {
        let mut reply =
            self.database.run_command(command).await.map_err(|error| self.explain(&error.kind))?;
        ["ok", "operationTime", "$clusterTime"].into_iter().for_each(|field| drop(reply.remove(field)));
        Ok(reply)
    }

    fn explain(&self, error: &ErrorKind) -> anyhow::Error {
        let hosts = &self.hosts;
        anyhow!(printable(&match error {
            ErrorKind::ServerSelection { .. } => {
                format!("no proxy answers at {hosts}; give its address with --uri, without replicaSet=")
            }
            ErrorKind::Command(error) => match Code(error.code) {
                Code::COMMAND_NOT_FOUND =>
                    format!("{hosts} is not a Shardgate proxy; give a proxy's address with --uri"),
                Code::UNAUTHORIZED => format!("{}; put a user with that right in --uri", error.message),
                _ => error.message.clone(),
            },
            other => other.to_string(),
        }))
    }
}

/// On one line.
fn print_json(document: Document) {
    say(&text::json(Bson::from(document)));
}
