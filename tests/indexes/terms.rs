//! Our index keys against a real index's: they must predict which inserts it refuses, and why.

use std::collections::HashSet;

use bson::{Bson, Decimal128, Document, bson, doc};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use shardgate_protocol::index::{IndexSpec, Term};
use shardgate_testkit::{oracle, seed, size_from_env, unique_name};

use crate::fixture::{DUPLICATE_KEY, documents};

/// Few distinct values, in many types and shapes.
pub fn value(rng: &mut StdRng, depth: u32) -> Bson {
    let number = rng.random_range(0..12);
    match rng.random_range(0..if depth == 0 { 7 } else { 13 }) {
        0 => Bson::Int32(number),
        1 => Bson::Int64(number.into()),
        2 => Bson::Double(f64::from(number) / 2.0),
        3 => Bson::Decimal128(format!("{}.50", number).parse::<Decimal128>().unwrap()),
        4 | 5 => format!("{}{}", ["e", "E", "é"].choose(rng).unwrap(), number / 2).into(),
        6 => [Bson::Null, bson!(true), bson!(-0.0), bson!(f64::NAN)].choose(rng).unwrap().clone(),
        7..=9 => Bson::Array((0..rng.random_range(0..3)).map(|_| value(rng, depth - 1)).collect()),
        _ => fields(rng, &["x", "y", "0"], depth - 1).into(),
    }
}

pub fn fields(rng: &mut StdRng, names: &[&str], depth: u32) -> Document {
    let mut fields = Document::new();
    for name in names {
        if rng.random_bool(0.7) {
            fields.insert(*name, value(rng, depth));
        }
    }
    fields
}

#[tokio::test]
async fn keys_collide_exactly_where_a_real_index_does() {
    let db = oracle().await.client().await.database(&unique_name("terms"));
    let rng = &mut StdRng::seed_from_u64(seed());
    let raw = |document: &Document| shardgate_protocol::Document::from_bson(document).unwrap();
    let patterns: [&[&str]; 8] = [
        &["a"],
        &["a", "b"],
        &["a.x"],
        &["a.x", "a.y"],
        &["a", "a.x"],
        &["a.x.y", "b"],
        &["a.0"],
        &["a.0.x", "a.y"],
    ];
    for (number, (paths, sparse)) in patterns.iter().flat_map(|it| [(it, false), (it, true)]).enumerate() {
        let (name, key) =
            (format!("c{number}"), Document::from_iter(paths.iter().map(|it| (it.to_string(), bson!(1)))));
        let index = doc! { "key": key, "name": "i", "unique": true, "sparse": sparse };
        db.run_command(doc! { "createIndexes": &name, "indexes": [&index] }).await.unwrap();
        let spec = IndexSpec::parse(raw(&index).doc()).unwrap();
        // Short rounds, so that the index never fills up with every value there is.
        for _ in 0..size_from_env("SHARDGATE_TEST_ROUNDS", 12) {
            let batch: Vec<_> = (0..25).map(|_| fields(rng, &["a", "b"], 3)).collect();
            let reply = db
                .run_command(doc! { "insert": &name, "documents": &batch, "ordered": false })
                .await
                .unwrap();
            let (errors, mut taken) = (documents(&reply, "writeErrors"), HashSet::new());
            for (at, document) in batch.iter().enumerate() {
                let terms = spec.keys(raw(document).doc());
                let terms = terms
                    .map(|keys| HashSet::from_iter(keys.iter().map(|key| Term::of(key.doc(), |_| None))));
                let predicted = match terms {
                    Err(error) => error.code.0,
                    Ok(terms) if !taken.is_disjoint(&terms) => DUPLICATE_KEY,
                    Ok(terms) => {
                        taken.extend(terms);
                        0
                    }
                };
                let error = errors.iter().find(|error| error.get_i32("index").unwrap() == at as i32);
                let actual = error.map_or(0, |error| error.get_i32("code").unwrap());
                // A document may be beyond indexing for two reasons at once.
                let kind = |code| if code == 16746 { 171 } else { code };
                assert_eq!(kind(predicted), kind(actual), "{document} in {index}, after {:?}", &batch[..at]);
            }
            db.collection::<Document>(&name).delete_many(doc! {}).await.unwrap();
        }
    }
}
