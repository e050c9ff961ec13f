//! A write that is sent again, through any proxy, gets its first result and changes nothing more.

use bson::{Document, doc};
use shardgate_testkit::{Cluster, RawClient, cluster};

use crate::kit::{Connection, Session, Table, both, codes, delete, essence, insert, standalones, update};

fn writes() -> Vec<Document> {
    let increment = doc! { "$inc": { "n": 1 } };
    vec![
        insert([doc! { "_id": 20, "k": 20 }]),
        insert([doc! { "_id": 21, "k": 21 }, doc! { "_id": 22, "k": 122 }, doc! { "_id": 23, "k": 23 }]),
        update(doc! { "q": { "k": 1 }, "u": &increment }),
        update(doc! { "q": { "_id": 2 }, "u": &increment }),
        update(doc! { "q": { "n": null }, "u": &increment }),
        update(doc! { "q": { "k": 30 }, "u": &increment, "upsert": true }),
        update(doc! { "q": { "absent": 1 }, "u": { "$set": { "k": 31, "absent": 2 } }, "upsert": true }),
        update(doc! { "q": { "k": 3 }, "u": { "$inc": { "k": 1, "n": 1 } } }),
        update(doc! { "q": { "_id": 5 }, "u": { "$inc": { "k": 100, "n": 1 } } }),
        delete(doc! { "k": 6 }, 1),
        delete(doc! { "spare": true }, 1),
        doc! { "findAndModify": "c", "query": { "k": 1 }, "update": &increment, "new": true },
        doc! { "findAndModify": "c", "query": { "k": 32 }, "update": &increment, "upsert": true, "new": true },
        doc! { "findAndModify": "c", "query": { "spare": true }, "sort": { "_id": 1 }, "remove": true },
    ]
}

async fn filled(cluster: &Cluster) -> Table<'_> {
    fill(Table::unsharded(cluster)).await
}

async fn fill(table: Table<'_>) -> Table<'_> {
    table.shard(doc! { "k": 1 }, &[doc! { "k": 100 }]).await;
    let spares = (10..16).map(|i| doc! { "_id": i, "k": i + i % 2 * 100, "spare": true });
    table
        .proxy(0)
        .await
        .ok(&insert([1, 2, 3, 5, 6].map(|i| doc! { "_id": i, "k": i }).into_iter().chain(spares)))
        .await;
    table
}

#[tokio::test]
async fn through_either_proxy_and_after_its_range_has_moved_away_and_back() {
    for (cluster, unique_ids) in both().await.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let table = fill(Table { unique_ids, ..Table::unsharded(cluster) }).await;
        let mut proxies = [table.proxy(0).await, table.proxy(1).await];
        let mut sent = Vec::new();
        for command in writes().into_iter().map(|write| Session::new().retryable(write)) {
            sent.push((essence(&proxies[0].ok(&command).await), command));
        }
        // An insert that ran again would then succeed.
        proxies[0].ok(&delete(doc! { "_id": { "$in": [20, 21, 22] } }, 0)).await;
        let contents = proxies[0].find(doc! {}).await;
        for to in [None, Some("s1"), Some("s0")] {
            if let Some(to) = to {
                table.move_from(doc! { "k": 0 }, to).await;
            }
            for proxy in &mut proxies {
                for (first, command) in &sent {
                    let again = proxy.run(command).await;
                    assert_eq!(&essence(&again), first, "{command} after a move to {to:?}: {again}");
                }
                assert_eq!(proxy.find(doc! {}).await, contents, "after a move to {to:?}");
            }
        }
    }
}

#[tokio::test]
async fn two_sends_at_once_apply_once() {
    for cluster in both().await {
        let table = filled(cluster).await;
        let (mut one, mut other, mut session) = (table.proxy(0).await, table.proxy(1).await, Session::new());
        for filter in [doc! { "k": 1 }, doc! { "spare": true }, doc! { "_id": 11 }].iter().cycle().take(30) {
            let command = session.retryable(update(doc! { "q": filter, "u": { "$push": { "marks": 1 } } }));
            let (first, second) = tokio::join!(one.ok(&command), other.ok(&command));
            assert_eq!(essence(&first), essence(&second));
        }
        let marked = one.find(doc! { "marks": 1 }).await;
        assert_eq!(marked.iter().map(|found| found.get_array("marks").unwrap().len()).sum::<usize>(), 30);
    }
}

