//! Writes that have no shard key, or change it.

use bson::{Document, Timestamp, doc};
use futures::future::join_all;
use shardgate_testkit::eventually;

use crate::kit::{Session, Table, both, codes, delete, insert, number, replica_sets, standalones, update};

#[tokio::test]
async fn a_write_without_the_key_touches_one_document_of_many() {
    let table = Table::by_k(standalones().await).await;
    let mut proxy = table.proxy(0).await;
    proxy.ok(&insert([1, 2, 101, 102].map(|k| doc! { "k": k }))).await;
    assert_eq!(number(&proxy.ok(&update(doc! { "q": {}, "u": { "$set": { "x": 1 } } })).await, "n"), 1);
    assert_eq!(proxy.find(doc! { "x": 1 }).await.len(), 1);
    assert_eq!(number(&proxy.ok(&delete(doc! {}, 1)).await, "n"), 1);
    assert_eq!(proxy.find(doc! {}).await.len(), 3);
}

#[tokio::test]
async fn workers_take_each_job_once_and_in_order() {
    let table = Table::by_k(standalones().await).await;
    table.proxy(0).await.ok(&insert((0..60).map(|i| doc! { "_id": i, "k": i * 37 % 200 }))).await;
    let take = doc! { "findAndModify": "c", "query": { "taken": null }, "sort": { "_id": 1 }, "update": { "$set": { "taken": true } } };
    let work = async |worker: usize| {
        let (mut proxy, mut session, mut taken) = (table.proxy(worker % 2).await, Session::new(), Vec::new());
        while let Ok(job) = proxy.ok(&session.retryable(take.clone())).await.get_document("value") {
            taken.push(number(job, "_id"));
        }
        assert!(taken.is_sorted(), "{taken:?}");
        taken
    };
    let mut all = join_all((0..4).map(work)).await.concat();
    all.sort_unstable();
    assert_eq!(all, (0..60).collect::<Vec<_>>());
}

#[tokio::test]
async fn the_nearest_document_is_found_across_shards() {
    let table = Table::by_k(standalones().await).await;
    let mut pair = table.pair().await;
    pair.same(doc! { "createIndexes": "c", "indexes": [{ "key": { "at": "2d" }, "name": "at" }] }).await;
    pair.same(insert([doc! { "_id": 1, "k": 1, "at": [5, 5] }, doc! { "_id": 2, "k": 101, "at": [1, 1] }]))
        .await;
    let reply = pair
        .same(doc! { "findAndModify": "c", "query": { "at": { "$near": [0, 0] } }, "remove": true })
        .await;
    assert_eq!(number(reply.get_document("value").unwrap(), "_id"), 2);
}

#[tokio::test]
async fn a_new_key_takes_the_document_to_its_shard() {
    for cluster in both().await {
        let table = Table::by_k(cluster).await;
        let mut pair = table.pair().await;
        pair.same(insert([doc! { "_id": 1, "k": 1 }, doc! { "_id": 2, "k": 150 }])).await;
        pair.same(update(doc! { "q": { "k": 1 }, "u": { "$inc": { "k": 149 } } })).await;
        pair.assert_same_contents("the change").await;
        assert_eq!(table.on_shard(1).await.find(doc! { "k": 150 }).await.len(), 2);
        eventually("the old copy is gone", || async {
            table.on_shard(0).await.find(doc! {}).await.is_empty()
        })
        .await;
    }
}

#[tokio::test]
async fn racing_key_changes_lose_no_increment() {
    let table = Table::by_k(standalones().await).await;
    table.proxy(0).await.ok(&insert([doc! { "_id": 1, "k": 70 }])).await;
    let work = async |worker: usize| {
        let mut proxy = table.proxy(worker % 2).await;
        for _ in 0..15 {
            let reply = proxy.ok(&update(doc! { "q": { "_id": 1 }, "u": { "$inc": { "k": 1 } } })).await;
            assert_eq!(number(&reply, "nModified"), 1);
        }
    };
    join_all((0..4).map(work)).await;
    assert_eq!(table.proxy(0).await.find(doc! {}).await, [doc! { "_id": 1, "k": 130 }]);
}

#[tokio::test]
async fn a_random_key_is_stored_where_it_belongs() {
    let table = Table::by_k(standalones().await).await;
    let mut proxy = table.proxy(0).await;
    proxy.ok(&insert((0..8).map(|i| doc! { "_id": i, "k": 0 }))).await;
    let scatter = [doc! { "$set": { "k": { "$multiply": [{ "$rand": {} }, 200] } } }];
    assert_eq!(
        number(&proxy.ok(&update(doc! { "q": {}, "u": scatter.to_vec(), "multi": true })).await, "nModified"),
        8
    );
    let (low, high) =
        (proxy.find(doc! { "k": { "$lt": 100 } }).await, proxy.find(doc! { "k": { "$gte": 100 } }).await);
    assert_eq!(low.len() + high.len(), 8);
}

#[tokio::test]
async fn a_key_that_cannot_be_placed_is_refused() {
    let table = Table::by_k(standalones().await).await;
    let mut proxy = table.proxy(0).await;
    proxy.ok(&insert([doc! { "_id": 1, "k": 1 }])).await;
    let cases = [
        (insert([doc! { "k": [1] }]), 61),
        (insert([doc! { "k": Timestamp { time: 0, increment: 0 } }]), 115),
        (update(doc! { "q": { "k": 1 }, "u": { "$set": { "k": [1] } } }), 54),
        (update(doc! { "q": { "k": 2 }, "u": { "k": [2] }, "upsert": true }), 54),
    ];
    for (command, code) in cases {
        assert_eq!(codes(&proxy.run(&command).await), [code], "{command}");
    }
    assert_eq!(proxy.find(doc! {}).await, [doc! { "_id": 1, "k": 1 }]);
}

#[tokio::test]
async fn a_key_change_obeys_the_validator_on_its_new_shard() {
    let table = Table::by_k(standalones().await).await;
    let mut pair = table.pair().await;
    pair.same(insert([doc! { "_id": 1, "k": 1 }])).await;
    pair.same(doc! { "collMod": "c", "validator": { "k": { "$lt": 500 } } }).await;
    assert_eq!(
        codes(&pair.same(update(doc! { "q": { "k": 1 }, "u": { "$set": { "k": 600 } } })).await),
        [121]
    );
    pair.assert_same_contents("the refusal").await;
}

#[tokio::test]
async fn a_transaction_sees_its_own_writes_without_the_key_and_can_undo_them() {
    let table = Table::by_k(replica_sets().await).await;
    let (mut proxy, mut session) = (table.proxy(0).await, Session::new());
    let mut admin = crate::kit::Connection::new(table.cluster.raw().await, "admin");
    for (end, kept) in
        [("abortTransaction", vec![]), ("commitTransaction", vec![doc! { "_id": 1, "k": 102, "n": 1 }])]
    {
        proxy.ok(&session.transactional(insert([doc! { "_id": 1, "k": 101 }]), true)).await;
        for change in [doc! { "$inc": { "n": 1 } }, doc! { "$inc": { "k": 1 } }] {
            let command = session.transactional(update(doc! { "q": { "_id": 1 }, "u": change }), false);
            assert_eq!(number(&proxy.ok(&command).await, "nModified"), 1);
        }
        admin.ok(&session.transactional(doc! { end: 1 }, false)).await;
        assert_eq!(proxy.find(doc! {}).await, kept as Vec<Document>);
    }
    let across = session.transactional(update(doc! { "q": { "_id": 1 }, "u": { "$set": { "k": 1 } } }), true);
    assert_eq!(codes(&proxy.run(&across).await), [115]);
}
