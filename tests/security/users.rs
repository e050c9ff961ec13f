//! User and role commands, which must reach every shard.

use shardgate_protocol::{Code, Document, doc};
use shardgate_testkit::{Cluster, Deployment, cluster, eventually, eventually_ok, unique_name};
use tokio::sync::Mutex;

use crate::fixture::*;

/// The users and roles of `db` as one shard stores them.
async fn stored(shard: &Deployment, db: &str) -> Vec<Document> {
    let (mut root, mut all) = (shard.servers[0].raw().await, Vec::new());
    for collection in ["system.users", "system.roles"] {
        let find =
            doc! { "find" => collection, "filter" => doc! { "db" => db }, "sort" => doc! { "_id" => 1 } };
        all.extend(first_batch(&root.ok("admin", find).await));
    }
    all
}

async fn assert_alike(cluster: &Cluster, db: &str, count: usize) {
    let (first, second) = (stored(&cluster.shards[0], db).await, stored(&cluster.shards[1], db).await);
    assert_eq!(first, second);
    assert_eq!(first.len(), count);
}

#[tokio::test]
async fn every_command_leaves_the_shards_alike() {
    let cluster = protected().await;
    let (db, mut root) = (unique_name("alike"), cluster.raw().await);
    let privileges = format!(r#"[{{"resource": {{"db": "{db}", "collection": "c"}}, "actions": ["find"]}}]"#);
    for (command, count) in [
        (r#""createRole": "clerk", "privileges": [], "roles": []"#.into(), 1),
        (r#""createRole": "chief", "privileges": [], "roles": ["clerk"]"#.into(), 2),
        (format!(r#""grantPrivilegesToRole": "clerk", "privileges": {privileges}"#), 2),
        (r#""grantRolesToRole": "chief", "roles": ["read"]"#.into(), 2),
        (r#""createUser": "ann", "pwd": "first", "roles": ["clerk"], "customData": {"a": 1}"#.into(), 3),
        (r#""createUser": "bob", "pwd": "first", "roles": ["chief"]"#.into(), 4),
        (r#""updateUser": "ann", "pwd": "second""#.into(), 4),
        (r#""grantRolesToUser": "ann", "roles": ["read"]"#.into(), 4),
        (r#""revokeRolesFromUser": "ann", "roles": ["read"]"#.into(), 4),
        (r#""revokeRolesFromRole": "chief", "roles": ["read"]"#.into(), 4),
        (format!(r#""revokePrivilegesFromRole": "clerk", "privileges": {privileges}"#), 4),
        (r#""updateRole": "clerk", "roles": ["read"]"#.into(), 4),
        (r#""dropRole": "clerk""#.into(), 3),
        (r#""dropUser": "ann""#.into(), 2),
        (r#""dropAllRolesFromDatabase": 1"#.into(), 1),
        (r#""dropAllUsersFromDatabase": 1"#.into(), 0),
    ] {
        root.ok(&db, json(&format!("{{{command}}}"))).await;
        assert_alike(cluster, &db, count).await;
    }
    assert_eq!(code(&root.run(&db, doc! { "dropUser" => "ann" }).await), Some(Code::USER_NOT_FOUND));
}

#[tokio::test]
async fn a_user_administrator_cannot_grant_more_than_mongod_lets_them() {
    let cluster = protected().await;
    let db = unique_name("granting");
    let mut admin = new_user(cluster, &db, "admin", &["userAdmin"]).await;
    admin.ok(&db, create_user("ann", &["read"])).await;
    let root = [doc! { "role" => "root", "db" => "admin" }];
    assert_eq!(
        code(&admin.run(&db, create_user("eve", &[]).with("roles", &root)).await),
        Some(Code::UNAUTHORIZED)
    );
    assert_eq!(
        code(&admin.run(&db, doc! { "grantRolesToUser" => "admin", "roles" => &root }).await),
        Some(Code::UNAUTHORIZED)
    );
    assert_eq!(code(&admin.run("admin", doc! { "dropUser" => "root" }).await), Some(Code::UNAUTHORIZED));
    assert_alike(cluster, &db, 2).await;
}

#[tokio::test]
async fn shardgates_own_account_and_the_stored_users_are_not_changed_by_mistake() {
    let mut root = protected().await.raw().await;
    for command in [
        doc! { "dropUser" => "shardgate" },
        doc! { "updateUser" => "shardgate", "pwd" => "other" },
        doc! { "dropAllUsersFromDatabase" => 1 },
        doc! { "dropRole" => "shardgate" },
    ] {
        assert_refused(&root.run("admin", command).await, Code::OPERATION_FAILED, "Shardgate's own account");
    }
    let insert = doc! { "insert" => "system.users", "documents" => [doc! {}] };
    assert_refused(&root.run("admin", insert).await, Code::COMMAND_NOT_SUPPORTED, "admin.system.users");
}

#[tokio::test]
async fn a_new_password_is_needed_at_once_and_open_connections_go_on() {
    let cluster = protected().await;
    let (db, proxy) = (spread_database(cluster, "password").await, &cluster.proxies[0]);
    let mut earlier = new_user(cluster, &db, "ann", &["read"]).await;
    earlier.ok(&db, find_id(0)).await;
    cluster.raw().await.ok(&db, doc! { "updateUser" => "ann", "pwd" => "another" }).await;
    assert!(log_in(proxy, &db, "ann", PASSWORD).await.is_err());
    earlier.ok(&db, find_id(0)).await;
    log_in(proxy, &db, "ann", "another").await.unwrap();
    assert_eq!(first_batch(&earlier.ok(&db, find_id(9)).await).len(), 1);
}

/// Two proxies, with each role in a process of its own, for one test at a time.
async fn separate() -> (&'static Cluster, impl Drop) {
    static TURN: Mutex<()> = Mutex::const_new(());
    (shardgate_testkit::shared!(Cluster, cluster!().auth().separate(1, 2, 1).start()), TURN.lock().await)
}

#[tokio::test]
async fn revoked_and_dropped_users_lose_access_on_every_proxy() {
    let (cluster, _turn) = separate().await;
    let (db, mut root) = (spread_database(cluster, "dropped").await, cluster.raw().await);
    let monitor = [doc! { "role" => "clusterMonitor", "db" => "admin" }];
    root.ok(&db, create_user("ann", &["read"])).await;
    let ann = Mutex::new(log_in(&cluster.proxies[1], &db, "ann", PASSWORD).await.unwrap());
    let may = async |db: &str, command: Document| code(&ann.lock().await.run(db, command).await).is_none();
    let list_shards = || may("admin", doc! { "listShards" => 1 });

    assert!(!list_shards().await);
    root.ok(&db, doc! { "grantRolesToUser" => "ann", "roles" => &monitor }).await;
    assert!(list_shards().await);
    root.ok(&db, doc! { "revokeRolesFromUser" => "ann", "roles" => &monitor }).await;
    eventually("the proxy sees the revocation", || async { !list_shards().await }).await;

    let opened = ann.lock().await.ok(&db, doc! { "find" => "c", "batchSize" => 1 }).await;
    root.ok(&db, doc! { "dropUser" => "ann" }).await;
    root.ok(&db, create_user("ann", &["read"]).with("roles", &monitor)).await;
    assert!(!may(&db, find_id(0)).await && !may(&db, find_id(9)).await);
    eventually("the proxy logs her out", || async { !may("admin", doc! { "startSession" => 1 }).await })
        .await;
    assert!(!list_shards().await, "the new user of her name is someone else");
    assert!(!may(&db, doc! { "getMore" => opened.get_path("cursor.id"), "collection" => "c" }).await);
}

#[tokio::test]
async fn a_command_is_finished_after_its_proxy_and_migrator_die() {
    let (cluster, _turn) = separate().await;
    let (db, late) = (unique_name("resumed"), &cluster.shards[1].servers[0]);
    let mut root = cluster.raw().await;
    late.terminate().await;
    root.send(Default::default(), &create_user("ann", &["read"]).with("$db", &db).into()).await.unwrap();
    eventually("the first shard has the user", || async { stored(&cluster.shards[0], &db).await.len() == 1 })
        .await;
    cluster.proxies[0].kill();
    cluster.migrators[0].kill();

    late.restart().await;
    tokio::join!(cluster.proxies[0].restart(), cluster.migrators[0].restart());
    eventually("the second shard has the user", || async {
        stored(&cluster.shards[1], &db).await.len() == 1
    })
    .await;
    assert_alike(cluster, &db, 1).await;
}

#[tokio::test]
async fn logins_and_traffic_go_on_without_the_config_store_or_the_first_shard() {
    let (cluster, _turn) = separate().await;
    let db = spread_database(cluster, "outage").await;
    new_user(cluster, &db, "ann", &["readWrite"]).await;
    let (store, first) = (&cluster.config_nodes[0], &cluster.shards[0].servers[0]);
    store.kill();
    first.pause();
    let mut ann = log_in(&cluster.proxies[1], &db, "ann", PASSWORD).await.unwrap();
    ann.ok(&db, doc! { "insert" => "c", "documents" => [doc! { "_id" => 20 }] }).await;
    assert_eq!(first_batch(&ann.ok(&db, find_id(20)).await).len(), 1);
    first.resume();
    store.restart().await;
    eventually_ok("the cluster is whole again", || cluster.try_admin(bson::doc! { "balancerStop": 1 })).await;
}
