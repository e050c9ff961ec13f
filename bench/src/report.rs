//! The results as Markdown tables.

use std::fmt;
use std::time::Duration;

use crate::load::Tally;
use crate::servers::Side;
use crate::work::Work;
use crate::workloads::Workload;

pub struct Row {
    pub workload: Workload,
    pub tallies: Vec<Tally>,
}

impl Row {
    pub fn side(&self, side: Side) -> Option<&Tally> {
        self.tallies.iter().find(|tally| tally.label == side.name())
    }

    pub fn rate(&self, tally: &Tally) -> String {
        format!("{}{}", figure(tally.rate()), if self.workload.work == Work::Move { " MB" } else { "" })
    }
}

const COLUMNS: [&str; 10] = [
    "Workload",
    "Side",
    "A second",
    "Spread",
    "p50 ms",
    "p99 ms",
    "Max ms",
    "Router µs",
    "mongod µs",
    "Router MB",
];

pub fn header() -> String {
    table_head(COLUMNS)
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for tally in &self.tallies {
            let (least, most) =
                tally.rates.iter().fold((f64::MAX, 0.0f64), |(a, b), &rate| (a.min(rate), b.max(rate)));
            let each = |cpu| figure(micros_each(tally, cpu));
            let cells = [
                self.workload.name.into(),
                tally.label.into(),
                self.rate(tally),
                format!("{:.0}%", (most - least) / tally.rate() * 100.0),
                figure(millis(tally, 0.5)),
                figure(millis(tally, 0.99)),
                figure(millis(tally, 1.0)),
                tally.router_cpu.map(each).unwrap_or_default(),
                each(tally.mongod_cpu),
                tally.router_bytes.map(|bytes| figure(bytes as f64 / 1e6)).unwrap_or_default(),
            ];
            writeln!(f, "{}", line(cells))?;
        }
        Ok(())
    }
}

/// Each of Shardgate's figures divided by the other side's.
pub fn ratios(rows: &[Row]) -> String {
    let mut table = table_head(["Workload", "Against", "Throughput", "p99", "Max", "Router CPU", "Memory"]);
    for row in rows {
        let Some(ours) = row.side(Side::Shardgate) else { continue };
        for other in row.tallies.iter().filter(|other| other.label != ours.label) {
            let ratio = |of: fn(&Tally) -> Option<f64>| match of(ours).zip(of(other)) {
                Some((ours, theirs)) if theirs > 0.0 => format!("{:.2}x", ours / theirs),
                _ => String::new(),
            };
            table.push('\n');
            table += &line([
                row.workload.name.into(),
                other.label.into(),
                ratio(|tally| Some(tally.rate())),
                ratio(|tally| Some(millis(tally, 0.99))),
                ratio(|tally| Some(millis(tally, 1.0))),
                ratio(|tally| tally.router_cpu.map(|cpu| micros_each(tally, cpu))),
                ratio(|tally| tally.router_bytes.map(|bytes| bytes as f64)),
            ]);
        }
    }
    table
}

fn millis(tally: &Tally, quantile: f64) -> f64 {
    tally.latency_micros.value_at_quantile(quantile) as f64 / 1000.0
}

fn micros_each(tally: &Tally, cpu: Duration) -> f64 {
    cpu.as_secs_f64() * 1e6 / tally.operations
}

fn table_head<const N: usize>(names: [&str; N]) -> String {
    let rule = std::array::from_fn(|at| if at < 2 { "---" } else { "---:" }.into());
    format!("{}\n{}", line(names.map(Into::into)), line::<N>(rule))
}

/// Two names, then figures.
fn line<const N: usize>(cells: [String; N]) -> String {
    let padded = cells
        .iter()
        .enumerate()
        .map(|(at, cell)| if at < 2 { format!("{cell:12}") } else { format!("{cell:>10}") });
    format!("| {} |", padded.collect::<Vec<_>>().join(" | "))
}

/// With about three digits.
fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().take_while(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}
