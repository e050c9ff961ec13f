//! The collections that generated pipelines run on.
//!
//! No field holds two values that are equal but of different types, so it never matters which of
//! several equal values a stage keeps. Only `s` has strings that a collation takes to be equal.

use bson::{Bson, bson};
use rand::prelude::*;

use crate::pair::{Pair, items, set};

pub const WORDS: [&str; 8] = ["ant", "Ant", "bee", "BEE", "Cat", "dog", "Eel", "$fox"];

pub fn case_blind() -> Bson {
    bson!({"locale": "en", "strength": 2})
}

pub struct Sharded {
    pub name: &'static str,
    pub key: Bson,
    pub bounds: Vec<Bson>,
}

/// Besides its sharded collections, a database has the unsharded `plain`, and the views `shaped` and `joined`.
/// Its first collection has a text index and a geospatial one.
pub struct Database {
    pub name: String,
    pub sharded: Vec<Sharded>,
}

impl Database {
    pub async fn create(rng: &mut StdRng, is_collated: bool) -> Database {
        let mut pair = Pair::new("generated").await;
        let database = Database { name: pair.db.clone(), sharded: key_kinds(is_collated) };
        let collation = if is_collated { case_blind() } else { bson!({"locale": "simple"}) };
        for Sharded { name, key, bounds } in &database.sharded {
            pair.both(bson!({"create": &name, "collation": &collation})).await;
            pair.shard(name, key.clone(), bounds).await;
            pair.insert(name, (0..60).map(|id| document(rng, id)).collect::<Vec<_>>()).await;
        }
        pair.both(bson!({"create": "plain", "collation": &collation})).await;
        pair.insert("plain", (0..25).map(|id| document(rng, id)).collect::<Vec<_>>()).await;

        let (first, second) = (database.sharded[0].name, database.sharded[1].name);
        let text = bson!({"key": {"text": "text"}, "name": "text", "collation": {"locale": "simple"}});
        pair.both(
            bson!({"createIndexes": &first, "indexes": [&text, {"key": {"at": "2dsphere"}, "name": "at", "2dsphereIndexVersion": 3}]}),
        )
        .await;
        let shaped =
            bson!([{"$match": {"g": {"$ne": 2}}}, {"$set": {"r": {"$add": ["$g", 7]}}}, {"$unset": "k"}]);
        pair.both(
            bson!({"create": "shaped", "viewOn": &first, "pipeline": &shaped, "collation": &collation}),
        )
        .await;
        let joined = bson!([{"$lookup": {"from": "shaped", "localField": "r", "foreignField": "_id", "as": "bagOfView"}}]);
        pair.both(
            bson!({"create": "joined", "viewOn": &second, "pipeline": &joined, "collation": &collation}),
        )
        .await;
        database
    }
}

fn key_kinds(is_collated: bool) -> Vec<Sharded> {
    let kind = |name, key, bounds: Bson| Sharded { name, key, bounds: items(bounds) };
    let compound =
        kind("compound", bson!({"g": 1, "s": 1}), bson!([{"g": 1, "s": "a"}, {"g": 3, "s": "Cat"}]));
    let hashed = kind("hashed", bson!({"k": "hashed"}), bson!([]));
    if is_collated {
        return vec![compound, hashed, kind("words", bson!({"s": 1}), bson!([{"s": "Cat"}, {"s": "b"}]))];
    }
    let middle = bson!(0_i64);
    vec![
        kind("mixed", bson!({"k": 1}), bson!([{"k": 3}, {"k": "m"}])),
        hashed,
        compound,
        kind("ranged", bson!({"_id": 1}), bson!([{"_id": 20}, {"_id": 45}])),
        kind("hashedId", bson!({"_id": "hashed"}), bson!([])),
        kind("dotted", bson!({"o.x": 1}), bson!([{"o.x": 1}, {"o.x": 3}])),
        kind(
            "compoundHashed",
            bson!({"g": 1, "k": "hashed"}),
            bson!([{"g": 1, "k": &middle}, {"g": 3, "k": &middle}]),
        ),
    ]
}

pub fn pick(rng: &mut StdRng, choices: Bson) -> Bson {
    choices.as_array().and_then(|choices| choices.choose(rng)).expect("some choices").clone()
}

/// A value of any type that a shard key may have.
pub fn key_value(rng: &mut StdRng) -> Bson {
    let date = bson::DateTime::from_millis(86_400_000);
    pick(rng, bson!([null, 0, 1, 2, 3, 4, 2.5, 7_i64, "k", "m", "z", {"a": 1}, true, &date]))
}

fn document(rng: &mut StdRng, id: i32) -> Bson {
    let long = |n: i64| Bson::Int64(n);
    let decimal = |text: &str| Bson::Decimal128(text.parse().unwrap());
    let words: Vec<&str> =
        (0..rng.random_range(1..6)).map(|_| *["red", "green", "blue", "sky"].choose(rng).unwrap()).collect();
    let mut document = bson!({
        "_id": &id,
        "g": rng.random_range(0..5),
        "s": WORDS.choose(rng).copied(),
        "text": words.join(" "),
        "at": [rng.random_range(-20.0..20.0), rng.random_range(-20.0..20.0)],
    });
    let optional = [
        ("k", key_value(rng)),
        ("r", bson!(rng.random_range(0..70))),
        ("n", pick(rng, bson!([1, -2, 3, 2_000_000_000, -1_999_999_999, long(5), long(-6), null, "seven"]))),
        ("f", pick(rng, bson!([0.1, 0.2, -0.7, 2.34, -1.01, 3, long(11), null]))),
        ("d", pick(rng, bson!([decimal("0.10"), decimal("-2.5"), decimal("1234567.891"), 4, long(9)]))),
        ("t", pick(rng, bson!([[], [1], [1, 2], [3, 1, 4], [2, 2], [0, null], 2, 5, null]))),
        ("o", bson!({"x": rng.random_range(0..5), "y": pick(rng, bson!([1, "y", null, [1, 3]]))})),
        ("p", pick(rng, bson!([[{"q": 1}, {"q": 4}], [{"q": [2, 3]}], {"q": 2}, [{"q": 0}, {"z": 1}]]))),
    ];
    for (name, value) in optional {
        if rng.random_bool(0.88) {
            set(&mut document, name, value);
        }
    }
    document
}
