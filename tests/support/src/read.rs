//! Reading what a server answered. A reply of the wrong shape fails the test, where
//! `shardgate_protocol::cursor` would take it for an empty batch.

use futures::TryStreamExt;
use mongodb::Collection;
use shardgate_protocol::{Document, Value};

/// The documents of a reply that opens a cursor.
#[track_caller]
pub fn first_batch(reply: &Document) -> Vec<Document> {
    documents(reply, reply.get_path("cursor.firstBatch"))
}

/// The documents of a reply that opens a cursor or goes on with one.
#[track_caller]
pub fn batch(reply: &Document) -> Vec<Document> {
    documents(reply, reply.get_path("cursor.firstBatch").or(reply.get_path("cursor.nextBatch")))
}

#[track_caller]
pub fn cursor_id(reply: &Document) -> i64 {
    let Some(id) = shardgate_protocol::cursor::id(reply) else { panic!("expected a cursor: {reply}") };
    id
}

/// Every document, by `_id`.
pub async fn contents(collection: &Collection<bson::Document>) -> Vec<bson::Document> {
    let found = collection.find(bson::doc! {}).sort(bson::doc! { "_id": 1 }).await;
    found.expect("a cursor").try_collect().await.expect("every batch")
}

#[track_caller]
fn documents(reply: &Document, batch: Option<Value<'_>>) -> Vec<Document> {
    let Some(batch) = batch.and_then(Value::as_array) else { panic!("expected a batch: {reply}") };
    batch.docs().map(|document| reply.share(document)).collect()
}
