//! The `shardgate` binary: arguments, wiring and terminal output.

mod cli;
mod dev;
mod first_shards;
mod logging;
mod monitor;
mod operator;
mod process;
mod roles;
mod serve;
mod state_dir;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use cli::{Cli, Command};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        logging::fatal(&error);
        ExitCode::FAILURE
    })
}

fn run(cli: Cli) -> Result<ExitCode> {
    logging::init(&cli.log)?;
    // Everything but a proxy's traffic, which has threads of its own.
    let runtime = process::runtime("control", 2)?;
    let outcome = runtime.block_on(dispatch(cli.command));
    runtime.shutdown_background();
    outcome
}

async fn dispatch(command: Command) -> Result<ExitCode> {
    match command {
        Command::Dev(args) => dev::run(args).await?,
        Command::Serve(args) => serve::run(args).await?,
        Command::Config { manage: Some(command), .. } => return operator::store::run(command).await,
        Command::Config { node, .. } => roles::config(node).await?,
        Command::Operator(command) => return operator::run(command).await,
        Command::Proxy(args) => roles::proxy(args).await?,
        Command::Migrator(args) => roles::migrator(args).await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "shardgate", &mut script);
            process::say(&String::from_utf8_lossy(&script));
        }
    }
    Ok(ExitCode::SUCCESS)
}
