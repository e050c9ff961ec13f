//! Carries `$meta` values, such as text scores, from the shards to the stages that merge.
//!
//! Metadata doesn't travel with a document, so the shards copy it into a field, later stages read
//! that field instead, and it is removed after its last use.

use shardgate_protocol::{Builder, Document, Error, Result, Value, doc};

use super::fields::{carrying, is_name, sees_all};
use crate::aggregate::rewrite::{self, replacement};
use crate::aggregate::stage::Stage;

const FIELD: &str = "__shardgateMeta";

/// Adds to `shard` what `rest` needs, and returns `rest` changed to use it.
pub(super) fn carry(shard: &mut Vec<Document>, rest: &[Stage]) -> Result<Vec<Stage>> {
    let Some(last) = rest.iter().rposition(|stage| !used_by(stage).is_empty()) else {
        return Ok(rest.to_vec());
    };
    let mut names: Vec<&str> = rest.iter().flat_map(used_by).collect();
    names.sort_unstable();
    names.dedup();
    let mut values = Builder::new();
    for name in names {
        values.put(name, doc! { "$meta" => name });
    }
    shard.push(doc! { "$set" => doc! { FIELD => values.finish() } });

    let mut out = Vec::new();
    for (index, stage) in rest[..=last].iter().enumerate() {
        let changed = Stage { role: stage.role, document: reading_field(stage) };
        let is_final = index == last
            && matches!(stage.name(), "$group" | "$bucket" | "$bucketAuto" | "$replaceRoot" | "$replaceWith")
            && !sees_all(stage);
        let refuse = || Error::unsupported(format!("$meta after or in this {} across shards", stage.name()));
        let document =
            if is_final { changed.document } else { carrying(&changed, FIELD).ok_or_else(refuse)? };
        out.push(Stage { role: stage.role, document });
    }
    out.push(Stage::parse(doc! { "$unset" => FIELD })?);
    out.extend_from_slice(&rest[last + 1..]);
    Ok(out)
}

/// The metadata of its own input that a stage reads.
fn used_by(stage: &Stage) -> Vec<&str> {
    let own = match stage.name() {
        "$lookup" => stage.spec("$lookup").and_then(|spec| spec.get_doc("let")),
        "$unionWith" => None,
        _ => Some(stage.document.doc()),
    };
    let mut names = Vec::new();
    rewrite::any(own.unwrap_or_default(), &mut |_, value| {
        names.extend(metadata_name(value));
        false
    });
    names
}

fn metadata_name(value: Value<'_>) -> Option<&str> {
    value
        .as_doc()?
        .first()
        .filter(|first| first.key() == "$meta")?
        .value
        .as_str()
        .filter(|name| is_name(name))
}

fn reading_field(stage: &Stage) -> Document {
    let read = |value: Value<'_>| replacement(format!("${FIELD}.{}", metadata_name(value)?));
    let spec = stage.options();
    match (stage.name(), spec.get_doc("let")) {
        ("$sort", _) => {
            let mut by = Builder::new();
            for part in spec {
                match metadata_name(part.value) {
                    Some(name) => by.put(format!("{FIELD}.{name}"), -1),
                    None => by.copy(part),
                };
            }
            doc! { "$sort" => by.finish() }
        }
        ("$lookup", Some(variables)) => {
            doc! { "$lookup" => spec.with("let", rewrite::expressions(variables, &read)) }
        }
        ("$lookup" | "$unionWith", _) => stage.document.clone(),
        _ => rewrite::expressions(stage.document.doc(), &read),
    }
}
