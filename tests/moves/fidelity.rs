//! Documents arrive byte for byte, or the move stops and they stay.

use bson::{Bson, doc};
use futures::TryStreamExt;
use shardgate_protocol::{Builder, Command, Document as Raw, Kind, MAX_DOCUMENT_BYTES, Value};

use crate::cluster;
use crate::fixture::{Fixture, all, sorted};

/// Documents that a round trip through a driver, or a plain insert, would change.
pub fn awkward_documents() -> Vec<Raw> {
    let value = |kind, bytes| Value::new(kind, bytes).unwrap();
    let with =
        |id: i32, fill: &dyn Fn(&mut Builder) -> &mut Builder| fill(Builder::new().put("_id", id)).finish();
    let nan = 0x7ff8_0000_dead_beef_u64.to_le_bytes();
    let largest =
        "x".repeat(MAX_DOCUMENT_BYTES - with(0, &|it| it.put("k", 7).put("pad", "")).as_bytes().len());
    vec![
        with(1, &|it| it.put("z", 1).put("k", 1).put("z", 2).put("a.b", 3).put("$c", 4)),
        with(2, &|it| it.put("k", "text").put("bad", value(Kind::String, b"\x03\0\0\0\xff\xfe\0"))),
        with(3, &|it| it.put("k", f64::NAN).put("nan", Value::new(Kind::Double, &nan))),
        with(4, &|it| it.put("symbol", value(Kind::Symbol, b"\x02\0\0\0s\0")).put("gone", Value::UNDEFINED)),
        with(5, &|it| it.put("k", Value::MAX_KEY)),
        with(6, &|it| it.put("k", Value::MIN_KEY)),
        with(7, &|it| it.put("k", 7).put("pad", &largest)),
        with(8, &|it| it.put("k", Value::NULL).put("invalid", true)),
    ]
}

/// Writes the awkward documents straight to `s0`, which owns them.
pub async fn store_awkward_documents(fixture: &Fixture<'_>) -> Vec<Vec<u8>> {
    let body = shardgate_protocol::doc! { "insert" => "c", "bypassDocumentValidation" => true, "$db" => fixture.db.name() };
    let insert = Command::from(body).with_sequence("documents", awkward_documents());
    let reply = fixture.cluster.shards[0].primary().await.raw().await.exchange(&insert).await.unwrap();
    assert_eq!(reply.get_i64("n"), Some(8), "{reply}");
    let empty_time = doc! { "$set": { "t": bson::Timestamp { time: 0, increment: 0 } } };
    fixture.direct(0).await.update_one(doc! { "_id": 6 }, empty_time).await.unwrap();
    sorted(fixture.stored(0).await)
}

#[tokio::test]
async fn awkward_documents_arrive_byte_for_byte() {
    let validator = doc! { "validator": { "invalid": { "$exists": false } } };
    let fixture = Fixture::sharded(cluster().await, validator).await;
    let before = store_awkward_documents(&fixture).await;
    fixture.try_move(0, "s1").await.unwrap();
    assert!(sorted(fixture.stored(1).await) == before);
    fixture.assert_all_on(1, 8).await;
}

#[tokio::test]
async fn a_collation_does_not_blur_the_range() {
    let fixture =
        Fixture::sharded(cluster().await, doc! { "collation": { "locale": "en", "strength": 2 } }).await;
    let keys = ["A", "a", "M", "m", "Z", "z"];
    let documents = keys.iter().enumerate().map(|(n, key)| doc! { "_id": format!("Id{n}"), "k": key });
    fixture.proxied.insert_many(documents).await.unwrap();
    fixture.cluster.split(&fixture.namespace, doc! { "k": "a" }).await;
    fixture.try_move(0, "s1").await.unwrap();
    for (shard, expected) in [(0, ["a", "m", "z"]), (1, ["A", "M", "Z"])] {
        let found = all(&fixture.direct(shard).await).await;
        assert_eq!(Vec::from_iter(found.iter().map(|it| it.get_str("k").unwrap())), expected);
    }
}

