//! The proxy's value order and hash against a real server's.

use bson::{Bson, Decimal128};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use shardgate_protocol::{Document, doc, hash, order};
use shardgate_testkit::{oracle, seed};

use crate::fixture::{Pair, batch};

/// Its large numbers are near a power of two, up to that of `bits`.
fn value(rng: &mut StdRng, bits: u32, depth: u32) -> Bson {
    let small = rng.random_range(-4..4);
    let near_edge = (1i64 << rng.random_range(bits - 12..=bits)) + i64::from(small);
    let decimal = |text: String| Bson::from(text.parse::<Decimal128>().unwrap());
    let text: String =
        (0..rng.random_range(0..3)).map(|_| ['a', 'B', '\0', 'é'][rng.random_range(0..4)]).collect();
    match rng.random_range(0..if depth == 0 { 16 } else { 20 }) {
        0 => [Bson::MinKey, Bson::MaxKey, Bson::Null, true.into(), false.into()][rng.random_range(0..5)]
            .clone(),
        1 => small.into(),
        2 => near_edge.into(),
        3 => (near_edge as f64).into(),
        4 => (f64::from(small) / 10.0).into(),
        5 => [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 5e-324, 1e308][rng.random_range(0..6)].into(),
        6 => decimal(format!("{small}E{}", rng.random_range(-2..2))),
        7 => decimal(format!("{near_edge}.5")),
        8 => decimal(["NaN", "Infinity", "-1E6000", "1E-6000"][rng.random_range(0..4)].into()),
        9 => text.into(),
        10 => Bson::Symbol(text),
        11 => bson::Binary { subtype: rng.random_range(0..2u8).into(), bytes: text.into() }.into(),
        12 => bson::DateTime::from_millis(small.into()).into(),
        13 => bson::Timestamp { time: rng.random(), increment: rng.random() }.into(),
        14 => bson::oid::ObjectId::from_bytes(rng.random()).into(),
        15 => Bson::JavaScriptCode(text),
        16 | 17 => {
            (0..rng.random_range(0..3)).map(|_| value(rng, bits, depth - 1)).collect::<Vec<_>>().into()
        }
        _ => Bson::Document(
            ["a", "b"]
                .into_iter()
                .skip(rng.random_range(0..3))
                .map(|name| (name.into(), value(rng, bits, depth - 1)))
                .collect(),
        ),
    }
}

#[tokio::test]
async fn values_compare_and_hash_as_on_mongod() {
    let mut rng = StdRng::seed_from_u64(seed());
    let mut pair = || {
        Document::from_bson(&bson::doc! { "a": value(&mut rng, 62, 2), "b": value(&mut rng, 62, 2) }).unwrap()
    };
    let pairs: Vec<_> = (0..20_000).map(|_| pair()).collect();
    let judged =
        doc! { "order" => doc! { "$cmp" => ["$a", "$b"] }, "hash" => doc! { "$toHashedIndexKey" => "$a" } };
    let pipeline = [doc! { "$documents" => doc! { "$literal" => pairs } }, doc! { "$project" => judged }];
    let command =
        doc! { "aggregate" => 1, "pipeline" => pipeline, "cursor" => doc! { "batchSize" => pairs.len() } };
    let verdicts = batch(&oracle().await.servers[0].raw().await.ok("test", command).await);
    assert_eq!(verdicts.len(), pairs.len());
    for (pair, verdict) in pairs.iter().zip(verdicts) {
        let (a, b) = (pair.get("a").unwrap(), pair.get("b").unwrap());
        assert_eq!(Some(order::compare(a, b) as i64), verdict.get_i64("order"), "{pair}");
        assert_eq!(Some(hash::hash(a)), verdict.get_i64("hash"), "{pair}");
    }
}

#[tokio::test]
async fn sorts_on_top_level_fields_merge_as_mongod_sorts() {
    let mut rng = StdRng::seed_from_u64(seed());
    // Past 15 digits, `mongod`'s own sort of doubles among decimals is not an order.
    let document = |n: i32| {
        let mut document = bson::doc! { "_id": n, "k": n * 37 % 100, "w": rng.random_range(0..3) };
        match rng.random_range(0..20) {
            0 => {}
            1 => drop(document.insert("v", Bson::Undefined)),
            2..8 => drop(document.insert("v", Vec::from_iter((0..n % 4).map(|_| value(&mut rng, 40, 1))))),
            _ => drop(document.insert("v", value(&mut rng, 40, 2))),
        }
        Document::from_bson(&document).unwrap()
    };
    let mut pair = Pair::new((0..1500).map(document).collect()).await;
    for sort in
        ["'v': 1, '_id': 1", "'v': -1, '_id': 1", "'w': -1, 'v': 1.0, '_id': -1", "'none': 1, '_id': 1"]
    {
        for options in
            ["", ", 'limit': 200, 'skip': 3", ", 'projection': {'k': 0}", ", 'projection': {'v': 0}"]
        {
            pair.same(&format!("{{'find': 'c', 'sort': {{{sort}}}{options}}}")).await;
        }
    }
}
