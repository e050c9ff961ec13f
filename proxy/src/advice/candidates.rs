//! Which keys are worth judging.

use std::collections::BTreeMap;

use shardgate_protocol::{Builder, Doc, Document, KeyPattern, Kind};

use super::Facts;
use super::traffic::Seen;
use super::verdict::Verdict;

const MAX_FIELDS: usize = 24;
/// A field with longer values makes for heavy chunk bounds and indexes.
const MAX_VALUE_BYTES: usize = 128;

/// Fields that are queried, then those that are indexed, then short ones that most documents have.
pub(super) fn fields(seen: &Seen, indexes: &[Document], examples: &[Document]) -> Vec<String> {
    let mut shapes = Vec::from_iter(&seen.shapes);
    shapes.sort_by(|a, b| b.1.total_cmp(a.1));
    let queried = shapes.into_iter().flat_map(|(shape, _)| shape.pinned_fields().cloned());
    let indexed = indexes.iter().flat_map(leading_fields);
    let mut counts = BTreeMap::new();
    examples.iter().for_each(|example| count_scalars(example.doc(), "", &mut counts));
    let usual = counts.into_iter().filter(|(_, count)| 2 * count > examples.len()).map(|(path, _)| path);
    let mut chosen = vec!["_id".to_owned()];
    for path in queried.chain(indexed).chain(usual) {
        if chosen.len() < MAX_FIELDS && !chosen.contains(&path) && ranged([&path]).is_some() {
            chosen.push(path);
        }
    }
    chosen
}

/// The given keys, or all likely ones, each with the variant that would mend its fault. Best first.
pub(super) fn ranked(given: Vec<KeyPattern>, facts: &Facts) -> Vec<Verdict> {
    let asked = !given.is_empty();
    let mut queue = if asked { given } else { likely(facts) };
    let (mut verdicts, firsts) = (Vec::<Verdict>::new(), queue.len());
    let mut next = 0;
    while let Some(key) = queue.get(next).cloned() {
        next += 1;
        if verdicts.iter().any(|verdict| verdict.key == key) {
            continue;
        }
        let verdict = Verdict::of(key, facts);
        if next <= firsts {
            queue.extend(mended(&verdict, asked));
        }
        verdicts.push(verdict);
    }
    verdicts.sort_by(|a, b| b.score.total_cmp(&a.score));
    verdicts
}

fn likely(facts: &Facts) -> Vec<KeyPattern> {
    let sample = &facts.sample;
    let singles = sample.fields.iter().filter_map(|path| ranged([path]));
    let pairs = sample
        .indexes
        .iter()
        .map(leading_fields)
        .filter(|pair| pair.iter().all(|it| sample.fields.contains(it)));
    let hashed = sample.indexes.iter().filter_map(|index| KeyPattern::parse(index.get_doc("key")?).ok());
    let hashed = hashed
        .filter(|key| matches!(key.fields(), [only] if only.hashed && sample.fields.contains(&only.path)));
    singles.chain(pairs.filter_map(|pair| ranged(&pair))).chain(hashed).collect()
}

/// Hashing mends a monotonic key. Adding `_id` mends one with few or uneven values, which is worth a
/// place only if someone asks by it. It is hashed since `_id`s usually grow.
fn mended(verdict: &Verdict, asked: bool) -> Option<KeyPattern> {
    let (fields, declared) = (verdict.key.fields(), verdict.key.declared());
    let is_queried = verdict.reach().shares().is_some_and(|reach| reach.all < 0.9);
    let key = match verdict.is_lumpy() {
        true if asked || is_queried => declared.without(&[]).put("_id", "hashed").finish(),
        false if verdict.profile.is_monotonic() => {
            Builder::new().put(&fields[0].path, "hashed").extend(declared.iter().skip(1)).finish()
        }
        _ => return None,
    };
    // This turns down a second hashed field, and a second `_id`.
    KeyPattern::parse(key.doc()).ok()
}

fn ranged<'a>(paths: impl IntoIterator<Item = &'a String>) -> Option<KeyPattern> {
    let mut key = Builder::new();
    for path in paths {
        key.put(path, 1);
    }
    KeyPattern::parse(key.finish().doc()).ok()
}

/// The first two fields of an ordinary or hashed index.
fn leading_fields(index: &Document) -> Vec<String> {
    let fields = index.get_doc("key").unwrap_or_default().iter().take(2);
    let plain = fields.take_while(|it| it.value.kind().is_number() || it.value.as_str() == Some("hashed"));
    plain.map(|field| field.key().into()).collect()
}

fn count_scalars(document: Doc<'_>, prefix: &str, counts: &mut BTreeMap<String, usize>) {
    for element in document {
        let path = format!("{prefix}{}", element.key());
        match element.value.as_doc() {
            Some(inner) if prefix.is_empty() => count_scalars(inner, &format!("{path}."), counts),
            None if element.value.kind() != Kind::Array && element.value.bytes().len() <= MAX_VALUE_BYTES => {
                *counts.entry(path).or_default() += 1;
            }
            _ => {}
        }
    }
}
