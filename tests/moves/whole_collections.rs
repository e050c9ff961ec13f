//! Unsharded collections move in one commit, in their natural order.

use std::cell::Cell;

use bson::{Document, doc};

use crate::cluster;
use crate::fixture::{Fixture, bytes_of};

async fn move_collection(fixture: &Fixture<'_>) -> mongodb::error::Result<Document> {
    fixture.cluster.try_admin(doc! { "moveCollection": &fixture.namespace, "toShard": "s1" }).await
}

#[tokio::test]
async fn every_kind_arrives_in_order() {
    let kinds = [
        doc! {},
        doc! { "collation": { "locale": "en", "strength": 2 } },
        doc! { "capped": true, "size": 10_000_000 },
        doc! { "clusteredIndex": { "key": { "_id": 1 }, "unique": true } },
    ];
    for options in kinds {
        let fixture = Fixture::plain(cluster().await, options.clone()).await;
        let documents =
            (0..1000).map(|n| doc! { "_id": format!("Id{}", n * 7919 % 1000), "pad": "x".repeat(5000) });
        fixture.proxied.insert_many(documents).await.unwrap();
        let before = fixture.stored(0).await;
        move_collection(&fixture).await.unwrap();
        assert!(bytes_of(&fixture.proxied).await == before, "{options}");
        fixture.assert_all_on(1, 1000).await;
    }
}

#[tokio::test]
async fn a_capped_collection_keeps_its_newest_documents_while_it_moves() {
    let fixture =
        Fixture::plain(cluster().await, doc! { "capped": true, "size": 1_000_000, "max": 50 }).await;
    fixture.fill(50, 10).await;
    let (moved, mut next) = (Cell::new(false), 50);
    let write = async {
        while !moved.get() {
            fixture.proxied.insert_one(doc! { "_id": next }).await.unwrap();
            next += 1;
        }
    };
    tokio::join!(write, async { moved.set(move_collection(&fixture).await.map(|_| true).unwrap()) });
    let id = |bytes: &Vec<u8>| Document::from_reader(&bytes[..]).unwrap().get_i32("_id").unwrap();
    assert_eq!(Vec::from_iter(fixture.stored(1).await.iter().map(id)), Vec::from_iter(next - 50..next));
}

#[tokio::test]
async fn a_time_series_collection_is_refused_by_name() {
    let fixture = Fixture::plain(cluster().await, doc! { "timeseries": { "timeField": "t" } }).await;
    fixture.proxied.insert_one(doc! { "t": bson::DateTime::now() }).await.unwrap();
    let error = move_collection(&fixture).await.unwrap_err().to_string();
    assert!(error.contains("time-series"), "{error}");
    fixture.assert_all_on(0, 1).await;
}
