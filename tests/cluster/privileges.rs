//! What the migrator does with Shardgate's account, it does only for users who could do it themselves.

use bson::doc;
use shardgate_testkit::{cluster, connect};

use crate::kit::{Subject, code, contents, create_index, numbered};

#[tokio::test]
async fn ddl_and_cluster_commands_need_the_privileges_that_mongod_asks_for() {
    let cluster = cluster!().auth().start().await;
    let it = Subject::spread(&cluster, "rights").await;
    let name = it.db.name();
    let grant = |collection: &str, actions: &[&str]| doc! { "resource": { "db": name, "collection": collection }, "actions": actions };
    let privileges = [
        grant("", &["createCollection", "renameCollectionSameDB"]),
        grant("open", &["find"]),
        grant("seen", &["find"]),
    ];
    it.run(doc! { "createRole": "narrow", "privileges": privileges.to_vec(), "roles": [] }).await;
    it.run(doc! { "createUser": "guest", "pwd": "guest", "roles": ["narrow"] }).await;
    let guest = connect(&format!("mongodb://guest:guest@{}/{name}", cluster.proxies[0].address)).await;

    let refused = [
        (name, doc! { "create": "open", "viewOn": "c" }),
        (name, doc! { "create": "open", "viewOn": "seen", "pipeline": [{ "$unionWith": "c" }] }),
        (name, create_index(doc! { "k": 1 }, "k_1", doc! {})),
        (name, doc! { "dropIndexes": "c", "index": "*" }),
        (name, doc! { "collMod": "c", "validator": {} }),
        (name, doc! { "drop": "c" }),
        (name, doc! { "dropDatabase": 1 }),
        ("admin", doc! { "renameCollection": &it.ns, "to": format!("{name}.open") }),
        ("admin", doc! { "renameCollection": &it.ns, "to": format!("{name}.d"), "dropTarget": true }),
        ("admin", doc! { "renameCollection": &it.ns, "to": "elsewhere.c" }),
        ("admin", doc! { "moveChunk": &it.ns, "find": { "k": 1 }, "to": "s1" }),
        ("admin", doc! { "unshardCollection": &it.ns }),
        ("admin", doc! { "removeShard": "s1" }),
        ("admin", doc! { "balancerStart": 1 }),
        ("admin", doc! { "addShardToZone": "s0", "zone": "z" }),
        ("admin", doc! { "aggregate": 1, "pipeline": [{ "$shardedDataDistribution": {} }], "cursor": {} }),
        ("config", doc! { "find": "chunks" }),
        ("config", doc! { "delete": "settings", "deletes": [{ "q": { "_id": "balancer" }, "limit": 1 }] }),
    ];
    for (db, command) in refused {
        assert_eq!(code(guest.database(db).run_command(command.clone()).await), 13, "{command}");
    }
    assert_eq!(contents(&it.c).await, numbered(0..100));

    guest.database(name).run_command(doc! { "create": "open", "viewOn": "seen" }).await.unwrap();
    let rename = doc! { "renameCollection": &it.ns, "to": format!("{name}.d") };
    guest.database("admin").run_command(rename).await.unwrap();
    assert_eq!(contents(&it.db.collection("d")).await, numbered(0..100));
}
