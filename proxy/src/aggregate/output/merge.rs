//! `$merge` into a collection that is placed by chunks, as the inserts and updates that it stands for.
//!
//! These take the path of a client's own writes, so they obey moves and keep global indexes.

use std::sync::Arc;

use bson::oid::ObjectId;
use shardgate_config_store::catalog::Collection;
use shardgate_protocol::{Builder, Code, Doc, Document, Error, Kind, Namespace, Result, Value, doc};

use super::{CHUNK_BYTES, Output, vet};
use crate::aggregate::constants::{as_variables, shadowed};
use crate::aggregate::plan::{Step, is_path};
use crate::aggregate::run::{Chunks, bytes_of, chain};
use crate::aggregate::start::Started;
use crate::cursor::{self, BoxStream};
use crate::{Request, commands, target};

const STATEMENTS: usize = 1000;

/// Returns the write concern error, if there was one.
pub(super) async fn routed(
    request: &Arc<Request>,
    started: Started,
    output: &Output,
    options: &Document,
) -> Result<Option<Document>> {
    let stage = output.absolute();
    let spec = stage.get_doc("$merge").unwrap_or_default();
    let catalog = started.run.ticket().catalog().clone();
    let merge = Merge::parse(spec)?;
    let (route, _) = target::route(&catalog, &output.namespace, Doc::EMPTY, None)?;
    let owner = &route.targets[0].shard;
    // No index says that `_id` with the shard key is unique, but it is. The updates check a pipeline.
    let is_on_key = route.collection.is_some_and(|collection| merge.is_on_document_key(&collection));
    let is_checked = |name: &str| match name {
        "on" => !is_on_key,
        "whenMatched" | "let" => merge.pipeline.is_none(),
        _ => true,
    };
    let checked = Builder::new().extend(spec.iter().filter(|option| is_checked(option.key()))).finish();
    vet(request, &started, owner, &doc! { "$merge" => checked }).await?;

    let mut input = started.open(None).await?;
    if merge.pipeline.is_some() {
        let stages = vec![doc! { "$replaceWith" => merge.variables }];
        input = started.run.apply(input, vec![Step::Each { stages, host: None }], owner);
    }
    // A write may wait for a hold, and the hold for this pipeline's ticket. So the reading ends first.
    let input = set_aside(request, input).await?;
    let options =
        options.with("let", Some(started.run.variables()).filter(|variables| !variables.is_empty()));
    let collation = started.run.collation().to_document();
    drop(started);

    let mut writer =
        Writer { request, namespace: &output.namespace, options, collation, concern_error: None };
    let mut chunks = Chunks::new(input, CHUNK_BYTES);
    while !chunks.is_done() {
        for rows in chunks.next(None).await?.chunks(STATEMENTS) {
            merge.write(&mut writer, rows).await?;
        }
    }
    Ok(writer.concern_error)
}

async fn set_aside(request: &Request, mut input: BoxStream) -> Result<BoxStream> {
    let first = input.next(None).await?;
    if first.last && bytes_of(&first.documents) < CHUNK_BYTES {
        return Ok(Box::new(first.documents));
    }
    let all = chain(Box::new(first.documents), (!first.last).then_some(input));
    cursor::spool(&request.proxy, all).await.map_err(|error| error.context("$merge has written nothing"))
}

/// The options of a stage, which a `mongod` checks before they are used.
struct Merge<'a> {
    on: Vec<&'a str>,
    when_matched: &'a str,
    when_not_matched: &'a str,
    pipeline: Option<Value<'a>>,
    /// The expressions that the pipeline's variables stand for.
    variables: Document,
}

