//! DDL whose migrator is killed after one shard has done its part and before the other has.

use bson::{Document, doc};
use shardgate_testkit::{cluster, eventually};

use crate::kit::{Subject, code, contents, create_index, number, numbered};

#[tokio::test]
async fn a_successor_finishes_what_was_half_done() {
    let cluster = cluster!().separate(1, 1, 1).start().await;
    let it = Subject::spread(&cluster, "crash").await;
    let renamed = it.db.collection::<Document>("d");

    crash_during(&it, it.db.name(), create_index(doc! { "a": 1 }, "a", doc! {})).await;
    assert_eq!([it.indexes_on(0).await, it.indexes_on(1).await], [["_id_", "a", "k_1"]; 2]);

    // An application that declares its indexes at start-up doesn't depend on the migrator.
    cluster.migrators[0].kill();
    it.run(create_index(doc! { "a": 1.0 }, "a", doc! { "background": true })).await;
    cluster.migrators[0].restart().await;

    crash_during(&it, it.db.name(), doc! { "collMod": "c", "validator": { "k": { "$gte": 0 } } }).await;
    assert!(it.options_on(1, "c").await.contains_key("validator"));

    crash_during(&it, "admin", doc! { "renameCollection": &it.ns, "to": renamed.namespace().to_string() })
        .await;
    assert_eq!(contents(&renamed).await, numbered(0..100));
    assert_eq!(contents(&it.c).await, []);

    it.db.collection("plain").insert_many(numbered(0..10)).await.unwrap();
    it.run(doc! { "create": "view", "viewOn": "plain" }).await;
    crash_at(&it, "create", "admin", doc! { "movePrimary": it.db.name(), "to": "s1" }).await;
    assert_eq!(it.counts("plain").await, [0, 10]);
    it.admin(doc! { "movePrimary": it.db.name(), "to": "s0" }).await;

    crash_during(&it, it.db.name(), doc! { "drop": "d" }).await;
    assert_eq!(it.counts("d").await, [0, 0]);
    assert_eq!(contents(&it.db.collection("view")).await, numbered(0..10));

    it.shard(doc! { "k": "hashed" }).await;
    it.c.insert_many(numbered(0..100)).await.unwrap();
    crash_during(&it, it.db.name(), doc! { "dropDatabase": 1 }).await;
    assert_eq!([it.names_on(0).await, it.names_on(1).await], [[""; 0]; 2]);
    assert_eq!(it.listing().await, None);

    // With a shard down from the start, DDL is refused and leaves the other shard as it was.
    let it = Subject::spread(&cluster, "down").await;
    cluster.shards[1].servers[0].kill();
    for command in
        [doc! { "drop": "c" }, doc! { "dropDatabase": 1 }, create_index(doc! { "a": 1 }, "a", doc! {})]
    {
        assert_eq!(code(it.db.run_command(command).await), 6);
    }
    assert_eq!(it.indexes_on(0).await, ["_id_", "k_1"]);
    assert_eq!(it.c.count_documents(doc! { "k": { "$gte": 0, "$lt": 50 } }).await.unwrap(), 50);
}

async fn crash_during(it: &Subject<'_>, db: &str, command: Document) {
    crash_at(it, &command.keys().next().unwrap().clone(), db, command).await;
}

/// Runs `command`, and replaces the migrator once the second shard has refused it a `step`.
async fn crash_at(it: &Subject<'_>, step: &str, db: &str, command: Document) {
    let shard = it.cluster.shards[1].client().await.database("admin");
    let fail_point = |mode: &str| {
        let data = doc! { "failCommands": [step], "errorCode": 6 };
        shard.run_command(doc! { "configureFailPoint": "failCommand", "mode": mode, "data": data })
    };
    let before = number(&fail_point("alwaysOn").await.unwrap()["count"]);
    let crash = async {
        eventually("the step is tried", || async {
            number(&fail_point("alwaysOn").await.unwrap()["count"]) > before
        })
        .await;
        it.cluster.migrators[0].kill();
        fail_point("off").await.unwrap();
        it.cluster.migrators[0].restart().await;
    };
    let db = it.client.database(db);
    tokio::join!(db.run_command(command).into_future(), crash).0.expect("the client gets its reply");
}
