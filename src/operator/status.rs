//! `shardgate status`.

use std::fmt::{self, Display, Formatter};
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use bson::{Document, doc};
use clap::Args;
use indicatif::{HumanBytes, HumanCount, HumanDuration};
use serde::Deserialize;

use super::text::{Table, bar, count, json, percent, printable};
use super::{Admin, CommonArgs};

const REFRESH: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
/// The largest collections are listed; `--json` has all.
const COLLECTIONS: usize = 10;

#[derive(Args)]
pub struct StatusArgs {
    #[command(flatten)]
    common: CommonArgs,
    /// Show it again every two seconds
    #[arg(long, env = "SHARDGATE_WATCH", value_parser = clap::builder::BoolishValueParser::new())]
    watch: bool,
}

pub async fn run(StatusArgs { common, watch }: StatusArgs) -> Result<()> {
    let admin = Admin::connect(&common.uri).await?;
    let clear = if watch && !common.json && io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
    loop {
        let text = match (admin.run(doc! { "shardgateStatus": 1 }).await, common.json) {
            (Ok(reply), true) => json(reply),
            (Ok(reply), false) => bson::deserialize_from_document::<Status>(reply)?.to_string(),
            (Err(error), _) if !watch => return Err(error),
            (Err(error), true) => json(doc! { "error": error.to_string() }),
            (Err(error), false) => format!("error: {error}"),
        };
        if writeln!(io::stdout(), "{clear}{}", text.trim_end()).is_err() || !watch {
            return Ok(());
        }
        tokio::time::sleep(REFRESH).await;
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    balancer: bool,
    shards: Vec<Shard>,
    collections: Vec<Collection>,
    members: Vec<Member>,
    config_nodes: Vec<Node>,
    moves: Vec<Move>,
    operations: Vec<String>,
    direct_clients: Vec<DirectClient>,
    blockers: Vec<String>,
    hot_spots: Vec<HotSpot>,
}

#[derive(Deserialize)]
struct Shard {
    name: String,
    host: String,
    version: String,
    error: Option<String>,
    adopted: bool,
    draining: bool,
    zones: Vec<String>,
    chunks: u64,
    documents: Option<u64>,
    bytes: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Collection {
    ns: String,
    key: Option<Document>,
    balanced: bool,
    building_index: bool,
    jumbo_chunks: u64,
    shards: Vec<Part>,
}

#[derive(Deserialize)]
struct Part {
    name: String,
    chunks: u64,
    bytes: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Member {
    role: String,
    address: String,
    active: bool,
    connected: Option<bool>,
    connections: Option<u64>,
}

#[derive(Deserialize)]
struct Node {
    address: String,
    leader: bool,
    voter: bool,
    error: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Move {
    ns: String,
    from: String,
    /// A clean-up has none.
    to: Option<String>,
    phase: String,
    documents: u64,
    bytes: u64,
    total_bytes: Option<u64>,
    seconds: f64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DirectClient {
    shard: String,
    address: String,
    application: String,
    blocks_moves: bool,
}

#[derive(Deserialize)]
struct HotSpot {
    ns: String,
    message: String,
    remedy: String,
}

impl Display for Status {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.shards(f)?;
        self.collections(f)?;
        self.processes(f)?;
        self.moves(f)?;
        let troubles = self.troubles();
        if !troubles.is_empty() {
            writeln!(f, "Needs attention")?;
        }
        troubles.iter().try_for_each(|trouble| writeln!(f, "  - {}", printable(trouble)))
    }
}

impl Status {
    fn shards(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.shards.is_empty() {
            return writeln!(f, "No shards yet. Add one with sh.addShard(\"host:port\").\n");
        }
        let total: u64 = self.shards.iter().filter_map(|shard| shard.bytes).sum();
        let mut table = Table::new(["SHARD", "DATA", "", "DOCUMENTS", "CHUNKS", "SERVER", ""]);
        for shard in &self.shards {
            let marks =
                [("DOWN", shard.error.is_some()), ("draining", shard.draining), ("adopted", shard.adopted)];
            let marks = marks.into_iter().filter(|(_, holds)| *holds).map(|(mark, _)| mark.to_owned());
            let marks: Vec<String> =
                marks.chain(shard.zones.iter().map(|zone| format!("zone {zone}"))).collect();
            table.row([
                &shard.name,
                &bar(shard.bytes.unwrap_or(0) as f64 / total.max(1) as f64),
                &size(shard.bytes),
                &shard.documents.map_or("?".into(), |documents| HumanCount(documents).to_string()),
                &HumanCount(shard.chunks).to_string(),
                &format!("{} ({})", shard.host, shard.version),
                &marks.join(", "),
            ]);
        }
        writeln!(f, "{table}")
    }

    fn collections(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.collections.is_empty() {
            return writeln!(
                f,
                "No collection is sharded. `shardgate advise DB.COLLECTION` suggests a key.\n"
            );
        }
        let mut largest =
            Vec::from_iter(self.collections.iter().map(|collection| (collection.bytes(), collection)));
        largest.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
        let mut table = Table::new(["COLLECTION", "KEY", "DATA", "CHUNKS", "SPREAD"]);
        for (bytes, collection) in largest.iter().take(COLLECTIONS) {
            let share = |part: &Part| match (part.bytes, bytes.filter(|total| *total > 0)) {
                (Some(bytes), Some(total)) => {
                    format!("{} {}", part.name, percent(bytes as f64 / total as f64))
                }
                _ => part.name.clone(),
            };
            let mut spread: Vec<String> = collection.shards.iter().map(share).collect();
            spread.extend((!collection.balanced).then(|| "balancing off".into()));
            spread.extend(collection.building_index.then(|| "building a global index".into()));
            let mut chunks = HumanCount(collection.shards.iter().map(|part| part.chunks).sum()).to_string();
            if collection.jumbo_chunks > 0 {
                chunks += &format!(" ({} jumbo)", collection.jumbo_chunks);
            }
            let key = collection.key.clone().map_or("unsharded".into(), json);
            table.row([&collection.ns, &key, &size(*bytes), &chunks, &spread.join(", ")]);
        }
        write!(f, "{table}")?;
        if largest.len() > COLLECTIONS {
            writeln!(f, "  and {} smaller; --json lists them", largest.len() - COLLECTIONS)?;
        }
        writeln!(f)
    }

    fn processes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(["ROLE", "ADDRESS", "STATE"]);
        let mut members = Vec::from_iter(&self.members);
        members.sort_by_key(|member| (member.role != "proxy", &member.address));
        for member in members {
            let state = match (member.connected, member.connections) {
                (Some(false), _) => "SILENT".into(),
                (_, Some(connections)) => count(connections, "connection"),
                (None, _) => "unknown".into(),
                _ => if member.active { "active" } else { "standing by" }.into(),
            };
            table.row([&member.role, &member.address, &state]);
        }
        for node in &self.config_nodes {
            let state = match node {
                Node { error: Some(_), .. } => "DOWN",
                Node { leader: true, .. } => "leader",
                Node { voter: true, .. } => "follower",
                _ => "catching up",
            };
            table.row(["config", &node.address, state]);
        }
        writeln!(f, "{table}")
    }

    fn moves(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let balancer = if self.balancer { "on" } else { "off" };
        writeln!(
            f,
            "The balancer is {balancer}.{}",
            if self.moves.is_empty() { " Nothing is moving." } else { "" }
        )?;
        let commands = self.operations.iter().filter(|name| !name.starts_with('_'));
        let commands = Vec::from_iter(commands.map(String::as_str)).join(", ");
        if !commands.is_empty() {
            writeln!(f, "Under way: {}.", printable(&commands))?;
        }
        let mut table = Table::new(["MOVING", "SHARDS", "PROGRESS", "", "STEP"]);
        for it in &self.moves {
            let shards =
                it.to.as_ref().map_or(format!("clean-up on {}", it.from), |to| format!("{} → {to}", it.from));
            table.row([&it.ns, &shards, &it.share().map(bar).unwrap_or_default(), &it.progress(), &it.phase]);
        }
        if self.moves.is_empty() { writeln!(f) } else { writeln!(f, "\n{table}") }
    }

    fn troubles(&self) -> Vec<String> {
        let shards = self
            .shards
            .iter()
            .filter_map(|it| Some(format!("shard {} is down: {}", it.name, it.error.as_ref()?)));
        let nodes = self.config_nodes.iter();
        let nodes = nodes
            .filter_map(|it| Some(format!("config node {} is down: {}", it.address, it.error.as_ref()?)));
        let silent = self.members.iter().filter(|member| member.connected == Some(false));
        let silent =
            silent.map(|it| format!("the config store does not hear from {} {}", it.role, it.address));
        let direct = self.direct_clients.iter().map(|DirectClient { shard, address, application, blocks_moves }| {
            let effect = match blocks_moves {
                true => "the balancer takes nothing off that shard until it uses a proxy",
                false => "it may see only part of the data, and what it writes may need `shardgate check --repair`",
            };
            format!("{application:?} at {address} is connected directly to shard {shard}; {effect}")
        });
        let hot = self.hot_spots.iter().map(|it| format!("{}: {}; {}", it.ns, it.message, it.remedy));
        shards
            .chain(nodes)
            .chain(silent)
            .chain(self.blockers.iter().cloned())
            .chain(direct)
            .chain(hot)
            .collect()
    }
}

impl Collection {
    fn bytes(&self) -> Option<u64> {
        self.shards.iter().map(|part| part.bytes).sum()
    }
}

impl Move {
    fn share(&self) -> Option<f64> {
        self.total_bytes.filter(|total| *total > 0).map(|total| self.bytes as f64 / total as f64)
    }

    fn progress(&self) -> String {
        let (Some(share), Some(total)) = (self.share(), self.total_bytes) else {
            return count(self.documents, "document");
        };
        let done = format!("{} of {}", HumanBytes(self.bytes), HumanBytes(total));
        match Duration::try_from_secs_f64(self.seconds * (1.0 - share) / share) {
            Ok(left) if share < 1.0 => format!("{done}, {} left", HumanDuration(left)),
            _ => done,
        }
    }
}

fn size(bytes: Option<u64>) -> String {
    bytes.map_or("?".into(), |bytes| HumanBytes(bytes).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_left_follows_the_rate_so_far() {
        let progress = |bytes: i64| {
            let fields = doc! {
                "ns": "a.b", "from": "s0", "phase": "", "documents": 1, "bytes": bytes, "totalBytes": 4096, "seconds": 10.0,
            };
            bson::deserialize_from_document::<Move>(fields).unwrap().progress()
        };
        assert_eq!(progress(1024), "1.00 KiB of 4.00 KiB, 30 seconds left");
        assert_eq!([progress(0), progress(4096)], ["0 B of 4.00 KiB", "4.00 KiB of 4.00 KiB"]);
    }
}
