//! The index through which a key range is scanned.

use shardgate_backend::Shard;
use shardgate_protocol::{
    Builder, Code, Document, Error, Key, KeyPattern, KeyRange, Namespace, Result, Value,
};

use crate::listing;

/// An index that lists every document once, in the order of the shard key.
#[derive(Clone, Debug)]
pub(crate) struct KeyIndex {
    pub name: String,
    pub pattern: Document,
}

impl KeyIndex {
    pub async fn find(shard: &Shard, namespace: &Namespace, key: &KeyPattern) -> Result<KeyIndex> {
        KeyIndex::choose(&listing::indexes(shard, namespace).await?, key, namespace, shard.name())
    }

    /// Picks the shortest that will do of a collection's indexes.
    pub fn choose(
        listed: &[Document],
        key: &KeyPattern,
        namespace: &Namespace,
        shard: &str,
    ) -> Result<KeyIndex> {
        let usable = listed.iter().filter(|spec| key.is_served_by(spec.doc())).filter_map(|spec| {
            let pattern = spec.get_doc("key")?;
            Some(KeyIndex { name: spec.get_str("name")?.into(), pattern: pattern.to_document() })
        });
        usable.min_by_key(|index| index.pattern.iter().count()).ok_or_else(|| {
            let message = format!(
                "{namespace} on shard {shard} has no index {} with the simple collation",
                key.ascending()
            );
            Error::new(Code::INDEX_NOT_FOUND, message)
        })
    }

    /// `min` and `max` for a scan of `range`. The greatest key itself is beyond any `max`.
    pub fn bounds(&self, range: &KeyRange) -> (Document, Document) {
        (self.bound(&range.min), self.bound(&range.max))
    }

    /// The first place in the index where `key` can be.
    pub fn bound(&self, key: &Key) -> Document {
        let (mut values, mut bound) = (key.doc().values(), Builder::new());
        for field in self.pattern.iter() {
            let descends = field.value.as_f64().is_some_and(|direction| direction < 0.0);
            let first = if descends { Value::MAX_KEY } else { Value::MIN_KEY };
            bound.put(field.name, values.next().unwrap_or(first));
        }
        bound.finish()
    }
}
