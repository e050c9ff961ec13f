//! Retryable writes that share a command on a replica set.
//!
//! The command runs under a session of the proxy's, and each client's claim records its statement's name
//! there. The set applies a name at most once, so any of the statements can be sent again, and whatever goes
//! wrong, each client can go on alone.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use shardgate_backend::records::claims::Via;
use shardgate_protocol::{Code, Doc, Document, Error, Result, doc};

use super::counts;
use super::group::Group;
use super::singles::Share;
use crate::write::batch;
use crate::write::outcome::Outcome;

/// How long one statement may take by itself before it is taken to be waiting for a transaction.
const BRIEF: Duration = Duration::from_millis(20);
/// How many statements in doubt are sent at once. They take turns at the session, but not at the write concern.
const ABREAST: usize = 8;

struct Named<'a> {
    group: &'a Group<'a>,
    first: Via,
    /// Once the write concern has failed, it is not waited for again.
    concern_error: OnceLock<Document>,
}

pub(super) async fn run(group: &Group<'_>, shares: &mut [Share]) {
    let names = &group.queues().names;
    let name = names.take(Instant::now());
    let places = group.claim(Some(name.next)).await;
    let ended =
        Named { group, first: name.next, concern_error: OnceLock::new() }.settle(&places, shares).await;
    if ended.is_ok() && places.iter().all(|&place| shares[place].is_some()) {
        names.give_back(name, shares.len());
    } else {
        // Those that go on alone use the session, and the next commands would fare no better.
        group.queues().crowds.disperse(group.key(), Instant::now());
    }
}

impl Named<'_> {
    /// A reply has only the sums of the counts. Where the statements fared differently, a second lists those
    /// that changed a document. The others changed nothing, so they may as well run again, each by itself.
    async fn settle(&self, places: &[usize], shares: &mut [Share]) -> Result<()> {
        let mut open = places.to_vec();
        let mut keep = |told: Vec<(usize, Option<Outcome>)>| {
            let mut doubtful = Vec::new();
            for (place, outcome) in told {
                doubtful.extend(outcome.is_none().then_some(place));
                shares[place] = outcome.map(Ok);
            }
            doubtful
        };
        for _ in 0..2 {
            open = keep(self.exchange(open).await?);
        }
        if open.len() > places.len() / 2 {
            self.group.queues().crowds.disperse(self.group.key(), Instant::now());
        }
        for some in open.chunks(ABREAST) {
            keep(try_join_all(some.iter().map(|&place| self.exchange(vec![place]))).await?.concat());
        }
        Ok(())
    }

    /// What one reply tells of these statements. It leaves out those that would keep the others waiting.
    async fn exchange(&self, mut places: Vec<usize>) -> Result<Vec<(usize, Option<Outcome>)>> {
        let (crowds, key) = (&self.group.queues().crowds, self.group.key());
        let mut limit = Some(crowds.patience(key, Instant::now()));
        while !places.is_empty() {
            let reply = self.send(&places, self.concern_error.get().is_none(), limit).await?;
            match Late::of(&reply) {
                Some(Late::Statement) => {
                    places = self.unhindered(places).await?;
                    limit = limit.map(|limit| limit * 2);
                }
                Some(Late::Concern) => {
                    crowds.note_lag(key, Instant::now());
                    limit = None;
                }
                None => return self.read(&reply, places),
            }
        }
        Ok(Vec::new())
    }

    /// Those of the statements that wait for nothing. It runs them, but doesn't wait for the write concern.
    async fn unhindered(&self, places: Vec<usize>) -> Result<Vec<usize>> {
        let mut free = Vec::new();
        for place in places {
            let late = Late::of(&self.send(&[place], false, Some(BRIEF)).await?);
            free.extend((late != Some(Late::Statement)).then_some(place));
        }
        Ok(free)
    }

    async fn send(&self, places: &[usize], concerned: bool, limit: Option<Duration>) -> Result<Document> {
        let Named { group, first, .. } = self;
        let mut body = group.key().options.without(if concerned { &[] } else { &["writeConcern"] });
        body.put("writeConcern", (!concerned).then(|| doc! { "w" => 1 }));
        body.put("lsid", doc! { "id" => first.session });
        body.put("maxTimeMS", limit.and_then(|limit| i32::try_from(limit.as_millis()).ok()));
        let numbers = (first.txn, places.iter().map(|place| first.statement + place).collect());
        let command = batch::command(group.key().op, body, false, group.statements(places), Some(numbers));
        Ok(group.send(&command).await?)
    }

    fn read(&self, reply: &Document, places: Vec<usize>) -> Result<Vec<(usize, Option<Outcome>)>> {
        let op = self.group.key().op;
        let mut all = Outcome::read(op, reply, |at| (at < places.len()).then_some(at))?;
        if all.was_interrupted() {
            return Err(Error::new(Code::HOST_UNREACHABLE, "a shared command was interrupted"));
        }
        if let Some(error) = &all.concern_error {
            self.concern_error.get_or_init(|| error.clone());
        }
        all.concern_error = self.concern_error.get().cloned();
        let ids = reply.get_array("retriedStmtIds").unwrap_or_default().values().filter_map(|id| id.as_i64());
        let at = |id: i64| places.iter().position(|place| self.first.statement + place == id as usize);
        let each = counts::split(op, &all, places.len(), &Vec::from_iter(ids.filter_map(at)));
        Ok(places.into_iter().zip(each).collect())
    }
}

/// What was still awaited when a command's `maxTimeMS` ran out.
#[derive(PartialEq)]
pub(in crate::write) enum Late {
    Statement,
    Concern,
}

impl Late {
    pub fn of(reply: &Document) -> Option<Late> {
        let is_late = |error: Doc<'_>| error.get_i64("code") == Some(Code::MAX_TIME_MS_EXPIRED.0.into());
        if reply.get_array("writeErrors").unwrap_or_default().docs().chain([reply.doc()]).any(is_late) {
            return Some(Late::Statement);
        }
        reply.get_doc("writeConcernError").is_some_and(is_late).then_some(Late::Concern)
    }
}
