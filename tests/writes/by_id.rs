//! Batches that name their documents by `_id` alone.

use bson::{Document, doc};
use futures::future::join_all;
use shardgate_testkit::cluster;

use crate::kit::{Session, Table, both, essence, insert, number};

fn updates(statements: impl Iterator<Item = Document>) -> Document {
    doc! { "update": "c", "updates": Vec::from_iter(statements), "ordered": false }
}

fn upsert(id: i32, key: i32) -> Document {
    doc! { "q": { "_id": id }, "u": { "$set": { "k": key }, "$inc": { "n": 1 } }, "upsert": true }
}

async fn with_unique_ids(cluster: &shardgate_testkit::Cluster) -> Table<'_> {
    let table = Table { unique_ids: true, ..Table::unsharded(cluster) };
    table.shard(doc! { "k": 1 }, &[doc! { "k": 100 }]).await;
    table
}

#[tokio::test]
async fn a_long_batch_takes_a_few_commands() {
    let cluster = cluster!().start().await;
    let table = with_unique_ids(&cluster).await;
    let (mut proxy, mut shard) = (table.proxy(0).await, table.on_shard(1).await);
    let mut commands_run = async || {
        let status = shard.ok(&doc! { "serverStatus": 1 }).await;
        let commands = status.get_document("metrics").unwrap().get_document("commands").unwrap();
        let total = |name| number(commands.get_document(name).unwrap(), "total");
        ["find", "update", "delete", "findAndModify"].map(total).iter().sum::<i64>()
    };
    let increments = (0..1000).map(|id| doc! { "q": { "_id": id }, "u": { "$inc": { "n": 1 } } });
    let deletes = Vec::from_iter((0..1000).map(|id| doc! { "q": { "_id": id }, "limit": 1 }));
    let upserts = updates((0..1000).map(|id| upsert(id, id % 200)));
    let before = commands_run().await;
    for command in [&upserts, &upserts, &updates(increments)] {
        assert_eq!(number(&proxy.ok(command).await, "n"), 1000);
    }
    assert_eq!(proxy.find(doc! { "n": 3 }).await.len(), 1000);
    assert_eq!(
        number(&proxy.ok(&doc! { "delete": "c", "deletes": deletes, "ordered": false }).await, "n"),
        1000
    );
    let commands = commands_run().await - before;
    assert!(commands < 500, "4,000 statements took {commands} commands on one shard");
}

#[tokio::test]
async fn a_resend_gets_the_first_result_though_its_documents_are_now_elsewhere() {
    for cluster in both().await {
        let table = Table::by_k(cluster).await;
        let (mut first, mut second) = (table.proxy(0).await, table.proxy(1).await);
        let documents = |key: i32| insert((0..10).map(|id| doc! { "_id": id, "k": key }));
        first.ok(&documents(150)).await;
        let deletes = Vec::from_iter((0..12).map(|id| doc! { "q": { "_id": id }, "limit": 1 }));
        let command = Session::new().retryable(doc! { "delete": "c", "deletes": deletes });
        let reply = first.ok(&command).await;
        assert_eq!(number(&reply, "n"), 10);
        first.ok(&documents(50)).await;
        assert_eq!(essence(&second.run(&command).await), essence(&reply));
        assert_eq!(first.find(doc! {}).await.len(), 10);
    }
}

#[tokio::test]
async fn of_two_documents_with_one_id_a_statement_writes_one() {
    let table = Table::by_k(crate::kit::standalones().await).await;
    let mut proxy = table.proxy(0).await;
    proxy.ok(&insert([(0, 1), (1, 1), (1, 150), (2, 150)].map(|(id, k)| doc! { "_id": id, "k": k }))).await;
    let deletes = Vec::from_iter((0..3).map(|id| doc! { "q": { "_id": id }, "limit": 1 }));
    assert_eq!(number(&proxy.ok(&doc! { "delete": "c", "deletes": deletes }).await, "n"), 3);
    assert_eq!(proxy.find(doc! {}).await.len(), 1);
}

#[tokio::test]
async fn racing_upserts_with_keys_on_different_shards_leave_each_id_once() {
    for cluster in both().await {
        let table = with_unique_ids(cluster).await;
        let mut clients = join_all((0..4).map(|client| table.proxy(client % 2))).await;
        for round in 0..3 {
            let commands =
                [1, 150, 2, 151].map(|key| updates((round * 5..round * 5 + 5).map(|id| upsert(id, key))));
            join_all(clients.iter_mut().zip(&commands).map(|(client, command)| client.ok(command))).await;
        }
        let counts =
            clients[0].find(doc! {}).await.into_iter().map(|it| (number(&it, "_id"), number(&it, "n")));
        assert_eq!(Vec::from_iter(counts), Vec::from_iter((0..15).map(|id| (id, 4))));
    }
}
