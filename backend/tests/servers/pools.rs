//! Bounds, reuse, and requests whose reply never comes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use shardgate_backend::{Cursor, Login, Options, Pin, SendError};
use shardgate_protocol::{Code, doc};
use shardgate_testkit::{eventually, eventually_ok, unique_name};

use crate::{Member, nap, ping, relayed, standalone};

#[tokio::test]
async fn many_requests_share_a_bounded_pool() {
    let member = Member::new(
        &standalone().await.uri(),
        Options { max_connections: 4, pool_size: 4, ..Options::default() },
    );
    let replies = join_all((0..200).map(|_| member.shard.run(ping()))).await;
    assert!(replies.iter().all(Result::is_ok), "{replies:?}");
    assert!((1.0..=4.0).contains(&member.gauge("connections")));
    assert_eq!(member.gauge("busy_connections"), 0.0);
}

#[tokio::test]
async fn a_full_queue_refuses_at_once_and_urgent_requests_pass_it() {
    let options = Options { pool_size: 1, max_waiters: 2, ..Options::default() };
    let member = Member::new(&standalone().await.uri(), options);
    let server = member.shard.primary().await.unwrap();
    let (naps, urgent) =
        tokio::join!(join_all((0..6).map(|_| server.run(nap(300)))), server.run_urgently(ping()));
    let refused: Vec<_> = naps.into_iter().filter_map(Result::err).collect();
    assert_eq!(Vec::from_iter(refused.iter().map(|error| error.code)), [Code::TEMPORARILY_UNAVAILABLE; 3]);
    assert!(refused[0].message.contains("2 requests are already waiting"), "{}", refused[0]);
    urgent.unwrap();
}

#[tokio::test]
async fn large_documents_travel_both_ways() {
    let member = Member::new(&standalone().await.uri(), Options::default());
    let db = unique_name("large");
    let documents: Vec<_> = (0..3).map(|id| doc! { "_id" => id, "text" => "x".repeat(7 << 20) }).collect();
    let insert = shardgate_protocol::Command::from(doc! { "insert" => "c", "$db" => &db });
    member.shard.write(insert.with_sequence("documents", documents.clone())).await.unwrap();
    assert!(member.shard.read_all(doc! { "find" => "c", "$db" => &db }).await.unwrap() == documents);
}

#[tokio::test]
async fn a_dropped_cursor_is_killed() {
    let member = Member::new(&standalone().await.uri(), Options::default());
    let db = unique_name("cursor");
    member
        .shard
        .write(doc! { "insert" => "c", "documents" => vec![doc! {}; 5], "$db" => &db })
        .await
        .unwrap();
    let open = || async {
        let stages = [
            doc! { "$currentOp" => doc! { "idleCursors" => true } },
            doc! { "$match" => doc! { "type" => "idleCursor", "ns" => format!("{db}.c") } },
        ];
        let list = doc! { "aggregate" => 1, "pipeline" => stages, "cursor" => doc! {}, "$db" => "admin" };
        member.shard.read_all(list).await.unwrap().len()
    };
    let find = doc! { "find" => "c", "batchSize" => 1, "$db" => &db };
    let cursor = Cursor::open(member.shard.primary().await.unwrap(), find).await.unwrap();
    assert_eq!(open().await, 1);
    drop(cursor);
    eventually("the cursor is gone", || async { open().await == 0 }).await;
}

#[tokio::test]
async fn an_abandoned_request_keeps_its_pin_until_it_ends() {
    let member = Member::new(&standalone().await.uri(), Options::default());
    let server = member.shard.primary().await.unwrap();
    server.run(ping()).await.unwrap();
    let pin: Pin = Arc::new(());
    let (login, command) = (Login::own(), nap(700).into());
    let sent = server.send(&login, &command, Some(&pin));
    assert!(tokio::time::timeout(Duration::from_millis(50), sent).await.is_err());
    assert_eq!(Arc::strong_count(&pin), 2);
    eventually("the pin is let go", || async { Arc::strong_count(&pin) == 1 }).await;
    assert!(member.backends.close().await);
}

#[tokio::test]
async fn a_request_keeps_its_pin_when_its_shard_is_given_another_uri() {
    let deployment = relayed().await;
    let Member { backends, shard, .. } = Member::new(&deployment.uri(), Options::default());
    let server = shard.primary().await.unwrap();
    server.run(ping()).await.unwrap();
    let pin: Pin = Arc::new(());
    let (login, command, began) = (Login::own(), nap(1500).into(), Instant::now());
    let (outcome, _renamed) = tokio::join!(server.send(&login, &command, Some(&pin)), async {
        let running = doc! { "currentOp" => 1, "command.sleep" => 1 };
        let mut direct = deployment.servers[0].raw().await;
        while direct.ok("admin", running.clone()).await.get_array("inprog").unwrap().is_empty() {}
        let renamed = backends.shard("s", &format!("{}&appName=renamed", deployment.uri()));
        drop(shard);
        renamed
    });
    assert!(matches!(outcome, Err(SendError::OutcomeUnknown(_))), "{outcome:?}");
    eventually("the pin is let go", || async { Arc::strong_count(&pin) == 1 }).await;
    assert!(began.elapsed() >= Duration::from_millis(1500), "it was let go while the request ran");
}

#[tokio::test]
async fn a_write_whose_reply_is_lost_runs_once_and_has_an_unknown_outcome() {
    let deployment = relayed().await;
    let (relay, mut direct) = (deployment.servers[0].relay(), deployment.servers[0].raw().await);
    let member = Member::new(&deployment.uri(), Options::default());
    let server = member.shard.primary().await.unwrap();
    server.run(ping()).await.unwrap();

    relay.hold_replies();
    let pin: Pin = Arc::new(());
    let (login, insert) =
        (Login::own(), doc! { "insert" => "c", "documents" => [doc! {}], "$db" => "app" }.into());
    let mut count = async || direct.ok("app", doc! { "count" => "c" }).await.get_i64("n");
    let (outcome, ()) = tokio::join!(server.send(&login, &insert, Some(&pin)), async {
        while count().await != Some(1) {}
        relay.cut();
    });
    assert!(matches!(outcome, Err(SendError::OutcomeUnknown(_))), "{outcome:?}");
    assert_eq!(Arc::strong_count(&pin), 2, "nothing says yet that the request has ended");
    assert!(matches!(server.send(&login, &insert, None).await, Err(SendError::NotSent(_))));
    assert_eq!(member.shard.run(ping()).await.unwrap_err().code, Code::HOST_UNREACHABLE);

    relay.mend();
    eventually("the pin is let go", || async { Arc::strong_count(&pin) == 1 }).await;
    eventually_ok("the shard is back", || member.shard.run(ping())).await;
    assert_eq!(count().await, Some(1));

    let impatient = Member::new(
        &deployment.uri(),
        Options { connect_timeout: Duration::from_secs(3), ..Options::default() },
    );
    eventually_ok("it connects", || impatient.shard.run(ping())).await;
    relay.stall();
    let error = impatient.shard.run(ping()).await.unwrap_err();
    assert!(error.message.contains("stopped answering"), "{error}");
}
