//! Compares descriptions of indexes, collections, users and roles across shards.

use std::collections::{BTreeMap, BTreeSet};

use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Doc, Element, Value, order};

/// A description's fields that matter, in a form that is equal whenever their meaning is.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Spec(BTreeMap<String, Vec<u8>>);

/// One shard's descriptions, by name.
pub(super) type Specs = BTreeMap<String, Spec>;

impl Spec {
    pub fn of(description: Doc<'_>) -> Spec {
        let encode = |element: Element<'_>| match (element.key(), element.value.as_doc()) {
            // Servers fill in the version of their own collation library.
            ("collation", Some(collation)) => {
                order::encoded(collation.without(&["version"]).finish().doc().as_value())
            }
            _ => order::encoded(element.value),
        };
        let fields = description.iter().filter(|element| matters(element.key(), element.value));
        Spec(fields.map(|element| (element.key().into(), encode(element))).collect())
    }

    /// The names of the fields that differ. Their values may be secret.
    pub fn differences(&self, other: &Spec) -> Vec<String> {
        let names: BTreeSet<&String> = self.0.keys().chain(other.0.keys()).collect();
        names.into_iter().filter(|name| self.0.get(*name) != other.0.get(*name)).cloned().collect()
    }
}

fn matters(field: &str, value: Value<'_>) -> bool {
    match (field, value.as_str()) {
        ("v" | "ns" | "background" | "userId" | "2dsphereIndexVersion" | "textIndexVersion", _) => false,
        ("validationLevel", Some("strict")) | ("validationAction", Some("error")) => false,
        _ => value.as_bool() != Some(false),
    }
}

/// For each name that isn't the same on every shard, what is wrong with it, in words.
pub(super) fn compare(shards: &[(&ShardName, &Specs)]) -> Vec<(String, String)> {
    let names: BTreeSet<&String> = shards.iter().flat_map(|(_, specs)| specs.keys()).collect();
    let fault = |name: &String| {
        let mut holders = shards.iter().filter_map(|(shard, specs)| Some((shard, specs.get(name)?)));
        let (first, reference) = holders.next()?;
        let lacking = shards.iter().filter(|(_, specs)| !specs.contains_key(name));
        let lacking: Vec<&str> = lacking.map(|(shard, _)| shard.as_str()).collect();
        if !lacking.is_empty() {
            return Some(format!("is on shard {first} but not on {}", lacking.join(", ")));
        }
        let (other, spec) = holders.find(|(_, spec)| *spec != reference)?;
        Some(format!(
            "differs between shards {first} and {other} in {}",
            reference.differences(spec).join(", ")
        ))
    };
    names.into_iter().filter_map(|name| Some((name.clone(), fault(name)?))).collect()
}

#[cfg(test)]
mod tests {
    use shardgate_protocol::{Document, doc};

    use super::*;

    fn faults(a: Document, b: Option<Document>) -> Vec<String> {
        let specs =
            |spec: Option<Document>| Specs::from_iter(spec.map(|it| ("x".into(), Spec::of(it.doc()))));
        let compared = compare(&[(&"a".into(), &specs(Some(a))), (&"b".into(), &specs(b))]);
        compared.into_iter().map(|(_, fault)| fault).collect()
    }

    #[test]
    fn spelling_and_server_versions_make_no_difference() {
        let collation = |version| doc! { "locale" => "fr", "version" => version };
        let a = doc! { "v" => 1, "key" => doc! { "k" => 1 }, "collation" => collation("57.1"), "hidden" => false };
        let b = doc! { "collation" => collation("75.1"), "key" => doc! { "k" => 1.0 }, "v" => 2 };
        assert_eq!(faults(a, Some(b)), [""; 0]);
    }

    #[test]
    fn a_difference_is_named_without_its_values() {
        let a = doc! { "key" => doc! { "k" => 1, "j" => 1 }, "unique" => true };
        let b = doc! { "key" => doc! { "j" => 1, "k" => 1 } };
        assert_eq!(faults(a.clone(), Some(b)), ["differs between shards a and b in key, unique"]);
        assert_eq!(faults(a, None), ["is on shard a but not on b"]);
    }
}
