//! Writes that share a command still each get their own result.

use bson::oid::ObjectId;
use bson::{Document, doc};
use futures::future::join_all;
use shardgate_testkit::cluster;

use crate::kit::{
    Connection, Session, Table, both, codes, delete, essence, insert, number, standalones, update,
};

const CLIENTS: usize = 24;

/// Sends each command on a connection of its own, all at once.
pub async fn at_once(connections: &mut [Connection], commands: &[Document]) -> Vec<Document> {
    join_all(connections.iter_mut().zip(commands).map(|(connection, command)| connection.run(command))).await
}

#[tokio::test]
async fn each_client_gets_its_own_error_and_its_resend_its_first_result() {
    for cluster in both().await {
        let table = Table::by_k(cluster).await;
        let mut first = join_all((0..CLIENTS).map(|_| table.proxy(0))).await;
        let mut second = join_all((0..CLIENTS).map(|_| table.proxy(1))).await;
        let mut other = table.proxy(0).await;
        other.ok(&doc! { "collMod": "c", "validator": { "bad": { "$exists": false } } }).await;
        other.ok(&insert([doc! { "_id": "taken", "k": 1 }])).await;
        let shared = async || cluster.proxies[0].metric("shardgate_coalesced_requests_total", &[]).await;
        let (before, mut sessions) = (shared().await, Vec::from_iter((0..CLIENTS).map(|_| Session::new())));
        for round in 0..4 {
            let case = |client: usize| match client % 6 {
                1 => (doc! { "_id": "taken", "k": 1 }, vec![11000]),
                4 => (doc! { "_id": ObjectId::new(), "k": 1, "bad": true }, vec![121]),
                _ => (doc! { "_id": ObjectId::new(), "k": 1, "round": round }, vec![]),
            };
            let (documents, expected): (Vec<_>, Vec<_>) = (0..CLIENTS).map(case).unzip();
            let commands =
                documents.into_iter().zip(&mut sessions).map(|(it, session)| session.retryable(insert([it])));
            let commands: Vec<_> = commands.collect();
            let replies = at_once(&mut first, &commands).await;
            assert_eq!(replies.iter().map(codes).collect::<Vec<_>>(), expected);
            assert!(replies.iter().all(|reply| number(reply, "n") == i64::from(codes(reply).is_empty())));
            assert_eq!(number(&other.ok(&delete(doc! { "round": round }, 0)).await, "n"), 16);
            if round == 2 {
                table.move_from(doc! { "k": 1 }, "s1").await;
            }
            let again = at_once(&mut second, &commands).await;
            assert_eq!(
                again.iter().map(essence).collect::<Vec<_>>(),
                replies.iter().map(essence).collect::<Vec<_>>()
            );
            assert_eq!(other.find(doc! {}).await.len(), 1);
        }
        assert!(shared().await > before, "no insert was shared");
    }
}

#[tokio::test]
async fn rivals_for_one_id_have_one_winner() {
    for cluster in both().await {
        let table = Table::unsharded(cluster);
        let mut connections = join_all((0..CLIENTS).map(|client| table.proxy(client % 2))).await;
        for id in 0..3 {
            let replies = at_once(&mut connections, &vec![insert([doc! { "_id": id }]); CLIENTS]).await;
            assert_eq!(replies.iter().filter(|reply| codes(reply) == [11000]).count(), CLIENTS - 1);
        }
    }
}

#[tokio::test]
async fn updates_and_deletes_by_id_each_get_their_own_counts() {
    let table = Table::unsharded(standalones().await);
    let mut pair = table.pair().await;
    pair.same(insert((0..CLIENTS as i32 * 3).map(|id| doc! { "_id": id, "n": 0, "s": "text" }))).await;
    let mut connections = join_all((0..CLIENTS).map(|_| table.proxy(0))).await;
    for round in 0..3 {
        let command = |client: usize| {
            let id = (round * CLIENTS + client) as i32;
            let change = |filter, change| update(doc! { "q": filter, "u": change });
            match client % 8 {
                0 => change(doc! { "_id": id }, doc! { "$inc": { "n": 1 } }),
                1 => change(doc! { "_id": id }, doc! { "$set": { "n": 0 } }),
                2 => change(doc! { "_id": id, "n": 7 }, doc! { "$inc": { "n": 1 } }),
                3 => change(doc! { "_id": id }, doc! { "$inc": { "s": 1 } }),
                4 => change(doc! { "_id": id, "n": { "$nonsense": 1 } }, doc! { "$nonsense": {} }),
                5 => update(doc! { "q": { "_id": -id }, "u": { "new": true }, "upsert": true }),
                6 => delete(doc! { "_id": id }, 1),
                _ => delete(doc! { "_id": -id }, 1),
            }
        };
        let commands: Vec<_> = (0..CLIENTS).map(|client| Session::new().retryable(command(client))).collect();
        let (replies, again) =
            (at_once(&mut connections, &commands).await, at_once(&mut connections, &commands).await);
        for client in 0..CLIENTS {
            let expected = essence(&pair.oracle.run(&command(client)).await);
            assert_eq!([essence(&replies[client]), essence(&again[client])], [expected.clone(), expected]);
        }
        pair.assert_same_contents("a round").await;
    }
}

#[tokio::test]
async fn an_insert_that_waits_for_a_transaction_does_not_hold_up_later_ones() {
    let table = Table::unsharded(crate::kit::replica_sets().await);
    let (mut holder, mut waiter, mut other) =
        (table.proxy(0).await, table.proxy(0).await, table.proxy(0).await);
    holder.ok(&insert([doc! { "_id": 0 }])).await;
    let mut session = Session::new();
    holder.ok(&session.transactional(insert([doc! { "_id": 1 }]), true)).await;
    let blocked = insert([doc! { "_id": 1 }]);
    let pass = async {
        for id in 2..6 {
            other.ok(&insert([doc! { "_id": id }])).await;
        }
        let mut admin = Connection::new(table.cluster.raw().await, "admin");
        admin.ok(&session.transactional(doc! { "commitTransaction": 1 }, false)).await;
    };
    assert_eq!(codes(&tokio::join!(waiter.run(&blocked), pass).0), [11000]);
}

#[tokio::test]
async fn a_lone_sessions_inserts_need_no_claims_and_are_not_shared_when_sent_again() {
    let cluster = cluster!().replica_sets(1).separate(1, 2, 1).start().await;
    let table = Table::by_k(&cluster).await;
    let mut alone = table.proxy(0).await;
    let mut sessions = Vec::from_iter((0..CLIENTS).map(|_| Session::new()));
    let mut latest = Vec::new();
    for session in &mut sessions {
        let commands = [(); 3].map(|()| session.retryable(insert([doc! { "_id": ObjectId::new(), "k": 1 }])));
        for command in &commands {
            alone.ok(command).await;
        }
        latest.push(commands[2].clone());
    }
    let claims = cluster.shards[0].client().await.database("shardgate").collection::<Document>("claims");
    assert_eq!(claims.count_documents(doc! { "txn": 1 }).await.unwrap(), CLIENTS as u64);

    // Sent again in a crowd, through a proxy that knows nothing of them, they would be shared.
    assert_eq!(number(&alone.ok(&delete(doc! {}, 0)).await, "n"), 3 * CLIENTS as i64);
    let mut crowd = join_all((0..CLIENTS).map(|_| table.proxy(1))).await;
    for reply in at_once(&mut crowd, &latest).await {
        assert_eq!((number(&reply, "n"), codes(&reply)), (1, vec![]), "{reply}");
    }
    assert_eq!(alone.find(doc! {}).await, []);
}
