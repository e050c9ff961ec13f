//! `shardgate advise`.

use std::fmt::{self, Display, Formatter};

use anyhow::{Result, bail, ensure};
use bson::{Bson, Document, doc};
use clap::Args;
use indicatif::{HumanBytes, HumanCount};
use serde::Deserialize;

use super::text::{Table, bar, count, json, percent, printable};
use super::{Admin, CommonArgs, print_json};
use crate::process::say;

/// Obstacles that no command of ours removes.
const BLOCKING: [&str; 2] = ["capped", "arrays"];
/// Those that `force: true` overrides.
const FORCEABLE: [&str; 2] = ["changeStreams", "transactions"];
/// Warnings that make a key unfit, whatever its rank.
const GRAVE: [&str; 3] = ["monotonic", "fewValues", "skewed"];

#[derive(Args)]
pub struct AdviseArgs {
    #[arg(value_name = "DB.COLLECTION")]
    namespace: String,
    /// A key to judge, such as '{user: 1}' or 'region,user:hashed'; repeat the flag for several
    /// [default: those that the queries, indexes and documents suggest]
    #[arg(long = "key", env = "SHARDGATE_KEY", value_name = "KEY", hide_env_values = true, value_parser = parse_key)]
    keys: Vec<Document>,
    /// How many shards to draw the spread for [default: 4, or the cluster's number if greater]
    #[arg(long, env = "SHARDGATE_SPREAD_OVER", value_name = "N", value_parser = clap::value_parser!(i32).range(2..=64))]
    spread_over: Option<i32>,
    #[command(flatten)]
    common: CommonArgs,
}

pub async fn run(args: AdviseArgs) -> Result<()> {
    ensure!(args.namespace.contains('.'), "name the collection with its database, as in shop.orders");
    let command = doc! { "shardgateAdvise": args.namespace, "keys": args.keys, "shards": args.spread_over };
    let reply = Admin::connect(&args.common.uri).await?.run(command).await?;
    if args.common.json {
        print_json(reply);
    } else {
        say(bson::deserialize_from_document::<Advice>(reply)?.to_string().trim_end());
    }
    Ok(())
}

/// Takes JSON, the shell's looser form of it, or the same without braces and `: 1`.
fn parse_key(text: &str) -> Result<Document> {
    let bare = |text: &str| text.trim().trim_matches(['"', '\'']).to_owned();
    let inner = text.trim().strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).unwrap_or(text);
    let mut key = Document::new();
    for field in inner.split(',') {
        let (path, kind) = field.rsplit_once(':').unwrap_or((field, "1"));
        let kind = match &*bare(kind) {
            "1" => Bson::from(1),
            "-1" => Bson::from(-1),
            "hashed" => Bson::from("hashed"),
            _ => bail!("each field takes 1, -1 or hashed, as in {{region: 1, user: \"hashed\"}}"),
        };
        if bare(path).is_empty() || path.contains(['{', '}']) || key.insert(bare(path), kind).is_some() {
            bail!("name each field once, as in {{region: 1, user: 1}}");
        }
    }
    Ok(key)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Advice {
    ns: String,
    sharded_by: Option<Document>,
    documents: u64,
    bytes: u64,
    sampled: u64,
    queries: u64,
    candidates: Vec<Candidate>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Candidate {
    key: Document,
    distinct_values: u64,
    most_common_share: f64,
    monotonic: Option<bool>,
    queries: Option<Queries>,
    strategy: String,
    reason: String,
    data_spread: Vec<f64>,
    insert_spread: Option<Vec<f64>>,
    warnings: Vec<Remark>,
    obstacles: Vec<Remark>,
    create_index: Option<Index>,
}

#[derive(Deserialize)]
struct Queries {
    one: f64,
    some: f64,
}

#[derive(Deserialize)]
struct Remark {
    #[serde(rename = "type")]
    kind: String,
    description: String,
}

#[derive(Deserialize)]
struct Index {
    key: Document,
    options: Document,
}

impl Display for Advice {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (name, documents) = (printable(&self.ns), count(self.documents, "document"));
        writeln!(
            f,
            "{name}: {documents}, {}; {} sampled.",
            HumanBytes(self.bytes),
            HumanCount(self.sampled)
        )?;
        if let Some(key) = &self.sharded_by {
            writeln!(f, "It is sharded by {}.", json(key))?;
        }
        match self.queries {
            0 => writeln!(
                f,
                "No queries seen yet. Send your application through the proxy first, and they will count."
            )?,
            queries => writeln!(f, "Queries seen: {}.", HumanCount(queries))?,
        }
        writeln!(f, "\n{}", self.ranking())?;
        let Some((best, others)) = self.candidates.split_first() else { return Ok(()) };
        let faults = |it: &'_ Candidate| {
            let obstacles =
                it.obstacles.iter().filter(|it| it.kind != "missingIndex" && !FORCEABLE.contains(&&*it.kind));
            // The table already shows where queries would go.
            let lines = it.warnings.iter().filter(|it| it.kind != "broadcast").chain(obstacles);
            Vec::from_iter(
                lines.map(|remark| format!("  {}: {}", json(&it.key), printable(&remark.description))),
            )
        };
        let faults: Vec<String> = others.iter().flat_map(faults).collect();
        if !faults.is_empty() {
            writeln!(f, "Warnings\n{}\n", faults.join("\n"))?;
        }
        best.describe(f)?;
        self.commands(best, f)
    }
}

