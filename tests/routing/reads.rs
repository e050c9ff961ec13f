//! `find`, `count`, `distinct` and `explain` over two shards.

use shardgate_protocol::{Document, doc};

use crate::fixture::{Pair, json, numbered};

fn varied() -> Vec<Document> {
    let sortable = ["1", "2.5", "'a'", "'B'", "'b'", "null", "[]", "[3, 'z']", "{'x': 1}", "true", "[[1]]"];
    let document = |n: usize| {
        let (value, key, (x, y)) =
            (sortable[n % sortable.len()], n * 37 % 100, (n as f64 / 7.0, n as f64 / 11.0));
        let words = "tree ".repeat(n % 5 + 1);
        json(&format!(
            "{{'_id': {n}, 'k': {key}, 'v': {value}, 'items': [{{'n': {}}}, {{'n': 3}}], 'at': [{x}, {y}], 'text': '{words}'}}",
            n % 4
        ))
    };
    (0..300).map(document).collect()
}

#[tokio::test]
async fn reads_equal_those_of_one_server() {
    let mut pair = Pair::new(varied()).await;
    let indexes = "[{'key': {'at': '2d'}, 'name': 'at'}, {'key': {'text': 'text'}, 'name': 'text'}]";
    pair.on_both(json(&format!("{{'createIndexes': 'c', 'indexes': {indexes}}}"))).await;
    for options in [
        "'sort': {'_id': 1}",
        "'sort': {'v': 1, '_id': -1}, 'skip': 17, 'limit': 150",
        "'sort': {'v': -1, '_id': 1}, 'projection': {'_id': 0}, 'batchSize': 0",
        "'sort': {'items.n': -1, '_id': 1}, 'projection': {'v': 1}, 'batchSize': 7",
        "'sort': {'_id': -1}, 'batchSize': 5, 'singleBatch': true, 'skip': 2",
        "'sort': {'v': 1, '_id': 1}, 'collation': {'locale': 'en', 'strength': 1}",
        "'sort': {'_id': 1}, 'skip': 1000",
        "'sort': {'_id': 1}, 'returnKey': true, 'hint': {'_id': 1}",
        "'sort': {'_id': 1}, 'projection': {'items': {'$slice': 1}}, 'limit': 3",
        "'sort': {'_id': 1}, 'filter': {'items.n': 2}, 'projection': {'items.$': 1}",
        "'sort': {'_id': 1}, 'filter': {'$expr': {'$lt': ['$k', '$$top']}}, 'let': {'top': 60}",
        "'sort': {'_id': 1}, 'filter': {'$or': [{'k': 3}, {'k': {'$gt': 90}}]}",
        "'filter': {'k': {'$in': []}}",
        "'filter': {'at': {'$near': [10.01, 3]}}, 'limit': 40, 'projection': {'text': 0}",
        "'filter': {'$text': {'$search': 'tree'}}, 'sort': {'s': {'$meta': 'textScore'}, '_id': 1}",
        "'filter': {'$nonsense': 1}",
        "'sort': {'_id': 3}",
        "'filter': 3",
    ] {
        pair.same(&format!("{{'find': 'c', {options}}}")).await;
    }
    for options in [
        "'query': {}",
        "'query': {'k': {'$gt': 20}}, 'skip': 200",
        "'skip': 10, 'limit': -200",
        "'query': {'k': 7}",
    ] {
        pair.same(&format!("{{'count': 'c', {options}}}")).await;
    }
    for options in
        ["'key': 'v'", "'key': 'items.n', 'query': {'k': {'$ne': 3}}", "'key': 'absent'", "'key': 'k'"]
    {
        pair.same(&format!("{{'distinct': 'c', {options}}}")).await;
    }
}

#[tokio::test]
async fn a_default_collation_reaches_every_shard_that_may_match() {
    let names = ["b", "A", "c", "D"];
    let documents =
        (0..40).map(|n| doc! { "_id" => n, "k" => n * 37 % 100, "name" => names[n % 4] }).collect();
    let mut pair = Pair::keyed("k", json("{'collation': {'locale': 'en', 'strength': 2}}"), documents).await;
    pair.same("{'find': 'c', 'sort': {'name': 1, '_id': 1}}").await;
    pair.same("{'count': 'c', 'query': {'name': 'B'}}").await;
    pair.same("{'distinct': 'c', 'key': 'name'}").await;
    pair.on_both(json(
        "{'insert': 'c', 'documents': [{'_id': 'x', 'k': 1, 'tag': 'e'}, {'_id': 'y', 'k': 99, 'tag': 'E'}]}",
    ))
    .await;
    let tags = pair.proxy.ok(&pair.db, json("{'distinct': 'c', 'key': 'tag'}")).await;
    assert_eq!(tags.get_array("values").unwrap().values().count(), 1, "{tags}");
}

#[tokio::test]
async fn explain_names_the_shards_and_the_merge() {
    let mut pair = Pair::new(numbered(100)).await;
    for (command, stage, shards, returned) in [
        ("{'find': 'c', 'filter': {'k': 74}}", "SINGLE_SHARD", &["s1"][..], 1),
        ("{'find': 'c', 'filter': {'k': {'$lt': 50}}}", "SINGLE_SHARD", &["s0"], 50),
        ("{'find': 'c', 'filter': {'_id': 3}}", "SHARD_MERGE", &["s0", "s1"], 1),
        ("{'find': 'c', 'sort': {'_id': 1}, 'skip': 2, 'limit': 5}", "SHARD_MERGE_SORT", &["s0", "s1"], 5),
        ("{'count': 'c'}", "SHARD_MERGE", &["s0", "s1"], 0),
    ] {
        let reply = pair.proxy.ok(&pair.db, doc! { "explain" => json(command) }).await;
        let plan = reply.get_path("queryPlanner.winningPlan").unwrap().as_doc().unwrap();
        let named: Vec<_> =
            plan.get_array("shards").unwrap().docs().filter_map(|it| it.get_str("shardName")).collect();
        assert_eq!((plan.get_str("stage"), &named[..]), (Some(stage), shards), "{command}");
        assert_eq!(reply.get_path("executionStats.nReturned").unwrap().as_i64(), Some(returned), "{command}");
    }
}

#[tokio::test]
async fn a_long_list_of_keys_finds_what_one_server_would() {
    let mut pair = Pair::new(numbered(300)).await;
    let keys = Vec::from_iter((0..100).step_by(2).map(|key: i32| key.to_string())).join(", ");
    for more in
        ["", ", 7.0, 'a', null, {'$regularExpression': {'pattern': 'a', 'options': ''}}", ", {'$gt': 1}"]
    {
        let filter = format!("{{'k': {{'$in': [{keys}{more}]}}, '_id': {{'$gt': 9}}}}");
        pair.same(&format!("{{'find': 'c', 'filter': {filter}, 'sort': {{'_id': 1}}}}")).await;
        pair.same(&format!("{{'count': 'c', 'query': {filter}}}")).await;
        pair.same(&format!("{{'distinct': 'c', 'key': 'k', 'query': {filter}}}")).await;
        let pipeline = format!("[{{'$match': {filter}}}, {{'$sort': {{'_id': 1}}}}]");
        pair.same(&format!("{{'aggregate': 'c', 'pipeline': {pipeline}, 'cursor': {{}}}}")).await;
    }
}
