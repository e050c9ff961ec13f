//! The corners of splitting a `$group`.

use bson::{Bson, bson};

use crate::compare::Order;
use crate::pair::{Pair, aggregate, items};

fn long(n: i64) -> Bson {
    Bson::Int64(n)
}

#[tokio::test]
async fn sums_keep_their_type_and_their_last_digit() {
    let (max, decimal) = (i32::MAX, |text: &str| Bson::Decimal128(text.parse().unwrap()));
    let special = |text: &str| Bson::Double(text.parse().unwrap());
    // Each case has the values on the first shard, then those on the second.
    let cases = [
        bson!([[1, 2], [3]]),
        bson!([[&max], [&max]]),
        bson!([[&max, &max], [-max, -max, 5]]),
        bson!([[long(1)], [2]]),
        bson!([[long(i64::MAX)], [long(i64::MAX)]]),
        bson!([[long(i64::MAX), long(i64::MAX)], [long(-i64::MAX), long(-7)]]),
        bson!([[long((1 << 53) + 1)], [long(2), 4]]),
        bson!([[0.1, 0.1, 0.1], [0.1, 0.1, 0.1, 0.1]]),
        bson!([[0.1, 0.2, 0.3], [0.7, -0.6]]),
        bson!([[1e300, 2e300], [-1e300]]),
        bson!([[1.5, 2.5], [3]]),
        bson!([[special("Infinity")], [1.0]]),
        bson!([[special("Infinity")], [special("-Infinity")]]),
        bson!([[decimal("0.10"), 1], [decimal("1E+3"), long(5)]]),
        bson!([["text", null, [1]], [true]]),
    ];
    let mut documents = Vec::new();
    for (shards, case) in cases.iter().zip(0..) {
        for (values, shard) in items(shards.clone()).into_iter().zip(0..) {
            for x in items(values) {
                documents.push(bson!({"_id": shard * 100 + documents.len() as i32, "case": case, "x": x}));
            }
        }
    }
    let mut pair = Pair::new("sums").await;
    pair.spread("c", documents).await;
    for case in 0..cases.len() as i32 {
        let group =
            bson!({"$group": {"_id": null, format!("sum{case}"): {"$sum": "$x"}, "mean": {"$avg": "$x"}}});
        // The second run goes straight to the plan that the first ended with.
        for _ in 0..2 {
            pair.same(aggregate("c", bson!([{"$match": {"case": &case}}, &group])), Order::Exact).await;
        }
    }
    pair.same(aggregate("c", bson!([{"$group": {"_id": "$case", "sum": {"$sum": "$x"}}}])), Order::Any).await;
}

#[tokio::test]
async fn a_group_too_large_to_send_is_still_merged() {
    let mut pair = Pair::new("wide").await;
    pair.spread("c", (0..20).chain([100]).map(|id| bson!({"_id": &id}))).await;
    let megabyte = bson!({"$reduce": {"input": {"$range": [0, 20]}, "initialValue": "x", "in": {"$concat": ["$$value", "$$value"]}}});
    let pipeline = bson!([{"$group": {"_id": null, "all": {"$push": &megabyte}}}, {"$project": {"n": {"$size": "$all"}}}]);
    assert_eq!(pair.same(aggregate("c", pipeline), Order::Exact).await[0].get_i64("n"), Some(21));
}

#[tokio::test]
async fn accumulators_that_cannot_be_split_and_bad_ones_act_as_on_mongod() {
    let mut pair = Pair::new("whole").await;
    pair.scatter("c", (0..30).map(|id| bson!({"_id": &id, "g": id % 3}))).await;
    let custom = bson!({
        "init": "function() { return 0 }", "accumulate": "function(sum, id) { return sum + id }", "accumulateArgs": ["$_id"],
        "merge": "function(a, b) { return a + b }", "lang": "js",
    });
    let varying = bson!({"input": "$_id", "n": {"$add": ["$g", 1]}});
    for group in [
        bson!({"_id": "$g", "v": {"$accumulator": &custom}}),
        bson!({"_id": {"g": "$g"}, "v": {"$maxN": &varying}}),
        bson!({"_id": "$g", "v": {"$median": {"input": "$g", "method": "approximate"}}}),
    ] {
        pair.compare(&aggregate("c", bson!([{"$group": &group}])), Order::Any).await.unwrap().ok();
    }
    for stage in [
        bson!({"$group": {"n": {"$sum": 1}}}),
        bson!({"$group": {"_id": 1, "n": {"$sum": [1, 2]}}}),
        bson!({"$group": {"_id": 1, "a.b": {"$sum": "$g"}}}),
        bson!({"$group": {"_id": 1, "n": {"$total": 1}}}),
        bson!({"$group": {"_id": {"$toObjectId": "$g"}}}),
        bson!({"$bucket": {"groupBy": "$g", "boundaries": [1, 0]}}),
        bson!({"$count": ""}),
        bson!({"$limit": 0}),
        bson!({"$sort": {}}),
        bson!({"$sample": {"size": -1}}),
        bson!({"$frobnicate": {}}),
    ] {
        pair.same_error(aggregate("c", bson!([&stage]))).await;
    }
}

#[tokio::test]
async fn first_follows_a_sort_by_a_path_through_arrays() {
    let mut pair = Pair::new("first").await;
    pair.spread("c", [bson!({"_id": 1, "p": [{"q": 0}, {"z": 1}]}), bson!({"_id": 101})]).await;
    let group = bson!({"$group": {"_id": null, "first": {"$first": "$_id"}, "last": {"$last": "$_id"}}});
    pair.same(aggregate("c", bson!([{"$sort": {"p.q": 1, "_id": 1}}, group])), Order::Exact).await;
}