#[tokio::test]
async fn a_chunk_of_many_slices_arrives_as_one_chunk() {
    for key in [doc! { "k": 1 }, doc! { "k": "hashed" }, doc! { "few": 1, "k": "hashed" }] {
        let fixture = Fixture::plain(cluster().await, doc! {}).await;
        // Many documents share each key, so slices have to end between keys.
        let documents = (0..700).map(|n| doc! { "k": n % 9, "few": n % 2, "pad": "x".repeat(10_000) });
        fixture.proxied.insert_many(documents).await.unwrap();
        let index = doc! { "createIndexes": "c", "indexes": [{ "key": &key, "name": "key" }] };
        fixture.db.run_command(index).await.unwrap();
        fixture.shard(key.clone()).await;
        let before = sorted(fixture.stored(0).await);
        let bound =
            |value: Bson| bson::Document::from_iter(key.keys().map(|field| (field.clone(), value.clone())));
        let bounds = [bound(Bson::MinKey), bound(Bson::MaxKey)];
        let command = doc! { "moveChunk": &fixture.namespace, "bounds": bounds.to_vec(), "to": "s1", "_waitForDelete": true };
        fixture.cluster.admin(command).await;
        assert!(sorted(fixture.stored(1).await) == before, "{key}");
        fixture.assert_all_on(1, 700).await;
        let config = fixture.client.database("config");
        let collections = config.collection::<bson::Document>("collections");
        let listed = collections.find_one(doc! { "_id": &fixture.namespace });
        let chunks = doc! { "uuid": listed.await.unwrap().unwrap().get("uuid") };
        assert_eq!(config.collection::<bson::Document>("chunks").count_documents(chunks).await.unwrap(), 1);
    }
}

/// Split at 100, with the upper chunk on `s1` and ten documents in the lower.
async fn two_chunks() -> Fixture<'static> {
    let fixture = Fixture::sharded(cluster().await, doc! {}).await;
    fixture.cluster.split(&fixture.namespace, doc! { "k": 100 }).await;
    fixture.try_move(100, "s1").await.unwrap();
    fixture.fill(10, 0).await;
    fixture
}

#[tokio::test]
async fn two_documents_with_one_id_stop_the_move_and_both_survive() {
    let fixture = two_chunks().await;
    let twin = doc! { "_id": 3, "k": 200 };
    fixture.direct(1).await.insert_one(&twin).await.unwrap();
    let error = fixture.try_move(0, "s1").await.unwrap_err().to_string();
    assert!(error.contains("both are left where they are"), "{error}");
    shardgate_testkit::eventually("the copy is undone", || async { fixture.count_on(1).await == 1 }).await;
    assert_eq!(all(&fixture.direct(1).await).await, [twin]);
    assert_eq!(fixture.count_on(0).await, 10);
    assert_eq!(fixture.proxied.count_documents(doc! { "_id": 3 }).await.unwrap(), 2);
}

#[tokio::test]
async fn documents_that_no_move_put_in_the_range_stop_the_move_and_survive() {
    let fixture = two_chunks().await;
    fixture.direct(1).await.insert_one(doc! { "_id": "foreign", "k": 5 }).await.unwrap();
    let error = fixture.try_move(0, "s1").await.unwrap_err().to_string();
    assert!(error.contains("no move put there"), "{error}");
    assert_eq!([fixture.count_on(0).await, fixture.count_on(1).await], [10, 1]);
}

#[tokio::test]
async fn an_array_in_a_key_stops_the_move() {
    let fixture = two_chunks().await;
    fixture.direct(0).await.insert_one(doc! { "_id": "array", "k": [1, 200] }).await.unwrap();
    let error = fixture.try_move(0, "s1").await.unwrap_err().to_string();
    assert!(error.contains("cannot be an array"), "{error}");
    assert_eq!(fixture.count_on(0).await, 11);
}

#[tokio::test]
async fn an_open_cursor_neither_blocks_a_move_nor_notices_it() {
    let fixture = Fixture::sharded(cluster().await, doc! {}).await;
    fixture.fill(300, 0).await;
    let cursor = fixture.proxied.find(doc! {}).batch_size(10).await.unwrap();
    fixture.try_move(0, "s1").await.unwrap();
    fixture.assert_all_on(1, 300).await;
    let ids: Vec<i32> =
        cursor.map_ok(|document| document.get_i32("_id").unwrap()).try_collect().await.unwrap();
    assert_eq!(sorted(ids), Vec::from_iter(0..300));
}
