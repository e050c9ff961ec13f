use std::time::Instant;

use bson::{Document, doc};
use futures::future::join_all;
use shardgate_testkit::{Cluster, Deployment, Member, cluster, eventually, free_address, scratch_dir};

use crate::support::{binary, contents, halved, shardgate};

async fn chunks(cluster: &Cluster) -> Vec<Document> {
    contents(&cluster.client().await.database("config").collection("chunks")).await
}

#[tokio::test]
async fn the_catalog_outlives_any_node_and_every_process() {
    let cluster = cluster!().separate(3, 1, 1).start().await;
    let collection = halved(&cluster, "outlives").await;
    let (namespace, uri) = (collection.namespace().to_string(), cluster.uri());
    let nodes = Vec::from_iter(cluster.config_nodes.iter().map(|node| &*node.address)).join(",");

    for at in 1..=3 {
        let leads = cluster.config_nodes.iter().map(|node| node.metric("shardgate_config_leader", &[]));
        let leader =
            &cluster.config_nodes[join_all(leads).await.iter().position(|it| *it == 1.0).unwrap_or(0)];
        leader.kill();
        let killed = Instant::now();
        cluster.split(&namespace, doc! { "k": at }).await;
        println!("a split ended {:?} after the leader was killed", killed.elapsed());
        shardgate(&["config", "nodes", "--config", &nodes]).await.exits(1).says("down");
        leader.restart().await;
    }
    let before = chunks(&cluster).await;
    assert_eq!(before.len(), 5);

    cluster.config_nodes.iter().for_each(|node| node.kill());
    collection.insert_many([doc! { "k": 0 }, doc! { "k": 99 }]).await.unwrap();
    assert_eq!(collection.count_documents(doc! {}).await.unwrap(), 102);
    shardgate(&["status", "--uri", &uri])
        .await
        .exits(0)
        .says("the config store has no leader")
        .says(&namespace);

    cluster.members().for_each(|member| member.kill());
    join_all(cluster.members().map(Member::restart)).await;
    assert_eq!(chunks(&cluster).await, before);
    assert_eq!(collection.count_documents(doc! {}).await.unwrap(), 102);
}

#[tokio::test]
async fn nodes_are_replaced_and_a_lost_group_is_restored_from_the_command_line() {
    let (dir, shard) = (scratch_dir("store"), Deployment::standalone().await);
    let path = |name: &str| dir.join(name).display().to_string();
    let (key, backup) = (path("key"), path("backup"));
    shardgate(&["config", "keygen", &key]).await.exits(0);
    shardgate(&["config", "keygen", &key]).await.exits(1).says("is left alone");
    let spawn = |role, address: &str, args: &[&str]| {
        let args = Vec::from_iter(args.iter().chain(&["--key-file", &key]).map(|arg| arg.to_string()));
        Member::spawn(binary(), role, address.into(), &args)
    };
    let node = |address: &str, peers: &[&str], name| {
        spawn("config", address, &["--peers", &peers.join(","), "--dir", &path(name)])
    };
    let [a, b, c] = &[(); 3].map(|()| free_address());
    let all = format!("{a},{b},{c}");
    let config = async |args: &[&str]| {
        shardgate(&[&["config"], args, &["--config", &all, "--key-file", &key]].concat()).await
    };

    let first = node(a, &[a], "a");
    let [proxy, _migrator] =
        ["proxy", "migrator"].map(|role| spawn(role, &free_address(), &["--config", &all]));
    proxy.ready().await;
    let client = proxy.client().await;
    let admin = client.database("admin");
    admin.run_command(doc! { "addShard": shard.uri() }).await.unwrap();
    admin.run_command(doc! { "shardCollection": "app.c", "key": { "k": 1 } }).await.unwrap();
    client.database("app").collection("c").insert_one(doc! { "k": 1 }).await.unwrap();
    shardgate(&["config", "nodes", "--config", a]).await.exits(1).says("it uses a shared key");

    let (second, third) = (node(b, &[a, b], "b"), node(c, &[a, c], "c"));
    eventually("b is added", || async { config(&["add", b]).await.code == Some(0) }).await;
    second.kill();
    second.restart().await;
    eventually("c replaces b", || async { config(&["replace", b, c]).await.code == Some(0) }).await;
    assert!(!config(&["remove", a]).await.exits(0).says(c).out.contains(b));
    config(&["remove", c]).await.exits(1).says("last node");
    config(&["backup", &backup]).await.exits(0).says("1 shard, 1 sharded collection");

    [first, second, third].iter().for_each(|node| node.kill());
    shardgate(&["config", "salvage", &path("salvaged"), "--dir", &path("c")])
        .await
        .exits(0)
        .says("1 sharded collection");
    shardgate(&["config", "restore", &backup, "--dir", &path("c")]).await.exits(1).says("is not empty");
    shardgate(&["config", "restore", &key, "--dir", &path("new")])
        .await
        .exits(1)
        .says("not a Shardgate backup");
    shardgate(&["config", "restore", &backup, "--dir", &path("new")]).await.exits(0);
    let _restored = node(a, &[a], "new");
    let split = doc! { "split": "app.c", "middle": { "k": 5 } };
    eventually("the members rejoin", || async { admin.run_command(split.clone()).await.is_ok() }).await;
    assert_eq!(contents(&client.database("app").collection("c")).await.len(), 1);
    shardgate(&["check", "--uri", &proxy.uri()]).await.exits(0);
}
