//! A protected cluster, set up as `docs/security.md` says.

use std::path::PathBuf;

use futures::future::join_all;
use shardgate_protocol::{Code, Document, Error, doc};
use shardgate_testkit::{
    Access, Cluster, ClusterBuilder, Deployment, Member, MongodOptions, ROOT_PASSWORD, ROOT_USER, RawClient,
    cluster, mongodb_version, scratch_dir, shared, unique_name,
};
pub use shardgate_testkit::{first_batch, json};

/// Of every user that a test creates.
pub const PASSWORD: &str = "a-users-own-secret";
/// Of Shardgate's own account.
pub const OWN_PASSWORD: &str = "shardgates-own-secret";

/// Two standalones, on which Shardgate has its least roles.
pub async fn protected() -> &'static Cluster {
    shared!(Cluster, async {
        with_least_roles(cluster!().separate(1, 1, 1), join_all([0, 1].map(protected_server)).await).await
    })
}

/// Shardgate's account is in a file, and the shards' addresses have no credentials.
pub async fn with_least_roles(builder: ClusterBuilder, shards: Vec<Deployment>) -> Cluster {
    join_all(shards.iter().map(create_own_account)).await;
    let file = credentials_file("shardgate", OWN_PASSWORD);
    let flags = ["--shard-credentials-file", file.to_str().unwrap()];
    let builder = builder.auth().spares(2).balancer().args("proxy", &flags).args("migrator", &flags);
    let cluster = builder.start_on(shards).await;
    let add = |index: usize| {
        let uri = cluster.shards[index].uri().replace(&format!("{ROOT_USER}:{ROOT_PASSWORD}@"), "");
        doc! { "addShard" => uri, "name" => format!("s{index}") }
    };
    nobody(&cluster.proxies[0]).await.ok("admin", add(0)).await;
    let mut root = cluster.raw().await;
    root.ok("admin", add(1)).await;
    root.ok("admin", doc! { "balancerStop" => 1 }).await;
    cluster
}

pub fn credentials_file(user: &str, password: &str) -> PathBuf {
    let file = scratch_dir("credentials").join("account");
    std::fs::write(&file, format!("{user}:{password}\n")).unwrap();
    file
}

/// A standalone whose only user is `root`.
pub async fn protected_server(index: usize) -> Deployment {
    let access = Access { auth: true, tls: false };
    Deployment::start(MongodOptions { access, version: mongodb_version(index), ..MongodOptions::default() })
        .await
}

async fn create_own_account(server: &Deployment) {
    let mut root = server.primary().await.raw().await;
    let role = json(
        r#"{"createRole": "shardgate",
            "roles": ["readWriteAnyDatabase", "dbAdminAnyDatabase", "clusterMonitor", "restore"],
            "privileges": [
              {"resource": {"cluster": true}, "actions": ["killAnySession"]},
              {"resource": {"db": "", "collection": ""}, "actions": ["splitVector"]},
              {"resource": {"db": "admin", "collection": "system.roles"}, "actions": ["find"]}]}"#,
    );
    root.ok("admin", role).await;
    root.ok("admin", doc! { "createUser" => "shardgate", "pwd" => OWN_PASSWORD, "roles" => ["shardgate"] })
        .await;
}

pub async fn nobody(proxy: &Member) -> RawClient {
    proxy.show_log_on_failure();
    RawClient::connect_with(&proxy.address, Access { auth: false, ..proxy.access }).await.unwrap()
}

pub async fn log_in(proxy: &Member, db: &str, user: &str, password: &str) -> Result<RawClient, Error> {
    let mut client = nobody(proxy).await;
    client.log_in(db, user, password).await.map_err(|error| error.downcast::<Error>().unwrap())?;
    Ok(client)
}

pub fn create_user(name: &str, roles: &[&str]) -> Document {
    doc! { "createUser" => name, "pwd" => PASSWORD, "roles" => roles }
}

/// Creates a user of `db` and logs in as them.
pub async fn new_user(cluster: &Cluster, db: &str, name: &str, roles: &[&str]) -> RawClient {
    cluster.raw().await.ok(db, create_user(name, roles)).await;
    log_in(&cluster.proxies[0], db, name, PASSWORD).await.unwrap()
}

/// A new database, whose collection `c` has `{_id: n}` for 0 to 9: below 5 on `s0`, the rest on `s1`.
pub async fn spread_database(cluster: &Cluster, prefix: &str) -> String {
    let db = unique_name(prefix);
    spread(&mut cluster.raw().await, &db).await;
    db
}

pub async fn spread(admin: &mut RawClient, db: &str) {
    let namespace = format!("{db}.c");
    admin.ok("admin", doc! { "enableSharding" => db, "primaryShard" => "s0" }).await;
    admin
        .ok(
            db,
            doc! { "insert" => "c", "documents" => Vec::from_iter((0..10).map(|id| doc! { "_id" => id })) },
        )
        .await;
    admin.ok("admin", doc! { "shardCollection" => &namespace, "key" => doc! { "_id" => 1 } }).await;
    admin.ok("admin", doc! { "split" => &namespace, "middle" => doc! { "_id" => 5 } }).await;
    let find = doc! { "_id" => 5 };
    admin
        .ok(
            "admin",
            doc! { "moveChunk" => &namespace, "find" => find, "to" => "s1", "_waitForDelete" => true },
        )
        .await;
}

pub fn find_id(id: i32) -> Document {
    doc! { "find" => "c", "filter" => doc! { "_id" => id } }
}

/// The code of a command's error or first write error.
pub fn code(reply: &Document) -> Option<Code> {
    Error::check_write(reply.doc()).err().map(|error| error.code)
}

#[track_caller]
pub fn assert_refused(reply: &Document, expected: Code, saying: &str) {
    let error = Error::check_write(reply.doc()).expect_err("it was allowed");
    assert!(error.code == expected && error.message.contains(saying), "{reply}");
}
