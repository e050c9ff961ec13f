//! Replies that are lost, proxies that die and primaries that change.

use bson::oid::ObjectId;
use bson::{Document, doc};
use futures::future::join_all;
use shardgate_testkit::{Cluster, cluster, eventually};

use crate::kit::{Session, Table, codes, delete, essence, insert, number, update};
use crate::sharing::at_once;

fn increment(filter: Document) -> Document {
    update(doc! { "q": filter, "u": { "$inc": { "n": 1 } } })
}

/// Runs `command` through the first proxy, and breaks the connection to `s0` before its reply gets back.
async fn losing_the_reply(table: &Table<'_>, command: &Document, applied: Document) -> Document {
    let server = &table.cluster.shards[0].servers[0];
    let (mut proxy, mut direct) = (table.proxy(0).await, table.on_shard(0).await);
    // The write takes long enough for the connection to be broken under it.
    let cut = async {
        let running = doc! { "currentOp": 1, "ns": &table.namespace, "op": "update" };
        let admin = server.client().await.database("admin");
        eventually("the write runs", || async {
            !admin.run_command(running.clone()).await.unwrap().get_array("inprog").unwrap().is_empty()
        })
        .await;
        server.relay().drop_connections();
    };
    direct.ok(&doc! { "ping": 1 }).await;
    let (reply, ()) = tokio::join!(proxy.run(command), cut);
    eventually("it is applied", || async { table.on_shard(0).await.find(applied.clone()).await.len() == 1 })
        .await;
    reply
}

async fn slow_increment(cluster: &Cluster) -> (Table<'_>, Document) {
    let table = Table::by_k(cluster).await;
    table.proxy(0).await.ok(&insert([doc! { "_id": 1, "k": 1 }])).await;
    (table, Session::new().retryable(increment(doc! { "k": 1, "$where": "sleep(2000) || true" })))
}

#[tokio::test]
async fn a_standalone_never_runs_a_write_whose_result_is_lost_again() {
    let cluster = cluster!().relayed().separate(1, 2, 1).start().await;
    let (table, command) = slow_increment(&cluster).await;
    assert_eq!(codes(&losing_the_reply(&table, &command, doc! { "n": 1 }).await), [6]);
    for proxy in 0..2 {
        assert_eq!(codes(&table.proxy(proxy).await.run(&command).await), [217]);
    }

    let command = Session::new().retryable(increment(doc! { "k": 1 }));
    table.proxy(0).await.ok(&command).await;
    cluster.proxies[0].restart().await;
    assert_eq!(codes(&table.proxy(0).await.run(&command).await), [217]);
    let mut proxy = table.proxy(1).await;
    assert_eq!(proxy.find(doc! { "n": 2 }).await.len(), 1);

    // A shard that is down fails only its own statements.
    cluster.shards[1].servers[0].kill();
    let batch = doc! { "insert": "c", "documents": [{ "k": 2 }, { "k": 102 }, { "k": 3 }], "ordered": false };
    let reply = proxy.run(&Session::new().retryable(batch)).await;
    let error = reply.get_array("writeErrors").unwrap()[0].as_document().unwrap();
    assert_eq!((number(&reply, "n"), number(error, "index"), codes(&reply)), (2, 1, vec![6]), "{reply}");
}

#[tokio::test]
async fn a_replica_set_gives_the_first_result_whatever_was_lost() {
    let cluster = cluster!().replica_sets(1).relayed().separate(1, 2, 1).start().await;
    let (table, command) = slow_increment(&cluster).await;
    let reply = losing_the_reply(&table, &command, doc! { "n": 1 }).await;
    assert_eq!((number(&reply, "nModified"), codes(&reply)), (1, vec![]));

    let inserts = (0..16).map(|_| insert([doc! { "_id": ObjectId::new(), "k": 2 }]));
    let commands = inserts.chain([increment(doc! { "k": 1 }), increment(doc! { "n": { "$gte": 1 } })]);
    let commands: Vec<_> = commands.map(|command| Session::new().retryable(command)).collect();
    let connect = |proxy| join_all(commands.iter().map(|_| table.proxy(proxy)).collect::<Vec<_>>());
    let first = at_once(&mut connect(0).await, &commands).await;
    assert_eq!(number(&table.proxy(1).await.ok(&delete(doc! { "k": 2 }, 0)).await, "n"), 16);
    cluster.proxies[0].kill();
    cluster.shards[0].servers[0].restart().await;
    let again = at_once(&mut connect(1).await, &commands).await;
    assert_eq!(again.iter().map(essence).collect::<Vec<_>>(), first.iter().map(essence).collect::<Vec<_>>());
    assert_eq!(table.proxy(1).await.find(doc! {}).await, [doc! { "_id": 1, "k": 1, "n": 3 }]);
}

