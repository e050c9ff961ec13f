//! Which top-level fields a stage reads and which it leaves alone. In doubt, it reads and changes all.

use shardgate_protocol::{Builder, Doc, Document, Element, Kind, MAX_DEPTH, Value, doc};

use crate::aggregate::rewrite::{self, mentions};
use crate::aggregate::stage::Stage;

/// Ways to see a document's fields without naming them as paths.
const SEES_ALL: &[&str] = &["$$ROOT", "$$CURRENT", "CURRENT", "$getField", "$jsonSchema", "$where"];

pub(super) fn top(path: &str) -> &str {
    path.split('.').next().unwrap_or(path)
}

/// Whether this is a path that every stage accepts.
pub(in crate::aggregate) fn is_path(path: &str) -> bool {
    let is_plain =
        |name: &str| !name.is_empty() && !name.starts_with('$') && !name.contains(['\0', '\u{fffd}']);
    path.split('.').all(is_plain) && path.split('.').nth(MAX_DEPTH).is_none()
}

pub(super) fn is_name(name: &str) -> bool {
    is_path(name) && !name.contains('.')
}

/// Whether each document that `stage` gives has `field` exactly as the one that it came from had.
pub(super) fn keeps(stage: &Stage, field: &str) -> bool {
    let argument = stage.argument();
    let spec = argument.as_doc().unwrap_or_default();
    let spares = |path: Option<&str>| path.is_some_and(|path| top(path.trim_start_matches('$')) != field);
    match stage.name() {
        "$match" | "$sort" => true,
        "$set" | "$addFields" => spec.iter().all(|set| top(set.key()) != field),
        "$unset" => argument
            .as_array()
            .map_or(spares(argument.as_str()), |paths| paths.values().all(|path| spares(path.as_str()))),
        "$unwind" => {
            spares(argument.as_str().or(spec.get_str("path")))
                && spec.get("includeArrayIndex").is_none_or(|index| spares(index.as_str()))
        }
        "$lookup" | "$graphLookup" => spares(spec.get_str("as")),
        "$project" => match spec.iter().find(|element| top(element.key()) == field) {
            Some(element) => element.key() == field && flag(element.value) == Some(true),
            None => includes(spec).is_some_and(|includes| !includes || field == "_id"),
        },
        _ => false,
    }
}

/// Whether one condition of a filter reads only fields for which `allowed` holds.
pub(super) fn reads_only(condition: Element<'_>, allowed: &impl Fn(&str) -> bool) -> bool {
    match condition.key() {
        "$and" | "$or" | "$nor" => (condition.value.as_array())
            .is_some_and(|filters| filters.docs().flatten().all(|inner| reads_only(inner, allowed))),
        path => !path.starts_with('$') && allowed(top(path)),
    }
}

/// `stage`, changed so that the proxy's own `field` passes through it unseen, if it can be.
pub(super) fn carrying(stage: &Stage, field: &str) -> Option<Document> {
    if sees_all(stage) {
        return None;
    }
    match stage.spec("$project") {
        Some(spec) if includes(spec)? => Some(doc! { "$project" => spec.with(field, 1) }),
        _ => (keeps(stage, field) || stage.window().is_some()).then(|| stage.document.clone()),
    }
}

pub(super) fn sees_all(stage: &Stage) -> bool {
    mentions(&stage.document, SEES_ALL)
}

/// Whether a stage succeeds on any document, so that it may run on some that are then dropped.
pub(super) fn cannot_fail(stage: &Stage) -> bool {
    let is_operator = |name: &str| name.starts_with('$') && !matches!(name, "$literal" | "$meta");
    match stage.name() {
        "$project" | "$set" | "$addFields" | "$unset" => {
            !rewrite::any(stage.argument().children().unwrap_or_default(), &mut |name, _| is_operator(name))
        }
        "$match" => !mentions(&stage.document, &["$expr", "$where"]),
        name => name == "$unwind",
    }
}

/// A `$project` of the fields that `stages` need, if they reduce their input to some that they name.
pub(super) fn needed_by(stages: &[Stage]) -> Option<Document> {
    let sorts = stages.iter().take_while(|stage| stage.spec("$sort").is_some()).count();
    let reducer = stages.get(sorts)?;
    let is_reducer =
        matches!(reducer.name(), "$group" | "$bucket" | "$bucketAuto" | "$sortByCount" | "$count");
    let mut names = vec!["_id"];
    for stage in &stages[..=sorts] {
        if !is_reducer || sees_all(stage) || mentions(&stage.document, &["$meta"]) {
            return None;
        }
        rewrite::any(stage.document.doc(), &mut |name, value| {
            if matches!(name, "$sort" | "sortBy") {
                names.extend(value.as_doc().unwrap_or_default().iter().map(|by| top(by.key())));
            }
            names.extend(value.as_str().and_then(|text| text.strip_prefix('$')).map(top));
            false
        });
    }
    names.retain(|name| !name.starts_with('$'));
    names.sort_unstable();
    names.dedup();
    let mut projection = Builder::new();
    for name in names {
        projection.put(is_name(name).then_some(name)?, 1);
    }
    Some(doc! { "$project" => projection.finish() })
}

/// Whether a projection lists what to keep rather than what to drop, unless that is unclear.
fn includes(spec: Doc<'_>) -> Option<bool> {
    fn decides(value: Value<'_>) -> Option<bool> {
        match value.as_doc().and_then(Doc::first) {
            Some(first) if first.key() == "$meta" => None,
            Some(first) if !first.key().starts_with('$') => value.as_doc()?.values().find_map(decides),
            _ => flag(value).or(Some(true)),
        }
    }
    let others = spec.iter().filter(|element| element.key() != "_id").map(|element| element.value);
    let only_id = || spec.get("_id").filter(|_| spec.iter().count() == 1).and_then(decides);
    others.clone().find_map(decides).or_else(only_id)
}

fn flag(value: Value<'_>) -> Option<bool> {
    (value.kind() == Kind::Bool || value.kind().is_number()).then(|| value.is_true())
}
