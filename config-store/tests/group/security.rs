use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use shardgate_config_store::catalog::Role;
use shardgate_config_store::{Client, NodeOptions, Security, backup, tls};
use shardgate_protocol::{Code, Result};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{Group, add_shard, assert_refused, eventually, mark, soon};

const SECRET_URI: &str = "mongodb://shardgate:hunter2-hunter2@127.0.0.1:1";

fn key_file(path: &Path, text: &str) -> Result<Security> {
    fs::write(path, text).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
    Security::key_file(path)
}

/// Writes a new authority, and a certificate from it for `host`, into `dir`.
fn issue(dir: &Path, host: &str) -> tls::Files {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new([host.to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
    let write = |name, pem: String| {
        fs::create_dir_all(dir).unwrap();
        fs::write(dir.join(name), pem).unwrap();
        dir.join(name)
    };
    tls::Files {
        certificate: write("certificate", certificate.pem()),
        key: write("key", key.serialize_pem()),
        authority: Some(write("authority", authority.pem())),
    }
}

async fn start(size: usize, security: Security) -> Group {
    let mut group = Group::plan(size, security);
    group.start_all().await;
    group.client().propose(add_shard(SECRET_URI)).await.unwrap();
    group
}

async fn assert_turned_away(group: &Group, security: Security, reason: &str) {
    let joined = soon(Client::new(group.addresses(), security).join(Role::Proxy, String::new())).await;
    assert_eq!(joined.as_ref().err().map(|error| error.code), Some(Code::AUTHENTICATION_FAILED));
    assert_refused(joined, reason);
}

#[tokio::test]
async fn only_holders_of_the_key_are_served() {
    let dir = TempDir::new().unwrap();
    let (ours, other) = (dir.path().join("ours"), dir.path().join("other"));
    let group = start(3, Security::create_key_file(&ours).unwrap()).await;
    Client::new(group.addresses(), Security::create_key_file(&ours).unwrap()).read().await.unwrap();
    assert_turned_away(&group, Security::default(), "it uses a shared key").await;
    assert_turned_away(&group, Security::create_key_file(&other).unwrap(), "key is not the same").await;

    // This one accepts the nodes' key, so it is the nodes that must refuse.
    let both = fs::read_to_string(&other).unwrap() + &fs::read_to_string(&ours).unwrap();
    assert_turned_away(&group, key_file(&other, &both).unwrap(), "key is not the same").await;
    group.until_metric(0, "refused_connections_total", |refused| refused > 0).await;
    assert!(group.client().read().await.unwrap().members.is_empty());
}

#[tokio::test]
async fn a_key_encrypts_the_link() {
    let dir = TempDir::new().unwrap();
    let group = start(1, Security::create_key_file(&dir.path().join("key")).unwrap()).await;
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client =
        Client::without_discovery(vec![relay.local_addr().unwrap().to_string()], group.security.clone());
    let mut from_node = Vec::new();
    let relaying = async {
        let (mut inner, mut outer) = (TcpStream::connect(group.address(0)).await?, relay.accept().await?.0);
        let ((mut replies, mut to_node), (mut requests, mut to_client)) = (inner.split(), outer.split());
        let recording = async {
            loop {
                let seen = from_node.len();
                if replies.read_buf(&mut from_node).await? == 0 {
                    return std::io::Result::Ok(());
                }
                to_client.write_all(&from_node[seen..]).await?;
            }
        };
        tokio::try_join!(tokio::io::copy(&mut requests, &mut to_node), recording)
    };
    tokio::select! {
        catalog = client.read() => assert_eq!(catalog.unwrap().operations.len(), 1),
        ended = relaying => panic!("the relay ended: {ended:?}"),
    }
    assert!(from_node.len() > 500 && !String::from_utf8_lossy(&from_node).contains("hunter2"));
}

#[tokio::test]
async fn keys_are_checked_and_rotate_without_a_restart() {
    let dir = TempDir::new().unwrap();
    let (path, [old, new]) = (dir.path().join("key"), ["a", "b"].map(|letter| letter.repeat(32)));
    assert_refused(key_file(&path, "password"), "at least 32 characters");
    assert_refused(key_file(&path, "\n"), "at least 32 characters");
    fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
    assert_refused(Security::key_file(&path), "chmod 600");

    let group = start(1, key_file(&path, &old).unwrap()).await;
    fs::write(&path, format!("{old}\n{new}\n")).unwrap();
    let ahead = key_file(&dir.path().join("ahead"), &format!("{new}\n{old}")).unwrap();
    let client = Client::new(group.addresses(), ahead);
    eventually(async || client.read().await.ok()).await;
}

#[tokio::test]
async fn mutual_tls_checks_both_ends() {
    let dir = TempDir::new().unwrap();
    let (ours, other) =
        (issue(&dir.path().join("a"), "127.0.0.1"), issue(&dir.path().join("b"), "127.0.0.1"));
    let group = start(3, Security::tls(ours.clone()).unwrap()).await;
    assert_turned_away(&group, Security::default(), "it uses mutual TLS").await;
    let unknown_client = tls::Files { authority: ours.authority.clone(), ..other.clone() };
    assert_turned_away(&group, Security::tls(unknown_client).unwrap(), "received fatal alert").await;
    let distrustful = tls::Files { authority: other.authority, ..ours.clone() };
    assert_turned_away(&group, Security::tls(distrustful).unwrap(), "invalid peer certificate").await;

    let mut misnamed = Group::plan(1, Security::tls(issue(&dir.path().join("c"), "db.invalid")).unwrap());
    misnamed.start_all().await;
    assert_turned_away(&misnamed, misnamed.security.clone(), "not valid for name").await;

    assert_refused(
        Security::tls(tls::Files { key: other.key, ..ours.clone() }),
        "can't be used with the key",
    );
    assert_refused(
        Security::tls(tls::Files { certificate: ours.key.clone(), ..ours.clone() }),
        "no certificate",
    );
    assert_refused(
        Security::tls(tls::Files { authority: None, ..ours }),
        "needs the certificate of the authority",
    );
}

#[tokio::test]
async fn certificates_reload_and_a_bad_one_is_ignored() {
    let dir = TempDir::new().unwrap();
    let files = issue(dir.path(), "127.0.0.1");
    let group = start(1, Security::tls(files.clone()).unwrap()).await;
    let (member, _questions) = group.join(Role::Proxy).await;

    let renewed = Client::new(group.addresses(), Security::tls(issue(dir.path(), "127.0.0.1")).unwrap());
    eventually(async || renewed.read().await.ok()).await;
    member.propose(mark(1)).await.unwrap();

    fs::write(&files.certificate, "half written").unwrap();
    // Longer than files go unchecked.
    tokio::time::sleep(std::time::Duration::from_millis(1100)).await;
    group.client().read().await.unwrap();
}

#[tokio::test]
async fn an_unprotected_store_stays_on_loopback_and_holds_no_credentials() {
    let mut open = Group::start(1).await;
    let everywhere = NodeOptions { listen: "0.0.0.0:0".into(), peers: vec![], ..open.options(1) };
    assert_refused(open.start_with(1, everywhere).await, "not a loopback address");
    for uri in [SECRET_URI, "mongodb://127.0.0.1:1/?tlsCertificateKeyFilePassword=hunter2"] {
        let refusal = open.client().propose(vec![mark(1), add_shard(uri)]).await.unwrap_err();
        assert!(refusal.message.contains("key file") && !refusal.message.contains("hunter2"));
    }
    open.client().propose(add_shard("mongodb://127.0.0.1:1")).await.unwrap();
    assert!(!String::from_utf8_lossy(&fs::read(open.dir(0).join("log.redb")).unwrap()).contains("hunter2"));

    let mut keyed = start(1, Security::create_key_file(&open.dir(2)).unwrap()).await;
    backup::restore(&keyed.client().read().await.unwrap(), &keyed.dir(1)).unwrap();
    keyed.stop(0).await;
    for node in [0, 1] {
        let options = NodeOptions { security: Security::default(), peers: vec![], ..keyed.options(node) };
        assert_refused(keyed.start_with(node, options).await, "may not hold a shard's credentials");
    }
}

#[tokio::test]
async fn a_client_of_another_protocol_loses_only_its_connection() {
    let group = Group::start(1).await;
    for bytes in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"SGCS\x09\x00", b"SGCS\x01\x00\xff\xff\xff\xff"] {
        let mut socket = TcpStream::connect(group.address(0)).await.unwrap();
        socket.write_all(bytes).await.unwrap();
        soon(socket.read_to_end(&mut Vec::new())).await.ok();
    }
    group.client().propose(mark(1)).await.unwrap();
}