#[tokio::test]
async fn a_new_primary_shows_as_a_pause() {
    let cluster = cluster!().shards(1).replica_sets(2).start().await;
    cluster.shard_collection("app.c", doc! { "k": 1 }).await;
    let collection = cluster.client().await.database("app").collection::<Document>("c");
    collection.insert_one(doc! { "_id": "counter" }).await.unwrap();
    let stop = std::cell::Cell::new(false);
    let write = async |_| {
        let mut done = 0;
        while !stop.get() {
            collection.insert_one(doc! { "x": 1 }).await.unwrap();
            collection.update_one(doc! { "_id": "counter" }, doc! { "$inc": { "n": 1_i64 } }).await.unwrap();
            let own = doc! { "_id": ObjectId::new() };
            collection.update_one(own, doc! { "$inc": { "k": 1 } }).upsert(true).await.unwrap();
            done += 1;
        }
        done
    };
    let disturb = async {
        eventually("writes flow", || async { collection.count_documents(doc! {}).await.unwrap() > 50 }).await;
        cluster.shards[0].step_down().await;
        stop.set(true);
    };
    let (done, ()) = tokio::join!(join_all((0..12).map(write)), disturb);
    let done: i64 = done.iter().sum();
    assert_eq!(collection.count_documents(doc! { "k": 1 }).await.unwrap() as i64, done);
    assert_eq!(collection.count_documents(doc! { "x": 1 }).await.unwrap() as i64, done);
    assert_eq!(number(&collection.find_one(doc! { "_id": "counter" }).await.unwrap().unwrap(), "n"), done);
}

#[tokio::test]
async fn a_resend_that_changes_nothing_is_answered_only_once_its_first_send_can_no_longer_run() {
    let cluster = cluster!().shards(1).replica_sets(1).separate(1, 2, 1).start().await;
    let table = Table::unsharded(&cluster);
    let (mut first, mut second) = (table.proxy(0).await, table.proxy(1).await);
    first.ok(&insert([doc! { "_id": 1 }])).await;
    let [hit, miss] = [1, 2].map(|id| Session::new().retryable(delete(doc! { "_id": id }, 1)));
    first.ok(&hit).await;
    first.ok(&miss).await;
    cluster.proxies[0].pause();
    assert_eq!(number(&second.ok(&hit).await, "n"), 1);
    assert_eq!(codes(&second.run(&miss).await), [217]);
    cluster.proxies[0].kill();
    eventually("it is known to be dead", || async {
        codes(&table.proxy(1).await.run(&miss).await).is_empty()
    })
    .await;
    assert_eq!(number(&second.ok(&miss).await, "n"), 0);
}

#[tokio::test]
async fn a_dead_proxy_is_fenced_though_its_last_write_waits_for_its_own_transaction() {
    let cluster = cluster!().replica_sets(1).separate(1, 2, 1).start().await;
    let table = Table::by_k(&cluster).await;
    let admin = cluster.shards[0].client().await.database("admin");
    admin.run_command(doc! { "setParameter": 1, "transactionLifetimeLimitSeconds": 3600 }).await.unwrap();
    let (mut holder, mut waiter) = (table.proxy(1).await, table.proxy(1).await);
    holder.ok(&insert([doc! { "_id": 1, "k": 1 }])).await;
    let write = increment(doc! { "k": 1 });
    holder.ok(&Session::new().transactional(write.clone(), true)).await;
    let waits = eventually("the write waits", || async {
        let waiting = doc! { "currentOp": 1, "ns": &table.namespace, "writeConflicts": { "$gt": 0 } };
        !admin.run_command(waiting).await.unwrap().get_array("inprog").unwrap().is_empty()
    });
    tokio::select! {
        reply = waiter.run(&write) => panic!("it didn't wait: {reply}"),
        () = waits => cluster.proxies[1].kill(),
    }
    let mut other = table.proxy(0).await;
    eventually("the write has run", || async { table.proxy(0).await.find(doc! { "n": 1 }).await.len() == 1 })
        .await;
    let to_s1 = doc! { "moveChunk": &table.namespace, "find": { "k": 1 }, "to": "s1" };
    cluster.proxies[0].client().await.database("admin").run_command(to_s1).await.unwrap();
    assert_eq!(other.find(doc! {}).await, [doc! { "_id": 1, "k": 1, "n": 1 }]);
}
