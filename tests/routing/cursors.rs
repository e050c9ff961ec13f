//! Cursors and running reads: who may use them, and what stops them on the shards.

use shardgate_protocol::wire::Envelope;
use shardgate_protocol::{Document, Id, doc};
use shardgate_testkit::{cluster, eventually, unique_name};

use crate::fixture::{Pair, batch, cluster, code, cursor_id, drain, json, numbered};

/// How many operations and idle cursors the shards have on a namespace.
async fn activity(namespace: &str) -> usize {
    let pipeline =
        [json("{'$currentOp': {'idleCursors': true}}"), doc! { "$match" => doc! { "ns" => namespace } }];
    let mut count = 0;
    for shard in &cluster().await.shards {
        let command = doc! { "aggregate" => 1, "pipeline" => pipeline, "cursor" => doc! {} };
        count += batch(&shard.servers[0].raw().await.ok("admin", command).await).len();
    }
    count
}

async fn until_activity(namespace: &str, expected: usize) {
    eventually(&format!("the shards have {expected} operations"), async || {
        activity(namespace).await == expected
    })
    .await;
}

/// Minutes of work for each shard, on a collection of 200 documents.
fn endless_find() -> Document {
    let range = "{'$range': [0, {'$add': [1000, '$k']}]}";
    let sum = |inner: &str| format!("{{'$sum': {{'$map': {{'input': {range}, 'in': {inner}}}}}}}");
    json(&format!("{{'find': 'c', 'filter': {{'$expr': {{'$lt': [{}, 0]}}}}}}", sum(&sum("'$$this'"))))
}

#[tokio::test]
async fn killing_a_cursor_or_its_session_frees_it_on_every_shard() {
    let mut pair = Pair::new(numbered(400)).await;
    let lsid = doc! { "id" => Id::random() };
    let find = doc! { "find" => "c", "batchSize" => 2, "lsid" => lsid };
    for by_session in [false, true] {
        let id = cursor_id(&pair.proxy.ok(&pair.db, find.clone()).await);
        assert_eq!(activity(&pair.namespace()).await, 2);
        let more = doc! { "getMore" => id, "collection" => "c" };
        assert_eq!(code(&pair.proxy.run(&pair.db, more.clone()).await), 50737);
        let kill = if by_session {
            doc! { "killSessions" => [&lsid] }
        } else {
            doc! { "killCursors" => "c", "cursors" => [id] }
        };
        pair.proxy.ok(&pair.db, kill).await;
        assert_eq!(code(&pair.proxy.run(&pair.db, more.with("lsid", &lsid)).await), 43);
        until_activity(&pair.namespace(), 0).await;
    }
}

#[tokio::test]
async fn a_deadline_a_disconnect_or_kill_op_stops_the_work_on_every_shard() {
    let mut pair = Pair::new(numbered(200)).await;
    let namespace = pair.namespace();
    assert_eq!(code(&pair.proxy.run(&pair.db, endless_find().with("maxTimeMS", 100)).await), 50);
    until_activity(&namespace, 0).await;

    let find = endless_find().with("$db", &pair.db).into();
    let mut leaver = cluster().await.raw().await;
    leaver.send(Envelope::default(), &find).await.unwrap();
    until_activity(&namespace, 2).await;
    drop(leaver);
    until_activity(&namespace, 0).await;

    pair.proxy.send(Envelope::default(), &find).await.unwrap();
    until_activity(&namespace, 2).await;
    let mut admin = cluster().await.raw().await;
    let running = admin.ok("admin", doc! { "currentOp" => 1, "ns" => namespace }).await;
    let opid = running.get_array("inprog").unwrap().docs().next().unwrap().get_str("opid").unwrap();
    admin.ok("admin", doc! { "killOp" => 1, "op" => opid }).await;
    assert_eq!(code(&pair.proxy.receive().await.unwrap().1.body), 11601);
    until_activity(&namespace, 0).await;
}

#[tokio::test]
async fn a_cursor_left_open_outlives_a_move_and_sees_each_document_once() {
    let mut pair = Pair::new(numbered(400)).await;
    let first = pair.proxy.ok(&pair.db, json("{'find': 'c', 'sort': {'_id': 1}, 'batchSize': 2}")).await;
    cluster().await.move_chunk(&pair.namespace(), bson::doc! { "k": 0 }, "s1").await;
    assert_eq!(drain(&mut pair.proxy, &pair.db, first).await, numbered(400));
}

#[tokio::test]
async fn large_documents_are_merged_into_batches_that_fit() {
    let mut pair = Pair::new(Vec::new()).await;
    let documents: Vec<_> =
        numbered(4).iter().map(|document| document.with("pad", "x".repeat(7 << 20))).collect();
    for document in &documents {
        pair.proxy.ok(&pair.db, doc! { "insert" => "c", "documents" => [document] }).await;
    }
    let first = pair.proxy.ok(&pair.db, json("{'find': 'c', 'sort': {'_id': 1}}")).await;
    assert_eq!(batch(&first).len(), 2);
    assert!(drain(&mut pair.proxy, &pair.db, first).await == documents);
}

#[tokio::test]
async fn a_tailable_cursor_follows_a_capped_collection() {
    let (db, mut client) = (unique_name("tail"), cluster().await.raw().await);
    client.ok(&db, json("{'create': 'c', 'capped': true, 'size': 100000}")).await;
    client.ok(&db, json("{'insert': 'c', 'documents': [{'_id': 1}]}")).await;
    let id = cursor_id(&client.ok(&db, json("{'find': 'c', 'tailable': true, 'awaitData': true}")).await);
    let more = doc! { "getMore" => id, "collection" => "c", "maxTimeMS" => 20 };
    assert_eq!(batch(&client.ok(&db, more.clone()).await), []);
    client.ok(&db, json("{'insert': 'c', 'documents': [{'_id': 2}]}")).await;
    assert_eq!(batch(&client.ok(&db, more).await), [json("{'_id': 2}")]);
}

#[tokio::test]
async fn a_shard_that_is_down_fails_the_query_by_name_unless_a_part_will_do() {
    let cluster = cluster!().shards(2).start().await;
    let mut client = cluster.raw().await;
    cluster.shard_collection("app.c", bson::doc! { "_id": "hashed" }).await;
    client.ok("app", doc! { "insert" => "c", "documents" => numbered(50) }).await;
    let on_first =
        cluster.shards[0].servers[0].raw().await.ok("app", doc! { "count" => "c" }).await.get_i64("n");
    cluster.shards[1].servers[0].kill();

    for command in ["{'find': 'c'}", "{'count': 'c'}", "{'distinct': 'c', 'key': 'k'}"] {
        let failed = client.run("app", json(command)).await;
        assert!(failed.get_str("errmsg").is_some_and(|message| message.contains("shard s1")), "{failed}");
    }
    let partial = client.ok("app", json("{'find': 'c', 'allowPartialResults': true}")).await;
    assert!(partial.get_doc("cursor").unwrap().flag("partialResultsReturned"));
    assert_eq!(Some(batch(&partial).len() as i64), on_first);
}
