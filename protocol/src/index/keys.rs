//! A document's index keys, as `mongod` makes them.

use super::IndexSpec;
use crate::{Builder, Code, Doc, Document, Error, Kind, Result, Value};

const PARALLEL_ARRAYS: Code = Code(171);
const AMBIGUOUS_POSITION: Code = Code(16746);

impl IndexSpec {
    /// Each key as `{path: value}`, before the partial filter and the collation. Some may be equal.
    /// Fails for a document that `mongod` can't index either.
    pub fn keys(&self, document: Doc<'_>) -> Result<Vec<Document>> {
        if self.skips_object_ids && document.get("_id").is_none_or(|id| id.kind() == Kind::ObjectId) {
            return Ok(Vec::new());
        }
        let fields = self.key.iter().map(|field| Field::Open(field.key())).collect();
        let mut keys = Vec::new();
        self.expand(fields, document, Doc::EMPTY, &mut keys)?;
        Ok(keys)
    }

    /// Follows the open fields into `item`, an item of `array`, until they end or reach one more array.
    fn expand<'a>(
        &self,
        mut fields: Vec<Field<'a>>,
        item: Doc<'a>,
        array: Doc<'a>,
        keys: &mut Vec<Document>,
    ) -> Result<()> {
        let (mut reached, mut whole): (Option<Value<'a>>, _) = (None, false);
        for field in &mut fields {
            let Field::Open(path) = *field else { continue };
            // A name such as `0` may also be a position in the array.
            let at_position = array.get(super::root(path));
            if at_position.is_some() && item.has(super::root(path)) {
                let message = format!("Ambiguous field name found in array, field: '{}'", super::root(path));
                return Err(Error::new(AMBIGUOUS_POSITION, message));
            }
            *field = match follow(if at_position.is_some() { array } else { item }, path) {
                None => Field::Missing,
                Some((value, rest)) if value.kind() == Kind::Array => {
                    if reached.replace(value).is_some_and(|other| !std::ptr::eq(other.bytes(), value.bytes()))
                    {
                        return Err(Error::new(PARALLEL_ARRAYS, "cannot index parallel arrays"));
                    }
                    whole |= at_position.is_some_and(|item| item.kind() == Kind::Array);
                    if rest.is_empty() { Field::EachItem } else { Field::Open(rest) }
                }
                Some((value, _)) => Field::Found(value),
            };
        }
        let Some(reached) = reached else {
            if !(self.sparse && fields.iter().all(|field| matches!(field, Field::Missing))) {
                keys.push(self.key_of(&fields));
            }
            return Ok(());
        };
        let items = reached.as_array().unwrap_or_default();
        for item in items.values().chain(items.is_empty().then_some(Value::UNDEFINED)) {
            let value = if whole && !items.is_empty() { reached } else { item };
            let fix =
                |field: &Field<'a>| if let Field::EachItem = field { Field::Found(value) } else { *field };
            self.expand(fields.iter().map(fix).collect(), item.as_doc().unwrap_or_default(), items, keys)?;
        }
        Ok(())
    }

    fn key_of(&self, fields: &[Field<'_>]) -> Document {
        let mut key = Builder::new();
        for (declared, field) in self.key.iter().zip(fields) {
            key.put(declared.name, if let Field::Found(value) = field { *value } else { Value::NULL });
        }
        key.finish()
    }
}

#[derive(Clone, Copy)]
enum Field<'a> {
    /// This much of its path is left.
    Open(&'a str),
    /// Its path ends at the array that is being expanded.
    EachItem,
    Found(Value<'a>),
    Missing,
}

/// The value at `path` or the first array on the way, with the rest of the path.
fn follow<'a>(mut document: Doc<'a>, mut path: &'a str) -> Option<(Value<'a>, &'a str)> {
    loop {
        let (name, rest) = path.split_once('.').unwrap_or((path, ""));
        let value = document.get(name)?;
        if rest.is_empty() || value.kind() == Kind::Array {
            return Some((value, rest));
        }
        (document, path) = (value.as_doc()?, rest);
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::spec;
    use super::*;
    use crate::{array, doc};

    #[test]
    fn fields_of_one_array_item_stay_together() {
        let index = spec(doc! { "a.x" => 1, "a.y" => 1 }, doc! {});
        let document = doc! { "a" => [doc! { "x" => 1, "y" => 2 }, doc! { "x" => 3 }] };
        let expected = [doc! { "a.x" => 1, "a.y" => 2 }, doc! { "a.x" => 3, "a.y" => Value::NULL }];
        assert_eq!(index.keys(document.doc()).unwrap(), expected);
    }

    #[test]
    fn a_sparse_index_leaves_out_missing_but_not_null_or_empty() {
        let index = spec(doc! { "a" => 1 }, doc! { "sparse" => true });
        let count = |document: Document| index.keys(document.doc()).unwrap().len();
        assert_eq!([doc! {}, doc! { "a" => Value::NULL }, doc! { "a" => array![] }].map(count), [0, 1, 1]);
    }

    #[test]
    fn parallel_arrays_are_refused() {
        let index = spec(doc! { "a" => 1, "b" => 1 }, doc! {});
        assert_eq!(index.keys(doc! { "a" => [1], "b" => [1] }.doc()).unwrap_err().code, PARALLEL_ARRAYS);
    }
}
