//! The five steps of `docs/adoption.md`, on a server that has data, indexes and users.

use std::cell::Cell;

use bson::{Document, doc};
use futures::TryStreamExt;
use mongodb::{Client, Database};
use shardgate_testkit::programs::output_of;
use shardgate_testkit::{
    Access, Deployment, Member, MongodOptions, command, connect, eventually, free_address, oracle,
    scratch_dir, unique_name,
};

use crate::support::{assert_refused, binary, contents, shardgate};

const COLLECTIONS: [&str; 2] = ["orders", "totals"];

#[tokio::test]
async fn a_live_server_is_adopted_sharded_made_redundant_and_given_back() {
    let options = MongodOptions { access: Access { auth: true, tls: false }, ..MongodOptions::default() };
    let (server, second) = tokio::join!(Deployment::start(options.clone()), Deployment::start(options));
    let name = unique_name("shop");
    let (reference, namespace) = (oracle().await.client().await.database(&name), format!("{name}.orders"));
    let as_app = |hosts: &str, options: &str| format!("mongodb://app:secret@{hosts}/{name}?{options}");
    let root = server.client().await;
    tokio::join!(fill(root.database(&name)), fill(reference.clone()));
    root.database(&name)
        .run_command(doc! { "createUser": "app", "pwd": "secret", "roles": ["readWrite"] })
        .await
        .unwrap();
    let before = schema(&root, &name).await;
    root.shutdown().await;
    let straggler = connect(&as_app(&server.address(), "appName=reports")).await;
    assert_eq!(contents(&straggler.database(&name).collection("orders")).await.len(), 2000);

    // 1. Put Shardgate in front.
    let dir = scratch_dir("adoption");
    let path = |name: &str| dir.join(name).display().to_string();
    let (state, key, first_node, other_proxy) =
        (path("serve"), path("serve/key"), free_address(), free_address());
    let spawn = |role, address: &str, args: &[&str]| {
        let mut member = Member::spawn(
            binary(),
            role,
            address.into(),
            &Vec::from_iter(args.iter().map(|it| it.to_string())),
        );
        member.access.auth = true;
        member
    };
    let serve = spawn(
        "serve",
        &free_address(),
        &["--shard", &server.uri(), "--dir", &state, "--config-listen", &first_node],
    );
    serve.ready().await;
    eventually("it says what to do", || async { serve.log().contains("drop replicaSet=") }).await;
    let app = connect(&as_app(&format!("{},{other_proxy}", serve.address), "heartbeatFrequencyMS=500")).await;

    let (stop, writes) = (Cell::new(false), Cell::new(0));
    let writer = async {
        while !stop.get() {
            write(&app.database(&name), writes.get()).await;
            write(&reference, writes.get()).await;
            writes.set(writes.get() + 1);
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    };
    let some_writes = async || {
        let goal = writes.get() + 15;
        eventually("the writer goes on", || async { writes.get() >= goal }).await;
    };
    let operator = async {
        let (uri, admin) = (serve.uri(), serve.client().await.database("admin"));
        let run = async |admin: &Database, command: Document| admin.run_command(command).await.unwrap();
        let status = shardgate(&["status", "--json", "--uri", &uri]).await.exits(0).json();
        let original = status["shards"][0]["name"].as_str().unwrap();
        some_writes().await;

        // 2. Choose a key.
        shardgate(&["advise", &namespace, "--uri", &uri]).await.exits(0).says(r#"Best: {"user": 1}"#);
        shardgate(&["advise", &namespace, "--uri", &as_app(&serve.address, "")])
            .await
            .exits(1)
            .says("not authorized");

        // 3 and 4. Add a shard and shard the collection, once nobody goes past the proxy.
        run(&admin, doc! { "addShard": second.uri(), "name": "second" }).await;
        run(&admin, doc! { "balancerStop": 1 }).await;
        run(&admin, doc! { "shardCollection": &namespace, "key": { "user": 1 } }).await;
        run(&admin, doc! { "split": &namespace, "middle": { "user": 500 } }).await;
        let first_move = doc! { "moveChunk": &namespace, "find": { "user": 500 }, "to": "second" };
        assert_refused(admin.run_command(first_move.clone()).await, "\"reports\" at 127.0.0.1:");
        shardgate(&["status", "--uri", &uri])
            .await
            .says("\"reports\" at")
            .says("takes nothing off that shard");
        straggler.shutdown().await;
        eventually("the chunk moves", || async { admin.run_command(first_move.clone()).await.is_ok() }).await;
        assert!(contents(&second.client().await.database(&name).collection("orders")).await.len() >= 900);
        some_writes().await;

        let nodes = [free_address(), free_address()];
        let peers = format!("{first_node},{}", nodes.join(","));
        let mut others = Vec::new();
        for node in &nodes {
            others.push(spawn(
                "config",
                node,
                &["--peers", &peers, "--dir", &path(node), "--key-file", &key],
            ));
            let add = ["config", "add", node, "--dir", &state];
            eventually("a node is added", || async { shardgate(&add).await.code == Some(0) }).await;
        }
        let mut list = command(binary());
        list.args(["config", "nodes"]).env("SHARDGATE_DIR", &state);
        assert_eq!(output_of(list).await.matches("follower").count(), 2);
        let proxy = spawn("proxy", &other_proxy, &["--config", &peers, "--key-file", &key]);
        let migrator = spawn("migrator", &free_address(), &["--config", &peers, "--key-file", &key]);
        tokio::join!(proxy.ready(), migrator.ready());
        some_writes().await;
        assert!(serve.terminate().await.success());
        let admin = proxy.client().await.database("admin");
        run(&admin, doc! { "moveChunk": &namespace, "find": { "user": 0 }, "to": "second" }).await;
        some_writes().await;
        serve.restart().await;
        shardgate(&["check", "--uri", &uri]).await.exits(0);

        // 5. Go back.
        run(&admin, doc! { "unshardCollection": &namespace, "toShard": original }).await;
        let remove = || async {
            run(&admin, doc! { "removeShard": "second" }).await.get_str("state").unwrap() == "completed"
        };
        eventually("the second shard is removed", remove).await;
        some_writes().await;
        stop.set(true);
        (others, proxy, migrator)
    };
    let ((), processes) = tokio::join!(writer, operator);
    drop((processes, serve, second));

    let alone = connect(&as_app(&server.address(), "")).await.database(&name);
    for db in [&alone, &reference] {
        write(db, writes.get()).await;
    }
    for collection in COLLECTIONS {
        assert!(
            contents(&alone.collection(collection)).await
                == contents(&reference.collection(collection)).await
        );
    }
    assert_eq!(schema(&server.client().await, &name).await, before);
}

async fn fill(db: Database) {
    let orders = (0..2000).map(|n| doc! { "_id": n, "user": n * 7919 % 1000, "state": "new", "edits": 0 });
    db.collection("orders").insert_many(orders).await.unwrap();
    db.collection("totals").insert_one(doc! { "_id": "orders", "n": 0 }).await.unwrap();
    let indexes =
        [doc! { "key": { "user": 1 }, "name": "user" }, doc! { "key": { "state": 1 }, "name": "state" }];
    db.run_command(doc! { "createIndexes": "orders", "indexes": indexes.to_vec() }).await.unwrap();
}

/// One round of the application's work. None of it may fail, be lost or be done twice.
async fn write(db: &Database, n: i32) {
    let [orders, totals] = COLLECTIONS.map(|name| db.collection::<Document>(name));
    let order = |id: i32| doc! { "_id": id, "user": id * 7919 % 1000 };
    orders.insert_one(order(2000 + n)).await.unwrap();
    assert_eq!(
        orders.update_one(order(1000 + n), doc! { "$inc": { "edits": 1 } }).await.unwrap().modified_count,
        1
    );
    assert_eq!(orders.delete_one(order(n)).await.unwrap().deleted_count, 1);
    totals.update_one(doc! { "_id": "orders" }, doc! { "$inc": { "n": 1 } }).await.unwrap();
}

/// The database's collections and their indexes, and the server's users.
async fn schema(root: &Client, db: &str) -> Vec<Document> {
    let mut all = contents(&root.database("admin").collection("system.users")).await;
    let mut names = root.database(db).list_collection_names().await.unwrap();
    names.sort();
    for name in names {
        let indexes = root.database(db).run_cursor_command(doc! { "listIndexes": &name }).await.unwrap();
        all.push(doc! { "name": name, "indexes": indexes.try_collect::<Vec<_>>().await.unwrap() });
    }
    all
}
