//! `find`, `count` and `distinct` on views.

use bson::bson;

use crate::compare::Order;
use crate::pair::{Pair, aggregate};

#[tokio::test]
async fn reads_of_views_equal_one_mongod() {
    let mut pair = Pair::new("views").await;
    let document = |id: i32| {
        let word = ["a", "B", "c"][id as usize % 3];
        bson!({"_id": &id, "g": id % 9, "s": &word, "p": [{"q": [id % 4, 7]}, {"q": &word}, [{"q": "deep"}]]})
    };
    pair.spread("c", (0..300).map(document)).await;
    pair.insert("plain", (0..20).map(document)).await;
    let blind = bson!({"locale": "en", "strength": 2});
    let shape = bson!([{"$match": {"g": {"$gt": 1}}}, {"$set": {"twice": {"$multiply": ["$g", 2]}}}]);
    let grouped = bson!([{"$group": {"_id": "$twice", "g": {"$max": "$g"}, "s": {"$min": "$s"}}}]);
    let joined =
        bson!([{"$lookup": {"from": "shaped", "localField": "g", "foreignField": "_id", "as": "bag"}}]);
    pair.both(bson!({"create": "shaped", "viewOn": "c", "pipeline": &shape})).await;
    pair.both(bson!({"create": "grouped", "viewOn": "shaped", "pipeline": &grouped})).await;
    pair.both(bson!({"create": "local", "viewOn": "plain", "pipeline": &shape})).await;
    pair.both(bson!({"create": "joined", "viewOn": "plain", "pipeline": &joined})).await;
    pair.both(bson!({"create": "blind", "viewOn": "c", "pipeline": [], "collation": &blind})).await;

    for view in ["shaped", "grouped", "local", "joined", "blind"] {
        assert!(pair.same_contents(view).await > 0);
        for command in [
            bson!({"find": &view, "filter": {"g": {"$lt": 6}}, "sort": {"s": -1, "_id": 1}, "skip": 2, "limit": 150, "batchSize": 3}),
            bson!({"find": &view, "filter": {"s": "A"}, "sort": {"_id": 1}, "projection": {"g": 1, "_id": 0}}),
            bson!({"find": &view, "sort": {"_id": -1}, "limit": 1, "singleBatch": true}),
            bson!({"count": &view}),
            bson!({"count": &view, "query": {"g": 3}, "skip": 1, "limit": -20}),
            bson!({"count": &view, "query": {"g": "none"}}),
        ] {
            pair.same(command, Order::Exact).await;
        }
        for (key, query) in [
            ("s", bson!({})),
            ("p.q", bson!({"g": {"$ne": 2}})),
            ("absent", bson!({})),
            ("g", bson!({"g": -1})),
        ] {
            let command = bson!({"distinct": &view, "key": &key, "query": &query});
            let ours = pair.read(command.clone()).await.remove(0);
            let theirs = crate::pair::read(&mut pair.oracle, &pair.db, &command).await.unwrap().remove(0);
            // On a view, mongod leaves the values unsorted.
            let [ours, theirs] =
                [ours, theirs].map(|reply| [shardgate_protocol::doc! { "bag" => reply.get("values") }]);
            assert_eq!(crate::compare::difference(&ours, &theirs, Order::Exact), None, "{command}");
        }
    }
    pair.same_error(bson!({"find": "shaped", "collation": &blind})).await;
    pair.same_error(bson!({"find": "shaped", "returnKey": true})).await;
    pair.same_error(aggregate(
        "c",
        bson!([{"$lookup": {"from": "blind", "localField": "s", "foreignField": "s", "as": "x"}}]),
    ))
    .await;
    pair.same_error(aggregate("shaped", bson!([{"$collStats": {"count": {}}}]))).await;

    pair.both(bson!({"collMod": "shaped", "viewOn": "c", "pipeline": [{"$match": {"_id": 250}}]})).await;
    assert_eq!(pair.same_contents("shaped").await, 1);
}
