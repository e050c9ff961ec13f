//! Shardgate against `mongos` and a direct connection; `docs/performance.md` has the method.

mod chart;
mod data;
mod load;
mod report;
mod servers;
mod session;
mod usage;
mod work;
mod workloads;

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};

use load::{Lane, Tally};
use report::Row;
use servers::{Servers, Setup, Side};
use workloads::{WORKLOADS, Workload};

/// Times Shardgate, mongos and one mongod on this machine, in interleaved rounds.
#[derive(Parser)]
struct Args {
    /// [default: all of them]
    #[arg(value_parser = PossibleValuesParser::new(WORKLOADS.iter().map(|w| PossibleValue::new(w.name).help(w.about))))]
    workloads: Vec<String>,
    /// The length of one round
    #[arg(long, default_value = "1", value_parser = seconds)]
    seconds: Duration,
    /// Rounds for each side
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Which to start and time
    #[arg(long, value_delimiter = ',', default_value = "direct,mongos,shardgate")]
    sides: Vec<Side>,
    /// In place of each workload's own number
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    connections: Option<u16>,
    /// The number of documents and chunks, as a percentage of each workload's own
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    scale: u32,
    /// The size of a document, in place of each workload's own
    #[arg(long, value_parser = clap::value_parser!(u32).range(100..=15_000_000))]
    document_bytes: Option<u32>,
    /// In place of each workload's own number
    #[arg(long, value_parser = clap::value_parser!(u8).range(2..=32))]
    shards: Option<u8>,
    /// Standalones in place of one-member replica sets; leaves out mongos, which can't use them
    #[arg(long)]
    standalone: bool,
    /// Write with w:"majority" in place of w:1
    #[arg(long)]
    majority: bool,
    /// Demand a login and TLS in every workload
    #[arg(long)]
    secure: bool,
    /// The shardgate to time [default: a release build, made now]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Draw the throughputs in this SVG file [default: bench.svg beside this program]
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds: f64 = text.parse()?;
    ensure!((0.01..=3600.0).contains(&seconds), "it must be from 0.01 to 3600");
    Ok(Duration::from_secs_f64(seconds))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let mut args = Args::parse();
    args.sides.retain(|&side| !(args.standalone && side == Side::Mongos));
    let binary = args.binary.clone().map_or_else(build_release, Ok)?;
    let named = |workload: &&Workload| {
        args.workloads.is_empty() || args.workloads.iter().any(|name| name == workload.name)
    };
    let mut chosen: Vec<Workload> =
        WORKLOADS.iter().filter(named).map(|workload| adjust(*workload, &args)).collect();
    chosen.sort_by_key(|workload| workload.setup);

    let (mut rows, mut failed) = (Vec::new(), false);
    println!("{}", report::header());
    for group in chosen.chunk_by(|a, b| a.setup == b.setup) {
        let servers = Servers::start(&binary, group[0].setup, &args.sides).await;
        for workload in group {
            match measure(workload, &servers, &args).await {
                Ok(row) => {
                    print!("{row}");
                    rows.push(row);
                }
                Err(error) => {
                    eprintln!("{} failed: {error:#}", workload.name);
                    failed = true;
                }
            }
        }
    }
    println!("\n{}", report::ratios(&rows));
    let path =
        args.chart.map_or_else(|| std::env::current_exe().map(|exe| exe.with_file_name("bench.svg")), Ok)?;
    std::fs::write(&path, chart::draw(&rows)).with_context(|| format!("cannot write {}", path.display()))?;
    eprintln!("The chart is in {}", path.display());
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn build_release() -> Result<PathBuf> {
    let cargo = std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into());
    let mut build = Command::new(cargo);
    build.args(["build", "--release", "--locked", "--workspace", "--bin", "shardgate"]);
    ensure!(build.current_dir(env!("CARGO_MANIFEST_DIR")).status()?.success(), "shardgate did not build");
    let exe = std::env::current_exe()?;
    Ok(exe.ancestors().nth(2).context("no target directory; give --binary")?.join("release/shardgate"))
}

fn adjust(workload: Workload, args: &Args) -> Workload {
    let bytes = args.document_bytes.map(|bytes| bytes as usize);
    Workload {
        connections: args.connections.map_or(workload.connections, Into::into),
        data: workload.data.resized(args.scale, bytes),
        setup: Setup {
            shards: args.shards.map_or(workload.setup.shards, Into::into),
            secure: args.secure || workload.setup.secure,
            standalone: args.standalone,
        },
        ..workload
    }
}

/// The sides take turns, in an order that rotates, so that a slow spell of the machine hits them all.
async fn measure(workload: &Workload, servers: &Servers, args: &Args) -> Result<Row> {
    let mut lanes = Vec::new();
    for (label, target, data) in workload.contenders(servers).await? {
        let lane = Lane::open(workload, servers, target, data, args.majority).await;
        lanes.push((lane.context(label)?, Tally::new(label)));
    }
    for (lane, tally) in &mut lanes {
        lane.warm_up(args.seconds / 3).await.context(tally.label)?;
        lane.settle(args.seconds * 3).await?;
    }
    let sides = lanes.len();
    for turn in
        (0..args.rounds.into()).flat_map(|round: usize| (round..round + sides).map(|turn| turn % sides))
    {
        let (lane, tally) = &mut lanes[turn];
        lane.round(args.seconds, tally).await.context(tally.label)?;
        lane.settle(args.seconds * 3).await?;
    }
    let mut tallies = Vec::new();
    for (lane, tally) in lanes {
        lane.close().await.context(tally.label)?;
        tallies.push(tally);
    }
    Ok(Row { workload: *workload, tallies })
}
