//! One operation of each kind. A reply that isn't the right one is an error, never work done.

use std::cell::Cell;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use rand::random_range;
use shardgate_protocol::{Doc, Document, doc};

use crate::data::{Data, GROUPS, email, inserted_id};
use crate::servers::Target;
use crate::session::Session;

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Read,
    /// This many documents, by one list of their `_id`s.
    List(i64),
    /// A new connection, then a read.
    Login,
    /// This many documents, in order.
    Insert(i64),
    /// This many documents, in any order.
    Load(i64),
    /// This many documents, each by a statement of its own.
    Update(i64),
    Scatter,
    Top,
    Group,
    Window,
    Lookup,
    Scan,
    /// Updates, while the whole collection moves to another shard.
    Move,
}

impl Work {
    pub fn writes(self) -> bool {
        matches!(self, Work::Insert(_) | Work::Load(_) | Work::Update(_) | Work::Move)
    }
}

/// One workload on one side.
pub struct Job {
    pub work: Work,
    pub target: Rc<Target>,
    pub data: Data,
    pub collection: String,
    /// Documents inserted, or increments made.
    pub written: Cell<i64>,
}

impl Job {
    pub async fn operate(&self, session: &mut Session) -> Result<()> {
        let any_id = |room: i64| random_range(0..=self.data.documents - room);
        match self.work {
            Work::Read => self.find_one(session, any_id(1), |id| doc! { "_id" => id }).await,
            Work::List(count) => self.list(session, count).await,
            Work::Login => {
                session.reconnect(&self.target).await?;
                self.find_one(session, any_id(1), |id| doc! { "_id" => id }).await
            }
            Work::Scatter => self.find_one(session, any_id(1), |id| doc! { "email" => email(id) }).await,
            Work::Insert(count) => self.insert(session, count, true).await,
            Work::Load(count) => self.insert(session, count, false).await,
            Work::Update(count) => self.increment(session, any_id(count), count).await,
            Work::Move => self.increment(session, any_id(1), 1).await,
            Work::Top => self.top(session, any_id(20), 20).await,
            Work::Group => self.group(session).await,
            Work::Window => self.window(session).await,
            Work::Lookup => self.lookup(session, any_id(50), 50).await,
            Work::Scan => self.scan(session).await,
        }
    }

