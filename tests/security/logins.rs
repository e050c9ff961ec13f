//! SCRAM between a client and the proxy.

use bytes::Bytes;
use shardgate_protocol::scram::{Greeting, Keys, Mechanism};
use shardgate_protocol::{Code, Document, doc};
use shardgate_testkit::{connect, programs, unique_name};

use crate::fixture::*;

fn payload(step: &Document) -> &[u8] {
    step.get("payload").unwrap().as_binary().unwrap().1
}

#[tokio::test]
async fn drivers_log_in_with_either_mechanism_and_reach_every_shard() {
    let cluster = protected().await;
    let (db, address) = (spread_database(cluster, "mechanisms").await, &cluster.proxies[0].address);
    let mut root = cluster.raw().await;
    root.ok(&db, create_user("odd,=é", &["read"])).await;
    root.ok(&db, create_user("new", &["read"])).await;
    root.ok(&db, create_user("old", &["read"]).with("mechanisms", ["SCRAM-SHA-1"])).await;
    let uri = |user, options| format!("mongodb://{user}:{PASSWORD}@{address}/{db}{options}");
    for uri in [uri("new", ""), uri("new", "?authMechanism=SCRAM-SHA-1"), uri("old", "")] {
        let collection = connect(&uri).await.database(&db).collection::<bson::Document>("c");
        assert_eq!(collection.count_documents(bson::doc! {}).await.unwrap(), 10, "{uri}");
    }
    let script = "print(db.c.find().itcount(), db.runCommand({connectionStatus: 1}).authInfo.authenticatedUsers[0].user)";
    assert_eq!(
        programs::output_of(programs::mongosh(&uri("odd%2C%3D%C3%A9", ""), script)).await.trim(),
        "10 odd,=é"
    );
}

#[tokio::test]
async fn a_login_can_start_in_the_handshake_and_end_with_an_empty_step() {
    let cluster = protected().await;
    let db = unique_name("speculative");
    cluster.raw().await.ok(&db, create_user("ann", &["read"])).await;
    let (mut client, greeting) = (nobody(&cluster.proxies[0]).await, Greeting::new("ann", "nonce".into()));
    let first = doc! { "saslStart" => 1, "mechanism" => "SCRAM-SHA-1", "payload" => Bytes::from(greeting.message()), "db" => &db };
    let hello = doc! { "hello" => 1, "saslSupportedMechs" => format!("{db}.ann"), "speculativeAuthenticate" => first };
    let hello = client.ok("admin", hello).await;
    assert_eq!(hello.get_array("saslSupportedMechs").unwrap().iter().count(), 2);

    let challenge = greeting
        .challenged(payload(&hello.get_doc("speculativeAuthenticate").unwrap().to_document()))
        .unwrap();
    let (proof, expected) =
        challenge.prove(&Keys::derive(Mechanism::Sha1, "ann", PASSWORD, challenge.salt()).unwrap());
    assert_refused(&client.run(&db, find_id(1)).await, Code::UNAUTHORIZED, "requires authentication");
    let step = |payload: &str| doc! { "saslContinue" => 1, "conversationId" => 1, "payload" => Bytes::from(payload.to_owned()) };
    let proved = client.ok(&db, step(&proof)).await;
    assert_eq!((payload(&proved), proved.flag("done")), (expected.as_bytes(), false));
    assert!(client.ok(&db, step("")).await.flag("done"));
    client.ok(&db, find_id(1)).await;

    let mut eavesdropper = nobody(&cluster.proxies[0]).await;
    assert_eq!(code(&eavesdropper.run(&db, step(&proof)).await), Some(Code::PROTOCOL_ERROR));
}

#[tokio::test]
async fn a_failed_login_does_not_say_why() {
    let proxy = &protected().await.proxies[0];
    let wrong_password = log_in(proxy, "admin", "root", "guess").await.err().unwrap();
    assert_eq!(
        (wrong_password.code, &*wrong_password.message),
        (Code::AUTHENTICATION_FAILED, "Authentication failed.")
    );
    for (db, user) in [("admin", "nobody\n\u{1b}[2J"), ("elsewhere", "root"), ("admin", "__system")] {
        assert_eq!(log_in(proxy, db, user, "guess").await.err().unwrap(), wrong_password);
    }
    assert!(proxy.metric("shardgate_logins_total", &["refused"]).await >= 4.0);
    assert!(proxy.log().contains("admin.root: the password is wrong") && !proxy.log().contains("\u{1b}[2J"));
}

