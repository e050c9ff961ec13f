//! The corners of joining across shards.

use bson::{Bson, bson};
use shardgate_protocol::{Code, doc};

use crate::compare::Order;
use crate::pair::{Pair, aggregate, cluster};

fn lookup(from: &str, local: &str, foreign: &str) -> Bson {
    bson!({"$lookup": {"from": &from, "localField": &local, "foreignField": &foreign, "as": "bag"}})
}

#[tokio::test]
async fn values_of_every_shape_match_as_on_mongod() {
    let regex = bson::Regex { pattern: bson::raw::cstr!("^a").into(), options: bson::raw::cstr!("").into() };
    let values = bson!([
        1, 1.0, "1.00".parse::<bson::Decimal128>().unwrap(), f64::NAN, null, "ab", "$a", &regex, [&regex, 2], [1, 2], [[1, 2]], [null],
        {"b": 1}, {"b": [2, 3]}, [{"b": 1}, {"b": [2]}], [[{"b": 1}]], {"b": null}, {"0": 1}, Bson::MinKey,
    ]);
    let documents = values.as_array().unwrap().iter().zip(0..).map(|(a, id)| bson!({"_id": &id, "a": &a}));
    let mut pair = Pair::new("shapes").await;
    pair.scatter("c", documents.chain([bson!({"_id": -1})])).await;
    for (local, foreign) in
        [("a", "a"), ("a.b", "a"), ("a", "a.b"), ("a.b", "a.b"), ("a.0", "a"), ("a", "a.0")]
    {
        pair.same(aggregate("c", bson!([lookup("c", local, foreign)])), Order::Any).await;
        // In `$graphLookup`, what a position or a regular expression matches depends on what mongod has cached.
        if foreign == "a.0" {
            continue;
        }
        let graph = bson!({"from": "c", "startWith": format!("${local}"), "connectFromField": &local, "connectToField": &foreign, "as": "bag",
            "restrictSearchWithMatch": {"_id": {"$nin": [7, 8]}}});
        pair.same(
            aggregate("c", bson!([{"$match": {"_id": {"$nin": [7, 8]}}}, {"$graphLookup": &graph}])),
            Order::Any,
        )
        .await;
    }
    let nested = bson!({"$lookup": {"from": "c", "localField": "_id", "foreignField": "a", "as": "a.b.bag"}});
    pair.same(aggregate("c", bson!([&nested])), Order::Any).await;
    let unwind = bson!({"$unwind": {"path": "$a.b.bag", "preserveNullAndEmptyArrays": true}});
    pair.same(aggregate("c", bson!([&nested, &unwind])), Order::Any).await;
    let indexed =
        bson!({"$unwind": {"path": "$bag", "preserveNullAndEmptyArrays": true, "includeArrayIndex": "i"}});
    pair.same(aggregate("c", bson!([lookup("c", "_id", "a"), &indexed, {"$unset": "bag"}])), Order::Any)
        .await;
}

#[tokio::test]
async fn a_join_reads_only_the_documents_and_shards_that_it_needs() {
    let mut pair = Pair::new("needs").await;
    pair.spread("far", (0..300).map(|id| bson!({"_id": &id}))).await;
    pair.insert("near", (0..40).map(|id| bson!({"_id": &id, "to": 100 + id % 10}))).await;
    let mut shards = Vec::new();
    for shard in &cluster().await.shards[1..] {
        shards.push(shard.servers[0].raw().await);
        shards.last_mut().unwrap().ok(&pair.db, doc! { "profile" => 2 }).await;
    }
    pair.same(aggregate("near", bson!([lookup("far", "to", "_id")])), Order::Any).await;
    let by_variable = bson!({"from": "far", "let": {"to": "$to"}, "pipeline": [{"$match": {"$expr": {"$eq": ["$_id", "$$to"]}}}], "as": "bag"});
    pair.same(aggregate("near", bson!([{"$lookup": &by_variable}])), Order::Any).await;

    let totals = bson!([{"$match": {"command.aggregate": "far"}}, {"$group": {"_id": 1, "queries": {"$sum": 1}, "read": {"$sum": "$docsExamined"}}}]);
    let mut seen = Vec::new();
    for shard in &mut shards {
        let rows =
            crate::pair::read(shard, &pair.db, &aggregate("system.profile", totals.clone())).await.unwrap();
        seen.push(rows.first().and_then(|row| row.get_i64("queries").zip(row.get_i64("read"))));
    }
    assert_eq!(seen, [Some((1 + 10, 10 + 10)), None]);
}

#[tokio::test]
async fn matches_past_a_documents_size_stream_through_an_unwind() {
    let mut pair = Pair::new("many").await;
    pair.scatter("far", []).await;
    for part in 0..2 {
        pair.insert(
            "far",
            (0..20).map(|id| bson!({"_id": part * 20 + id, "g": 1, "pad": "x".repeat(500_000)})),
        )
        .await;
    }
    pair.insert("near", (0..3).map(|id| bson!({"_id": &id, "g": id.min(1)}))).await;
    let pipeline = bson!([lookup("far", "g", "g"), {"$unwind": "$bag"}, {"$project": {"far": "$bag._id"}}]);
    assert_eq!(pair.same(aggregate("near", pipeline), Order::Any).await.len(), 80);
    let error = pair.refusal(aggregate("near", bson!([lookup("far", "g", "g")]))).await;
    assert_eq!(error.code, Code::BSON_OBJECT_TOO_LARGE);
}

#[tokio::test]
async fn joins_take_documents_variables_and_the_local_collation() {
    let mut pair = Pair::new("sources").await;
    pair.scatter(
        "far",
        ["a", "A", "b", "B"].into_iter().zip(0..).map(|(s, id)| bson!({"_id": &id, "s": &s})),
    )
    .await;
    pair.both(bson!({"create": "blind", "collation": {"locale": "en", "strength": 2}})).await;
    pair.insert("blind", [bson!({"_id": 1, "s": "a"})]).await;
    let joined = pair.same(aggregate("blind", bson!([lookup("far", "s", "s")])), Order::Any).await;
    assert_eq!(joined[0].get_array("bag").unwrap().iter().count(), 2);

    let made =
        bson!([{"$documents": [{"s": "a"}, {"s": "B"}]}, lookup("far", "s", "s"), {"$unionWith": "far"}]);
    pair.same(bson!({"aggregate": 1, "pipeline": &made, "cursor": {}}), Order::Any).await;
    pair.same(aggregate("far", bson!([lookup("absent", "s", "s"), {"$unionWith": "absent"}])), Order::Any)
        .await;
    let inline = bson!({"let": {"s": "$s"}, "pipeline": [{"$documents": [{"s": "$$s"}]}, lookup("far", "s", "s")], "as": "bag"});
    pair.same(aggregate("far", bson!([{"$lookup": &inline}])), Order::Any).await;

    // A stage that no document reaches is checked all the same.
    let bad = bson!({"$lookup": {"from": "far", "pipeline": [{"$limit": -1}], "as": "bag"}});
    pair.same_error(aggregate("far", bson!([{"$match": {"s": "none"}}, &bad]))).await;
    pair.same_error(aggregate("far", bson!([{"$lookup": {"from": "far", "localField": "s", "as": "bag"}}])))
        .await;
}
