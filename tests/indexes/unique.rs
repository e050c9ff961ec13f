//! Uniqueness off the shard key.

use bson::oid::ObjectId;
use bson::{DateTime, doc};
use futures::future::join_all;
use shardgate_testkit::{eventually, oracle, size_from_env};

use crate::fixture::{DUPLICATE_KEY, Spread, all, code, counts, documents, listed, standalones};

#[tokio::test]
async fn the_error_and_the_listing_are_those_of_one_mongod() {
    let spread = Spread::new(standalones().await, "error").await;
    let plain = oracle().await.client().await.database(spread.db.name());
    let mut seen = Vec::new();
    for db in [&spread.db, &plain] {
        let index = doc! { "key": { "email": 1, "n": -1 }, "name": "e", "unique": true, "sparse": true };
        for _ in 0..2 {
            db.run_command(doc! { "createIndexes": "c", "indexes": [&index] }).await.unwrap();
        }
        let weaker = doc! { "key": { "email": 1, "n": -1 }, "name": "e", "sparse": true };
        let conflict = code(&db.run_command(doc! { "createIndexes": "c", "indexes": [weaker] }).await);
        let batch = [doc! { "k": 1, "email": "a", "n": 1 }, doc! { "k": 301, "email": "a", "n": 1 }];
        let reply = db.run_command(doc! { "insert": "c", "documents": batch.to_vec() }).await.unwrap();
        seen.push((
            conflict,
            reply.get_i32("n").unwrap(),
            documents(&reply, "writeErrors"),
            listed(db, "e").await,
        ));
    }
    assert_eq!(seen[0], seen[1]);
}

#[tokio::test]
async fn clients_racing_through_two_proxies_get_one_winner_for_each_value() {
    let spread = Spread::new(standalones().await, "race").await;
    spread.index("email", "unique").await;
    let proxies = [spread.through(0).await, spread.through(1).await];
    let values = size_from_env("SHARDGATE_TEST_ROUNDS", 15) as i32;
    for value in 0..values {
        let race = (0..12).map(|client: i32| {
            let (c, id, k) = (&proxies[client as usize % 2], value * 100 + client, client * 33);
            async move {
                let (document, set) =
                    (doc! { "_id": id, "k": k, "email": value }, doc! { "$set": { "email": value } });
                match client % 3 {
                    0 => code(&c.insert_one(document).await),
                    1 => code(&c.update_one(doc! { "_id": id, "k": k }, set).upsert(true).await),
                    _ => {
                        c.insert_one(doc! { "_id": id, "k": k, "email": -1 - id }).await.unwrap();
                        code(&c.find_one_and_update(doc! { "_id": id }, set).await)
                    }
                }
            }
        });
        let mut codes = join_all(race).await;
        codes.sort();
        assert_eq!(codes, [[0].as_slice(), &[DUPLICATE_KEY; 11]].concat(), "value {value}");
        assert_eq!(all(&spread.c, doc! { "email": { "$gte": value } }).await.len(), 1);
    }
}

#[tokio::test]
async fn racing_upserts_by_a_unique_value_all_reach_one_document() {
    let spread = Spread::new(standalones().await, "upserts").await;
    spread.index("email", "unique").await;
    let proxies = [spread.through(0).await, spread.through(1).await];
    let race = (0..8).map(|client: i32| {
        let update = doc! { "$inc": { "n": 1 }, "$setOnInsert": { "k": client * 50 } };
        proxies[client as usize % 2].update_one(doc! { "email": "a" }, update).upsert(true).into_future()
    });
    join_all(race).await.into_iter().for_each(|result| drop(result.unwrap()));
    assert_eq!(Vec::from_iter(all(&spread.c, doc! {}).await.iter().map(|it| it.get_i32("n").unwrap())), [8]);
}

#[tokio::test]
async fn writes_that_want_each_others_values_do_not_block_each_other() {
    let spread = Spread::new(standalones().await, "crossed").await;
    spread.index("tags", "unique").await;
    let proxies = [spread.through(0).await, spread.through(1).await];
    for round in 0..3 {
        let race = (0..8).map(|client: i32| {
            let document = doc! { "k": client * 50, "tags": Vec::from_iter(round * 20..round * 20 + 20) };
            proxies[client as usize % 2].insert_one(document).into_future()
        });
        assert_eq!(join_all(race).await.iter().map(code).sum::<i32>(), 7 * DUPLICATE_KEY);
    }
}

