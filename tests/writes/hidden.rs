//! Writes beside copies that a move has left on a shard.

use std::time::Duration;

use bson::{Bson, doc};
use shardgate_protocol::{Key, KeyRange};
use shardgate_testkit::Cluster;
use tokio::time::timeout;

use crate::kit::{Table, codes, delete, insert, number, raw, standalones, update, with};

/// `s1`'s range is hidden on `s0`, which has copies of `_id` 1, which is live, and of 2, which is deleted.
async fn with_copies(cluster: &Cluster) -> (Table<'_>, shardgate_config_store::catalog::Hidden) {
    let table = Table::unsharded(cluster);
    table.shard(doc! { "k": 1 }, &[doc! { "k": 100 }]).await;
    let key = |value: Bson| Key::from(raw(&doc! { "k": value }));
    table.proxy(0).await.ok(&insert([doc! { "_id": 1, "k": 101, "list": [1, 2] }])).await;
    let hidden = table.hide("s0", KeyRange { min: key(100.into()), max: key(Bson::MaxKey) }, false).await;
    let copies = [doc! { "_id": 1, "k": 101, "list": [1, 2] }, doc! { "_id": 2, "k": 102, "list": [1, 2] }];
    table.on_shard(0).await.ok(&insert(copies)).await;
    (table, hidden)
}

#[tokio::test]
async fn no_write_touches_a_copy() {
    let (table, _) = with_copies(standalones().await).await;
    let mut proxy = table.proxy(0).await;
    let copies = table.on_shard(0).await.find(doc! {}).await;
    let by_position = doc! { "findAndModify": "c", "query": { "list": 2 }, "update": { "$inc": { "n": 1 } }, "fields": { "list.$": 1 } };
    assert_eq!(proxy.ok(&by_position).await.get_document("value").unwrap(), &doc! { "_id": 1, "list": [2] });
    for (upsert, multi) in [(false, false), (false, true), (true, false), (true, true)] {
        let command = update(
            doc! { "q": { "list": 1 }, "u": { "$inc": { "n": 1 } }, "upsert": upsert, "multi": multi },
        );
        assert_eq!(number(&proxy.ok(&command).await, "nModified"), 1);
    }
    assert_eq!(proxy.find(doc! { "n": 5 }).await.len(), 1);
    assert_eq!(number(&proxy.ok(&delete(doc! {}, 0)).await, "n"), 1);
    assert_eq!(table.on_shard(0).await.find(doc! {}).await, copies);
}

#[tokio::test]
async fn the_id_of_a_live_document_is_a_duplicate() {
    let (table, _) = with_copies(standalones().await).await;
    assert_eq!(codes(&table.proxy(0).await.run(&insert([doc! { "_id": 1, "k": 1 }])).await), [11000]);
}

#[tokio::test]
async fn the_id_of_a_deleted_document_waits_for_its_copy_to_go() {
    let batch = insert([doc! { "_id": 3, "k": 103 }, doc! { "_id": 2, "k": 2 }, doc! { "_id": 4, "k": 4 }]);
    let upsert = update(doc! { "q": { "_id": 2, "k": 2 }, "u": { "$set": { "x": 1 } }, "upsert": true });
    for (command, n) in [(batch.clone(), 3), (with(batch, doc! { "ordered": false }), 3), (upsert, 1)] {
        let (table, hidden) = with_copies(standalones().await).await;
        let mut proxy = table.proxy(0).await;
        let mut writing = Box::pin(proxy.ok(&command));
        assert!(timeout(Duration::from_millis(300), &mut writing).await.is_err(), "{command} didn't wait");
        table.on_shard(0).await.ok(&delete(doc! { "k": { "$gte": 100 } }, 0)).await;
        table.unhide(hidden).await;
        assert_eq!(number(&writing.await, "n"), n);
        assert_eq!(table.proxy(1).await.find(doc! {}).await.len(), 1 + n as usize);
    }
}
