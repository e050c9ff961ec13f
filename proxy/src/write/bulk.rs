//! The `bulkWrite` command, run as the batches that any backend knows.

use std::sync::Arc;

use shardgate_protocol::{Builder, Code, Doc, Document, Error, Namespace, Result, doc};

use super::batch::{self, Batch};
use super::outcome::{Outcome, write_errors};
use super::retry::Retry;
use super::statement::{Op, Statement};
use super::{Write, execute};
use crate::Request;
use crate::cursor::{self, Paging};
use crate::request::{check_db, wrong_type};

pub(super) async fn handle(request: Arc<Request>) -> Result<Document> {
    let paging = Paging::from_cursor_option(&request)?;
    let batches = parse(&request)?;
    let retry = Retry::of(&request);
    let reply = run(&request, &batches, retry.as_ref(), paging).await;
    match retry {
        Some(retry) => retry.conclude(&request, reply).await,
        None => reply,
    }
}

async fn run(
    request: &Arc<Request>,
    batches: &[Batch],
    retry: Option<&Retry>,
    paging: Paging,
) -> Result<Document> {
    let mut report = Report { errors_only: request.body().flag("errorsOnly"), ..Report::default() };
    for batch in batches {
        let stops = batch.ordered || request.transaction.is_some();
        let outcome = match execute::run(Write { request, batch, retry }).await {
            Ok(outcome) => outcome,
            Err(error)
                if !report.total.began
                    || request.transaction.is_some()
                    || retry.is_some_and(Retry::is_resend) =>
            {
                return Err(error);
            }
            Err(error) => {
                let failed = 0..if stops { 1 } else { batch.statements.len() };
                Outcome { errors: failed.map(|index| (index, error.clone())).collect(), ..Outcome::default() }
            }
        };
        report.add(batch, outcome, stops);
        if stops && !report.total.errors.is_empty() {
            break;
        }
    }
    let Report { mut results, mut total, inserted, matched, upserted, deleted, .. } = report;
    let failures = total.errors.len();
    for (index, error) in write_errors(std::mem::take(&mut total.errors)) {
        let mut result = doc! { "ok" => 0.0, "idx" => index }.without(&[]);
        results.push((index, result.extend(error.iter().skip(1)).put("n", 0).finish()));
    }
    results.sort_by_key(|(index, _)| *index);
    let results: Vec<_> = results.into_iter().map(|(_, result)| result).collect();
    let paging = Paging { first: paging.first.or(Some(usize::MAX)), ..paging };
    let namespace = Namespace::new("admin", "$cmd.bulkWrite");
    let mut reply =
        cursor::reply(request, None, namespace, Box::new(results), paging).await?.without(&["ok"]);
    reply
        .put("nErrors", failures)
        .put("nInserted", inserted)
        .put("nMatched", matched)
        .put("nModified", total.modified);
    reply.put("nUpserted", upserted).put("nDeleted", deleted);
    total.put_concern_error(request, &mut reply);
    Ok(reply.put("ok", 1.0).finish())
}

#[derive(Default)]
struct Report {
    errors_only: bool,
    /// Of the operations that worked.
    results: Vec<(usize, Document)>,
    /// Its errors are numbered as the operations are.
    total: Outcome,
    inserted: usize,
    matched: usize,
    upserted: usize,
    deleted: usize,
}

impl Report {
    fn add(&mut self, batch: &Batch, mut outcome: Outcome, stops: bool) {
        outcome.sort();
        match batch.op {
            Op::Insert => self.inserted += outcome.n,
            Op::Delete => self.deleted += outcome.n,
            _ => self.matched += outcome.n - outcome.upserted.len(),
        }
        self.upserted += outcome.upserted.len();
        let ran =
            outcome.errors.first().filter(|_| stops).map_or(batch.statements.len(), |(index, _)| *index);
        let worked =
            |index: &usize| outcome.errors.binary_search_by_key(index, |(failed, _)| *failed).is_err();
        for index in
            (0..if self.errors_only { 0 } else { ran }).filter(worked).map(|index| batch.first_id + index)
        {
            let result = doc! {
                "ok" => 1.0,
                "idx" => index,
                "n" => if batch.op == Op::Insert { 1 } else { outcome.n },
                "nModified" => (batch.op == Op::Update).then_some(outcome.modified),
                "upserted" => outcome.upserted.first().map(|(_, id)| id),
            };
            self.results.push((index, result));
        }
        outcome.errors.iter_mut().for_each(|(index, _)| *index += batch.first_id);
        self.total.add(outcome);
    }
}

