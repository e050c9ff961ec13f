//! More clients, cursors and bytes than a proxy takes, and proxies that are stopped under load.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures::future::join_all;
use futures::{StreamExt, stream};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use shardgate_protocol::{Code, doc};
use shardgate_testkit::{
    Cluster, Member, RawClient, cluster, connect, eventually, shared, size_from_env, unique_name,
};

use crate::fixture::*;

/// Without authentication. Tests that set limits or stop a proxy start their own.
pub async fn open() -> &'static Cluster {
    shared!(Cluster, cluster!().separate(1, 1, 1).start())
}

async fn proxy_with(flags: &[&str]) -> Member {
    let proxy = open().await.spawn_member("proxy", flags);
    proxy.ready().await;
    proxy
}

async fn resident_megabytes(proxy: &Member) -> i64 {
    let status = proxy.raw().await.ok("admin", doc! { "serverStatus" => 1 }).await;
    status.get_path("mem.resident").unwrap().as_i64().unwrap()
}

/// `SHARDGATE_TEST_PROTECTED=1` adds authentication and TLS, which take minutes in a debug build.
#[tokio::test]
async fn ten_thousand_clients_fit_in_200_megabytes_and_share_a_pool() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most.min(65_536), most).unwrap();
    let protected = match size_from_env("SHARDGATE_TEST_PROTECTED", 0) {
        0 => None,
        _ => Some(cluster!().auth().tls().separate(1, 1, 1).start().await),
    };
    let cluster = match &protected {
        Some(cluster) => cluster,
        None => open().await,
    };
    let (db, proxy) = (spread_database(cluster, "crowd").await, cluster.start_member("proxy").await);
    let arrive = |_| async {
        let mut client = proxy.raw().await;
        client.ok("admin", doc! { "hello" => 1 }).await;
        client
    };
    let mut clients: Vec<_> = stream::iter(0..10_000).map(arrive).buffer_unordered(64).collect().await;
    let idle = resident_megabytes(&proxy).await;

    // All at once, and a comment keeps them from being merged into few commands.
    for (client, id) in clients.iter_mut().zip((0..10).cycle()) {
        client
            .send(Default::default(), &find_id(id).with("comment", "alone").with("$db", &db).into())
            .await
            .unwrap();
    }
    let mut peak = resident_megabytes(&proxy).await;
    let mut served = 0;
    for client in &mut clients {
        let reply = client.receive().await.unwrap().1.body;
        match code(&reply) {
            None => served += first_batch(&reply).len(),
            Some(_) => assert_refused(&reply, Code::TEMPORARILY_UNAVAILABLE, "overloaded"),
        }
    }
    peak = peak.max(resident_megabytes(&proxy).await);
    let pooled = proxy.metric("shardgate_backend_connections", &[]).await;
    println!("{idle} MB idle, {peak} MB busy, {served} served, {pooled} connections to shards");
    assert!(served > 0 && idle < 200 && pooled <= 2.0 * (256.0 + 32.0));
    assert!(peak < 200 || protected.is_some(), "with TLS the bound is for idle clients only");
    drop(clients);
    proxy.terminate().await;
}

#[tokio::test]
async fn connections_and_cursors_past_their_limits_are_refused_by_name() {
    let db = spread_database(open().await, "limits").await;
    let proxy = proxy_with(&["--max-connections", "2", "--max-cursors", "2"]).await;
    let (mut first, mut second) = (proxy.raw().await, proxy.raw().await);
    let opening = doc! { "find" => "c", "batchSize" => 1 };
    let opened = first.ok(&db, opening.clone()).await;
    second.ok(&db, opening.clone()).await;
    assert_refused(
        &first.run(&db, opening.clone()).await,
        Code::TEMPORARILY_UNAVAILABLE,
        "limit of 2 cursors",
    );
    first.ok(&db, find_id(1)).await;
    first.ok(&db, doc! { "killCursors" => "c", "cursors" => [opened.get_path("cursor.id")] }).await;
    first.ok(&db, opening).await;

    let hello = || async { proxy.raw().await.run("admin", doc! { "hello" => 1 }).await };
    assert_refused(&hello().await, Code::TEMPORARILY_UNAVAILABLE, "limit of 2 connections");
    drop(second);
    eventually("the place is free again", || async { code(&hello().await).is_none() }).await;
    assert!(proxy.metric("shardgate_refused_total", &[]).await >= 2.0);
    drop(first);
    proxy.terminate().await;
}

