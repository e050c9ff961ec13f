//! One client request, with the fields that every command shares already read.

mod freshness;
mod send;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::Mutex;
use shardgate_backend::{Login, ReadPreference};
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{
    Code, Command, Doc, Document, Error, INTERNAL_DB, Id, Kind, Namespace, Result, Value,
};
use smallvec::SmallVec;
use tokio::time::{Instant, timeout_at};

pub(crate) use freshness::Floors;
pub(crate) use send::{Reply, is_unreachable, out_of_time, translate};

use crate::Proxy;
use crate::commands::Spec;
use crate::front::Client;
use crate::transaction::Transaction;

pub(crate) struct Request {
    pub proxy: Arc<Proxy>,
    pub client: Arc<Client>,
    pub spec: &'static Spec,
    /// As the client sent it. Its BSON is valid.
    pub command: Command,
    pub db: String,
    /// Who the shards see.
    pub login: Login,
    pub session: Option<Session>,
    /// Of a retryable write, or of the transaction.
    pub txn_number: Option<i64>,
    pub transaction: Option<Arc<Transaction>>,
    pub read_preference: ReadPreference,
    /// From `maxTimeMS`.
    pub deadline: Option<Instant>,
    pub received: Instant,
    read_concern: Option<Document>,
    /// `apiVersion`, `apiStrict`, `apiDeprecationErrors` and `comment`, which go on every backend command.
    passed_on: Document,
    /// The latest `operationTime` in any shard's reply.
    operation_time: AtomicU64,
    reached: Mutex<SmallVec<[ShardName; 2]>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Session {
    pub id: Id,
    /// As the client sent it.
    pub lsid: Document,
}

impl Request {
    /// Reads the shared fields. The front end joins the request to its transaction afterwards.
    pub fn new(
        proxy: Arc<Proxy>,
        client: Arc<Client>,
        spec: &'static Spec,
        command: Command,
    ) -> Result<Request> {
        let received = Instant::now();
        let (mut db, mut session, mut txn_number, mut deadline, mut read_concern) =
            (None, None, None, None, None);
        let mut read_preference = ReadPreference::PRIMARY;
        let mut passed_on = Vec::new();
        for element in command.body.iter().skip(1) {
            let (name, value) = (element.key(), element.value);
            let mismatch = |wanted| wrong_type(spec.name, name, wanted);
            let as_doc = || value.as_doc().ok_or_else(|| mismatch("an object"));
            match name {
                // Privileges would be checked on one database, and the command run on the other.
                "$db" if db.is_some() => return Err(duplicate_field(spec.name, name)),
                "$db" => db = Some(value.as_str().ok_or_else(|| mismatch("a string"))?.to_owned()),
                "lsid" => {
                    let id =
                        as_doc()?.get("id").and_then(Id::from_value).ok_or_else(|| mismatch("{id: UUID}"))?;
                    session = Some(Session { id, lsid: as_doc()?.to_document() });
                }
                "txnNumber" => {
                    txn_number = Some(value.as_i64().filter(|n| *n >= 0).ok_or_else(|| mismatch("a count"))?);
                }
                "$readPreference" => read_preference = ReadPreference::parse(as_doc()?)?,
                "readConcern" => read_concern = Some(command.body.share(as_doc()?)),
                // On getMore it is how long to wait for new data.
                "maxTimeMS" if spec.name != "getMore" => {
                    deadline = time_limit(value)?.map(|limit| received + limit)
                }
                "apiVersion" | "apiStrict" | "apiDeprecationErrors" | "comment" => passed_on.push(element),
                _ => {}
            }
        }
        let passed_on = match &passed_on[..] {
            [] => Document::default(),
            some => shardgate_protocol::Builder::new().extend(some.iter().copied()).finish(),
        };
        let db = db.ok_or_else(|| Error::new(Code(40571), "OP_MSG requests require a $db argument"))?;
        check_db(&db)?;
        if txn_number.is_some() && session.is_none() {
            return Err(Error::new(
                Code::INVALID_OPTIONS,
                "Transaction number requires a session ID to also be specified",
            ));
        }
        Ok(Request {
            login: client.identity.login(),
            proxy,
            client,
            spec,
            command,
            db,
            session,
            txn_number,
            transaction: None,
            read_preference,
            deadline,
            received,
            read_concern,
            passed_on,
            operation_time: AtomicU64::new(0),
            reached: Mutex::default(),
        })
    }

    /// A request with this one's user, and with whatever session and options `body` gives it.
    pub fn derive(&self, spec: &'static Spec, body: Document) -> Result<Request> {
        let request = Request::new(self.proxy.clone(), self.client.clone(), spec, body.into())?;
        Ok(Request { login: self.login.clone(), ..request })
    }