/// Neighbours of one kind in one collection share a batch, unless each needs a count of its own.
pub(super) fn parse(request: &Request) -> Result<Vec<Batch>> {
    let body = request.body();
    let operations = request.command.documents("ops")?;
    batch::check_size(operations.len())?;
    let namespaces = request.command.documents("nsInfo")?;
    let namespaces: Vec<_> = namespaces.iter().map(|info| namespace(info.doc())).collect::<Result<_>>()?;
    let mut groups: Vec<(usize, Op, usize, Vec<Document>)> = Vec::new();
    for (index, operation) in operations.iter().enumerate() {
        let (op, place, statement) = translate(operation)?;
        if place >= namespaces.len() {
            return Err(Error::bad_value(format!(
                "BulkWrite ops entry {index} has an invalid nsInfo index."
            )));
        }
        let joins = op == Op::Insert || body.flag("errorsOnly");
        match groups.last_mut().filter(|last| joins && (last.1, last.2) == (op, place)) {
            Some(last) => last.3.push(statement),
            None => groups.push((index, op, place, vec![statement])),
        }
    }
    let batch = |(first_id, op, place, statements): (usize, Op, usize, Vec<Document>)| {
        let options = body.iter().skip(1).filter(|option| match option.key() {
            "ops" | "nsInfo" | "cursor" | "errorsOnly" => false,
            "let" => op != Op::Insert,
            "bypassDocumentValidation" | "bypassEmptyTsReplacement" => op != Op::Delete,
            _ => true,
        });
        Ok(Batch { first_id, ..Batch::new(op, Namespace::clone(&namespaces[place]), options, statements)? })
    };
    groups.into_iter().map(batch).collect()
}

fn namespace(info: Doc<'_>) -> Result<Namespace> {
    if let Some(other) = info.iter().find(|field| field.name != b"ns") {
        return Err(Error::unsupported(format!("'{}' in bulkWrite's nsInfo", other.key())));
    }
    let namespace = Namespace::parse(
        info.get_str("ns").ok_or_else(|| wrong_type("bulkWrite.nsInfo", "ns", "a string"))?,
    )?;
    check_db(namespace.db()).map(|()| namespace)
}

/// An operation as its kind, its place in `nsInfo` and a statement.
fn translate(operation: &Document) -> Result<(Op, usize, Document)> {
    let invalid = |why| Error::new(Code::FAILED_TO_PARSE, format!("an operation of bulkWrite {why}"));
    let first = operation.doc().first().filter(|first| matches!(first.key(), "insert" | "update" | "delete"));
    let first = first.ok_or_else(|| invalid("must start with insert, update or delete"))?;
    let place = first.value.as_i64().and_then(|place| place.try_into().ok());
    let (op, place) =
        (Op::named(first.key()), place.ok_or_else(|| invalid("must give an index into nsInfo"))?);
    if op == Op::Insert {
        let document = operation.get_doc("document").filter(|_| operation.iter().count() == 2);
        return Ok((
            op,
            place,
            operation.share(document.ok_or_else(|| invalid("that inserts has a document and no more"))?),
        ));
    }
    let mut statement = Builder::with_capacity(operation.as_bytes().len());
    for field in operation.iter().skip(1) {
        match field.key() {
            "filter" => statement.put("q", field.value),
            "updateMods" => statement.put("u", field.value),
            "constants" => statement.put("c", field.value),
            "multi" if op == Op::Delete => continue,
            _ => statement.copy(field),
        };
    }
    let statement =
        statement.put("limit", (op == Op::Delete).then(|| i32::from(!operation.flag("multi")))).finish();
    Statement::parse(op, statement.doc())?;
    Ok((op, place, statement))
}
