//! What a document puts into an index, and what a filter asks of one.
//!
//! A global index must agree with `mongod` on exactly which documents collide, so everything here
//! follows `mongod`'s own indexes. Partial filters and collation keys are left to a server.

mod keys;
mod lookup;
mod term;

use serde::{Deserialize, Serialize};

pub use term::{Holder, Term};

use crate::{Code, Doc, Document, Error, Kind, Namespace, Result, Value, doc};

/// An ordinary (B-tree) index as `listIndexes` describes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IndexSpec {
    pub name: String,
    pub key: Document,
    pub unique: bool,
    pub sparse: bool,
    pub partial: Option<Document>,
    /// With every field spelt out. Absent for the simple collation.
    pub collation: Option<Document>,
    /// A document whose value is an ObjectId is left out. Only for `_id`.
    pub skips_object_ids: bool,
}

impl IndexSpec {
    const ID_NAME: &str = "_id_";

    pub fn parse(spec: Doc<'_>) -> Result<IndexSpec> {
        let (Some(name), Some(key)) = (spec.get_str("name"), spec.get_doc("key")) else {
            return Err(Error::new(Code::FAILED_TO_PARSE, "an index specification needs a key and a name"));
        };
        if key.iter().any(|field| !field.value.kind().is_number() || field.key().ends_with("$**")) {
            let feature = format!("a global index on {key}: each field must be ascending or descending");
            return Err(Error { code: Code::CANNOT_CREATE_INDEX, ..Error::unsupported(feature) });
        }
        Ok(IndexSpec {
            name: name.into(),
            key: key.to_document(),
            unique: spec.flag("unique"),
            sparse: spec.flag("sparse"),
            partial: spec.get_doc("partialFilterExpression").map(Doc::to_document),
            collation: spec.get_doc("collation").filter(|it| !is_simple(*it)).map(Doc::to_document),
            skips_object_ids: false,
        })
    }

    /// `collation` is the collection's.
    pub fn of_id(collation: Option<Document>, skips_object_ids: bool) -> IndexSpec {
        let (name, key) = (Self::ID_NAME.into(), doc! { "_id" => 1 });
        IndexSpec { name, key, unique: true, sparse: false, partial: None, collation, skips_object_ids }
    }

    pub fn is_id(&self) -> bool {
        self.name == Self::ID_NAME
    }

    /// Whether only a server can tell a document's terms.
    pub fn needs_server(&self) -> bool {
        self.partial.is_some() || self.collation.is_some()
    }

    /// The dotted paths that a document's terms depend on.
    pub fn paths(&self) -> Vec<&str> {
        let mut paths: Vec<&str> = self.key.iter().map(|field| field.key()).collect();
        paths.extend(self.partial_paths());
        paths
    }

    /// The dotted paths that the partial filter reads.
    pub fn partial_paths(&self) -> Vec<&str> {
        fn collect<'a>(filter: Doc<'a>, paths: &mut Vec<&'a str>) {
            for condition in filter {
                match condition.value.as_array().filter(|_| condition.name.starts_with(b"$")) {
                    Some(branches) => branches.docs().for_each(|branch| collect(branch, paths)),
                    None if condition.name.starts_with(b"$") => {}
                    None => paths.push(condition.key()),
                }
            }
        }
        let mut paths = Vec::new();
        self.partial.iter().for_each(|filter| collect(filter.doc(), &mut paths));
        paths
    }

    /// The error that `mongod` gives when a second document takes `values`.
    pub fn duplicate(&self, namespace: &Namespace, values: Doc<'_>) -> Error {
        let shown: Vec<_> = values.iter().map(|field| format!("{}: {}", field.key(), field.value)).collect();
        let message = format!(
            "E11000 duplicate key error collection: {namespace} index: {} dup key: {{ {} }}",
            self.name,
            shown.join(", ")
        );
        let extra = doc! { "keyPattern" => &self.key, "keyValue" => values, "collation" => &self.collation };
        Error { code: Code::DUPLICATE_KEY, message, extra }
    }
}

/// The first name of a dotted path.
pub fn root(path: &str) -> &str {
    path.split_once('.').map_or(path, |(root, _)| root)
}

/// Whether a collation changes how `value` compares.
pub fn has_text(value: Value<'_>) -> bool {
    matches!(value.kind(), Kind::String | Kind::Symbol)
        || value.children().is_some_and(|children| children.values().any(has_text))
}

fn is_simple(collation: Doc<'_>) -> bool {
    collation.get_str("locale") == Some("simple")
}

#[cfg(test)]
mod tests {
    use super::*;

    pub(super) fn spec(key: Document, options: Document) -> IndexSpec {
        IndexSpec::parse(options.with("name", "i").with("key", key).doc()).unwrap()
    }

    #[test]
    fn terms_depend_on_the_partial_filter_too() {
        let filter = doc! { "x" => 1, "$or" => [doc! { "y.z" => 1 }, doc! { "w" => [1] }] };
        let index = spec(doc! { "a" => 1 }, doc! { "partialFilterExpression" => filter });
        assert_eq!(index.paths(), ["a", "x", "y.z", "w"]);
    }
}
