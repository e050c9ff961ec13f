//! Dealing out a long `$in` of shard keys, so that no shard looks for the others' values.

use shardgate_protocol::{Array, Doc, Document, Kind, doc};

use super::filter::starting_with;
use super::{Route, is_collated};

/// With fewer values, a shard's wasted look-ups cost less than the dealing.
const LONG: usize = 32;

impl Route {
    /// For each target, a filter that matches the same of its documents as `filter` does, if that is shorter.
    pub fn deal(&self, filter: Doc<'_>, collation: Option<Doc<'_>>) -> Option<Vec<Document>> {
        let collection = self.collection.as_ref().filter(|_| self.targets.len() > 1)?;
        let path = &collection.key.fields()[0].path;
        let condition = filter.get_doc(path).filter(|condition| condition.iter().count() == 1)?;
        let list = condition.get_array("$in").filter(|list| list.iter().nth(LONG).is_some())?;
        // A repeated name is one more condition.
        if filter.iter().filter(|field| field.name == path.as_bytes()).count() > 1 {
            return None;
        }
        let collated = is_collated(collection, collation);
        let mut hands = vec![Array::new(); self.targets.len()];
        for value in list.values() {
            // A shard may have an error to report about any other kind.
            let is_plain = value.kind().is_number()
                || matches!(value.kind(), Kind::String | Kind::ObjectId | Kind::Binary | Kind::Date);
            let keys = is_plain.then(|| starting_with(&collection.key, value, collated));
            let owners = keys.map(|keys| collection.chunks.owners_of(&keys));
            for (hand, target) in hands.iter_mut().zip(&self.targets) {
                if owners.as_ref().is_none_or(|owners| owners.contains(&target.shard)) {
                    hand.push(value);
                }
            }
        }
        Some(hands.into_iter().map(|hand| filter.with(path, doc! { "$in" => hand })).collect())
    }
}
