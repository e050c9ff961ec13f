//! TLS between clients and the proxy.

use std::time::Duration;

use bson::doc;
use shardgate_testkit::{Certificates, Member, RawClient, connect, eventually, scratch_dir};

use crate::overload::open;

async fn accepts(proxy: &Member, options: &str) -> bool {
    let client =
        connect(&format!("mongodb://{}/?serverSelectionTimeoutMS=1000&{options}", proxy.address)).await;
    client.database("admin").run_command(doc! { "ping": 1 }).await.is_ok()
}

#[tokio::test]
async fn a_new_certificate_is_used_without_a_restart() {
    let (first, second) = (Certificates::standard(), Certificates::generate());
    let file = scratch_dir("certificate").join("identity.pem");
    std::fs::copy(&first.identity, &file).unwrap();
    let mut proxy = open().await.spawn_member("proxy", &["--tls-cert", file.to_str().unwrap()]);
    proxy.access.tls = true;
    proxy.ready().await;
    let trusting = |certificates: &Certificates| format!("tls=true&tlsCAFile={}", certificates.ca.display());
    let (ping, mut earlier) =
        (shardgate_protocol::doc! { "ping" => 1, "$db" => "admin" }.into(), proxy.raw().await);
    let mut plain = RawClient::connect(&proxy.address).await.unwrap();
    assert!(plain.exchange(&ping).await.is_err());

    std::fs::write(&file, "half written").unwrap();
    eventually("the bad file is reported", || async {
        proxy.raw().await;
        tokio::time::sleep(Duration::from_millis(100)).await;
        proxy.log().contains("keeping the certificates")
    })
    .await;

    std::fs::copy(&second.identity, &file).unwrap();
    eventually("the new certificate is served", || async { accepts(&proxy, &trusting(&second)).await }).await;
    assert!(RawClient::connect_with(&proxy.address, proxy.access).await.is_err());
    earlier.exchange(&ping).await.unwrap();
    proxy.terminate().await;
}

#[tokio::test]
async fn clients_can_be_made_to_show_a_certificate() {
    let (ours, theirs) = (Certificates::standard(), Certificates::generate());
    let flags = ["--tls-cert", ours.identity.to_str().unwrap(), "--tls-ca", ours.ca.to_str().unwrap()];
    let proxy = open().await.spawn_member("proxy", &flags);
    proxy.ready().await;
    let anonymous = format!("tls=true&tlsCAFile={}", ours.ca.display());
    let showing = |it: &Certificates| format!("{anonymous}&tlsCertificateKeyFile={}", it.identity.display());
    eventually("a known client gets in", || async { accepts(&proxy, &showing(ours)).await }).await;
    let foreign = showing(&theirs);
    assert_eq!(tokio::join!(accepts(&proxy, &anonymous), accepts(&proxy, &foreign)), (false, false));
    proxy.terminate().await;
}
