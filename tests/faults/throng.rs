//! Updates that share commands on replica sets. A driver sends too slowly for that, so these clients
//! have raw connections, and resend as a driver would.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use bson::{Document, doc};
use futures::future::join_all;
use shardgate_testkit::{Cluster, RawClient, eventually_ok};
use tokio::time::{sleep, timeout};

use crate::history::{has_repeats, numbers};

const CLIENTS: i32 = 32;
/// They all work for the first tenth of each.
const PERIOD_MILLIS: u128 = 800;
/// Shorter than a pause of a proxy, so that both sends of a write may be under way.
const SOCKET_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn load(cluster: &Cluster) {
    cluster.admin(doc! { "shardCollection": "throng.c", "key": { "_id": 1 }, "force": true }).await;
    let documents = (0..CLIENTS).map(|id| doc! { "_id": id });
    let collection = cluster.client().await.database("throng").collection("c");
    collection.insert_many(documents).write_concern(crate::clients::durable()).await.unwrap();
}

/// Works until `stop`, and checks that each acknowledged update is there, and none twice.
pub async fn run(cluster: &Cluster, stop: &AtomicBool) {
    let (began, client) = (Instant::now(), cluster.client().await);
    let moves = async {
        for to in ["s0", "s1"].iter().cycle().take_while(|_| !stop.load(SeqCst)) {
            let command = doc! { "moveChunk": "throng.c", "find": { "_id": 0 }, "to": *to };
            drop(client.database("admin").run_command(command).await);
            sleep(Duration::from_secs(3)).await;
        }
    };
    let (acknowledged, ()) =
        tokio::join!(join_all((0..CLIENTS).map(|id| work(cluster, id, began, stop))), moves);
    let collection = client.database("throng").collection::<Document>("c");
    for (id, acknowledged) in (0..CLIENTS).zip(&acknowledged) {
        let found = eventually_ok("a read", || collection.find_one(doc! { "_id": id }).into_future()).await;
        let mut log = numbers(&found.unwrap(), "log");
        assert!(!has_repeats(&log), "an update of {id} was applied twice: {log:?}");
        log.sort_unstable();
        let lost = Vec::from_iter(acknowledged.iter().filter(|txn| log.binary_search(txn).is_err()));
        assert!(lost.is_empty(), "updates of {id} were lost: {lost:?}");
    }
    // Each client's update is alone in its command, so it is its own session's statement 0.
    let (later, mut shared) = (doc! { "op": "u", "ns": "throng.c", "stmtId": { "$gt": 0 } }, 0);
    for shard in &cluster.shards {
        let oplog = shard.client().await.database("local").collection::<Document>("oplog.rs");
        shared += oplog.count_documents(later.clone()).await.unwrap();
    }
    println!("throng: {} updates, and {shared} shared ones still in the oplogs", acknowledged.concat().len());
    assert!(shared > 0, "no update shared a command");
}

/// Returns the `txnNumber`s of the updates that were acknowledged. Every seventh matches nothing.
async fn work(cluster: &Cluster, id: i32, began: Instant, stop: &AtomicBool) -> Vec<i64> {
    let (lsid, mut txn, mut acknowledged) = (doc! { "id": bson::Uuid::new() }, 0i64, Vec::new());
    let (mut proxy, mut connection) = (0, None);
    while !stop.load(SeqCst) {
        let phase = began.elapsed().as_millis() % PERIOD_MILLIS;
        if phase > PERIOD_MILLIS / 10 {
            sleep(Duration::from_millis((PERIOD_MILLIS - phase) as u64)).await;
            // Past any reservation.
            txn += 10_000;
        }
        txn += 1;
        let matches = txn % 7 > 0;
        let update = doc! {
            "update": "c",
            "updates": [{ "q": { "_id": id, "absent": { "$exists": !matches } }, "u": { "$push": { "log": txn } } }],
            "writeConcern": { "w": "majority", "j": true },
            "lsid": &lsid,
            "txnNumber": txn,
            "$db": "throng",
        };
        let update = shardgate_protocol::Document::from_bson(&update).unwrap().into();
        for _ in 0..2 {
            let (member, open) = (&cluster.proxies[proxy], connection.take());
            let send = async {
                let mut raw = match open {
                    Some(raw) => raw,
                    None => RawClient::connect_with(&member.address, member.access).await.ok()?,
                };
                Some((raw.exchange(&update).await.ok()?, raw))
            };
            let Ok(Some((reply, raw))) = timeout(SOCKET_TIMEOUT, send).await else {
                proxy = 1 - proxy;
                continue;
            };
            connection = Some(raw);
            if shardgate_protocol::Error::check_write(reply.doc()).is_ok() {
                assert_eq!(
                    [reply.get_i64("n"), reply.get_i64("nModified")],
                    [Some(matches.into()); 2],
                    "{reply}"
                );
                acknowledged.extend(matches.then_some(txn));
                break;
            }
        }
    }
    acknowledged
}