#[tokio::test]
async fn other_mechanisms_are_refused_by_name() {
    let mut client = nobody(&protected().await.proxies[0]).await;
    for mechanism in ["PLAIN", "GSSAPI", "MONGODB-AWS", "MONGODB-OIDC"] {
        let start = doc! { "saslStart" => 1, "mechanism" => mechanism, "payload" => Bytes::new() };
        assert_refused(&client.run("$external", start).await, Code::MECHANISM_UNAVAILABLE, mechanism);
    }
    let by_certificate = doc! { "authenticate" => 1, "mechanism" => "MONGODB-X509" };
    assert_refused(
        &client.run("$external", by_certificate).await,
        Code::MECHANISM_UNAVAILABLE,
        "MONGODB-X509",
    );
}

#[tokio::test]
async fn a_connection_has_one_user_until_it_logs_out() {
    let cluster = protected().await;
    let db = unique_name("logout");
    cluster.raw().await.ok(&db, create_user("bob", &[])).await;
    let mut client = new_user(cluster, &db, "ann", &["read"]).await;
    let mut direct =
        shardgate_testkit::RawClient::connect(cluster.shards[1].servers[0].address()).await.unwrap();
    direct.log_in(&db, "ann", PASSWORD).await.unwrap();
    let status = doc! { "connectionStatus" => 1 };
    let (ours, theirs) = (client.ok("admin", status.clone()).await, direct.ok("admin", status.clone()).await);
    assert_eq!(ours.get("authInfo"), theirs.get("authInfo"));

    assert!(client.log_in(&db, "bob", PASSWORD).await.is_err());
    client.ok(&db, find_id(1)).await;
    client.ok(&db, doc! { "logout" => 1 }).await;
    assert_refused(&client.run(&db, find_id(1)).await, Code::UNAUTHORIZED, "requires authentication");
    let users = client.ok("admin", status).await;
    assert!(users.get_path("authInfo.authenticatedUsers").unwrap().as_array().unwrap().is_empty());
    client.log_in(&db, "bob", PASSWORD).await.unwrap();
    assert_refused(&client.run(&db, find_id(1)).await, Code::UNAUTHORIZED, "not authorized");
}

#[tokio::test]
async fn client_source_restrictions_of_users_and_roles_hold() {
    let cluster = protected().await;
    let (db, mut root) = (unique_name("restricted"), cluster.raw().await);
    let from = |range| [doc! { "clientSource" => [range] }];
    let role = doc! { "createRole" => "office", "privileges" => [0; 0], "roles" => ["read"] };
    root.ok(&db, role.with("authenticationRestrictions", from("192.0.2.0/24"))).await;
    root.ok(&db, create_user("near", &["read"]).with("authenticationRestrictions", from("127.0.0.0/8")))
        .await;
    root.ok(&db, create_user("far", &["read"]).with("authenticationRestrictions", from("192.0.2.0/24")))
        .await;
    root.ok(&db, create_user("clerk", &["office"]).with("authenticationRestrictions", from("127.0.0.1")))
        .await;

    log_in(&cluster.proxies[0], &db, "near", PASSWORD).await.unwrap().ok(&db, find_id(1)).await;
    for user in ["far", "clerk"] {
        let refused = log_in(&cluster.proxies[0], &db, user, PASSWORD).await.err().unwrap();
        assert_eq!(refused.code, Code::AUTHENTICATION_FAILED);
    }
}

#[tokio::test]
async fn a_proxy_that_starts_while_a_shard_is_down_lets_users_in() {
    let cluster = shardgate_testkit::cluster!().auth().separate(1, 1, 1).start().await;
    cluster.shards[0].servers[0].kill();
    let proxy = cluster.start_member("proxy").await;
    assert_eq!(
        proxy
            .raw()
            .await
            .ok("admin", doc! { "listShards" => 1 })
            .await
            .get_array("shards")
            .unwrap()
            .docs()
            .count(),
        2
    );
}
