//! `$lookup` and `$graphLookup`, as the proxy runs them when their two sides are on different shards.

use shardgate_protocol::{Code, Doc, Document, Error, Kind, Result, doc};

use super::fields::is_path;
use crate::aggregate::query::Query;
use crate::aggregate::rewrite::mentions;
use crate::aggregate::stage::Stage;

#[derive(Clone, Debug, PartialEq)]
pub(in crate::aggregate) struct Join {
    pub from: Query,
    /// What a `mongod` works out from each document first: the expressions of `let`, or `{start: startWith}`.
    pub inputs: Document,
    pub method: Method,
    pub output: String,
    /// An `$unwind` of the output, taken in so that the matches need not fit in one document.
    pub unwind: Option<Unwind>,
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::aggregate) enum Method {
    Lookup(Lookup),
    Graph(Graph),
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::aggregate) struct Lookup {
    /// `localField` and `foreignField`.
    pub equality: Option<(String, String)>,
    /// One query can fetch the matches of many documents, and their bytes tell whose each is.
    pub is_batched: bool,
    /// Two documents with the same values have the same matches.
    pub is_repeatable: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::aggregate) struct Graph {
    pub connect_from: String,
    pub connect_to: String,
    pub max_depth: Option<i64>,
    pub depth_field: Option<String>,
    pub restriction: Document,
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::aggregate) struct Unwind {
    pub keeps_unmatched: bool,
    pub index: Option<String>,
}

impl Join {
    /// Reads what the proxy needs. A `mongod` checks the rest, unless the join is batched.
    pub fn parse(stage: &Stage, from: Query, collated: bool) -> Result<Join> {
        let spec = stage.options();
        let (inputs, method) = if stage.name() == "$graphLookup" {
            let graph = Graph {
                connect_from: path(spec, "connectFromField")?,
                connect_to: path(spec, "connectToField")?,
                max_depth: spec.get_i64("maxDepth"),
                depth_field: optional_path(spec, "depthField")?,
                restriction: spec.get_doc("restrictSearchWithMatch").unwrap_or_default().to_document(),
            };
            (
                doc! { "start" => spec.get("startWith").ok_or_else(|| invalid("startWith"))? },
                Method::Graph(graph),
            )
        } else {
            let equality = optional_path(spec, "localField")?.zip(optional_path(spec, "foreignField")?);
            let has_index =
                |path: &str| path.split('.').any(|name| name.bytes().all(|byte| byte.is_ascii_digit()));
            // `from`, `as` and the two fields.
            let is_plain = !collated && from.namespace.is_some() && spec.iter().count() == 4;
            let is_random = |stage: &Stage| mentions(&stage.document, &["$sample", "$sampleRate", "$rand"]);
            let lookup = Lookup {
                is_batched: is_plain && equality.as_ref().is_some_and(|(_, foreign)| !has_index(foreign)),
                is_repeatable: !from.stages.iter().any(is_random),
                equality,
            };
            (spec.get_doc("let").unwrap_or_default().to_document(), Method::Lookup(lookup))
        };
        Ok(Join { from, inputs, method, output: path(spec, "as")?, unwind: None })
    }

    pub fn is_batched(&self) -> bool {
        matches!(self.method, Method::Lookup(Lookup { is_batched: true, .. }))
    }
}

impl Unwind {
    /// If `stage` is a valid `$unwind` of `path`.
    pub fn of(stage: &Stage, path: &str) -> Option<Unwind> {
        let short = doc! { "path" => stage.document.get("$unwind")? };
        let spec = stage.argument().as_doc().unwrap_or(short.doc());
        let is_valid = spec.iter().all(|option| match option.key() {
            "path" => true,
            "preserveNullAndEmptyArrays" => option.value.kind() == Kind::Bool,
            "includeArrayIndex" => option.value.as_str().is_some_and(is_path),
            _ => false,
        });
        (is_valid && spec.get_str("path")?.strip_prefix('$')? == path).then(|| Unwind {
            keeps_unmatched: spec.flag("preserveNullAndEmptyArrays"),
            index: spec.get_str("includeArrayIndex").map(Into::into),
        })
    }
}

fn path(spec: Doc<'_>, name: &str) -> Result<String> {
    optional_path(spec, name)?.ok_or_else(|| invalid(name))
}

fn optional_path(spec: Doc<'_>, name: &str) -> Result<Option<String>> {
    // A DBRef's fields are the one kind that may start with a dollar.
    let is_valid =
        |path: &&str| is_path(&path.replace(".$id", ".id").replace(".$ref", ".r").replace(".$db", ".db"));
    let read = |value: shardgate_protocol::Value<'_>| value.as_str().filter(is_valid).map(String::from);
    spec.get(name).map(|value| read(value).ok_or_else(|| invalid(name))).transpose()
}

fn invalid(name: &str) -> Error {
    Error::new(Code::FAILED_TO_PARSE, format!("a join's '{name}' is missing or is not a field path"))
}
