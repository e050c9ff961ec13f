//! What `addShard` does with a server's users.

use shardgate_protocol::{Code, doc};
use shardgate_testkit::{Deployment, ROOT_PASSWORD, cluster, eventually};

use crate::fixture::*;

#[tokio::test]
async fn a_new_shard_gets_the_clusters_users_or_is_refused() {
    let (adopted, second, open) =
        tokio::join!(protected_server(0), protected_server(1), Deployment::standalone());
    let mut direct = adopted.servers[0].raw().await;
    direct.ok("app", doc! { "createRole" => "clerk", "privileges" => [0; 0], "roles" => ["read"] }).await;
    direct.ok("app", create_user("ann", &["clerk"])).await;
    let mut direct = second.servers[0].raw().await;
    direct.ok("app", create_user("ann", &["dbOwner"]).with("pwd", "an-older-secret")).await;
    direct.ok("app", create_user("stranger", &[])).await;
    direct.ok("admin", doc! { "updateUser" => "root", "pwd" => "its-first-secret" }).await;
    let add = doc! { "addShard" => second.uri().replace(ROOT_PASSWORD, "its-first-secret"), "name" => "s1" };

    let cluster = cluster!().auth().spares(2).start_on(vec![adopted, second, open]).await;
    let (proxy, mut root) = (&cluster.proxies[0], cluster.raw().await);
    assert_eq!(code(&nobody(proxy).await.run("admin", add.clone()).await), Some(Code::UNAUTHORIZED));
    let add_open = doc! { "addShard" => cluster.shards[2].address() };
    assert_refused(&root.run("admin", add_open).await, Code::OPERATION_FAILED, "runs without authentication");
    let wrong = root.run("admin", add.with("addShard", cluster.shards[1].uri())).await;
    assert!(code(&wrong).is_some() && !wrong.to_string().contains(ROOT_PASSWORD), "{wrong}");
    assert_refused(&root.run("admin", add.clone()).await, Code::OPERATION_FAILED, "app.stranger");

    direct.ok("app", doc! { "dropUser" => "stranger" }).await;
    root.ok("admin", add).await;
    spread(&mut root, "app").await;
    proxy.restart().await;
    let mut ann = log_in(proxy, "app", "ann", PASSWORD).await.unwrap();
    assert_eq!(first_batch(&ann.ok("app", find_id(9)).await).len(), 1);
    let insert = doc! { "insert" => "c", "documents" => [doc! { "_id" => 20 }] };
    assert_eq!(code(&ann.run("app", insert).await), Some(Code::UNAUTHORIZED));

    // With no shard to ask, a proxy that has just started cannot know who may do what.
    cluster.shards.iter().for_each(|shard| shard.servers[0].kill());
    proxy.restart().await;
    let mut client = nobody(proxy).await;
    assert_refused(
        &client.run("admin", doc! { "listShards" => 1 }).await,
        Code::HOST_UNREACHABLE,
        "require a login",
    );
    cluster.shards[1].servers[0].restart().await;
    eventually("logins work again", || async { log_in(proxy, "app", "ann", PASSWORD).await.is_ok() }).await;
}

#[tokio::test]
async fn an_open_cluster_refuses_a_protected_server() {
    let (cluster, server) = tokio::join!(cluster!().shards(1).start(), protected_server(0));
    let reply = cluster.raw().await.run("admin", doc! { "addShard" => server.uri() }).await;
    assert_refused(&reply, Code::OPERATION_FAILED, "requires authentication");
}
