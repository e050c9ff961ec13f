//! `shardgate check`: asks for the metadata check and then, in short steps, for each collection's documents.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use bson::{Bson, Document, doc};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};
use shardgate_protocol::INTERNAL_DB;

use super::text::{count, json, printable};
use super::{Admin, CommonArgs, print_json};
use crate::process::say;

/// The progress bar's steps for one collection.
const TICKS: u64 = 1000;

#[derive(Args)]
pub struct CheckArgs {
    #[command(flatten)]
    common: CommonArgs,
    /// Take each stray document to its owner or, on a conflict, set it aside
    #[arg(long, env = "SHARDGATE_REPAIR", value_parser = clap::builder::BoolishValueParser::new())]
    repair: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Plan {
    findings: Vec<Finding>,
    collections: Vec<String>,
    shards: u64,
}

#[derive(Deserialize)]
struct Step {
    findings: Vec<Finding>,
    /// Where the next step starts, and the share of the collection that lies before it.
    resume: Option<Document>,
    done: Option<f64>,
    /// What was left out.
    note: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct Finding {
    #[serde(rename = "type")]
    kind: String,
    description: String,
    details: Document,
}

pub async fn run(CheckArgs { common, repair }: CheckArgs) -> Result<ExitCode> {
    let admin = Admin::connect(&common.uri).await?;
    let progress = ProgressBar::new(TICKS).with_finish(indicatif::ProgressFinish::AndClear);
    progress.set_style(ProgressStyle::with_template("{spinner} {bar:30} {percent:>3}% {wide_msg}")?);
    progress.enable_steady_tick(Duration::from_millis(200));
    progress.set_message("chunks, indexes, options and users");
    let plan: Plan = bson::deserialize_from_document(admin.run(doc! { "shardgateCheck": 1 }).await?)?;
    progress.set_length(TICKS * (1 + plan.collections.len() as u64));

    let (mut findings, mut notes) = (Vec::new(), Vec::new());
    // A repair is told of at once, in case a later step fails.
    let mut report = |found: Vec<Finding>| {
        found.iter().filter(|_| !common.json).for_each(|finding| progress.suspend(|| say(&finding.line())));
        findings.extend(found);
    };
    report(plan.findings);
    for (namespace, number) in plan.collections.iter().zip(1..) {
        progress.set_message(printable(namespace));
        progress.set_position(TICKS * number);
        let mut command = doc! { "shardgateCheck": namespace, "repair": repair };
        loop {
            let step: Step = bson::deserialize_from_document(admin.run(command.clone()).await?)?;
            report(step.findings);
            notes.extend(step.note.map(|note| format!("{namespace}: {note}")));
            let Some(resume) = step.resume else { break };
            command.insert("resume", resume);
            progress.set_position(TICKS * number + (TICKS as f64 * step.done.unwrap_or(0.0)) as u64);
        }
    }
    progress.finish_and_clear();

    let is_sound = findings.iter().all(Finding::is_settled);
    if common.json {
        print_json(
            doc! { "sound": is_sound, "findings": bson::serialize_to_bson(&findings)?, "notes": notes },
        );
    } else {
        notes.iter().for_each(|note| say(&printable(note)));
        let users = plan.collections.iter().filter(|name| name.split('.').next() != Some(INTERNAL_DB));
        let (collections, shards) = (count(users.count() as u64, "collection"), count(plan.shards, "shard"));
        say(&format!(
            "Checked the users, the metadata and {collections} on {shards}: {}",
            verdict(&findings, repair)
        ));
    }
    Ok(if is_sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn verdict(findings: &[Finding], repair: bool) -> String {
    let open = findings.iter().filter(|finding| !finding.is_settled()).count() as u64;
    let repairable = !repair && findings.iter().any(|finding| finding.details.contains_key("repaired"));
    match open {
        0 if findings.is_empty() => "all is well.".into(),
        0 => "everything found has been repaired.".into(),
        _ if repairable => {
            format!(
                "{}. `shardgate check --repair` mends misplaced documents and missing entries.",
                count(open, "finding")
            )
        }
        _ => format!("{} for you to look at.", count(open, "finding")),
    }
}

impl Finding {
    /// A document that was set aside still needs a person's decision.
    fn is_settled(&self) -> bool {
        self.details.get_bool("repaired").is_ok_and(|it| it)
            && self.details.get_i64("setAside").unwrap_or(0) == 0
    }

    fn line(&self) -> String {
        let subject = self.details.get_str("namespace").unwrap_or("cluster");
        let line = printable(&format!("{subject}: {}", self.description));
        match self.details.get_array("ids") {
            Ok(ids) if !ids.is_empty() => {
                format!("{line}\n  _id, for example: {}", json(Bson::from(ids.clone())))
            }
            _ => line,
        }
    }
}
