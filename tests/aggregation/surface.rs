//! Reports, `explain`, and what a pipeline may not do.

use std::collections::BTreeSet;

use bson::{Bson, bson};
use shardgate_protocol::{Code, Document, Id, doc};

use crate::compare::Order;
use crate::pair::{Pair, aggregate, read, set};

async fn spread(name: &str) -> Pair {
    let mut pair = Pair::new(name).await;
    pair.spread("c", (0..300).map(|id| bson!({"_id": &id, "g": id % 5}))).await;
    pair
}

fn shards_in(documents: &[Document]) -> BTreeSet<&str> {
    documents.iter().filter_map(|document| document.get_str("shard")).collect()
}

fn names(document: &Document, path: &str) -> Vec<String> {
    let inside = document
        .get_path(path)
        .and_then(|value| value.children())
        .unwrap_or_else(|| panic!("{path} in {document}"));
    let name = |element: shardgate_protocol::Element<'_>| match element.key().parse::<usize>() {
        Ok(_) => element.value.as_doc().unwrap().first().unwrap().key().to_owned(),
        Err(_) => element.key().to_owned(),
    };
    inside.iter().map(name).collect()
}

#[tokio::test]
async fn statistics_and_operations_come_from_every_shard() {
    let mut pair = spread("reports").await;
    let all = BTreeSet::from(["s0", "s1", "s2"]);
    for stage in [bson!({"$collStats": {"storageStats": {}}}), bson!({"$indexStats": {}})] {
        assert_eq!(shards_in(&pair.read(aggregate("c", bson!([&stage]))).await), all);
    }
    let estimate = bson!([{"$collStats": {"count": {}}}, {"$group": {"_id": 1, "n": {"$sum": "$count"}}}]);
    pair.same(aggregate("c", estimate), Order::Exact).await;
    pair.insert("plain", [bson!({"_id": 1})]).await;
    let one = pair.read(aggregate("plain", bson!([{"$collStats": {"count": {}}}]))).await;
    assert_eq!(shards_in(&one), BTreeSet::from(["s0"]));

    let on_server = |stages: Bson| bson!({"aggregate": 1, "pipeline": &stages, "cursor": {}});
    let own = on_server(
        bson!([{"$currentOp": {}}, {"$match": {"command.aggregate": 1, "opid": {"$regex": "^s.:"}}}]),
    );
    assert_eq!(shards_in(&read(&mut pair.proxy, "admin", &own).await.unwrap()), all);

    let session = Id::random();
    pair.proxy.ok(&pair.db, doc! { "count" => "c", "lsid" => doc! { "id" => session } }).await;
    let sessions = pair.read(on_server(bson!([{"$listLocalSessions": {"allUsers": true}}]))).await;
    let ids = sessions.iter().filter_map(|record| Id::from_value(record.get_path("_id.id")?));
    assert_eq!(ids.filter(|id| *id == session).count(), 1);
    let stored =
        aggregate("system.sessions", bson!([{"$listSessions": {"allUsers": true}}, {"$match": {"none": 1}}]));
    assert_eq!(read(&mut pair.proxy, "config", &stored).await, Ok(Vec::new()));
}

#[tokio::test]
async fn explain_shows_what_is_pushed_down() {
    let mut pair = spread("explain").await;
    pair.both(bson!({"create": "view", "viewOn": "c", "pipeline": [{"$set": {"h": "$g"}}]})).await;
    let mut explain = async |command: Bson| {
        pair.read(bson!({"explain": &command, "verbosity": "executionStats"})).await.remove(0)
    };
    let join = bson!({"$lookup": {"from": "c", "localField": "g", "foreignField": "_id", "as": "x"}});
    for (pipeline, on_shards, merging) in [
        (bson!([{"$sort": {"g": 1}}, {"$skip": 5}, {"$limit": 3}]), "$sort $set $limit", "$skip $limit"),
        (
            bson!([{"$unwind": "$t"}, {"$group": {"_id": "$g", "m": {"$avg": "$t"}}}]),
            "$unwind $group",
            "$group $replaceWith",
        ),
        (
            bson!([{"$group": {"_id": "$_id", "m": {"$avg": "$g"}}}, {"$match": {"m": 1}}]),
            "$group $match",
            "",
        ),
        (bson!([&join, {"$match": {"g": 1}}, {"$limit": 2}]), "$match $limit", "$limit $lookup"),
        (
            bson!([{"$match": {"g": 1}}, {"$count": "n"}, {"$out": "never"}]),
            "$match $count",
            "$addCounts $out",
        ),
    ] {
        let plan = explain(aggregate("c", pipeline)).await;
        assert_eq!(names(&plan, "shards"), ["s0", "s1", "s2"]);
        assert_eq!(names(&plan, "splitPipeline.shardsPart").join(" "), on_shards);
        assert_eq!(names(&plan, "splitPipeline.mergerPart")[1..].join(" "), merging);
        assert!(plan.has("mergeType"));
    }
    let targeted = explain(aggregate("c", bson!([{"$match": {"_id": 150}}, {"$count": "n"}]))).await;
    assert_eq!(names(&targeted, "shards"), ["s1"]);
    assert_eq!(targeted.get("splitPipeline"), Some(shardgate_protocol::Value::NULL));
    assert_eq!(
        names(&explain(bson!({"find": "view", "filter": {"_id": {"$gt": 150}}})).await, "shards"),
        ["s1", "s2"]
    );
    assert!(
        pair.read(bson!({"aggregate": "c", "pipeline": [], "explain": true})).await[0].has("splitPipeline")
    );
    assert_eq!(pair.read(bson!({"find": "never"})).await, []);
}

