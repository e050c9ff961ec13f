//! One statement of an `update`, `delete` or `findAndModify`, and the ways in which we reword it.

use shardgate_protocol::{
    Array, Builder, Code, Doc, Document, Error, Kind, Put, Result, Value, doc, predicate,
};

use crate::request::{missing_field, wrong_type};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Op {
    Insert,
    Update,
    Delete,
    FindAndModify,
}

impl Op {
    pub fn named(command: &str) -> Op {
        match command {
            "insert" => Op::Insert,
            "update" => Op::Update,
            "delete" => Op::Delete,
            _ => Op::FindAndModify,
        }
    }

    pub fn command(self) -> &'static str {
        match self {
            Op::Insert => "insert",
            Op::Update => "update",
            Op::Delete => "delete",
            Op::FindAndModify => "findAndModify",
        }
    }

    /// The field that lists the statements. A `findAndModify` has its one statement's fields in its body.
    pub fn list(self) -> Option<&'static str> {
        match self {
            Op::Insert => Some("documents"),
            Op::Update => Some("updates"),
            Op::Delete => Some("deletes"),
            Op::FindAndModify => None,
        }
    }

    /// The fields that a statement may have.
    pub fn fields(self) -> &'static [&'static str] {
        match self {
            Op::Insert => &[],
            Op::Update => &[
                "q",
                "u",
                "upsert",
                "multi",
                "collation",
                "arrayFilters",
                "hint",
                "sort",
                "c",
                "upsertSupplied",
            ],
            Op::Delete => &["q", "limit", "collation", "hint"],
            Op::FindAndModify => &[
                "query",
                "update",
                "remove",
                "upsert",
                "new",
                "fields",
                "sort",
                "collation",
                "arrayFilters",
                "hint",
            ],
        }
    }

    fn filter_field(self) -> &'static str {
        if self == Op::FindAndModify { "query" } else { "q" }
    }

    fn update_field(self) -> &'static str {
        if self == Op::FindAndModify { "update" } else { "u" }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Update<'a> {
    Operators(Doc<'a>),
    Replacement(Doc<'a>),
    Pipeline(Doc<'a>),
}

impl<'a> Update<'a> {
    pub fn read(update: Value<'a>) -> Option<Update<'a>> {
        let is_operators = |update: Doc<'_>| update.first().is_some_and(|first| first.name.starts_with(b"$"));
        match update.as_doc() {
            Some(update) if is_operators(update) => Some(Update::Operators(update)),
            Some(update) => Some(Update::Replacement(update)),
            None => update.as_array().map(Update::Pipeline),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Statement<'a> {
    pub op: Op,
    pub fields: Doc<'a>,
    pub filter: Doc<'a>,
    /// Absent if it deletes.
    pub update: Option<Update<'a>>,
    pub collation: Option<Doc<'a>>,
    pub upsert: bool,
    pub multi: bool,
}

impl<'a> Statement<'a> {
    /// Refuses what `mongod` would refuse the whole command for.
    pub fn parse(op: Op, fields: Doc<'a>) -> Result<Statement<'a>> {
        let place =
            || op.list().map_or_else(|| op.command().into(), |list| format!("{}.{list}", op.command()));
        let mut statement = Statement {
            op,
            fields,
            filter: Doc::EMPTY,
            update: None,
            collation: None,
            upsert: false,
            multi: false,
        };
        let mut seen = 0_u32;
        for element in fields {
            let (name, value) = (element.key(), element.value);
            let invalid =
                |code, why| Error::new(Code(code), format!("BSON field '{}.{name}' is {why}", place()));
            let number = op.fields().iter().position(|known| *known == name);
            let bit = 1 << number.ok_or_else(|| invalid(40415, "an unknown field."))?;
            if seen & bit != 0 {
                return Err(invalid(40413, "a duplicate field"));
            }
            seen |= bit;
            let mismatch = |wanted| wrong_type(&place(), name, wanted);
            let object = || value.as_doc().ok_or_else(|| mismatch("an object"));
            let lenient = op == Op::FindAndModify && value.kind().is_number();
            let flag =
                || value.as_bool().or(lenient.then(|| value.is_true())).ok_or_else(|| mismatch("a boolean"));
            match name {
                _ if value.kind() == Kind::Null => seen &= !bit,
                "q" | "query" => statement.filter = object()?,
                "u" | "update" => {
                    let message = "Update argument must be either an object or an array";
                    statement.update = Some(Update::read(value).ok_or_else(|| failed_to_parse(message))?);
                }
                "collation" => statement.collation = Some(object()?),
                "sort" | "fields" | "c" => _ = object()?,
                "arrayFilters" => _ = value.as_array().ok_or_else(|| mismatch("an array"))?,
                "upsert" => statement.upsert = flag()?,
                "multi" => statement.multi = flag()?,
                "limit" => {
                    let limit = value.as_i64().filter(|limit| matches!(limit, 0 | 1));
                    let message = "The limit field in delete objects must be 0 or 1";
                    statement.multi = limit.ok_or_else(|| failed_to_parse(message))? == 0;
                }
                _ => {}
            }
        }
        // The first two fields of an update or a delete are required.
        let missing = (0..2).find(|number| op != Op::FindAndModify && seen & 1 << number == 0);
        if let Some(name) = missing.map(|number| op.fields()[number]) {
            return Err(missing_field(&place(), name));
        }
        if op == Op::FindAndModify && fields.flag("remove") == statement.update.is_some() {
            return Err(failed_to_parse("Exactly one of an update and remove=true must be specified"));
        }
        if statement.upsert && statement.update.is_none() {
            return Err(failed_to_parse("Cannot specify both upsert=true and remove=true"));
        }
        Ok(statement)
    }

    /// The order in which it picks its one document, if it has one that means the same on every shard.
    pub fn sort(&self) -> Option<Doc<'a>> {
        self.fields.get_doc("sort").filter(|sort| !sort.is_empty() && !sort.has("$natural"))
    }

    /// Whether its projection is one that `mongod` refuses beside `$expr`.
    pub fn projects_by_position(&self) -> bool {
        self.fields
            .get_doc("fields")
            .is_some_and(|fields| fields.iter().any(|field| field.name.ends_with(b".$")))
    }

    /// The document that an upsert inserts in place of running its pipeline.
    pub fn supplied(&self) -> Option<Doc<'a>> {
        self.fields.get_doc("c").filter(|_| self.fields.flag("upsertSupplied"))?.get_doc("new")
    }

    /// A filter for `document` alone. The statement's collation might let another `_id` pass for its.
    pub fn naming(&self, document: Doc<'_>) -> Document {
        same_id(document).with("$expr", self.collation.map(|_| is_exactly("$_id", document.get("_id"))))
    }

    /// It, without an upsert, for the documents that match `condition` too.
    pub fn only(&self, condition: Doc<'_>) -> Document {
        let name = self.op.filter_field();
        let mut fields = self.fields.without(&[name, "upsert", "upsertSupplied"]);
        fields.put(name, predicate::and(self.filter, condition)).finish()
    }

    /// It as it is, but for one document at most, which must match `condition` too.
    pub fn for_one(&self, condition: Doc<'_>) -> Document {
        let name = self.op.filter_field();
        self.fields.without(&[name, "multi"]).put(name, predicate::and(self.filter, condition)).finish()
    }

    /// It matches nothing, but a shard still checks it, and the user's right to it.
    pub fn missing(&self) -> Document {
        self.only(nothing().doc())
    }

    /// Makes `after` of the document that matches `condition` too.
    pub fn replacing(&self, condition: Doc<'_>, after: Doc<'_>) -> Document {
        self.storing(predicate::and(self.filter, condition), after, false)
    }

    /// An upsert that inserts exactly `document`.
    pub fn inserting(&self, document: Doc<'_>) -> Document {
        self.storing(nothing(), document, true)
    }

    /// Unlike a replacement, a pipeline stores any names and timestamps as they are.
    fn storing(&self, filter: Document, document: Doc<'_>, upsert: bool) -> Document {
        let kept = |name: &str| matches!(name, "new" | "fields" | "collation") || (name == "hint" && !upsert);
        let pipeline = [doc! { "$replaceWith" => doc! { "$literal" => document } }];
        let mut fields = Builder::with_capacity(document.as_bytes().len() + 128);
        fields
            .put(self.op.filter_field(), filter)
            .put(self.op.update_field(), pipeline)
            .put("upsert", upsert);
        fields.extend(self.fields.iter().filter(|field| kept(field.key()))).finish()
    }
}

/// A filter that matches nothing, and scans nothing.
pub(super) fn nothing() -> Document {
    doc! { "_id" => doc! { "$in" => Array::new() } }
}

/// A filter for the document with this one's `_id`.
pub(super) fn same_id(document: Doc<'_>) -> Document {
    doc! { "_id" => doc! { "$eq" => document.get("_id") } }
}

/// A filter for a document that still equals `before`, whatever the collation.
pub(super) fn unchanged(before: Doc<'_>) -> Document {
    same_id(before).with("$expr", is_exactly("$$ROOT", before))
}

fn is_exactly(path: &str, value: impl Put) -> Document {
    let bytes = |input: &dyn Put| doc! { "$_internalKeyStringValue" => doc! { "input" => input } };
    doc! { "$eq" => [bytes(&path), bytes(&doc! { "$literal" => value })] }
}

fn failed_to_parse(message: &str) -> Error {
    Error::new(Code::FAILED_TO_PARSE, message)
}
