//! Which of a proxy's writes to global indexes have ended: `{_id: member, last, running, format}`.
//!
//! An entry names the write that claimed it, and can be taken over only once that has ended. One record
//! tells this for all of a proxy's entries. An old or a lost one is still true: it only tells of fewer writes.

use shardgate_protocol::{Doc, Error, INTERNAL_DB, Id, Result, cursor, doc};

use super::{FORMAT, check_format, damaged, find_here};
use crate::Server;

const LEASES: &str = "leases";

/// Every lease up to `last` has ended, but for those that are `running`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ended {
    pub last: i64,
    /// In ascending order.
    pub running: Vec<i64>,
}

impl Ended {
    pub const ALL: Ended = Ended { last: i64::MAX, running: Vec::new() };

    pub fn includes(&self, number: i64) -> bool {
        number <= self.last && self.running.binary_search(&number).is_err()
    }

    /// Takes in another account of the same proxy's leases, from any time.
    pub fn merge(&mut self, other: &Ended) {
        let mut running = [&self.running[..], &other.running].concat();
        running.retain(|&number| !self.includes(number) && !other.includes(number));
        running.sort_unstable();
        running.dedup();
        *self = Ended { last: self.last.max(other.last), running };
    }
}

pub async fn write(server: &Server, member: Id, ended: &Ended) -> Result<()> {
    let record = doc! { "last" => ended.last, "running" => ended.running, "format" => FORMAT };
    let updates = [doc! { "q" => doc! { "_id" => member }, "u" => record, "upsert" => true }];
    let update = doc! { "update" => LEASES, "updates" => updates, "writeConcern" => doc! { "w" => 1 }, "$db" => INTERNAL_DB };
    Error::check_write(server.run(update).await?.doc())
}

pub async fn read(server: &Server, member: Id) -> Result<Ended> {
    let reply = server.run(find_here(LEASES, member)).await?;
    let Some(record) = cursor::first(&reply) else { return Ok(Ended::default()) };
    check_format(LEASES, record)?;
    let numbers = |all: Doc<'_>| all.values().map(|number| number.as_i64()).collect::<Option<_>>();
    let read =
        || Some(Ended { last: record.get_i64("last")?, running: numbers(record.get_array("running")?)? });
    read().ok_or_else(|| damaged(LEASES))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_accounts_merge_into_what_either_tells() {
        let account = |(last, bits): (i64, u32)| Ended {
            last,
            running: (1..=last).filter(|n| bits >> (n - 1) & 1 == 1).collect(),
        };
        let all = Vec::from_iter(
            (0..=4).flat_map(|last| (0..1 << last).map(move |bits| (last, bits))).map(account),
        );
        for (one, other) in all.iter().flat_map(|one| all.iter().map(move |other| (one, other))) {
            let mut both = one.clone();
            both.merge(other);
            assert!(
                (1..=5).all(|n| both.includes(n) == (one.includes(n) || other.includes(n))),
                "{one:?} {other:?}"
            );
        }
    }
}
