//! The table of commands. A command that isn't listed is refused, so nothing reaches a shard by accident.

mod aliases;
mod listing;
mod operations;
mod passthrough;
mod refused;
mod server;
mod sessions;
mod stats;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use futures::future::BoxFuture;
use shardgate_protocol::{Code, Document, Error, Result, doc};

pub(crate) use aliases::respell;
pub(crate) use operations::present_operation;
pub(crate) use passthrough::on_any_shard;
pub(crate) use server::server_info;

use crate::{Request, aggregate, auth, cluster, cursor, front, read, transaction, write};

const AREAS: &[&[Spec]] = &[
    crate::advice::COMMANDS,
    crate::inspect::COMMANDS,
    aggregate::COMMANDS,
    auth::COMMANDS,
    cluster::COMMANDS,
    cursor::COMMANDS,
    front::COMMANDS,
    crate::index::COMMANDS,
    listing::COMMANDS,
    crate::load::COMMANDS,
    operations::COMMANDS,
    passthrough::COMMANDS,
    read::COMMANDS,
    server::COMMANDS,
    sessions::COMMANDS,
    stats::COMMANDS,
    transaction::COMMANDS,
    write::COMMANDS,
];

pub(crate) type Handler = fn(Arc<Request>) -> BoxFuture<'static, Result<Document>>;

pub(crate) struct Spec {
    pub name: &'static str,
    pub needs: Needs,
    pub handler: Handler,
    /// It changes nothing (a last `$out` or `$merge` aside), so it is stopped when its client
    /// disconnects or its time runs out.
    pub reads: bool,
    pub admin_only: bool,
    /// A transaction may run it. Metrics and the slow-request log take these to be the commands for data.
    pub in_transactions: bool,
}

/// What the proxy checks before a handler runs, where the shards require a login.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Needs {
    Nothing,
    /// Any user. Either that is all `mongod` asks, or the handler runs it as the user and `mongod` decides.
    Login,
    /// This privilege action on the cluster.
    Cluster(&'static str),
    /// This action on the request's database.
    Database(&'static str),
    /// This action on the collection that the first field names.
    Collection(&'static str),
    /// This action on the `db` or `db.collection` that the first field names.
    Namespace(&'static str),
}

impl Spec {
    pub const fn new(name: &'static str, needs: Needs, handler: Handler) -> Spec {
        Spec { name, needs, handler, reads: false, admin_only: false, in_transactions: false }
    }

    pub const fn reads(self) -> Spec {
        Spec { reads: true, ..self }
    }

    pub const fn admin_only(self) -> Spec {
        Spec { admin_only: true, ..self }
    }

    pub const fn in_transactions(self) -> Spec {
        Spec { in_transactions: true, ..self }
    }
}

pub(crate) fn all() -> impl Iterator<Item = &'static Spec> {
    AREAS.iter().copied().flatten()
}

pub(crate) fn find(name: &str) -> Result<&'static Spec> {
    static BY_NAME: LazyLock<HashMap<&str, &Spec>> =
        LazyLock::new(|| all().map(|spec| (spec.name, spec)).collect());
    BY_NAME.get(name).copied().ok_or_else(|| {
        refused::explain(name).unwrap_or_else(|| {
            let shown: String = name.chars().take(100).collect();
            Error::new(Code::COMMAND_NOT_FOUND, format!("no such command: '{shown}'"))
        })
    })
}

/// Whether a command is part of Stable API version 1.
pub(crate) fn is_stable(name: &str) -> bool {
    #[rustfmt::skip]
    const STABLE: &[&str] = &[
        "abortTransaction", "aggregate", "authenticate", "bulkWrite", "collMod", "commitTransaction", "count",
        "create", "createIndexes", "delete", "drop", "dropDatabase", "dropIndexes", "endSessions", "explain", "find",
        "findAndModify", "getMore", "hello", "insert", "killCursors", "listCollections", "listDatabases",
        "listIndexes", "ping", "refreshSessions", "saslContinue", "saslStart", "update",
    ];
    STABLE.contains(&name)
}

/// `{ok: 1}`.
pub(crate) fn ok() -> Document {
    doc! { "ok" => 1.0 }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeSet, HashSet};

    #[test]
    fn no_command_is_listed_twice() {
        let mut seen = HashSet::new();
        let names = super::all().map(|spec| spec.name).chain(super::refused::names());
        assert_eq!(names.filter(|name| !seen.insert(*name)).collect::<Vec<_>>(), [""; 0]);
    }

    #[test]
    fn the_compatibility_table_lists_exactly_these_commands() {
        let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/compatibility.md"))
            .unwrap();
        let mut listed = BTreeSet::new();
        for row in page.lines() {
            if let ["", commands, status, ..] = row.split('|').map(str::trim).collect::<Vec<_>>()[..] {
                let names = commands.split('`').skip(1).step_by(2);
                listed.extend(names.map(|name| (name.to_lowercase(), status == "Refused")));
            }
        }
        let answered = super::all().map(|spec| (spec.name.to_lowercase(), false));
        let known = answered.chain(super::refused::names().map(|name| (name.to_lowercase(), true))).collect();
        assert_eq!(listed.symmetric_difference(&known).next(), None);
    }
}