impl Advice {
    fn ranking(&self) -> Table<6> {
        let mut table = Table::new(["", "KEY", "VALUES", "COMMONEST", "MONOTONIC", "QUERIES TO ONE SHARD"]);
        for (candidate, rank) in self.candidates.iter().zip(1..) {
            let queries = match candidate.queries {
                Some(Queries { one, some }) if some >= 0.005 => {
                    format!("{} (+{} narrowed)", percent(one), percent(some))
                }
                Some(Queries { one, .. }) => percent(one),
                None => "?".into(),
            };
            table.row([
                &format!("{rank}."),
                &json(&candidate.key),
                &HumanCount(candidate.distinct_values).to_string(),
                &percent(candidate.most_common_share),
                candidate.monotonic.map_or("?", |monotonic| if monotonic { "yes" } else { "no" }),
                &queries,
            ]);
        }
        table
    }

    fn commands(&self, best: &Candidate, f: &mut Formatter<'_>) -> fmt::Result {
        if self.sharded_by.as_ref().is_some_and(|old| old.iter().eq(&best.key)) {
            return writeln!(f, "That is the key that it has.");
        }
        if any_of(&best.obstacles, &BLOCKING) || any_of(&best.warnings, &GRAVE) {
            return writeln!(f, "Don't shard by it. Try other fields, or several together, with --key.");
        }
        let (db, collection) = self.ns.split_once('.').unwrap_or_default();
        writeln!(f, "To shard by it, run in mongosh:\n")?;
        if let Some(Index { key, options }) = &best.create_index {
            let options = if options.is_empty() { String::new() } else { format!(", {}", json(options)) };
            let collection = format!("db.getSiblingDB({}).getCollection({})", json(db), json(collection));
            writeln!(f, "  {collection}.createIndex({}{options})", json(key))?;
        }
        let (namespace, key) = (json(&self.ns), json(&best.key));
        let is_extended =
            |old: &Document| old.len() < best.key.len() && old.iter().zip(&best.key).all(|(a, b)| a == b);
        match &self.sharded_by {
            Some(old) if is_extended(old) => {
                return writeln!(
                    f,
                    "  db.adminCommand({{refineCollectionShardKey: {namespace}, key: {key}}})"
                );
            }
            Some(_) => writeln!(
                f,
                "  db.adminCommand({{unshardCollection: {namespace}}})  // one shard must have room for all of it"
            )?,
            None => {}
        }
        writeln!(f, "  sh.shardCollection({namespace}, {key})")?;
        if self.sharded_by.is_none() && any_of(&best.obstacles, &FORCEABLE) {
            writeln!(
                f,
                "\nThat is refused for now. If the application can do without what is named above:\n"
            )?;
            writeln!(f, "  db.adminCommand({{shardCollection: {namespace}, key: {key}, force: true}})")?;
        }
        Ok(())
    }
}

impl Candidate {
    fn describe(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let is_possible = !any_of(&self.obstacles, &BLOCKING);
        writeln!(f, "Best: {}", json(&self.key))?;
        if is_possible {
            writeln!(f, "  {} suits it: {}.", capitalised(&self.strategy), self.reason)?;
        }
        for (label, remarks) in [("Warning", &self.warnings), ("In the way", &self.obstacles)] {
            remarks
                .iter()
                .try_for_each(|remark| writeln!(f, "  {label}: {}.", printable(&remark.description)))?;
        }
        let drawn =
            |share: Option<&f64>| share.map_or("?".into(), |&it| format!("{} {:>4}", bar(it), percent(it)));
        let mut table = Table::new(["SHARD", "EXPECTED DATA", "NEW INSERTS"]);
        for (place, share) in self.data_spread.iter().enumerate() {
            let inserts = self.insert_spread.as_ref().and_then(|shares| shares.get(place));
            table.row([&(place + 1).to_string(), &drawn(Some(share)), &drawn(inserts)]);
        }
        if is_possible { writeln!(f, "\n{table}") } else { writeln!(f) }
    }
}

fn any_of(remarks: &[Remark], kinds: &[&str]) -> bool {
    remarks.iter().any(|remark| kinds.contains(&&*remark.kind))
}

fn capitalised(word: &str) -> String {
    word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_may_be_written_three_ways() {
        for text in [r#"{"a.b": 1, "c": "hashed"}"#, "{ 'a.b': 1, c: 'hashed' }", "a.b,c:hashed"] {
            assert_eq!(parse_key(text).unwrap().to_string(), doc! { "a.b": 1, "c": "hashed" }.to_string());
        }
        assert!(["", "{}", "a:2", "a,a", "{a: 1"].into_iter().all(|text| parse_key(text).is_err()));
    }
}
