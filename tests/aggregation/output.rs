//! `$out`, `$merge` and `mapReduce`.

use bson::{Bson, bson};
use shardgate_protocol::Code;

use crate::compare::Order;
use crate::pair::{Pair, aggregate, set};

fn source() -> impl Iterator<Item = Bson> {
    (0..30).map(|id| bson!({"_id": id * 10, "k": id % 7, "x": &id}))
}

#[tokio::test]
async fn out_replaces_a_collection_and_keeps_its_indexes() {
    let mut pair = Pair::new("out").await;
    pair.spread("c", source()).await;
    pair.insert("target", [bson!({"_id": "old"})]).await;
    pair.both(
        bson!({"createIndexes": "target", "indexes": [{"key": {"x": 1}, "name": "x", "unique": true}]}),
    )
    .await;
    pair.same(
        aggregate("c", bson!([{"$group": {"_id": "$k", "x": {"$sum": "$x"}}}, {"$out": "target"}])),
        Order::Exact,
    )
    .await;
    assert_eq!(pair.same_contents("target").await, 7);
    pair.same_error(aggregate("c", bson!([{"$set": {"x": 1}}, {"$out": "target"}]))).await;
    assert_eq!(pair.same_contents("target").await, 7);

    let mut elsewhere = Pair::open(&format!("{}_other", pair.db)).await;
    pair.same(aggregate("c", bson!([{"$out": {"db": &elsewhere.db, "coll": "copy"}}])), Order::Exact).await;
    assert_eq!(elsewhere.same_contents("copy").await, 30);
    pair.same(aggregate("c", bson!([{"$match": {"x": -1}}, {"$out": "target"}])), Order::Exact).await;
    assert_eq!(pair.same_contents("target").await, 0);

    let mut linearizable = aggregate("c", bson!([{"$out": "target"}]));
    set(&mut linearizable, "readConcern", bson!({"level": "linearizable"}));
    assert_eq!(pair.refusal(linearizable).await.code, Code::INVALID_OPTIONS);
    let error = pair.refusal(aggregate("target", bson!([{"$out": "c"}]))).await;
    assert!(error.code == Code::COMMAND_NOT_SUPPORTED && error.message.contains("$out"), "{error}");
    assert_eq!(pair.same_contents("c").await, 30);
}

#[tokio::test]
async fn merge_acts_as_on_mongod_in_every_mode() {
    let mut pair = Pair::new("merge").await;
    pair.spread("c", source()).await;
    pair.spread("byId", []).await;
    pair.shard("byKey", bson!({"k": 1}), &[bson!({"k": 2}), bson!({"k": 5})]).await;
    let add = bson!([{"$set": {"x": {"$add": ["$x", "$$new.x", "$$extra", "$$outer"]}}}]);
    for target in ["plain", "byId", "byKey"] {
        for (matched, unmatched) in [
            (bson!("replace"), "insert"),
            (bson!("replace"), "discard"),
            (bson!("merge"), "insert"),
            (bson!("merge"), "discard"),
            (bson!("keepExisting"), "insert"),
            (add.clone(), "insert"),
            (add.clone(), "discard"),
        ] {
            pair.both(bson!({"delete": &target, "deletes": [{"q": {}, "limit": 0}]})).await;
            pair.insert(
                target,
                (0..30).step_by(4).map(|id| bson!({"_id": id * 10, "k": id % 7, "old": true, "x": 100})),
            )
            .await;
            let mut merge = bson!({"into": &target, "whenMatched": &matched, "whenNotMatched": &unmatched});
            if matched.as_array().is_some() {
                set(&mut merge, "let", bson!({"extra": "$k", "new": "$$ROOT"}));
            }
            let mut command =
                aggregate("c", bson!([{"$match": {"x": {"$mod": [2, 0]}}}, {"$merge": &merge}]));
            set(&mut command, "let", bson!({"outer": 1000}));
            pair.same(command, Order::Exact).await;
            pair.same_contents(target).await;
        }
        for merge in [
            bson!({"into": &target, "whenNotMatched": "fail"}),
            bson!({"into": &target, "whenMatched": "fail"}),
            bson!({"into": &target, "whenMatched": "keepExisting", "whenNotMatched": "discard"}),
            bson!({"into": &target, "on": "x"}),
        ] {
            pair.same_error(aggregate("c", bson!([{"$merge": &merge}]))).await;
        }
    }
}

#[tokio::test]
async fn merge_matches_by_the_shard_key_and_writes_to_its_own_source() {
    let mut pair = Pair::new("merge_on").await;
    pair.spread("c", source()).await;
    pair.shard("totals", bson!({"k": 1}), &[bson!({"k": 2}), bson!({"k": 5})]).await;
    pair.both(bson!({"createIndexes": "totals", "indexes": [{"key": {"k": 1, "part": 1}, "name": "u", "unique": true}]})).await;
    let totals = bson!([{"$group": {"_id": "$k", "n": {"$sum": "$x"}}}, {"$project": {"_id": 0, "k": "$_id", "part": "all", "n": 1}}]);
    let mut stages = totals.as_array().unwrap().clone();
    stages.push(bson!({"$merge": {"into": "totals", "on": ["k", "part"]}}));
    for _ in 0..2 {
        pair.same(aggregate("c", bson!(&stages)), Order::Exact).await;
        let stored = bson!([{"$project": {"_id": 0, "row": ["$k", "$part", "$n"]}}]);
        assert_eq!(pair.same(aggregate("totals", stored), Order::Any).await.len(), 7);
    }
    let keyless = aggregate("c", bson!([{"$merge": {"into": "totals", "on": ["k", "part"]}}]));
    assert_eq!(pair.refusal(keyless).await.code, Code(51132));
    // As on mongos, `_id` with the shard key needs no index.
    pair.read(aggregate(
        "c",
        bson!([{"$set": {"part": "$x"}}, {"$merge": {"into": "totals", "on": ["_id", "k"]}}]),
    ))
    .await;
    assert_eq!(pair.read(bson!({"find": "totals"})).await.len(), 37);

    pair.same(aggregate("c", bson!([{"$set": {"x": {"$add": ["$x", 1]}}}, {"$merge": "c"}])), Order::Exact)
        .await;
    assert_eq!(pair.same_contents("c").await, 30);
}

#[tokio::test]
async fn map_reduce_runs_unsharded_and_is_refused_across_shards() {
    let mut pair = Pair::new("map_reduce").await;
    pair.spread("c", source()).await;
    pair.insert("plain", source()).await;
    let job = |input: &str, out: Bson| bson!({"mapReduce": &input, "map": "function() { emit(this.k, this.x) }", "reduce": "function(k, all) { return Array.sum(all) }", "out": &out});
    pair.same(job("plain", bson!("sums")), Order::Exact).await;
    assert_eq!(pair.same_contents("sums").await, 7);
    for command in [job("c", bson!({"inline": 1})), job("plain", bson!({"merge": "c"}))] {
        let error = pair.refusal(command).await;
        assert!(error.code == Code::COMMAND_NOT_SUPPORTED && error.message.contains("mapReduce"), "{error}");
    }
    assert_eq!(
        pair.refusal(job("plain", bson!({"replace": "x", "db": "shardgate"}))).await.code,
        Code::INVALID_NAMESPACE
    );
}
