//! Which indexes must be global, and what the shards are asked to build in their place. Pure.

use shardgate_config_store::catalog::{Change, Collection, IndexChange, UniqueId};
use shardgate_protocol::index::IndexSpec;
use shardgate_protocol::{Code, Doc, Document, Error, Id, KeyPattern, Result};

/// A `createIndexes` command, divided between the shards and the catalog.
pub(crate) struct Requested {
    /// For each shard.
    pub local: Document,
    /// The specifications that need a global index, as given.
    global: Vec<Document>,
}

impl Requested {
    /// `collection` is absent if it isn't sharded, and then every index reaches every document as it is.
    pub fn read(collection: Option<&Collection>, command: &Document) -> Result<Requested> {
        let Some(specs) =
            command.get_array("indexes").filter(|all| all.values().all(|it| it.as_doc().is_some()))
        else {
            return Ok(Requested { local: command.clone(), global: Vec::new() });
        };
        let (mut local, mut global) = (Vec::new(), Vec::new());
        for spec in specs.docs() {
            let is_global = collection.map(|collection| needs_global(collection, spec)).transpose()?;
            let dropped: &[&str] = if is_global == Some(true) { &["global", "unique"] } else { &["global"] };
            local.push(spec.without(dropped).finish());
            global.extend((is_global == Some(true)).then(|| spec.to_document()));
        }
        Ok(Requested { local: command.with("indexes", local), global })
    }

    /// The shards can't see that an index which they have already isn't unique.
    pub fn check_against(&self, had: impl Fn(&str) -> bool) -> Result<()> {
        let is_taken = |spec: &&Document| spec.flag("unique") && spec.get_str("name").is_some_and(&had);
        self.global.iter().find(is_taken).map_or(Ok(()), |spec| Err(conflict(spec.doc())))
    }

    /// What to add to the catalog, given the indexes that a shard lists after building its part.
    pub fn additions(&self, collection: &Collection, listed: &[Document]) -> Result<Vec<Change>> {
        let mut changes = Vec::new();
        for given in &self.global {
            let name = given.get_str("name").unwrap_or_default();
            if collection.index_named(name).is_none() {
                let built = listed.iter().find(|index| index.get_str("name") == Some(name));
                let built = built.ok_or_else(|| conflict(given.doc()))?;
                let spec = IndexSpec { unique: given.flag("unique"), ..IndexSpec::parse(built.doc())? };
                changes.push(addition(collection, spec, given.flag("global")));
            }
        }
        Ok(changes)
    }
}

fn needs_global(collection: &Collection, spec: Doc<'_>) -> Result<bool> {
    if spec.get("global").is_some_and(|flag| flag.as_bool().is_none() && !flag.kind().is_number()) {
        return Err(Error::new(Code::TYPE_MISMATCH, "the index option 'global' must be a boolean"));
    }
    if let Some(existing) = spec.get_str("name").and_then(|name| collection.index_named(name)) {
        let agrees = existing.spec.is_id() || existing.spec.unique == spec.flag("unique");
        return if agrees { Ok(!existing.spec.is_id()) } else { Err(conflict(spec)) };
    }
    let inherited =
        spec.get_doc("collation").is_none().then(|| spec.with("collation", &collection.collation));
    let crosses_shards = !collection.key.can_enforce(inherited.as_ref().map_or(spec, Document::doc));
    let on_id = spec.get_doc("key").is_some_and(|key| key.iter().map(|field| field.key()).eq(["_id"]));
    let is_global = crosses_shards || (spec.flag("global") && !spec.flag("unique") && !on_id);
    if is_global {
        parse_global(spec)?;
    }
    Ok(is_global)
}

/// Refuses an index that can't be global.
pub(crate) fn parse_global(spec: Doc<'_>) -> Result<IndexSpec> {
    if spec.flag("prepareUnique") {
        let refusal = Error::unsupported("prepareUnique on an index that doesn't start with the shard key");
        return Err(Error { code: Code::CANNOT_CREATE_INDEX, ..refusal });
    }
    IndexSpec::parse(spec)
}

