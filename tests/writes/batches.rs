//! Counts, error indexes and options of batches, and the `bulkWrite` command.

use bson::{Bson, Document, doc};
use shardgate_testkit::eventually;

use crate::kit::{
    Session, Table, both, codes, delete, insert, number, replica_sets, standalones, update, with,
};

/// Document `i` goes to another shard than its neighbours.
fn alternating(i: i32) -> Document {
    doc! { "_id": i, "k": i % 2 * 100 + i % 7 }
}

#[tokio::test]
async fn an_ordered_batch_stops_at_its_first_error_and_an_unordered_one_reports_each() {
    for cluster in both().await {
        let table = Table::by_k(cluster).await;
        let mut pair = table.pair().await;
        pair.same(insert([alternating(301), alternating(450)])).await;
        let reply = pair.same(insert((0..600).map(alternating))).await;
        assert_eq!((number(&reply, "n"), codes(&reply)), (301, vec![11000]));
        pair.assert_same_contents("the ordered batch").await;
        let reply = pair.same(with(insert((298..600).map(alternating)), doc! { "ordered": false })).await;
        assert_eq!(codes(&reply), [11000; 5]);
        pair.assert_same_contents("the unordered batch").await;
    }
}

#[tokio::test]
async fn statements_of_every_reach_keep_their_order_and_their_indexes() {
    for ordered in [true, false] {
        let table = Table::by_k(standalones().await).await;
        let mut pair = table.pair().await;
        pair.same(insert((0..20).map(alternating))).await;
        let updates = [
            doc! { "q": { "k": 150, "_id": 50 }, "u": { "$set": { "n": 1 } }, "upsert": true },
            doc! { "q": {}, "u": { "$inc": { "n": 1 } }, "multi": true },
            doc! { "q": { "_id": 51 }, "u": { "$set": { "k": 1 } }, "upsert": true },
            doc! { "q": { "_id": 52, "none": 1 }, "u": { "$set": { "n": 1 } }, "upsert": true, "multi": true },
            doc! { "q": { "_id": 3 }, "u": { "$mul": { "n": 10 } } },
            doc! { "q": { "$nonsense": 1 }, "u": { "$inc": { "n": 1 } }, "multi": true },
            doc! { "q": { "$nonsense": 1 }, "u": { "$inc": { "n": 1 } } },
            doc! { "q": { "_id": 99 }, "u": { "$nonsense": { "n": 1 } } },
            doc! { "q": { "k": 1, "_id": 51 }, "u": { "$inc": { "n": 5 } } },
        ];
        pair.same(doc! { "update": "c", "updates": updates.to_vec(), "ordered": ordered }).await;
        pair.assert_same_contents("the updates").await;
    }
}

#[tokio::test]
async fn options_reach_the_shards() {
    let table = Table::by_k(standalones().await).await;
    let mut pair = table.pair().await;
    pair.same(insert((0..6).map(|i| with(alternating(i), doc! { "s": format!("S{i}"), "list": [1, 5, 9] }))))
        .await;
    let by_variable = doc! { "$expr": { "$eq": ["$_id", "$$wanted"] } };
    let big = [doc! { "big": { "$gt": 3 } }];
    let commands = [
        with(
            update(doc! { "q": &by_variable, "u": [{ "$set": { "k": "$$key" } }] }),
            doc! { "let": { "wanted": 1, "key": 3 } },
        ),
        with(delete(by_variable.clone(), 1), doc! { "let": { "wanted": 5 } }),
        update(
            doc! { "q": { "_id": 3 }, "u": { "$inc": { "list.$[big]": 1, "k": 1 } }, "arrayFilters": big.to_vec() },
        ),
        update(doc! { "q": { "_id": 2, "list": 5 }, "u": { "$set": { "list.$": 0, "k": 500 } } }),
        update(
            doc! { "q": { "s": "s4" }, "u": { "$set": { "hit": 1 } }, "collation": { "locale": "en", "strength": 1 } },
        ),
        update(doc! { "q": { "s": "S4" }, "u": { "$set": { "hit": 2 } }, "hint": "_id_" }),
        update(doc! { "q": { "s": "S4" }, "u": { "$set": { "hit": 3 } }, "hint": "absent" }),
        update(doc! { "q": { "_id": 0 }, "u": { "$set": { "_id": 77, "k": 500 } } }),
        doc! { "findAndModify": "c", "query": { "list": 9 }, "sort": { "_id": -1 }, "update": { "$inc": { "n": 1 } }, "fields": { "list.$": 1 } },
    ];
    for command in commands {
        pair.same(command.clone()).await;
        pair.assert_same_contents(command).await;
    }
}

