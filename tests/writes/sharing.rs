//! Inserts that share a command still each get their own result.

use bson::{Document, doc};
use futures::future::join_all;

use crate::kit::{Connection, Session, Table, both, codes, delete, essence, insert, number};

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
                4 => (doc! { "_id": bson::oid::ObjectId::new(), "k": 1, "bad": true }, vec![121]),
                _ => (doc! { "_id": bson::oid::ObjectId::new(), "k": 1, "round": round }, vec![]),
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
