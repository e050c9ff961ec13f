//! A write command, as its statements and what they share.

use bson::oid::ObjectId;
use shardgate_protocol::{
    Builder, Code, Command, Doc, Document, Element, Error, MAX_WRITE_BATCH, Namespace, Result, Sequence,
};

use super::statement::{Op, Statement};
use crate::Request;

/// Some of a batch's statements, as one shard is to get them, each with its place in the batch.
pub(super) type Part = Vec<(usize, Document)>;

pub(super) struct Batch {
    pub op: Op,
    pub namespace: Namespace,
    /// The command without its statements, `ordered`, and the fields that [`Request::send`] adds.
    pub options: Document,
    pub ordered: bool,
    /// Every document to insert has an `_id`.
    pub statements: Vec<Document>,
    /// Some `_id` is ours, so it differs if the request is sent again.
    pub made_ids: bool,
    /// The first statement's `stmtId`.
    pub first_id: usize,
}

impl Batch {
    pub fn parse(request: &Request) -> Result<Batch> {
        let (op, body) = (Op::named(request.spec.name), request.body());
        if body.has("stmtIds") || body.has("stmtId") {
            return Err(Error::unsupported("statement ids chosen by the client"));
        }
        let of_statement = |field: &Element<'_>| match op.list() {
            Some(list) => field.name == list.as_bytes(),
            None => op.fields().contains(&field.key()),
        };
        let statements = match op.list() {
            Some(list) => request.command.documents(list)?,
            None => vec![Builder::new().extend(body.iter().filter(of_statement)).finish()],
        };
        if let Some(stray) =
            request.command.sequences.iter().find(|sequence| Some(&*sequence.name) != op.list())
        {
            let message = format!("BSON field '{}.{}' is an unknown field.", op.command(), stray.name);
            return Err(Error::new(Code(40415), message));
        }
        Batch::new(
            op,
            request.namespace()?,
            body.iter().skip(1).filter(|field| !of_statement(field)),
            statements,
        )
    }

    pub fn new<'a>(
        op: Op,
        namespace: Namespace,
        given: impl Iterator<Item = Element<'a>>,
        mut statements: Vec<Document>,
    ) -> Result<Batch> {
        check_size(statements.len())?;
        if namespace.db() == "config" || namespace.as_str().starts_with("admin.system.") {
            return Err(Error::unsupported(format!("this kind of write to {namespace}")));
        }
        let (mut options, mut ordered) = (Builder::new(), true);
        options.put(op.command(), namespace.collection());
        for field in given {
            match (field.key(), field.value.as_bool(), field.value.as_doc()) {
                ("ordered", Some(flag), _) if op != Op::FindAndModify => ordered = flag,
                ("writeConcern", _, Some(concern)) => _ = options.put("writeConcern", acknowledged(concern)),
                (
                    "lsid" | "txnNumber" | "autocommit" | "startTransaction" | "readConcern" | "maxTimeMS",
                    ..,
                ) => {}
                ("apiVersion" | "apiStrict" | "apiDeprecationErrors" | "comment", ..) => {}
                ("$db" | "$clusterTime" | "$readPreference", ..) => {}
                _ => _ = options.copy(field),
            }
        }
        let mut made_ids = false;
        if op == Op::Insert {
            for document in statements.iter_mut().filter(|document| !document.has("_id")) {
                let mut named = Builder::with_capacity(document.as_bytes().len() + 24);
                *document = named.put("_id", ObjectId::new()).extend(document.iter()).finish();
                made_ids = true;
            }
        } else if statements.len() > 1 {
            statements.iter().try_for_each(|statement| Statement::parse(op, statement.doc()).map(drop))?;
        }
        let options = options.put("$db", namespace.db()).finish();
        Ok(Batch { op, namespace, options, ordered, statements, made_ids, first_id: 0 })
    }

    /// Not for an insert.
    pub fn statement(&self, index: usize) -> Result<Statement<'_>> {
        Statement::parse(self.op, self.statements[index].doc())
    }

    /// The command's `let`.
    pub fn variables(&self) -> Option<Doc<'_>> {
        self.options.get_doc("let")
    }

    /// The command for `part`. With a `txnNumber`, its statements keep the ids that they have in the batch.
    pub fn command(&self, part: &Part, txn: Option<i64>) -> Command {
        let ids = part.iter().map(|(index, _)| self.first_id + index);
        let statements = part.iter().map(|(_, statement)| statement.clone()).collect();
        command(
            self.op,
            self.options.without(&[]),
            self.ordered,
            statements,
            txn.map(|txn| (txn, ids.collect())),
        )
    }
}

/// Completes a command from its options. `numbers` are a `txnNumber` and the statements' ids.
pub(super) fn command(
    op: Op,
    mut body: Builder,
    ordered: bool,
    statements: Vec<Document>,
    numbers: Option<(i64, Vec<usize>)>,
) -> Command {
    if let Some((txn, ids)) = numbers {
        body.put("txnNumber", txn);
        match op {
            Op::FindAndModify => body.put("stmtId", ids.first()),
            _ => body.put("stmtIds", ids),
        };
    }
    let Some(list) = op.list() else {
        return body.extend(statements.iter().flat_map(Document::iter)).finish().into();
    };
    let body = body.put("ordered", (!ordered).then_some(false)).finish();
    Command { body, sequences: vec![Sequence { name: list.into(), documents: statements }] }
}

pub(super) fn check_size(statements: usize) -> Result<()> {
    if (1..=MAX_WRITE_BATCH).contains(&statements) {
        return Ok(());
    }
    let message =
        format!("Write batch sizes must be between 1 and {MAX_WRITE_BATCH}. Got {statements} operations.");
    Err(Error::new(Code::INVALID_LENGTH, message))
}

/// A shard that is given `w: 0` reports nothing, and we must know how each write ended.
fn acknowledged(concern: Doc<'_>) -> Document {
    if concern.get_f64("w") == Some(0.0) { concern.with("w", 1) } else { concern.to_document() }
}