#[tokio::test]
async fn a_malformed_command_is_refused_whole() {
    let table = Table::by_k(standalones().await).await;
    let mut pair = table.pair().await;
    pair.same(insert((0..2).map(alternating))).await;
    let good = doc! { "q": { "k": 0 }, "u": { "$set": { "x": 1 } } };
    let commands = [
        insert([]),
        doc! { "insert": "c", "documents": [1] },
        doc! { "insert": "c" },
        with(insert((2..6).map(alternating)), doc! { "nonsense": 1 }),
        doc! { "update": "c", "updates": [&good, { "q": { "k": 101 } }] },
        doc! { "update": "c", "updates": [&good, with(good.clone(), doc! { "nonsense": 1 })] },
        doc! { "update": "c", "updates": [&good, with(good.clone(), doc! { "multi": "yes" })] },
        with(update(doc! { "q": { "_id": 1 }, "u": { "$set": { "k": 1 } } }), doc! { "nonsense": 1 }),
        delete(doc! {}, 2),
        doc! { "findAndModify": "c", "query": {} },
        doc! { "findAndModify": "c", "query": {}, "remove": true, "new": true },
    ];
    for command in commands {
        assert_eq!(number(&pair.same(command).await, "ok"), 0);
    }
    pair.assert_same_contents("the refusals").await;
}

#[tokio::test]
async fn a_write_concern_error_comes_beside_the_counts() {
    let table = Table::by_k(replica_sets().await).await;
    let mut proxy = table.proxy(0).await;
    let unsatisfiable = doc! { "writeConcern": { "w": 3, "wtimeout": 50 } };
    let reply = proxy.run(&with(insert((0..6).map(alternating)), unsatisfiable)).await;
    assert_eq!((number(&reply, "n"), codes(&reply)), (6, vec![100]), "{reply}");
    assert_eq!(proxy.find(doc! {}).await.len(), 6);
}

#[tokio::test]
async fn an_unacknowledged_batch_still_stops_at_its_first_error() {
    let table = Table::by_k(standalones().await).await;
    let mut raw = table.cluster.raw().await;
    let documents = [0, 1, 1, 2].map(alternating);
    let command = with(insert(documents), doc! { "writeConcern": { "w": 0 }, "$db": &table.db });
    let envelope = shardgate_protocol::wire::Envelope { more_to_come: true, ..Default::default() };
    raw.send(envelope, &crate::kit::raw(&command).into()).await.unwrap();
    // The connection's next command waits for it.
    raw.ok("admin", shardgate_protocol::doc! { "ping" => 1 }).await;
    assert_eq!(table.proxy(1).await.find(doc! {}).await, [0, 1].map(alternating));
}

#[tokio::test]
async fn bulk_write_spans_collections_and_reports_each_operation() {
    for (ordered, errors_only) in [(true, false), (false, false), (false, true)] {
        let table = Table::by_k(standalones().await).await;
        let mut proxy = table.proxy(0).await;
        let operations = [
            doc! { "insert": 0, "document": alternating(0) },
            doc! { "insert": 0, "document": alternating(1) },
            doc! { "insert": 1, "document": { "_id": 1 } },
            doc! { "update": 0, "filter": {}, "updateMods": { "$inc": { "n": 1 } }, "multi": true },
            doc! { "update": 0, "filter": { "_id": 7 }, "updateMods": { "$set": { "k": 107 } }, "upsert": true },
            doc! { "insert": 0, "document": alternating(1) },
            doc! { "delete": 0, "filter": { "_id": 0 } },
        ];
        let command = doc! {
            "bulkWrite": 1, "ops": operations.to_vec(), "ordered": ordered, "errorsOnly": errors_only,
            "nsInfo": [{ "ns": &table.namespace }, { "ns": format!("{}.other", table.db) }],
        };
        let done = |index: i64, n: i64| doc! { "ok": 1_i64, "idx": index, "n": n };
        let failed =
            doc! { "ok": 0_i64, "idx": 5_i64, "code": 11000_i64, "n": 0_i64, "keyValue": { "_id": 1 } };
        let mut results =
            vec![done(0, 1), done(1, 1), done(2, 1), with(done(3, 2), doc! { "nModified": 2_i64 })];
        results.extend([with(done(4, 1), doc! { "nModified": 0_i64, "upserted": { "_id": 7 } }), failed]);
        results.extend((!ordered).then(|| done(6, 1)));
        results.retain(|result| !errors_only || result.contains_key("code"));
        let expected = doc! {
            "ok": 1_i64, "nModified": 2_i64, "nErrors": 1_i64, "nInserted": 3_i64, "nMatched": 2_i64,
            "nUpserted": 1_i64, "nDeleted": i64::from(!ordered), "results": results,
        };
        assert_eq!(crate::kit::essence(&proxy.run(&command).await), expected);
        assert_eq!(proxy.find(doc! {}).await.len(), 2 + usize::from(ordered));
    }
}