impl<'a> Merge<'a> {
    fn parse(spec: Doc<'a>) -> Result<Merge<'a>> {
        let is_valid = |given: Doc<'_>| given.get("new").is_none_or(|new| new.as_str() == Some("$$ROOT"));
        if spec.get("let").is_some_and(|given| !given.as_doc().is_some_and(is_valid)) {
            return Err(Error::new(
                Code(51273),
                "'let' must be an object, and may not define 'new' as anything but '$$ROOT'",
            ));
        }
        let listed = spec.get_array("on").map(|fields| fields.values().filter_map(Value::as_str).collect());
        Ok(Merge {
            on: listed.unwrap_or_else(|| vec![spec.get_str("on").unwrap_or("_id")]),
            when_matched: spec.get_str("whenMatched").unwrap_or("merge"),
            when_not_matched: spec.get_str("whenNotMatched").unwrap_or("insert"),
            pipeline: spec.get("whenMatched").filter(|mode| mode.kind() == Kind::Array),
            variables: spec.get_doc("let").unwrap_or_default().with("new", "$$ROOT"),
        })
    }

    fn is_on_document_key(&self, collection: &Collection) -> bool {
        let key = collection.key.fields().iter().map(|field| &*field.path).chain(["_id"]);
        key.clone().all(|path| self.on.contains(&path))
            && self.on.iter().all(|on| is_path(on) && key.clone().any(|path| path == *on))
    }

    async fn write(&self, writer: &mut Writer<'_>, rows: &[Document]) -> Result<()> {
        if let Some(pipeline) = self.pipeline {
            for row in rows {
                self.write_by_pipeline(writer, row, pipeline).await?;
            }
            return Ok(());
        }
        let documents: Vec<Document> = rows.iter().map(|row| self.identified(row.doc())).collect();
        let filters =
            documents.iter().map(|document| self.filter(document.doc())).collect::<Result<Vec<_>>>()?;
        if self.when_matched == "fail" {
            return writer.insert(&documents).await;
        }
        let statement = |(document, filter): (&Document, Document)| {
            let change = match self.when_matched {
                "replace" => document.clone(),
                "keepExisting" => doc! { "$setOnInsert" => document },
                _ => doc! { "$set" => document },
            };
            doc! { "q" => filter, "u" => change, "upsert" => self.when_not_matched == "insert", "collation" => writer.collation }
        };
        let statements: Vec<Document> = documents.iter().zip(filters).map(statement).collect();
        let matched = writer.update(&statements, Doc::EMPTY).await?;
        self.check_matched(matched == statements.len())
    }

    /// `row` has the values of the variables. What an upsert would insert is not the new document,
    /// so that is a step of its own.
    async fn write_by_pipeline(
        &self,
        writer: &mut Writer<'_>,
        row: &Document,
        pipeline: Value<'_>,
    ) -> Result<()> {
        let document = self.identified(row.get_doc("new").unwrap_or_default());
        let variables = as_variables(self.variables.doc(), row.with("new", &document).doc());
        let update =
            [doc! { "q" => self.filter(document.doc())?, "u" => pipeline, "collation" => writer.collation }];
        let is_matched = writer.update(&update, variables.doc()).await? > 0;
        if is_matched || self.when_not_matched != "insert" {
            return self.check_matched(is_matched);
        }
        match writer.insert(&[document]).await {
            // Another client has inserted it meanwhile.
            Err(error) if error.code == Code::DUPLICATE_KEY => {
                match writer.update(&update, variables.doc()).await? {
                    0 => Err(error),
                    _ => Ok(()),
                }
            }
            outcome => outcome,
        }
    }

    fn identified(&self, document: Doc<'_>) -> Document {
        let id = (self.on.contains(&"_id") && !document.has("_id")).then(ObjectId::new);
        Builder::new().put("_id", id).extend(document).finish()
    }

    fn filter(&self, document: Doc<'_>) -> Result<Document> {
        let mut filter = Builder::new();
        for path in &self.on {
            let is_usable =
                |value: &Value<'_>| !matches!(value.kind(), Kind::Null | Kind::Undefined | Kind::Array);
            let Some(value) = document.get_path(path).filter(is_usable) else {
                let message = format!(
                    "$merge write error: 'on' field '{path}' cannot be missing, null, undefined or an array"
                );
                return Err(Error::new(Code(51132), message));
            };
            filter.put(path, doc! { "$eq" => value });
        }
        Ok(filter.finish())
    }

    fn check_matched(&self, all: bool) -> Result<()> {
        if all || self.when_not_matched != "fail" {
            return Ok(());
        }
        let message = "$merge could not find a matching document in the target collection for at least one document in the source collection";
        Err(Error::new(Code(13113), message))
    }
}

struct Writer<'a> {
    request: &'a Arc<Request>,
    namespace: &'a Namespace,
    options: Document,
    collation: Document,
    concern_error: Option<Document>,
}

impl Writer<'_> {
    async fn insert(&mut self, documents: &[Document]) -> Result<()> {
        let insert = doc! { "insert" => self.namespace.collection(), "documents" => documents };
        let options = self.options.without(&["let"]).finish();
        self.send("insert", insert, options).await.map(drop)
    }

    /// Returns how many statements matched or inserted a document.
    async fn update(&mut self, statements: &[Document], variables: Doc<'_>) -> Result<usize> {
        let variables = shadowed(self.options.get_doc("let").unwrap_or_default(), variables);
        let options = self.options.with("let", Some(variables).filter(|variables| !variables.is_empty()));
        self.send(
            "update",
            doc! { "update" => self.namespace.collection(), "updates" => statements },
            options,
        )
        .await
    }

    async fn send(&mut self, name: &str, command: Document, options: Document) -> Result<usize> {
        let (client, spec) = (self.request, commands::find(name)?);
        let mut body = command.without(&[]);
        body.extend(options.iter()).extend(client.api_parameters()).put("$db", self.namespace.db());
        let mut write = client.derive(spec, body.finish())?;
        write.deadline = client.deadline;
        let write = Arc::new(write);
        let reply = (spec.handler)(write.clone()).await?;
        client.note_time(doc! { "operationTime" => write.operation_time() }.doc());
        Error::check_write(reply.without(&["writeConcernError"]).finish().doc())?;
        self.concern_error =
            reply.get_doc("writeConcernError").map(Doc::to_document).or(self.concern_error.take());
        Ok(reply.get_i64("n").unwrap_or_default() as usize)
    }
}
