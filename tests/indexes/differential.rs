//! Random writes and lookups give the same answers as one `mongod` with the same unique indexes.

use bson::{Bson, Document, bson, doc};
use mongodb::Database;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use shardgate_testkit::{oracle, seed, size_from_env};

use crate::fixture::{Spread, all, counts, documents, standalones};
use crate::terms::{fields, value};

fn document(rng: &mut StdRng) -> Document {
    let mut document =
        doc! { "_id": rng.random_range(0..30), "k": rng.random_range(0..400), "n": rng.random_range(0..4) };
    document.extend(fields(rng, &["a", "b"], 1));
    document
}

fn change(rng: &mut StdRng) -> Bson {
    let field = *["a", "b", "a.x"].choose(rng).unwrap();
    match rng.random_range(0..10) {
        0..=2 => bson!({ "$set": { field: value(rng, 1) } }),
        3 => bson!({ "$unset": { field: 1 } }),
        4 => bson!({ "$inc": { field: 1 } }),
        5 => bson!({ "$push": { field: value(rng, 0) } }),
        6 => bson!({ "$set": { "n": rng.random_range(0..4) } }),
        7 => bson!([{ "$set": { "a": "$b", "b": "$a" } }]),
        8 => bson!({ "$set": { "k": rng.random_range(0..400), "a": value(rng, 0) } }),
        _ => Document::from_iter(document(rng).into_iter().skip(1)).into(),
    }
}

fn command(rng: &mut StdRng) -> Document {
    let by_id = doc! { "_id": rng.random_range(0..30) };
    match rng.random_range(0..12) {
        0..=2 => {
            let batch: Vec<_> = (0..rng.random_range(1..5)).map(|_| document(rng)).collect();
            doc! { "insert": "c", "documents": batch, "ordered": rng.random_bool(0.5) }
        }
        3..=5 => {
            doc! { "update": "c", "updates": [{ "q": by_id, "u": change(rng), "upsert": rng.random_bool(0.3) }] }
        }
        6 => {
            doc! { "update": "c", "updates": [{ "q": by_id, "u": { "$set": { "a": value(rng, 1) } }, "multi": true }] }
        }
        7 => {
            doc! { "findAndModify": "c", "query": by_id, "update": change(rng), "new": true, "fields": { "k": 1 } }
        }
        8 => doc! { "delete": "c", "deletes": [{ "q": by_id, "limit": 1 }] },
        9 => doc! { "delete": "c", "deletes": [{ "q": { "a": value(rng, 0) }, "limit": 0 }] },
        _ => {
            doc! { "find": "c", "filter": { "a": value(rng, 0) }, "sort": { "_id": 1 }, "projection": { "_id": 1 } }
        }
    }
}

/// What a client acts on. Of several indexes or values that object, either may be named.
async fn answer(db: &Database, command: &Document) -> String {
    let result = db.run_command(command.clone()).await;
    let Ok(reply) = &result else { return format!("error {}", crate::fixture::code(&result)) };
    let errors = documents(reply, "writeErrors");
    let errors = Vec::from_iter(errors.iter().map(|error| (error.get("index"), error.get("code"))));
    let found = reply.get_document("cursor").map(|cursor| documents(cursor, "firstBatch")).ok();
    format!("{:?} {errors:?} {found:?}", ["n", "nModified", "upserted", "value"].map(|name| reply.get(name)))
}

async fn agrees(name: &str, index: Document) {
    let spread = Spread::new(standalones().await, name).await;
    let plain = oracle().await.client().await.database(spread.db.name());
    let create = doc! { "createIndexes": "c", "indexes": [index] };
    for db in [&spread.db, &plain] {
        db.run_command(create.clone()).await.unwrap();
    }
    let rng = &mut StdRng::seed_from_u64(seed());
    for _ in 0..size_from_env("SHARDGATE_TEST_STEPS", 120) {
        let command = command(rng);
        assert_eq!(answer(&spread.db, &command).await, answer(&plain, &command).await, "{command}");
    }
    let shown = |all: Vec<Document>| Vec::from_iter(all.iter().map(Document::to_string));
    assert_eq!(shown(all(&spread.c, doc! {}).await), shown(all(&plain.collection("c"), doc! {}).await));
    assert_eq!(counts(&spread.check("i", false).await, ["missing", "duplicates"]), [0, 0]);
}

#[tokio::test]
async fn a_multikey_index() {
    agrees("multikey", doc! { "key": { "a": 1 }, "name": "i", "unique": true }).await;
}

#[tokio::test]
async fn a_sparse_compound_index() {
    agrees("compound", doc! { "key": { "a.x": -1, "n": 1 }, "name": "i", "unique": true, "sparse": true })
        .await;
}

#[tokio::test]
async fn a_partial_collated_index() {
    let index = doc! {
        "key": { "a": 1 },
        "name": "i",
        "unique": true,
        "partialFilterExpression": { "n": { "$gt": 0 }, "a": { "$exists": true } },
        "collation": { "locale": "en", "strength": 1 },
    };
    agrees("collated", index).await;
}
