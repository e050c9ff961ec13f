//! The rows of the benchmark.

use std::rc::Rc;

use anyhow::Result;

use crate::data::{Data, Index, Key};
use crate::servers::{Servers, Setup, Side, Target};
use crate::work::Work;

#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    pub about: &'static str,
    pub work: Work,
    pub connections: usize,
    pub data: Data,
    pub setup: Setup,
    pub against: Against,
}

/// What Shardgate is compared with: the other sides, or itself without one thing.
#[derive(Clone, Copy)]
pub enum Against {
    Others,
    FewChunks,
    MetricsOff,
    LocalIndex,
}

const PLAIN: Setup = Setup { secure: false, shards: 2, standalone: false };
const SECURE: Setup = Setup { secure: true, ..PLAIN };
const EIGHT: Setup = Setup { shards: 8, ..PLAIN };

const SMALL: Data = Data { documents: 50_000, bytes: 250, key: Key::Id, index: Index::None, chunks: 0 };
const INDEXED: Data = Data { index: Index::Local, ..SMALL };
const LARGE: Data = Data { documents: 100, bytes: 1_000_000, ..SMALL };
const EMPTY: Data = Data { documents: 0, ..SMALL };

#[rustfmt::skip]
pub const WORKLOADS: &[Workload] = &[
    row("read-1",        Work::Read,         1,  INDEXED, "Point read, 1 connection"),
    row("read",          Work::Read,         64, INDEXED, "Point read, 64 connections"),
    row("read-hashed",   Work::Read,         64, Data { key: Key::HashedId, ..SMALL }, "Point read, hashed key"),
    row("read-list",     Work::List(1000),   4,  Data { key: Key::HashedId, ..SMALL }, "Find 1,000 by $in"),
    row("insert-1",      Work::Insert(1),    1,  EMPTY,   "Single insert, 1 connection"),
    row("insert",        Work::Insert(1),    64, EMPTY,   "Single insert, 64 connections"),
    row("update-1",      Work::Update(1),    1,  SMALL,   "$inc by _id, 1 connection"),
    row("update",        Work::Update(1),    64, SMALL,   "$inc by _id, 64 connections"),
    row("batch",         Work::Insert(1000), 2,  EMPTY,   "Ordered insert of 1,000"),
    row("load",          Work::Load(1000),   2,  EMPTY,   "Unordered insert of 1,000"),
    row("load-by-email", Work::Load(1000),   2,  Data { key: Key::HashedEmail, ..EMPTY }, "The same, where _id is not the key"),
    row("bulk-update",   Work::Update(100),  2,  Data { key: Key::HashedEmail, ..SMALL }, "100 $inc by _id, which is not the key"),
    row("scatter",       Work::Scatter,      64, INDEXED, "Read by another index"),
    row("top-20",        Work::Top,          16, INDEXED, "Sort and limit 20"),
    row("group",         Work::Group,        2,  INDEXED, "$group of a collection"),
    row("window",        Work::Window,       2,  INDEXED, "$setWindowFields over a tenth of a collection"),
    row("lookup",        Work::Lookup,       4,  INDEXED, "$lookup for 50 documents"),
    row("scan",          Work::Scan,         2,  INDEXED, "Scan of a collection"),
    row("read-large",    Work::Read,         4,  LARGE,   "Point read, 1 MB"),
    row("scan-large",    Work::Scan,         2,  LARGE,   "Scan of 1 MB documents"),
    row("batch-large",   Work::Insert(1000), 2,  Data { bytes: 10_000, ..EMPTY }, "Ordered insert of 1,000 of 10 kB"),
    row("move",          Work::Move,         1,  Data { bytes: 1000, ..SMALL }, "Move under light writes"),
    row("chunks",        Work::Read,         64, Data { chunks: 100_000, ..INDEXED }, "Point read, 100,000 chunks")
        .against(Against::FewChunks),
    row("metrics",       Work::Read,         64, INDEXED, "Point read, metrics on").against(Against::MetricsOff),
    row("read-secure",   Work::Read,         64, SMALL,   "Point read, login and TLS").on(SECURE),
    row("login",         Work::Login,        8,  SMALL,   "TLS handshake, login and one read").on(SECURE),
    row("index-read",    Work::Scatter,      64, Data { index: Index::Global, ..SMALL }, "Read by a global index, 8 shards")
        .on(EIGHT),
    row("index-insert",  Work::Insert(1),    64, Data { index: Index::Global, ..EMPTY }, "Insert with a global index")
        .on(EIGHT).against(Against::LocalIndex),
];

const fn row(
    name: &'static str,
    work: Work,
    connections: usize,
    data: Data,
    about: &'static str,
) -> Workload {
    Workload { name, about, work, connections, data, setup: PLAIN, against: Against::Others }
}

impl Workload {
    const fn on(self, setup: Setup) -> Workload {
        Workload { setup, ..self }
    }

    const fn against(self, against: Against) -> Workload {
        Workload { against, ..self }
    }

    /// Each one's label, where its requests go and what they find there. Shardgate comes last.
    pub async fn contenders(&self, servers: &Servers) -> Result<Vec<(&'static str, Rc<Target>, Data)>> {
        let as_is = |target: &Rc<Target>| (target.side.name(), target.clone(), self.data);
        let Some(shardgate) = servers.target(Side::Shardgate) else {
            return Ok(self.others(servers).map(as_is).collect());
        };
        let mut contenders = match self.against {
            Against::Others => self.others(servers).map(as_is).collect(),
            Against::FewChunks => vec![("few chunks", shardgate.clone(), Data { chunks: 0, ..self.data })],
            Against::LocalIndex => {
                vec![("local index", shardgate.clone(), Data { index: Index::Local, ..self.data })]
            }
            Against::MetricsOff => vec![("metrics off", servers.proxy_without_metrics().await?, self.data)],
        };
        contenders.push(as_is(shardgate));
        Ok(contenders)
    }

    fn others<'a>(&self, servers: &'a Servers) -> impl Iterator<Item = &'a Rc<Target>> {
        let sides: &[Side] = match (self.against, self.work) {
            (Against::Others, Work::Move) => &[Side::Mongos],
            (Against::Others, _) => &[Side::Direct, Side::Mongos],
            _ => &[],
        };
        sides.iter().filter_map(|&side| servers.target(side))
    }
}