#[tokio::test]
async fn samples_are_fair_and_constants_are_constant() {
    let mut pair = Pair::new("random").await;
    pair.spread("c", (0..10).chain(100..110).chain(200..1180).map(|id| bson!({"_id": &id}))).await;
    // The smaller size takes the shard's fast path, and the larger one its sort.
    for size in [20, 200] {
        let mut from_small_shards = 0;
        for _ in 0..2000 / size {
            let sample = pair.read(aggregate("c", bson!([{"$sample": {"size": size as i32}}]))).await;
            let ids: BTreeSet<i64> = sample
                .iter()
                .filter(|it| it.iter().count() == 1)
                .filter_map(|it| it.get_i64("_id"))
                .collect();
            assert_eq!(ids.len(), size);
            from_small_shards += ids.range(..200).count();
        }
        assert!((10..100).contains(&from_small_shards), "{from_small_shards} of 2000, where 40 are expected");
    }
    let mut command = aggregate("c", bson!([{"$group": {"_id": ["$$NOW", "$$draw"]}}]));
    set(&mut command, "let", bson!({"draw": {"$rand": {}}}));
    assert_eq!(pair.read(command).await.len(), 1);
}

#[tokio::test]
async fn no_stage_can_name_shardgates_database() {
    let mut pair = spread("private").await;
    let private = bson!({"db": "shardgate", "coll": "identity"});
    let join = bson!({"$lookup": {"from": &private, "pipeline": [], "as": "x"}});
    for collection in ["c", "plain"] {
        for stage in [
            join.clone(),
            bson!({"$facet": {"f": [{"$unionWith": {"coll": "c", "pipeline": [&join]}}]}}),
            bson!({"$unionWith": &private}),
            bson!({"$graphLookup": {"from": &private, "startWith": 1, "connectFromField": "a", "connectToField": "a", "as": "x"}}),
            bson!({"$out": &private}),
            bson!({"$merge": {"into": {"db": "ShardGate", "coll": "x"}}}),
            bson!({"$listCatalog": {}}),
            bson!({"$_internalAllCollectionStats": {}}),
        ] {
            let error = pair.refusal(aggregate(collection, bson!([&stage]))).await;
            assert!(
                [Code::COMMAND_NOT_SUPPORTED, Code::INVALID_NAMESPACE].contains(&error.code),
                "{stage}: {error}"
            );
            assert!(error.message.contains("Shardgate"), "{stage}: {error}");
        }
    }
    pair.same_error(aggregate("c", bson!([{"$out": "x"}, {"$limit": 1}]))).await;
    pair.same_error(bson!({"aggregate": "c", "pipeline": []})).await;
    pair.same_error(bson!({"aggregate": "c", "pipeline": [1], "cursor": {}})).await;
    pair.same_error(bson!({"aggregate": "c", "pipeline": [], "cursor": {}, "unheardOf": 1})).await;
    pair.same_error(bson!({"aggregate": "c", "pipeline": [], "cursor": {}, "hint": "no_such_index"})).await;
    pair.same_error(bson!({"aggregate": 1, "pipeline": [{"$limit": 1}], "cursor": {}})).await;
}

#[tokio::test]
async fn the_time_limit_counts_work_and_not_a_clients_pauses() {
    let mut pair = spread("time").await;
    let slow =
        bson!({"$function": {"body": "function() { sleep(100); return 1 }", "args": [], "lang": "js"}});
    let mut command = aggregate(
        "c",
        bson!([{"$group": {"_id": "$_id"}}, {"$sort": {"a.b": 1}}, {"$group": {"_id": &slow}}]),
    );
    set(&mut command, "maxTimeMS", bson!(300));
    assert_eq!(pair.refusal(command).await.code, Code::MAX_TIME_MS_EXPIRED);

    let join = bson!({"$lookup": {"from": "c", "localField": "g", "foreignField": "_id", "as": "x"}});
    let command =
        bson!({"aggregate": "c", "pipeline": [&join], "cursor": {"batchSize": 0}, "maxTimeMS": 4000});
    let id =
        pair.proxy.ok(&pair.db, crate::pair::raw(&command)).await.get_path("cursor.id").unwrap().as_i64();
    tokio::time::sleep(std::time::Duration::from_millis(4100)).await;
    pair.proxy.ok(&pair.db, doc! { "getMore" => id, "collection" => "c" }).await;
}

#[tokio::test]
async fn endless_paths_and_pipelines_are_refused() {
    let mut pair = spread("endless").await;
    let path = vec!["a"; 500_000].join(".");
    let join = bson!({"$lookup": {"from": "c", "localField": "g", "foreignField": "_id", "as": &path}});
    assert_eq!(pair.refusal(aggregate("c", bson!([join]))).await.code, Code::FAILED_TO_PARSE);
    pair.both(bson!({"create": "v", "viewOn": "c", "pipeline": []})).await;
    assert_eq!(pair.refusal(bson!({"distinct": "v", "key": &path})).await.code, Code::OVERFLOW);
    let error = pair.refusal(aggregate("c", vec![bson!({"$skip": 1}); 200_000].into())).await;
    assert!(error.message.contains("1000 stages"), "{error}");
}