#[tokio::test]
async fn ids_are_unique_by_the_collections_rule() {
    for (options, expected) in [
        (doc! {}, [DUPLICATE_KEY, 0]),
        (doc! { "uniqueId": true }, [DUPLICATE_KEY, DUPLICATE_KEY]),
        (doc! { "uniqueId": false }, [0, 0]),
    ] {
        let spread = Spread::unsharded(standalones().await, "ids").await;
        spread.shard(options.clone()).await;
        let (c, object) = (&spread.c, ObjectId::new());
        c.insert_many([doc! { "_id": 1, "k": 1 }, doc! { "_id": object, "k": 1 }]).await.unwrap();
        let number = c.insert_one(doc! { "_id": 1.0, "k": 101 }).await;
        let upsert =
            c.update_one(doc! { "_id": object, "k": 101 }, doc! { "$set": { "n": 1 } }).upsert(true).await;
        assert_eq!([code(&number), code(&upsert)], expected, "{options}");
    }
}

#[tokio::test]
async fn an_update_of_many_stops_at_the_first_duplicate() {
    let spread = Spread::new(standalones().await, "many").await;
    spread.index("n", "unique").await;
    spread.c.insert_many((0..8).map(|n| doc! { "k": n * 50, "n": n })).await.unwrap();
    assert_eq!(spread.c.update_many(doc! {}, doc! { "$inc": { "n": 100 } }).await.unwrap().modified_count, 8);
    assert_eq!(code(&spread.c.update_many(doc! {}, doc! { "$set": { "n": 0 } }).await), DUPLICATE_KEY);
    assert_eq!(all(&spread.c, doc! { "n": { "$lt": 100 } }).await.len(), 1);
}

#[tokio::test]
async fn a_long_batch_with_repeated_values_keeps_the_first_of_each() {
    let spread = Spread::new(standalones().await, "batch").await;
    spread.index("n", "unique").await;
    let batch = Vec::from_iter((0..1200).map(|id| doc! { "_id": id, "k": id * 7 % 400, "n": id % 1150 }));
    let reply =
        spread.db.run_command(doc! { "insert": "c", "documents": batch, "ordered": false }).await.unwrap();
    let refused = documents(&reply, "writeErrors").into_iter().map(|error| error.get_i32("index").unwrap());
    assert_eq!((reply.get_i32("n").unwrap(), Vec::from_iter(refused)), (1150, Vec::from_iter(1150..1200)));
}

#[tokio::test]
async fn merge_keeps_values_unique() {
    let spread = Spread::new(standalones().await, "merge").await;
    spread.index("email", "unique").await;
    spread.c.insert_one(doc! { "_id": 1, "k": 1, "email": "a" }).await.unwrap();
    let merge = async |email: &str| {
        let rows = doc! { "$documents": [{ "_id": 2, "k": 301, "email": email }] };
        code(&spread.db.aggregate([rows, doc! { "$merge": "c" }]).await)
    };
    assert_eq!([merge("a").await, merge("b").await, merge("a").await], [DUPLICATE_KEY, 0, DUPLICATE_KEY]);
    assert_eq!(all(&spread.c, doc! { "email": "b" }).await.len(), 1);
}

#[tokio::test]
async fn a_ttl_delete_frees_its_value_and_a_sweep_removes_its_entry() {
    let spread = Spread::new(standalones().await, "ttl").await;
    spread.index("email", "unique").await;
    spread.try_index(doc! { "key": { "at": 1 }, "name": "at", "expireAfterSeconds": 0 }).await.unwrap();
    let admin = spread.cluster.shards[0].client().await.database("admin");
    admin.run_command(doc! { "setParameter": 1, "ttlMonitorSleepSecs": 1 }).await.unwrap();
    let expired = |email| doc! { "k": 1, "email": email, "at": DateTime::now() };
    spread.c.insert_many([expired("a"), expired("b")]).await.unwrap();
    eventually("both have expired", || async { all(&spread.c, doc! {}).await.is_empty() }).await;
    spread.c.insert_one(doc! { "k": 301, "email": "a" }).await.unwrap();
    assert_eq!(counts(&spread.check("email", true).await, ["entries", "stale", "repaired"]), [2, 1, 1]);
    assert_eq!(counts(&spread.check("email", false).await, ["entries", "stale", "missing"]), [1, 0, 0]);
}
