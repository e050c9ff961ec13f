//! The part of MongoDB's update language that settings are written with.

use shardgate_protocol::{Code, Doc, Document, Error, Result, Value, doc};

/// Deeper than any setting.
const MAX_PATH: usize = 8;
/// Larger than any setting. Each field that is set costs a copy of the document.
const MAX_BYTES: usize = 16 << 10;

/// Applies `$set`, `$unset`, `$setOnInsert` or a replacement. Without `old`, it makes an upsert's document.
pub(super) fn apply(id: &str, old: Option<&Document>, update: Value<'_>) -> Result<Document> {
    let update =
        update.as_doc().ok_or_else(|| Error::unsupported("an update pipeline on the config database"))?;
    if update.as_bytes().len() > MAX_BYTES {
        return Err(Error::bad_value(format!("an update of a setting may have at most {MAX_BYTES} bytes")));
    }
    let bare = doc! { "_id" => id };
    let mut new = old.unwrap_or(&bare).clone();
    if update.first().is_none_or(|first| !first.name.starts_with(b"$")) {
        new = update.iter().fold(bare, |new, field| new.with(field.key(), field.value));
    } else {
        for operator in update {
            let (name, fields) = (operator.key(), operator.value.as_doc());
            let Some(fields) = fields.filter(|_| matches!(name, "$set" | "$unset" | "$setOnInsert")) else {
                return Err(Error::unsupported(format_args!("this use of {name} on the config database")));
            };
            for field in fields.iter().filter(|_| name != "$setOnInsert" || old.is_none()) {
                if field.key().split('.').count() > MAX_PATH {
                    return Err(Error::bad_value("no setting has so long a path"));
                }
                new = set(new.doc(), field.key(), (name != "$unset").then_some(field.value));
            }
        }
    }
    if new.get_str("_id") != Some(id) {
        return Err(Error::new(Code::IMMUTABLE_FIELD, "the update would modify the immutable field '_id'"));
    }
    Ok(new)
}

fn set(document: Doc<'_>, path: &str, value: Option<Value<'_>>) -> Document {
    match path.split_once('.') {
        None => document.with(path, value),
        Some((name, _)) if value.is_none() && document.get_doc(name).is_none() => document.to_document(),
        Some((name, rest)) => {
            document.with(name, set(document.get_doc(name).unwrap_or_default(), rest, value))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operators_follow_dotted_paths_and_keep_the_id() {
        let old = doc! { "_id" => "b", "w" => doc! { "start" => 1, "stop" => 2 }, "x" => 1 };
        let updated = |update: Document| apply("b", Some(&old), update.doc().as_value());
        let update = doc! { "$set" => doc! { "w.stop" => 3 }, "$unset" => doc! { "x" => 1, "y.z" => 1 } };
        assert_eq!(
            updated(update).unwrap(),
            doc! { "_id" => "b", "w" => doc! { "start" => 1, "stop" => 3 } }
        );
        assert_eq!(updated(doc! { "x" => 2 }).unwrap(), doc! { "_id" => "b", "x" => 2 });
        assert_eq!(
            updated(doc! { "$set" => doc! { "_id" => "c" } }).unwrap_err().code,
            Code::IMMUTABLE_FIELD
        );
        assert_eq!(
            updated(doc! { "$inc" => doc! { "x" => 1 } }).unwrap_err().code,
            Code::COMMAND_NOT_SUPPORTED
        );
    }
}