    /// Checks that each acknowledged write is there, once.
    pub async fn audit(&self, session: &mut Session) -> Result<()> {
        let totals = doc! { "_id" => 0, "documents" => doc! { "$sum" => 1 }, "n" => doc! { "$sum" => "$n" } };
        let mut found = (0, 0);
        let note = |totals: Doc<'_>| {
            found = (number(totals, "documents")?, number(totals, "n")?);
            Ok(())
        };
        session.read(self.aggregate(&[doc! { "$group" => totals }]), note).await?;
        let expected = match self.work {
            Work::Insert(_) | Work::Load(_) => (self.written.get(), 0),
            _ => (self.data.documents, self.written.get()),
        };
        ensure!(found == expected, "documents and increments are {found:?}, not {expected:?}");
        Ok(())
    }

    async fn find_one(&self, session: &mut Session, id: i64, filter: impl Fn(i64) -> Document) -> Result<()> {
        let find =
            doc! { "find" => self.collection, "filter" => filter(id), "limit" => 1, "singleBatch" => true };
        let check = |found: Doc<'_>| same("_id", self.id_of(found)?, id);
        same("documents", session.read(find, check).await?, 1)
    }

    async fn list(&self, session: &mut Session, count: i64) -> Result<()> {
        let (count, all) = (count.min(self.data.documents), self.data.documents);
        let (first, mut sum) = (random_range(0..all / count), 0);
        let ids = Vec::from_iter((0..count).map(|at| first + at * (all / count)));
        let find = doc! { "find" => self.collection, "filter" => doc! { "_id" => doc! { "$in" => ids } } };
        let add = |found: Doc<'_>| self.id_of(found).map(|id| sum += id);
        same("documents", session.read(find, add).await?, count)?;
        same("the sum of _id", sum, ids.iter().sum())
    }

    async fn insert(&self, session: &mut Session, count: i64, ordered: bool) -> Result<()> {
        let first = self.written.replace(self.written.get() + count);
        let documents = (first..first + count).map(|at| self.data.document(inserted_id(at))).collect();
        let insert = doc! { "insert" => self.collection, "ordered" => ordered };
        same("inserted", session.write(insert, "documents", documents).await?, count)
    }

    async fn increment(&self, session: &mut Session, from: i64, count: i64) -> Result<()> {
        self.written.set(self.written.get() + count);
        let statement =
            |id| doc! { "q" => doc! { "_id" => id }, "u" => doc! { "$inc" => doc! { "n" => 1 } } };
        let update = doc! { "update" => self.collection, "ordered" => count == 1 };
        same(
            "matched",
            session.write(update, "updates", (from..from + count).map(statement).collect()).await?,
            count,
        )
    }

    async fn top(&self, session: &mut Session, from: i64, count: i64) -> Result<()> {
        let find = doc! {
            "find" => self.collection, "filter" => doc! { "score" => doc! { "$gte" => from } },
            "sort" => doc! { "score" => 1 }, "limit" => count,
        };
        let mut next = from - 1;
        let check = |found: Doc<'_>| {
            next += 1;
            same("score", self.data.score(self.id_of(found)?), next)
        };
        same("documents", session.read(find, check).await?, count)
    }

    async fn group(&self, session: &mut Session) -> Result<()> {
        let group =
            doc! { "_id" => "$group", "n" => doc! { "$sum" => 1 }, "mean" => doc! { "$avg" => "$score" } };
        let mut counted = 0;
        let count = |group: Doc<'_>| number(group, "n").map(|n| counted += n);
        // If it may, a debug build of mongod spills after every few documents, which takes ten times as long.
        let aggregate = self.aggregate(&[doc! { "$group" => group }]).with("allowDiskUse", false);
        same("groups", session.read(aggregate, count).await?, GROUPS)?;
        same("documents", counted, self.data.documents)
    }

    async fn window(&self, session: &mut Session) -> Result<()> {
        let tenth = self.data.documents / 10;
        let rank = doc! { "sortBy" => doc! { "score" => 1 }, "output" => doc! { "rank" => doc! { "$rank" => doc! {} } } };
        let pipeline = [
            doc! { "$match" => doc! { "score" => doc! { "$lt" => tenth } } },
            doc! { "$setWindowFields" => rank },
            doc! { "$match" => doc! { "rank" => tenth } },
        ];
        let check = |last: Doc<'_>| same("score", number(last, "score")?, tenth - 1);
        same("documents", session.read(self.aggregate(&pipeline), check).await?, 1)
    }

    async fn lookup(&self, session: &mut Session, from: i64, count: i64) -> Result<()> {
        let join = doc! { "from" => self.collection, "localField" => "score", "foreignField" => "_id", "as" => "other" };
        let range = doc! { "score" => doc! { "$gte" => from, "$lt" => from + count } };
        let check = |found: Doc<'_>| {
            let other = found.get_array("other").and_then(|others| others.docs().next());
            same("joined _id", self.id_of(other.context("nothing was joined")?)?, number(found, "score")?)
        };
        let aggregate = self.aggregate(&[doc! { "$match" => range }, doc! { "$lookup" => join }]);
        same("documents", session.read(aggregate, check).await?, count)
    }

    async fn scan(&self, session: &mut Session) -> Result<()> {
        let (mut sum, all) = (0, self.data.documents);
        let add = |found: Doc<'_>| self.id_of(found).map(|id| sum += id);
        same("documents", session.read(doc! { "find" => self.collection }, add).await?, all)?;
        same("the sum of _id", sum, all * (all - 1) / 2)
    }

    fn aggregate(&self, pipeline: &[Document]) -> Document {
        doc! { "aggregate" => self.collection, "pipeline" => pipeline, "cursor" => doc! {} }
    }

    fn id_of(&self, whole: Doc<'_>) -> Result<i64> {
        same("bytes", whole.as_bytes().len() as i64, self.data.bytes as i64)?;
        number(whole, "_id")
    }
}

fn number(document: Doc<'_>, field: &str) -> Result<i64> {
    document.get_i64(field).with_context(|| format!("a document has no {field}"))
}

fn same(what: &str, found: i64, expected: i64) -> Result<()> {
    ensure!(found == expected, "{what}: {found}, not {expected}");
    Ok(())
}
