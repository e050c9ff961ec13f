//! Which fields the proxy can read for itself in the documents that a `find` returns.

use shardgate_protocol::{Doc, Kind, Value};

pub(super) fn is_top_level(field: &[u8]) -> bool {
    !field.iter().any(|byte| b"$.".contains(byte))
}

/// Whether a projection only includes or excludes fields, and leaves `field` whole.
pub(super) fn keeps(projection: Doc<'_>, field: &[u8]) -> bool {
    let is_simple = projection.iter().all(|entry| {
        let is_flag = entry.value.kind() == Kind::Bool || entry.value.kind().is_number();
        let cuts = entry.name.strip_prefix(field).is_some_and(|rest| rest.starts_with(b"."));
        is_flag && !cuts && !entry.name.contains(&b'$')
    });
    let unnamed = || field == b"_id" || !projection.values().any(Value::is_true);
    is_simple
        && projection.iter().find(|entry| entry.name == field).map_or_else(unnamed, |it| it.value.is_true())
}

#[cfg(test)]
mod tests {
    use shardgate_protocol::doc;

    use super::*;

    #[test]
    fn only_simple_projections_that_leave_the_field_whole_keep_it() {
        for (projection, keeps_id, keeps_x) in [
            (doc! { "a" => 1 }, true, false),
            (doc! { "x" => true, "_id" => 0 }, false, true),
            (doc! { "a.b" => 0, "xy" => 0 }, true, true),
            (doc! { "x" => 0 }, true, false),
            (doc! { "x.a" => 0 }, true, false),
            (doc! { "a.$" => 1, "x" => 1 }, false, false),
            (doc! { "x" => "$a" }, false, false),
        ] {
            let kept = [&b"_id"[..], b"x"].map(|field| keeps(projection.doc(), field));
            assert_eq!(kept, [keeps_id, keeps_x], "{projection}");
        }
    }
}
