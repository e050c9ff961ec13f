//! `$out` and `$merge`.

mod merge;

use std::sync::Arc;

use shardgate_config_store::catalog::{Catalog, ShardName};
use shardgate_protocol::{Code, Document, Error, Namespace, Result, Value, doc};

use super::query::refuse_repeats;
use super::run::{self, Chunks, Gathered};
use super::stage::Stage;
use super::start::Started;
use crate::request::check_db;
use crate::{Request, cursor, target};

const CHUNK_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub(super) struct Output {
    pub stage: Stage,
    pub namespace: Namespace,
}

impl Output {
    pub fn parse(stage: Stage, request: &Request) -> Result<Output> {
        let name = stage.name();
        if request.transaction.is_some() {
            let message = format!("{name} cannot be used in a transaction");
            return Err(Error::new(Code::OPERATION_NOT_SUPPORTED_IN_TRANSACTION, message));
        }
        if request.read_concern().is_some_and(|concern| concern.get_str("level") == Some("linearizable")) {
            let message = format!("{name} cannot be used with a 'linearizable' read concern level");
            return Err(Error::new(Code::INVALID_OPTIONS, message));
        }
        let into = match stage.spec("$merge") {
            Some(spec) => refuse_repeats(spec, name).map(|()| spec.get("into").unwrap_or(Value::NULL))?,
            None => stage.argument(),
        };
        let invalid = || {
            Error::new(Code::FAILED_TO_PARSE, format!("{name} needs a collection's name, or {{db, coll}}"))
        };
        let (db, collection) = match into.as_doc() {
            Some(spec) => {
                refuse_repeats(spec, name)?;
                let db = spec.get("db").map_or(Some(&*request.db), Value::as_str);
                (db.ok_or_else(invalid)?, spec.get_str("coll"))
            }
            None => (&*request.db, into.as_str()),
        };
        let namespace = writable(db, collection.ok_or_else(invalid)?)?;
        Ok(Output { stage, namespace })
    }

    /// The shard that can run the stage, unless its documents must be routed one by one.
    pub fn host<'a>(&self, catalog: &'a Catalog) -> Result<Option<&'a ShardName>> {
        let Some(collection) = catalog.collections.get(&self.namespace) else {
            return target::primary(catalog, self.namespace.db()).map(Some);
        };
        match (self.stage.name(), collection.unsplittable) {
            ("$merge", _) => Ok(None),
            (_, true) if collection.is_at_rest() => Ok(collection.sole_owner()),
            (_, true) => {
                let message = format!("$out cannot replace {} while it is being moved", self.namespace);
                Err(Error::new(Code::CONFLICTING_OPERATION_IN_PROGRESS, message))
            }
            _ => Err(Error::unsupported(format!(
                "$out to the sharded collection {}; use $merge",
                self.namespace
            ))),
        }
    }

    /// The stage with its database spelled out, so that it means the same wherever it runs.
    fn absolute(&self) -> Document {
        let (db, collection) = (self.namespace.db(), self.namespace.collection());
        let spec = self.stage.options();
        match self.stage.name() {
            "$out" => doc! { "$out" => spec.with("db", db).with("coll", collection) },
            _ => doc! { "$merge" => spec.with("into", doc! { "db" => db, "coll" => collection }) },
        }
    }
}

/// A collection that a client's stage may write to.
pub(super) fn writable(db: &str, collection: &str) -> Result<Namespace> {
    check_db(db)?;
    if matches!(db, "admin" | "config") {
        return Err(Error::new(
            Code::INVALID_NAMESPACE,
            format!("a pipeline cannot write to the database '{db}'"),
        ));
    }
    Namespace::checked(db, collection)
}

/// Runs a pipeline that spans shards into its output.
pub(super) async fn write(
    request: &Arc<Request>,
    started: Started,
    namespace: &Namespace,
) -> Result<Document> {
    let output = started.output.clone().ok_or_else(|| Error::internal("the pipeline has no output"))?;
    let body = request.body();
    let options = doc! {
        "writeConcern" => body.get("writeConcern"),
        "bypassDocumentValidation" => body.get("bypassDocumentValidation"),
    };
    let catalog = started.run.ticket().catalog().clone();
    // Older releases can't run a `whenMatched` pipeline on documents that come from no collection.
    let has_pipeline =
        output.stage.spec("$merge").is_some_and(|spec| spec.get_array("whenMatched").is_some());
    let is_able = |host: &&ShardName| {
        !has_pipeline || catalog.shards.get(*host).is_some_and(|it| it.server_version[0] >= 8)
    };
    let concern_error = match output.host(&catalog)?.filter(is_able) {
        Some(host) => on_host(request, &started, &output, host, &options).await?,
        None => merge::routed(request, started, &output, &options).await?,
    };
    Ok(cursor::whole_reply(request, namespace, &[]).with("writeConcernError", concern_error))
}

/// Returns the write concern error, if there was one.
async fn on_host(
    request: &Arc<Request>,
    started: &Started,
    output: &Output,
    host: &ShardName,
    options: &Document,
) -> Result<Option<Document>> {
    let (run, stage) = (&started.run, output.absolute());
    vet(request, started, host, &stage).await?;
    let input = started.open(None).await?;
    let concern_error = |reply: Document| reply.get_doc("writeConcernError").map(|error| error.to_document());
    if output.stage.name() == "$out" {
        let rows = Gathered::new(run, input, host, std::slice::from_ref(&stage)).await?;
        let reply = rows.write(run, &stage, options.doc()).await?;
        request.note_time(reply.doc());
        return Ok(concern_error(reply));
    }
    let (mut chunks, mut failed) = (Chunks::new(input, CHUNK_BYTES), None);
    while !chunks.is_done() {
        let command =
            run.over(&chunks.next(None).await?, std::slice::from_ref(&stage)).extend(options.iter()).finish();
        failed = concern_error(request.run(run.ticket(), host, command).await?).or(failed);
    }
    Ok(failed)
}

/// Has `host` check the stage and the client's right to it, writing nothing.
async fn vet(request: &Request, started: &Started, host: &ShardName, stage: &Document) -> Result<()> {
    let mut command = started.run.over(&[], std::slice::from_ref(stage));
    command.put("bypassDocumentValidation", request.body().get("bypassDocumentValidation"));
    let explain = doc! { "explain" => command.finish(), "verbosity" => "queryPlanner" };
    run::detached(request, request.deadline)?.run(started.run.ticket(), host, explain).await.map(drop)
}
