use shardgate_config_store::catalog::Chunk;
use shardgate_protocol::{Id, KeyPattern, KeyRange};

use super::*;

fn json(text: &str) -> Document {
    Document::from_bson(&serde_json::from_str(&text.replace('\'', "\"")).unwrap()).unwrap()
}

fn shards(key: &str, bounds: &[&str], filter: &str, collation: &str) -> String {
    route_of(key, bounds, filter, collation).targets.iter().map(|target| target.shard.as_str()).collect()
}

/// Shard `a` ends at the first bound, `b` at the second, and so on.
fn route_of(key: &str, bounds: &[&str], filter: &str, collation: &str) -> Route {
    let (namespace, key) = (Namespace::new("db", "c"), KeyPattern::parse(json(key).doc()).unwrap());
    let KeyRange { min, max } = key.whole_range();
    let inner = bounds.iter().map(|bound| key.bound(json(bound).doc()).unwrap());
    let edges: Vec<_> = [min].into_iter().chain(inner).chain([max]).collect();
    let chunk = |(edges, owner): (&[_], &str)| {
        let range = KeyRange { min: Clone::clone(&edges[0]), max: Clone::clone(&edges[1]) };
        Chunk { range, owner: owner.into(), jumbo: false, version: 0 }
    };
    let mut collection = Collection::new(namespace.clone(), Id::random(), key, "a".into());
    collection.chunks = edges.windows(2).zip(["a", "b", "c", "d"]).map(chunk).collect::<Vec<_>>().into();
    let mut catalog = Catalog::default();
    catalog.collections.insert(namespace.clone(), collection.into());
    route(&catalog, &namespace, json(filter).doc(), Some(json(collation).doc())).unwrap().0
}

#[test]
fn a_filter_goes_only_to_the_shards_that_can_match() {
    let bounds = ["{'k': 10}", "{'k': 20}", "{'k': 'm'}"];
    for (filter, expected) in [
        ("{'k': 10}", "b"),
        ("{'k': 9.5, 'other': 1}", "a"),
        ("{'k': null}", "a"),
        ("{'k': {'$in': [1, 'z']}}", "ad"),
        ("{'k': {'$in': []}}", "a"),
        ("{'k': {'$gte': 10, '$lt': 20}}", "b"),
        ("{'k': {'$gt': 15}}", "bc"),
        ("{'k': {'$lt': 'c'}}", "c"),
        ("{'$and': [{'k': {'$gt': 5}}, {'k': {'$lte': 10}}]}", "ab"),
        ("{'$or': [{'k': 1}, {'k': 25}]}", "ac"),
        ("{'$expr': {'$eq': [12, '$k']}}", "b"),
        ("{'$or': [{'k': 1}, {'other': 1}]}", "abcd"),
        ("{'k': {'$ne': 1}}", "abcd"),
        ("{'$expr': {'$eq': ['$k', '$other']}}", "abcd"),
    ] {
        assert_eq!(shards("{'k': 1}", &bounds, filter, "{}"), expected, "{filter}");
    }
    assert_eq!(shards("{'k': 1}", &bounds, "{'k': 'Z'}", "{'locale': 'en'}"), "cd");
    assert_eq!(shards("{'k': 1}", &bounds, "{'k': 12}", "{'locale': 'en'}"), "b");
}

#[test]
fn a_compound_key_narrows_by_its_prefix() {
    let bounds = ["{'x': 1, 'y': {'$minKey': 1}}", "{'x': 1, 'y': 5}", "{'x': 2, 'y': {'$minKey': 1}}"];
    for (filter, expected) in [
        ("{'x': 1}", "bc"),
        ("{'x': 1, 'y': 5}", "c"),
        ("{'x': 1, '$or': [{'y': 0}, {'y': {'$lt': 3}}]}", "b"),
        ("{'y': 5}", "abcd"),
    ] {
        assert_eq!(shards("{'x': 1, 'y': 1}", &bounds, filter, "{}"), expected, "{filter}");
    }
}

#[test]
fn a_hashed_key_narrows_by_equality_and_covers_both_hashes_of_a_fraction() {
    // 1 hashes to about 5.9e18 and 2 to about 8.5e17. A double 1.5 hashes as 1, and a decimal 1.5 as 2.
    let bounds = ["{'k': 0}", "{'k': 1000000000000000000}"];
    for (filter, expected) in
        [("{'k': 1}", "c"), ("{'k': 2}", "b"), ("{'k': 1.5}", "bc"), ("{'k': {'$gt': 1}}", "abc")]
    {
        assert_eq!(shards("{'k': 'hashed'}", &bounds, filter, "{}"), expected, "{filter}");
    }
}

#[test]
fn each_shard_gets_the_values_of_a_long_list_that_it_may_hold() {
    let list = |values: std::ops::Range<i32>, more: &str| {
        let values = Vec::from_iter(values.map(|value| value.to_string())).join(", ");
        format!("{{'k': {{'$in': [{values}{more}]}}, 'x': 1}}")
    };
    let dealt = |filter: &str, collation: &str| {
        let route = route_of("{'k': 1}", &["{'k': 20}", "{'k': 'm'}"], filter, collation);
        route.deal(json(filter).doc(), Some(json(collation).doc()))
    };
    let hands = |filters: &[String]| Some(Vec::from_iter(filters.iter().map(|filter| json(filter))));
    assert_eq!(
        dealt(&list(0..40, ", 'a', null"), "{}"),
        hands(&[list(0..20, ", null"), list(20..40, ", 'a', null")])
    );
    let collated = dealt(&list(0..40, ", 'Z'"), "{'locale': 'en'}");
    assert_eq!(
        collated,
        hands(&[list(0..20, ""), list(20..40, ", 'Z'"), "{'k': {'$in': ['Z']}, 'x': 1}".into()])
    );
    assert_eq!(dealt(&list(10..30, ""), "{}"), None);
}
