//! Rounds of load: each connection sends its next request when the last is answered.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::TryStreamExt;
use futures::future::try_join;
use futures::stream::FuturesUnordered;
use hdrhistogram::Histogram;
use shardgate_protocol::doc;
use shardgate_testkit::unique_name;

use crate::data::{Data, move_chunk};
use crate::servers::{Servers, Target};
use crate::session::{DB, Session};
use crate::usage::{cpu_time, resident_bytes};
use crate::work::{Job, Work};
use crate::workloads::Workload;

const MAX_WARM_UPS: usize = 20;

const QUIET_SPELL: Duration = Duration::from_millis(100);

/// Between the writes that run during a move.
const LIGHT_PAUSE: Duration = Duration::from_millis(4);

/// What one side did in the rounds of one workload. For a move, an operation is a megabyte and the
/// latencies are the writes'.
pub struct Tally {
    pub label: &'static str,
    /// Operations a second, for each round.
    pub rates: Vec<f64>,
    pub operations: f64,
    pub latency_micros: Histogram<u64>,
    pub router_cpu: Option<Duration>,
    pub router_bytes: Option<u64>,
    pub mongod_cpu: Duration,
}

impl Tally {
    pub fn new(label: &'static str) -> Tally {
        Tally {
            label,
            rates: Vec::new(),
            operations: 0.0,
            latency_micros: Histogram::new(3).expect("3 digits are allowed"),
            router_cpu: None,
            router_bytes: None,
            mongod_cpu: Duration::ZERO,
        }
    }

    /// The median round's.
    pub fn rate(&self) -> f64 {
        let mut rates = self.rates.clone();
        rates.sort_by(f64::total_cmp);
        (rates[(rates.len() - 1) / 2] + rates[rates.len() / 2]) / 2.0
    }
}

/// A job and the connections that run it.
pub struct Lane {
    job: Job,
    sessions: Vec<Session>,
    admin: Session,
    moves: i64,
}

impl Lane {
    pub async fn open(
        workload: &Workload,
        servers: &Servers,
        target: Rc<Target>,
        data: Data,
        majority: bool,
    ) -> Result<Lane> {
        let work = workload.work;
        let collection = if work.writes() { unique_name("written") } else { data.name() };
        let key = (target.side.name(), collection.clone());
        if !servers.loaded.borrow().contains(&key) {
            let shards = if work == Work::Move { 1 } else { servers.setup.shards };
            data.load(&collection, shards, &target).await?;
            servers.loaded.borrow_mut().insert(key);
        }
        let mut sessions = Vec::new();
        for _ in 0..workload.connections {
            sessions.push(Session::open(&target, majority).await?);
        }
        let admin = Session::open(&target, majority).await?;
        Ok(Lane {
            job: Job { work, target, data, collection, written: Cell::new(0) },
            sessions,
            admin,
            moves: 0,
        })
    }

    /// Runs spells of `length` until one is no faster than the last. A router with many shards, or
    /// with a login to make on each connection, takes seconds to fill its pools.
    pub async fn warm_up(&mut self, length: Duration) -> Result<()> {
        let (mut last, latencies) = (0.0, &mut Tally::new("").latency_micros);
        for _ in 0..MAX_WARM_UPS {
            let end = Instant::now() + length;
            let (_, rate) = drive(&self.job, &mut self.sessions, latencies, || Instant::now() < end).await?;
            if rate <= last * 1.03 {
                break;
            }
            last = rate;
        }
        Ok(())
    }

    pub async fn round(&mut self, length: Duration, tally: &mut Tally) -> Result<()> {
        let target = self.job.target.clone();
        let cpu = || anyhow::Ok((cpu_time(target.router.as_slice())?, cpu_time(&target.mongods)?));
        let (before, start) = (cpu()?, Instant::now());
        let (operations, rate) = if self.job.work == Work::Move {
            self.move_under_writes(&mut tally.latency_micros).await?
        } else {
            drive(&self.job, &mut self.sessions, &mut tally.latency_micros, || start.elapsed() < length)
                .await?
        };
        let after = cpu()?;
        tally.rates.push(rate);
        tally.operations += operations;
        tally.mongod_cpu += after.1 - before.1;
        if let Some(router) = target.router {
            *tally.router_cpu.get_or_insert_default() += after.0 - before.0;
            tally.router_bytes = tally.router_bytes.max(Some(resident_bytes(router)?));
        }
        Ok(())
    }

    /// Waits for its shards to end what they do behind a round of writes, which would slow the next side.
    pub async fn settle(&self, longest: Duration) -> Result<()> {
        let (mongods, end) = (&self.job.target.mongods, Instant::now() + longest);
        while self.job.work.writes() && Instant::now() < end {
            let before = cpu_time(mongods)?;
            tokio::time::sleep(QUIET_SPELL).await;
            if cpu_time(mongods)? - before <= QUIET_SPELL / 10 {
                break;
            }
        }
        Ok(())
    }

    pub async fn close(mut self) -> Result<()> {
        if self.job.work.writes() {
            self.job.audit(&mut self.admin).await?;
            self.admin.run(doc! { "drop" => self.job.collection }).await?;
        }
        Ok(())
    }

    /// Gives the megabytes moved and cleaned up, and their rate.
    async fn move_under_writes(&mut self, latencies: &mut Histogram<u64>) -> Result<(f64, f64)> {
        self.moves += 1;
        let command =
            move_chunk(&format!("{DB}.{}", self.job.collection), &doc! { "_id" => 0 }, self.moves % 2);
        let (start, took) = (Instant::now(), Cell::new(None));
        let moving = async { self.admin.admin(command).await.map(|_| took.set(Some(start.elapsed()))) };
        try_join(moving, drive(&self.job, &mut self.sessions, latencies, || took.get().is_none())).await?;
        let megabytes = self.job.data.documents as f64 * self.job.data.bytes as f64 / 1e6;
        Ok((megabytes, megabytes / took.get().unwrap_or_default().as_secs_f64()))
    }
}

/// Runs the job on every session while `going` holds, and gives the operations and their rate.
///
/// A session finishes the operation that it is in, and is rated over its own time, so that neither
/// long operations nor one straggler skew the result.
async fn drive(
    job: &Job,
    sessions: &mut [Session],
    latencies: &mut Histogram<u64>,
    going: impl Fn() -> bool,
) -> Result<(f64, f64)> {
    let (start, latencies, going) = (Instant::now(), &RefCell::new(latencies), &going);
    let runs = sessions.iter_mut().map(|session| async move {
        let mut operations = 0.0;
        loop {
            let sent = Instant::now();
            job.operate(session).await?;
            latencies.borrow_mut().record(sent.elapsed().as_micros() as u64)?;
            operations += 1.0;
            if !going() {
                return anyhow::Ok((operations, operations / start.elapsed().as_secs_f64()));
            }
            if job.work == Work::Move {
                tokio::time::sleep(LIGHT_PAUSE).await;
            }
        }
    });
    let runs: Vec<(f64, f64)> = runs.collect::<FuturesUnordered<_>>().try_collect().await?;
    Ok(runs.into_iter().fold((0.0, 0.0), |sum, run| (sum.0 + run.0, sum.1 + run.1)))
}