/// The global indexes that `collection` lacks if it is to be placed by `key`, given a shard's indexes.
pub(super) fn missing(collection: &Collection, key: &KeyPattern, listed: &[Document]) -> Result<Vec<Change>> {
    let mut specs = Vec::new();
    let by_id = matches!(key.fields(), [only] if only.path == "_id") && collection.collation.is_none();
    if !by_id && collection.unique_id != UniqueId::None {
        specs.push(IndexSpec::of_id(collection.collation.clone(), collection.unique_id != UniqueId::All));
    }
    for index in listed.iter().filter(|index| !key.can_enforce(index.doc())) {
        specs.push(parse_global(index.doc())?);
    }
    specs.retain(|spec| collection.index_named(&spec.name).is_none());
    Ok(specs.into_iter().map(|spec| addition(collection, spec, false)).collect())
}

/// Unlists the global indexes with these names.
pub(crate) fn removal(collection: &Collection, is_doomed: impl Fn(&str) -> bool) -> Vec<Change> {
    let doomed = collection.indexes.iter().filter(|index| is_doomed(&index.spec.name));
    doomed
        .map(|index| IndexChange::Remove { namespace: collection.namespace.clone(), id: index.id }.into())
        .collect()
}

/// Reads `shardCollection`'s option.
pub(crate) fn unique_id(command: Doc<'_>) -> Result<UniqueId> {
    match command.get("uniqueId").map(|value| value.as_bool()) {
        None => Ok(UniqueId::ExceptObjectIds),
        Some(Some(true)) => Ok(UniqueId::All),
        Some(Some(false)) => Ok(UniqueId::None),
        Some(None) => Err(Error::new(Code::TYPE_MISMATCH, "uniqueId must be true or false")),
    }
}

fn addition(collection: &Collection, spec: IndexSpec, declared_global: bool) -> Change {
    IndexChange::Add { namespace: collection.namespace.clone(), id: Id::random(), spec, declared_global }
        .into()
}

fn conflict(spec: Doc<'_>) -> Error {
    let message = format!(
        "An existing index has the same name or key as the requested index but different options. \
         Requested index: {spec}"
    );
    Error::new(Code::INDEX_KEY_SPECS_CONFLICT, message)
}

#[cfg(test)]
mod tests {
    use shardgate_protocol::{Namespace, doc};

    use super::*;

    fn sharded_by(key: Document) -> Collection {
        Collection::new(
            Namespace::new("db", "c"),
            Id::random(),
            KeyPattern::parse(key.doc()).unwrap(),
            "s".into(),
        )
    }

    #[test]
    fn only_indexes_that_a_shard_cannot_keep_alone_become_global() {
        let index = |field: &str, option: &str| doc! { "key" => doc! { field => 1 }, "name" => field, option => true };
        let indexes =
            [index("k", "unique"), index("a", "unique"), index("b", "global"), index("c", "sparse")];
        let command = doc! { "createIndexes" => "c", "indexes" => indexes };
        let requested = Requested::read(Some(&sharded_by(doc! { "k" => 1 })), &command).unwrap();
        assert_eq!(requested.global, indexes[1..3]);
        let local = requested.local.get_array("indexes").unwrap().docs();
        assert_eq!(local.map(|spec| spec.iter().count()).collect::<Vec<_>>(), [3, 2, 2, 3]);
    }

    #[test]
    fn ids_need_an_index_unless_they_are_the_whole_key() {
        let count = |collection: Collection| missing(&collection, &collection.key, &[]).unwrap().len();
        assert_eq!(count(sharded_by(doc! { "_id" => "hashed" })), 0);
        assert_eq!(count(sharded_by(doc! { "_id" => 1, "k" => 1 })), 1);
        assert_eq!(count(Collection { unique_id: UniqueId::None, ..sharded_by(doc! { "k" => 1 }) }), 0);
    }
}
