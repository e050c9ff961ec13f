//! Requests that a global index sends to fewer shards.

use bson::{Document, doc};

use crate::fixture::{Spread, all, counts, documents, standalones};

/// The index that chose the shards, and those.
async fn route(spread: &Spread<'_>, command: Document) -> (Option<String>, Vec<String>) {
    let reply =
        spread.db.run_command(doc! { "explain": command, "verbosity": "queryPlanner" }).await.unwrap();
    let plan = reply.get_document("queryPlanner").unwrap().get_document("winningPlan").unwrap();
    let shards = documents(plan, "shards").into_iter().map(|it| it.get_str("shardName").unwrap().into());
    (plan.get_str("globalIndex").ok().map(String::from), shards.collect())
}

fn via(index: &str, shards: &[&str]) -> (Option<String>, Vec<String>) {
    (Some(index.into()), shards.iter().map(|&shard| shard.into()).collect())
}

#[tokio::test]
async fn equality_goes_only_to_the_shards_with_a_match() {
    let spread = Spread::new(standalones().await, "route").await;
    let people = [(1, "x"), (101, "y"), (201, "y"), (301, "z")];
    spread
        .c
        .insert_many(people.map(|(k, city)| doc! { "_id": k, "k": k, "city": city, "plain": k }))
        .await
        .unwrap();
    spread.index("city", "global").await;
    spread.index("plain", "sparse").await;
    assert!(spread.listed("city").await.unwrap().get_bool("global").unwrap());

    let find = |filter: Document| doc! { "find": "c", "filter": filter };
    assert_eq!(route(&spread, find(doc! { "city": "y" })).await, via("city", &["s1", "s2"]));
    assert_eq!(
        route(&spread, find(doc! { "city": { "$in": ["z", "x"] } })).await,
        via("city", &["s0", "s3"])
    );
    assert_eq!(route(&spread, find(doc! { "_id": { "$in": [1, 101] } })).await, via("_id_", &["s0", "s1"]));
    assert_eq!(route(&spread, find(doc! { "_id": 201 })).await, via("_id_", &["s2"]));
    assert_eq!(route(&spread, doc! { "count": "c", "query": { "city": "x" } }).await, via("city", &["s0"]));
    let delete = doc! { "delete": "c", "deletes": [{ "q": { "city": "z" }, "limit": 0 }] };
    assert_eq!(route(&spread, delete).await, via("city", &["s3"]));
    for filter in [doc! { "plain": 1 }, doc! { "city": null }, doc! { "city": { "$in": ["x", "y", "z"] } }] {
        let (index, shards) = route(&spread, find(filter)).await;
        assert_eq!((index, shards.len()), (None, 4));
    }

    let pipeline = doc! { "aggregate": "c", "pipeline": [{ "$match": { "city": "y" } }], "cursor": {} };
    let explained = spread.db.run_command(doc! { "explain": pipeline }).await.unwrap();
    assert_eq!(Vec::from_iter(explained.get_document("shards").unwrap().keys()), ["s1", "s2"]);
    let updated =
        spread.c.update_many(doc! { "city": "y" }, doc! { "$set": { "seen": true } }).await.unwrap();
    assert_eq!(updated.modified_count, 2);
    assert!(all(&spread.c, doc! { "city": "nowhere" }).await.is_empty());
}

#[tokio::test]
async fn a_lookup_through_another_proxy_follows_each_write_at_once() {
    let spread = Spread::new(standalones().await, "fresh").await;
    spread.index("city", "global").await;
    let other = spread.through(1).await;
    spread.c.insert_one(doc! { "_id": 1, "k": 1, "city": 0 }).await.unwrap();
    for step in 1..12 {
        let change = if step % 3 == 0 {
            doc! { "k": step * 33 }
        } else {
            doc! { "city": step }
        };
        let update = spread.c.find_one_and_update(doc! { "_id": 1 }, doc! { "$set": change });
        let now = update.return_document(mongodb::options::ReturnDocument::After).await.unwrap().unwrap();
        assert_eq!(all(&other, doc! { "city": now.get("city") }).await, [now]);
    }
}

#[tokio::test]
async fn a_common_value_is_broadcast() {
    let spread = Spread::new(standalones().await, "common").await;
    spread.index("city", "global").await;
    spread.c.insert_many((0..80).map(|k| doc! { "k": k * 5, "city": "x" })).await.unwrap();
    assert_eq!(route(&spread, doc! { "find": "c", "filter": { "city": "x" } }).await.0, None);
    assert_eq!(all(&spread.c, doc! { "city": "x" }).await.len(), 80);
}

#[tokio::test]
async fn a_check_finds_and_mends_what_was_written_past_the_proxies() {
    let spread = Spread::new(standalones().await, "check").await;
    spread.index("email", "unique").await;
    spread.c.insert_one(doc! { "k": 1, "email": "a" }).await.unwrap();
    let strays = [doc! { "k": 301, "email": "a" }, doc! { "k": 302, "email": "b" }];
    spread.on_shard(3).await.insert_many(strays).await.unwrap();
    assert_eq!(counts(&spread.check("email", false).await, ["documents", "missing", "repaired"]), [3, 2, 0]);
    assert_eq!(counts(&spread.check("email", true).await, ["repaired", "duplicates"]), [2, 1]);
    assert_eq!(all(&spread.c, doc! { "email": "a" }).await.len(), 2);
    assert_eq!(route(&spread, doc! { "find": "c", "filter": { "email": "b" } }).await, via("email", &["s3"]));
}