#[tokio::test]
async fn bulk_write_cannot_name_our_own_database() {
    let table = Table::unsharded(standalones().await);
    let command = doc! { "bulkWrite": 1, "ops": [{ "insert": 0, "document": {} }], "nsInfo": [{ "ns": "shardgate.claims" }] };
    assert_eq!(codes(&table.proxy(0).await.run(&command).await), [73]);
}

#[tokio::test]
async fn explain_names_the_shards_and_writes_nothing() {
    let table = Table::by_k(standalones().await).await;
    let mut proxy = table.proxy(0).await;
    proxy.ok(&insert((0..2).map(alternating))).await;
    let commands = [
        (delete(doc! { "k": 101 }, 1), vec!["s1"]),
        (update(doc! { "q": {}, "u": { "$set": { "x": 1 } }, "multi": true }), vec!["s0", "s1"]),
        (doc! { "findAndModify": "c", "query": { "k": 0 }, "remove": true }, vec!["s0"]),
    ];
    for (command, shards) in commands {
        let reply = proxy.ok(&doc! { "explain": command }).await;
        let plan = reply.get_document("queryPlanner").unwrap().get_document("winningPlan").unwrap();
        let name = |shard: &Bson| shard.as_document().unwrap().get_str("shardName").unwrap().to_owned();
        assert_eq!(plan.get_array("shards").unwrap().iter().map(name).collect::<Vec<_>>(), shards);
    }
    assert_eq!(proxy.find(doc! {}).await, [0, 1].map(alternating));
}

#[tokio::test]
async fn a_default_driver_writes_to_a_collection_that_is_not_sharded() {
    for cluster in both().await {
        let collection =
            cluster.client().await.database(&Table::unsharded(cluster).db).collection::<Document>("c");
        collection.insert_one(doc! { "_id": 1 }).await.unwrap();
        collection.insert_many([doc! { "_id": 2 }, doc! { "_id": 3 }]).await.unwrap();
        assert_eq!(
            collection
                .update_one(doc! { "_id": 2 }, doc! { "$set": { "x": 1 } })
                .await
                .unwrap()
                .modified_count,
            1
        );
        assert_eq!(
            collection.find_one_and_delete(doc! { "x": 1 }).await.unwrap(),
            Some(doc! { "_id": 2, "x": 1 })
        );
        assert_eq!(collection.delete_many(doc! {}).await.unwrap().deleted_count, 2);
    }
}

#[tokio::test]
async fn claims_are_set_to_expire() {
    let table = Table::by_k(standalones().await).await;
    table.pair().await.same(insert([alternating(0)])).await;
    let claims =
        table.cluster.shards[0].client().await.database("shardgate").collection::<Document>("claims");
    eventually("the claims have a TTL index", || async {
        claims.list_index_names().await.is_ok_and(|names| names.contains(&"expiry".into()))
    })
    .await;
}

#[tokio::test]
async fn a_batch_too_long_for_one_command_keeps_its_indexes() {
    let table = Table::by_k(standalones().await).await;
    let mut proxy = table.proxy(0).await;
    let documents = (0..10_010).map(|i| doc! { "_id": i.min(10_005), "k": 1 });
    let reply =
        proxy.run(&Session::new().retryable(with(insert(documents), doc! { "ordered": false }))).await;
    let errors = reply.get_array("writeErrors").unwrap().iter();
    let indexes: Vec<_> = errors.map(|error| number(error.as_document().unwrap(), "index")).collect();
    assert_eq!((number(&reply, "n"), indexes), (10_006, vec![10_006, 10_007, 10_008, 10_009]));
}
