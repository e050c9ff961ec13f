//! Shardgate's own account: what it needs, and how it is introduced and replaced.

use shardgate_protocol::{Code, Id, doc};
use shardgate_testkit::{cluster, eventually};

use crate::fixture::*;

#[tokio::test]
async fn the_least_roles_suffice_for_all_that_shardgate_does_itself() {
    let cluster = protected().await;
    let (db, mut root) = (spread_database(cluster, "least").await, cluster.raw().await);
    let retryable = doc! { "insert" => "c", "documents" => [doc! {}], "lsid" => doc! { "id" => Id::random() }, "txnNumber" => 1_i64 };
    root.ok(&db, retryable).await;
    let script = r#"
        DB {"collMod": "c", "validator": {"absent": {"$exists": true}}}
        admin {"moveChunk": "DB.c", "find": {"_id": 9}, "to": "s0", "_waitForDelete": true}
        admin {"split": "DB.c", "find": {"_id": 1}}
        admin {"moveChunk": "DB.c", "find": {"_id": 9}, "to": "s1", "_waitForDelete": true}
        DB {"collMod": "c", "validator": {}}
        DB {"createIndexes": "c", "indexes": [{"key": {"a": 1}, "name": "a"}]}
        DB {"dropIndexes": "c", "index": "a"}
        DB {"aggregate": "c", "cursor": {}, "pipeline": [{"$set": {"pad": {"$range": [0, 100000]}}}, {"$out": "large"}]}
        DB {"insert": "keyed", "documents": [{"_id": 1, "k": 1, "mail": "a"}]}
        DB {"createIndexes": "keyed", "indexes": [{"key": {"k": 1}, "name": "k"}]}
        admin {"shardCollection": "DB.keyed", "key": {"k": 1}}
        DB {"createIndexes": "keyed", "indexes": [{"key": {"mail": 1}, "name": "mail", "unique": true}]}
        DB {"insert": "keyed", "documents": [{"_id": 2, "k": 2, "mail": "b"}]}
        DB {"create": "view", "viewOn": "c", "pipeline": []}
        DB {"drop": "large"}
        admin {"renameCollection": "DB.c", "to": "DB.renamed"}
        admin {"unshardCollection": "DB.renamed", "toShard": "s0"}
        admin {"movePrimary": "DB", "to": "s1"}
        admin {"shardgateStatus": 1}
        admin {"shardgateCheck": "DB.keyed"}
        DB {"dropDatabase": 1}"#;
    for (db, command) in script.replace("DB", &db).lines().filter_map(|line| line.trim().split_once(' ')) {
        root.ok(db, json(command)).await;
    }
}

#[tokio::test]
async fn the_account_is_replaced_without_a_restart() {
    let file = credentials_file("first", PASSWORD);
    let server = protected_server(0).await;
    let account = |name| create_user(name, &["root"]);
    server.servers[0].raw().await.ok("admin", account("first")).await;
    let flags = ["--shard-credentials-file", file.to_str().unwrap()];
    let cluster = cluster!().auth().spares(1).balancer().args("proxy", &flags).start_on(vec![server]).await;
    let proxy = &cluster.proxies[0];
    nobody(proxy).await.ok("admin", doc! { "addShard" => cluster.shards[0].address() }).await;

    let mut root = cluster.raw().await;
    root.ok("admin", account("second")).await;
    std::fs::write(&file, format!("second:{PASSWORD}")).unwrap();
    root.ok("admin", doc! { "dropUser" => "first" }).await;
    for _ in 0..20 {
        cluster.raw().await.ok("app", doc! { "insert" => "c", "documents" => [doc! {}] }).await;
    }
    root.ok("admin", account("third")).await;
    assert_eq!(proxy.metric("shardgate_logins_total", &["refused"]).await, 0.0);
}

#[tokio::test]
async fn a_proxy_requires_a_login_as_soon_as_its_shard_does() {
    let config = shardgate_testkit::scratch_dir("config").join("mongod.yaml");
    let authorization =
        |state| std::fs::write(&config, format!("security: {{authorization: {state}}}")).unwrap();
    authorization("disabled");
    let with_config = |mongod: &mut shardgate_testkit::MongodOptions| {
        mongod.args = vec!["--config".into(), config.display().to_string()];
    };
    let cluster = cluster!().shards(1).mongod(with_config).start().await;
    let (proxy, shard) = (&cluster.proxies[0], &cluster.shards[0]);
    let mut earlier = cluster.raw().await;
    earlier.ok("admin", create_user("own", &["root"])).await;
    earlier.ok("app", create_user("ann", &["read"])).await;
    let uri = format!("mongodb://own:{PASSWORD}@{}/", shard.address());
    earlier.ok("admin", doc! { "addShard" => uri }).await;
    earlier.ok("app", find_id(1)).await;

    shard.servers[0].terminate().await;
    authorization("enabled");
    shard.servers[0].restart().await;
    let list = doc! { "listShards" => 1 };
    eventually("the proxy notices", || async {
        code(&cluster.raw().await.run("admin", list.clone()).await).is_some()
    })
    .await;
    for (db, command) in [("admin", list), ("app", find_id(1))] {
        assert_refused(&earlier.run(db, command).await, Code::UNAUTHORIZED, "requires authentication");
    }
    log_in(proxy, "app", "ann", PASSWORD).await.unwrap().ok("app", find_id(1)).await;
}