#[tokio::test]
async fn requests_past_the_queues_limit_are_refused_by_name() {
    let db = spread_database(open().await, "queued").await;
    let proxy = proxy_with(&["--pool-size", "1", "--max-queued", "2"]).await;
    let slow = doc! { "find" => "c", "filter" => doc! { "_id" => 1, "$where" => "sleep(300) || true" } };
    let replies = join_all((0..20).map(|_| async { proxy.raw().await.run(&db, slow.clone()).await })).await;
    let (served, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| code(reply).is_none());
    assert!(served.len() >= 3 && !refused.is_empty(), "{replies:?}");
    for reply in refused {
        assert_refused(
            reply,
            Code::TEMPORARILY_UNAVAILABLE,
            "shard s0 is overloaded: 2 requests are already waiting",
        );
    }
    proxy.terminate().await;
}

#[tokio::test]
async fn clients_that_do_not_read_fill_a_fixed_room() {
    let (db, proxy) = (unique_name("slow_readers"), proxy_with(&["--max-buffered-mb", "20"]).await);
    let mut client = proxy.raw().await;
    client
        .ok(
            &db,
            doc! { "insert" => "c", "documents" => [doc! { "_id" => 1, "text" => "x".repeat(15 << 20) }] },
        )
        .await;
    let mut idlers = Vec::new();
    for _ in 0..12 {
        idlers.push(proxy.raw().await);
    }
    for idler in &mut idlers {
        idler.send(Default::default(), &doc! { "find" => "c", "$db" => &db }.into()).await.unwrap();
    }
    eventually("all are answered", || async {
        proxy.metric("shardgate_requests_total", &["find"]).await >= 12.0
    })
    .await;
    let held = proxy.metric("shardgate_buffered_bytes", &[]).await;
    assert!(held <= f64::from(20 << 20), "{held}");
    assert_refused(&client.run(&db, find_id(1)).await, Code::TEMPORARILY_UNAVAILABLE, "buffered bytes");
    drop(idlers);
    eventually("the room is free", || async { proxy.metric("shardgate_buffered_bytes", &[]).await == 0.0 })
        .await;
    client.ok(&db, find_id(1)).await;
    drop(client);
    proxy.terminate().await;
}

#[tokio::test]
async fn before_a_login_silence_and_large_messages_are_refused() {
    let proxy = proxy_with(&["--login-seconds", "1"]).await;
    let mut silent = RawClient::connect(&proxy.address).await.unwrap();
    assert!(silent.receive_frame().await.is_err());
    proxy.terminate().await;

    let mut client = nobody(&protected().await.proxies[0]).await;
    let large = client.run("admin", doc! { "ping" => 1, "comment" => "x".repeat(100_000) }).await;
    assert_refused(&large, Code::UNAUTHORIZED, "requires authentication");
}

#[tokio::test]
async fn a_rolling_restart_of_two_proxies_fails_no_request() {
    let db = spread_database(open().await, "rolling").await;
    let proxies = join_all([proxy_with(&[]), proxy_with(&[])]).await;
    let uri = format!("mongodb://{},{}/?heartbeatFrequencyMS=500", proxies[0].address, proxies[1].address);
    let collection = connect(&uri).await.database(&db).collection::<bson::Document>("c");
    let stop = AtomicBool::new(false);
    let work = |id: i32| {
        let (collection, stop) = (&collection, &stop);
        async move {
            let mut count = 0;
            while !stop.load(SeqCst) {
                // No driver retries this one.
                collection
                    .update_many(bson::doc! { "_id": id }, bson::doc! { "$inc": { "n": 1 } })
                    .await
                    .unwrap();
                count += 1;
                let found = collection.find_one(bson::doc! { "_id": id }).await.unwrap().unwrap();
                assert_eq!(found.get_i32("n").unwrap(), count);
            }
        }
    };
    let serving = async |proxy: &Member| {
        eventually("it has traffic", || async {
            proxy.metric("shardgate_requests_total", &["update"]).await > 20.0
        })
        .await;
    };
    let restarts = async {
        for proxy in &proxies {
            serving(proxy).await;
            assert!(proxy.terminate().await.success());
            proxy.restart().await;
            serving(proxy).await;
        }
        stop.store(true, SeqCst);
    };
    tokio::join!(join_all([0, 3, 6, 9].map(work)), restarts);
    join_all(proxies.iter().map(|proxy| proxy.terminate())).await;
}
