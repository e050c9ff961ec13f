//! Authentication and TLS towards a shard.

use shardgate_backend::{Login, Options, ReadPreference};
use shardgate_protocol::scram::{Keys, Mechanism, Secret};
use shardgate_protocol::{Code, Document, Error, Result, doc};
use shardgate_testkit::{
    Access, Certificates, Deployment, MongodOptions, ROOT_PASSWORD, ROOT_USER, eventually_ok, scratch_dir,
    shared,
};

use crate::{Member, ping, standalone};

async fn protected() -> &'static Deployment {
    let access = Access { auth: true, tls: true };
    shared!(Deployment, Deployment::start(MongodOptions { access, ..MongodOptions::default() }))
}

async fn run_as(member: &Member, login: &Login, command: Document) -> Result<()> {
    let (_, reply) = member.shard.send(&ReadPreference::PRIMARY, login, &command.into(), None).await?;
    Error::check(reply.doc())
}

#[tokio::test]
async fn a_user_logs_in_with_keys_alone_and_keeps_to_their_roles() {
    let member = Member::new(&protected().await.uri(), Options::default());
    member
        .shard
        .run(doc! { "createUser" => "ann", "pwd" => "pencil", "roles" => ["read"], "$db" => "app" })
        .await
        .unwrap();
    let info = member
        .shard
        .run(doc! { "usersInfo" => "ann", "showCredentials" => true, "$db" => "app" })
        .await
        .unwrap();
    let credentials = info.get_array("users").unwrap().docs().next().unwrap().get_doc("credentials").unwrap();
    let (find, drop) = (doc! { "find" => "c", "$db" => "app" }, doc! { "drop" => "c", "$db" => "app" });
    for mechanism in Mechanism::ALL {
        let secret = Secret::read(credentials, mechanism).unwrap();
        let login = |password| {
            Login::user("app", "ann", Keys::derive(mechanism, "ann", password, secret.salt()).unwrap())
        };
        run_as(&member, &login("pencil"), find.clone()).await.unwrap();
        assert_eq!(
            run_as(&member, &login("pencil"), drop.clone()).await.unwrap_err().code,
            Code::UNAUTHORIZED
        );
        assert_eq!(
            run_as(&member, &login("pen"), find.clone()).await.unwrap_err().code,
            Code::AUTHENTICATION_FAILED
        );
    }
    assert_eq!(run_as(&member, &Login::nobody(), find).await.unwrap_err().code, Code::UNAUTHORIZED);
}

#[tokio::test]
async fn one_protected_shard_makes_the_cluster_protected() {
    let member = Member::new(&standalone().await.uri(), Options::default());
    member.shard.primary().await.unwrap();
    member.backends.probe(&protected().await.uri()).primary().await.unwrap();
    assert_eq!(member.backends.requires_login(), Some(false));
    member.backends.shard("t", &protected().await.uri()).primary().await.unwrap();
    assert_eq!(member.backends.requires_login(), Some(true));

    let salt = shardgate_protocol::scram::Salt { bytes: vec![1], iterations: 4096 };
    let login = Login::user("app", "ann", Keys::derive(Mechanism::Sha1, "ann", "pencil", &salt).unwrap());
    let error = run_as(&member, &login, ping()).await.unwrap_err();
    assert!(error.message.contains("runs without authentication"), "{error}");
}

#[tokio::test]
async fn the_credentials_file_can_be_replaced() {
    let file = scratch_dir("credentials").join("file");
    std::fs::write(&file, format!("{ROOT_USER}:hunter2\n")).unwrap();
    let uri = Access { auth: false, tls: true }.uri(&protected().await.address(), &[]);
    let error = Member::new(&uri, Options::default()).shard.run(ping()).await.unwrap_err();
    assert!(error.message.contains("requires authentication"), "{error}");

    let member = Member::new(&uri, Options { credentials_file: Some(file.clone()), ..Options::default() });
    let error = member.shard.run(ping()).await.unwrap_err();
    assert!(
        error.message.contains("logging in as root@admin") && !error.message.contains("hunter2"),
        "{error}"
    );
    std::fs::write(&file, format!("{ROOT_USER}:{ROOT_PASSWORD}\n")).unwrap();
    eventually_ok("the new password is used", || member.shard.run(ping())).await;
}

#[tokio::test]
async fn certificates_are_verified_and_the_authority_can_be_replaced() {
    let address = protected().await.address();
    let access = Access { auth: true, tls: false };
    let untrusted = Member::new(&access.uri(&address, &["tls=true"]), Options::default());
    let error = untrusted.shard.run(ping()).await.unwrap_err();
    assert!(error.message.contains("TLS handshake failed"), "{error}");
    let lax = Member::new(
        &access.uri(&address, &["tls=true", "tlsAllowInvalidCertificates=true"]),
        Options::default(),
    );
    lax.shard.run(ping()).await.unwrap();

    let authority = Certificates::generate().ca;
    let member = Member::new(
        &access.uri(&address, &[]),
        Options { tls_ca_file: Some(authority.clone()), ..Options::default() },
    );
    assert!(member.shard.run(ping()).await.is_err());
    std::fs::write(&authority, std::fs::read(&Certificates::standard().ca).unwrap()).unwrap();
    eventually_ok("the new authority is trusted", || member.shard.run(ping())).await;
}
