//! One statement of a request, and the shard key that it is about.

use rand::seq::{IndexedRandom, IteratorRandom};
use shardgate_config_store::catalog::Collection;
use shardgate_protocol::{Builder, Doc, Key, Namespace, Value, hash};

use crate::{Request, target};

/// A command costs a server about as much as this many more statements in it.
const STATEMENTS_PER_COMMAND: f64 = 8.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Read,
    Insert,
    Update,
    Delete,
}

pub(super) struct Statement<'a> {
    pub namespace: Namespace,
    pub kind: Kind,
    /// The filter, or the inserted document.
    pub subject: Doc<'a>,
}

/// Calls `look` with one of the request's statements, and how many single requests they all weigh.
pub(super) fn pick(request: &Request, look: impl FnOnce(&Statement<'_>, f64)) -> Option<()> {
    let (body, name) = (request.body(), request.spec.name);
    let batch = match name {
        "insert" => request.command.documents("documents").ok()?,
        "update" => request.command.documents("updates").ok()?,
        "delete" => request.command.documents("deletes").ok()?,
        _ => Vec::new(),
    };
    let one = batch.choose(&mut rand::rng()).map(|statement| statement.doc());
    let (kind, subject) = match name {
        "find" => (Kind::Read, body.get_doc("filter")),
        "count" | "distinct" => (Kind::Read, body.get_doc("query")),
        "aggregate" => (Kind::Read, body.get_array("pipeline")?.docs().next()?.get_doc("$match")),
        "insert" => (Kind::Insert, Some(one?)),
        "update" => (Kind::Update, one?.get_doc("q")),
        "delete" => (Kind::Delete, one?.get_doc("q")),
        "findAndModify" | "findandmodify" => {
            (if body.flag("remove") { Kind::Delete } else { Kind::Update }, body.get_doc("query"))
        }
        _ => return None,
    };
    let namespace = request.namespace().ok().filter(|it| !matches!(it.db(), "admin" | "config"))?;
    let weight = 1.0 + batch.len().saturating_sub(1) as f64 / STATEMENTS_PER_COMMAND;
    look(&Statement { namespace, kind, subject: subject.unwrap_or_default() }, weight);
    Some(())
}

impl Statement<'_> {
    /// A key that the statement is about. For a range or a key's first fields it is the least one,
    /// provided that one shard has them all.
    pub(super) fn key(&self, collection: &Collection) -> Option<Key> {
        if self.kind == Kind::Insert {
            return collection.key.key_of(self.subject).ok();
        }
        let (mut values, mut equalities) = (Builder::new(), 0);
        for field in collection.key.fields() {
            let Some(condition) = self.subject.get(&field.path) else { break };
            let operators =
                condition.as_doc().filter(|it| it.first().is_some_and(|it| it.name.starts_with(b"$")));
            let equal = match operators {
                None => Some(condition),
                Some(operators) if operators.has("$in") => {
                    operators.get_array("$in")?.values().choose(&mut rand::rng())
                }
                Some(operators) => operators.get("$eq"),
            };
            match equal {
                Some(value) if field.hashed => values.put(&field.path, hash::hash(value)),
                Some(value) => values.put(&field.path, value),
                None => {
                    let least = operators.and_then(|it| it.get("$gte").or(it.get("$gt")));
                    values.put(&field.path, least.filter(|_| !field.hashed));
                    break;
                }
            };
            equalities += 1;
        }
        let values = values.finish();
        let on_one_shard =
            || collection.chunks.owners_of(&target::keys(collection, self.subject, None)).len() == 1;
        let is_located =
            equalities == collection.key.fields().len() || (!values.is_empty() && on_one_shard());
        // An array is no bound for a chunk.
        collection
            .key
            .bound(collection.key.pad(values.doc(), Value::MIN_KEY).doc())
            .ok()
            .filter(|_| is_located)
    }
}

#[cfg(test)]
mod tests {
    use shardgate_config_store::catalog::Chunk;
    use shardgate_protocol::{Document, Id, KeyPattern, KeyRange, doc};

    use super::*;

    /// Under `{a: 1, b: 1}`, with a second shard from `{a: 5, b: 5}` on.
    fn key(filter: Document) -> Option<Document> {
        let (namespace, key) =
            (Namespace::new("db", "c"), KeyPattern::parse(doc! { "a" => 1, "b" => 1 }.doc()).unwrap());
        let range = KeyRange { min: Key::from(doc! { "a" => 5, "b" => 5 }), max: key.whole_range().max };
        let mut collection = Collection::new(namespace.clone(), Id::random(), key, "s0".into());
        collection.chunks.put(Chunk { range, owner: "s1".into(), jumbo: false, version: 1 });
        let statement = Statement { namespace, kind: Kind::Read, subject: filter.doc() };
        statement.key(&collection).map(Document::from)
    }

    #[test]
    fn a_statement_counts_for_the_least_key_that_it_can_match_on_its_one_shard() {
        assert_eq!(key(doc! { "b" => doc! { "$in" => [2] }, "a" => 1 }), Some(doc! { "a" => 1, "b" => 2 }));
        assert_eq!(key(doc! { "a" => 1 }), Some(doc! { "a" => 1, "b" => Value::MIN_KEY }));
        assert_eq!(key(doc! { "a" => 5, "b" => doc! { "$gt" => 7 } }), Some(doc! { "a" => 5, "b" => 7 }));
    }

    #[test]
    fn a_statement_for_several_shards_counts_for_no_key() {
        assert_eq!(
            [doc! { "a" => 5 }, doc! { "b" => 1 }, doc! { "a" => [1], "b" => 1 }].map(key),
            [None, None, None]
        );
    }
}
