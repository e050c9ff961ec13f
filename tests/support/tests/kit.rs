//! The kit's own promises.

use bson::doc;
use shardgate_testkit::{Access, Deployment, MongodOptions, RawClient};

#[tokio::test]
async fn a_secured_replica_set_survives_a_step_down() {
    let access = Access { auth: true, tls: true };
    let set = Deployment::start(MongodOptions { members: 3, access, ..MongodOptions::default() }).await;
    let first = set.primary().await.address();
    set.step_down().await;
    assert_ne!(set.primary().await.address(), first);
    set.client().await.database("d").collection("c").insert_one(doc! {}).await.unwrap();
}

#[tokio::test]
async fn a_relay_cuts_and_a_server_restarts_on_its_port() {
    let set =
        Deployment::start(MongodOptions { members: 1, relayed: true, ..MongodOptions::default() }).await;
    let server = &set.servers[0];
    let ping = shardgate_protocol::doc! { "ping" => 1, "$db" => "admin" }.into();
    let mut client = RawClient::connect(server.address()).await.unwrap();
    client.exchange(&ping).await.unwrap();
    server.relay().cut();
    client.exchange(&ping).await.unwrap_err();
    server.relay().mend();
    server.restart().await;
    RawClient::connect(server.address()).await.unwrap().exchange(&ping).await.unwrap();
}