#[tokio::test]
async fn a_write_that_its_session_has_left_behind_is_refused() {
    for cluster in both().await {
        let table = filled(cluster).await;
        let (mut proxy, mut session) = (table.proxy(0).await, Session::new());
        let [old, new] = [(); 2]
            .map(|()| session.retryable(update(doc! { "q": { "k": 1 }, "u": { "$inc": { "n": 1 } } })));
        proxy.ok(&old).await;
        proxy.ok(&new).await;
        assert_eq!(codes(&proxy.run(&old).await), [225]);
        table.move_from(doc! { "k": 0 }, "s1").await;
        assert_eq!(codes(&proxy.run(&old).await), [225]);
        assert_eq!(proxy.find(doc! { "n": 2 }).await.len(), 1);
    }
}

#[tokio::test]
async fn a_bulk_write_is_one_retryable_write() {
    for cluster in both().await {
        let table = filled(cluster).await;
        let increment =
            |k: i32| doc! { "update": 0, "filter": { "k": k }, "updateMods": { "$inc": { "n": 1 } } };
        let operations = [
            increment(1),
            increment(111),
            increment(1),
            doc! { "insert": 0, "document": { "_id": 40, "k": 40 } },
        ];
        let command =
            doc! { "bulkWrite": 1, "ops": operations.to_vec(), "nsInfo": [{ "ns": &table.namespace }] };
        let command = Session::new().retryable(command);
        let first = table.proxy(0).await.ok(&command).await;
        assert_eq!(essence(&table.proxy(1).await.ok(&command).await), essence(&first));
        assert_eq!(table.proxy(0).await.find(doc! { "n": 2 }).await.len(), 1);
    }
}

#[tokio::test]
async fn documents_without_ids_are_not_placed_anew() {
    let table = Table::unsharded(standalones().await);
    table.shard(doc! { "_id": "hashed" }, &[]).await;
    let (mut proxy, mut session) = (table.proxy(0).await, Session::new());
    for _ in 0..8 {
        let command = session.retryable(insert([doc! { "x": 1 }]));
        proxy.ok(&command).await;
        proxy.ok(&command).await;
    }
    assert_eq!(proxy.find(doc! {}).await.len(), 8);
}

#[tokio::test]
async fn a_users_session_is_known_after_a_move_and_is_nobody_elses() {
    let cluster = cluster!().replica_sets(1).auth().start().await;
    let table = filled(&cluster).await;
    let user = doc! { "createUser": "app", "pwd": "secret", "roles": ["readWrite"] };
    let mut root = table.proxy(0).await;
    root.ok(&user).await;
    let mut raw = RawClient::connect(&cluster.proxies[0].address).await.unwrap();
    raw.log_in(&table.db, "app", "secret").await.unwrap();
    let mut app = Connection::new(raw, &table.db);
    let mut sent = Vec::new();
    for command in writes().into_iter().map(|write| Session::new().retryable(write)) {
        sent.push((essence(&app.ok(&command).await), command));
    }
    let contents = app.find(doc! {}).await;
    table.move_from(doc! { "k": 0 }, "s1").await;
    for (first, command) in &sent {
        assert_eq!(&essence(&app.run(command).await), first, "{command}");
    }
    assert_eq!(app.find(doc! {}).await, contents);
    assert_eq!(codes(&root.run(&sent[0].1).await), [11000]);

    // The migrator would write for anybody, so the proxy must not ask it for a reader.
    root.ok(&doc! { "updateUser": "app", "roles": ["read"] }).await;
    table.move_from(doc! { "k": 0 }, "s0").await;
    assert_eq!(codes(&app.run(&update(doc! { "q": { "k": 1 }, "u": { "$set": { "k": 150 } } })).await), [13]);
    assert_eq!(app.find(doc! {}).await, contents);
}