    /// Gives `work` the time that the request has left.
    pub async fn within<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match self.deadline {
            Some(deadline) => timeout_at(deadline, work).await.unwrap_or_else(|_| Err(out_of_time())),
            None => work.await,
        }
    }

    /// Fails once the request's time has run out.
    pub fn check_time(&self) -> Result<()> {
        if self.deadline.is_some_and(|at| at <= Instant::now()) { Err(out_of_time()) } else { Ok(()) }
    }

    /// Whether it opens a cursor that waits for new data.
    pub fn is_tailable(&self) -> bool {
        self.body().flag("tailable") || self.is_change_stream()
    }

    pub fn is_change_stream(&self) -> bool {
        let first_stage = self.body().get_array("pipeline").and_then(|stages| stages.docs().next());
        first_stage.is_some_and(|stage| stage.has("$changeStream"))
    }

    pub fn body(&self) -> Doc<'_> {
        self.command.body.doc()
    }

    /// The value of the command's first field.
    pub fn argument(&self) -> Value<'_> {
        self.body().first().map_or(Value::NULL, |first| first.value)
    }

    /// The collection that the command's first field names.
    pub fn namespace(&self) -> Result<Namespace> {
        let invalid = || {
            let kind = self.argument().kind();
            Error::new(Code::INVALID_NAMESPACE, format!("collection name has invalid type {kind:?}"))
        };
        Namespace::checked(&self.db, self.argument().as_str().ok_or_else(invalid)?)
    }

    /// An option that is a document, unless it is absent or null.
    pub fn doc_option(&self, name: &str) -> Result<Option<Doc<'_>>> {
        let value = self.body().get(name).filter(|value| value.kind() != Kind::Null);
        value
            .map(|value| value.as_doc().ok_or_else(|| wrong_type(self.spec.name, name, "an object")))
            .transpose()
    }

    /// An option such as `skip`, `limit` or `batchSize`, unless it is absent or null.
    pub fn count_option(&self, name: &str) -> Result<Option<usize>> {
        let Some(value) = self.body().get(name).filter(|value| value.kind() != Kind::Null) else {
            return Ok(None);
        };
        match value.as_f64().ok_or_else(|| wrong_type(self.spec.name, name, "a number"))? {
            count if count <= -1.0 => Err(Error::new(
                Code::BAD_VALUE,
                format!("BSON field '{name}' value must be >= 0, actual value '{count}'"),
            )),
            count => Ok(Some((count as usize).min(i64::MAX as usize))),
        }
    }

    /// The API parameters and the comment.
    pub fn api_parameters(&self) -> Doc<'_> {
        self.passed_on.doc()
    }

    pub fn read_concern(&self) -> Option<Doc<'_>> {
        self.read_concern.as_ref().map(Document::doc)
    }

    /// Tells a session's own cursors and transactions from those of another user with the same id.
    pub fn owner(&self) -> Owner {
        Owner { user: self.client.identity.user(), session: self.session.as_ref().map(|session| session.id) }
    }

    /// The shards that the request has been sent to so far.
    pub fn reached(&self) -> SmallVec<[ShardName; 2]> {
        self.reached.lock().clone()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Owner {
    /// `db.name`, where clients log in.
    pub user: Option<Arc<str>>,
    pub session: Option<Id>,
}

/// Refuses a database that a client may not name.
pub(crate) fn check_db(db: &str) -> Result<()> {
    if db.eq_ignore_ascii_case(INTERNAL_DB) {
        return Err(Error::new(
            Code::INVALID_NAMESPACE,
            format!("the database name '{db}' is reserved by Shardgate"),
        ));
    }
    if db == "local" {
        return Err(Error::new(Code::ILLEGAL_OPERATION, "Can't use 'local' database through Shardgate"));
    }
    Namespace::check_db(db)
}

pub(crate) fn duplicate_field(command: &str, field: &str) -> Error {
    Error::new(Code(40413), format!("BSON field '{command}.{field}' is a duplicate field"))
}

pub(crate) fn missing_field(command: &str, field: &str) -> Error {
    Error::new(Code(40414), format!("BSON field '{command}.{field}' is missing but a required field"))
}

pub(crate) fn wrong_type(command: &str, field: &str, wanted: &str) -> Error {
    Error::new(
        Code::TYPE_MISMATCH,
        format!("BSON field '{command}.{field}' is the wrong type, expected {wanted}"),
    )
}

fn time_limit(value: Value<'_>) -> Result<Option<Duration>> {
    match value.as_i64().filter(|millis| (0..=i64::from(i32::MAX)).contains(millis)) {
        Some(millis) => Ok((millis > 0).then(|| Duration::from_millis(millis as u64))),
        None if value.kind() == Kind::Null => Ok(None),
        None => Err(Error::bad_value("maxTimeMS must be a whole number from 0 to 2147483647")),
    }
}
