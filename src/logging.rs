//! The log: text or JSON lines on standard error.

use std::io::{IsTerminal, stderr};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

use crate::cli::{LogArgs, LogFormat};

static JSON: AtomicBool = AtomicBool::new(false);

pub fn init(args: &LogArgs) -> Result<()> {
    let log = tracing_subscriber::registry().with(filter(&args.log)?);
    let lines = fmt::layer().with_writer(stderr).log_internal_errors(false);
    match args.log_format {
        LogFormat::Text => log.with(lines.with_target(false).with_ansi(stderr().is_terminal())).init(),
        LogFormat::Json => log.with(lines.json().flatten_event(true)).init(),
    }
    JSON.store(args.log_format == LogFormat::Json, Ordering::Relaxed);
    Ok(())
}

/// Reports the error that ends the process.
pub fn fatal(error: &anyhow::Error) {
    if JSON.load(Ordering::Relaxed) { tracing::error!("{error:#}") } else { eprintln!("error: {error:#}") }
}

/// Libraries stay silent unless named: Raft's own log shows the entries, which hold credentials.
fn filter(text: &str) -> Result<Targets> {
    let invalid = || format!("--log {text:?} is not error, warn, info or debug, or a list of module=level");
    let ours = |part: &str| if part.contains('=') { part.into() } else { format!("shardgate={part}") };
    text.split(',').map(ours).collect::<Vec<String>>().join(",").parse().with_context(invalid)
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    #[test]
    fn a_bare_level_covers_our_crates_alone() {
        let filter = filter("info,shardgate_migrator=debug").unwrap();
        assert!(filter.would_enable("shardgate_proxy::front", &Level::INFO));
        assert!(!filter.would_enable("shardgate_proxy::front", &Level::DEBUG));
        assert!(filter.would_enable("shardgate_migrator::mover", &Level::DEBUG));
        assert!(!filter.would_enable("openraft::core", &Level::ERROR));
    }

    #[test]
    fn a_misspelt_level_is_refused() {
        assert!(filter("verbose").is_err());
    }
}
