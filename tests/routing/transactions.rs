//! Transactions that write to one shard, read from any, and race moves.

use std::sync::atomic::{AtomicBool, Ordering};

use futures::FutureExt;
use futures::future::{join, join_all};
use shardgate_protocol::{Document, Error, Id, doc};
use shardgate_testkit::RawClient;

use crate::fixture::{Pair, batch, cluster, code, json, numbered};

/// One transaction, driven as a driver would.
struct Transaction {
    client: RawClient,
    db: String,
    lsid: Document,
    started: bool,
    token: Option<Document>,
}

impl Transaction {
    async fn on(pair: &Pair) -> Transaction {
        let (client, lsid) = (cluster().await.raw().await, doc! { "id" => Id::random() });
        Transaction { client, db: pair.db.clone(), lsid, started: false, token: None }
    }

    fn wrap(&self, command: Document) -> Document {
        command.without(&[]).put("lsid", &self.lsid).put("txnNumber", 1i64).put("autocommit", false).finish()
    }

    async fn run(&mut self, command: &str) -> Document {
        let start = (!std::mem::replace(&mut self.started, true)).then_some(true);
        let reply = self.client.run(&self.db, self.wrap(json(command).with("startTransaction", start))).await;
        self.token = reply.get_doc("recoveryToken").map(|token| token.to_document()).or(self.token.take());
        reply
    }

    async fn ok(&mut self, command: &str) -> Document {
        let reply = self.run(command).await;
        assert_eq!(Error::check_write(reply.doc()), Ok(()), "{command}");
        reply
    }

    async fn end(&self, how: &str, proxy: usize) -> Document {
        let command = self.wrap(doc! { how => 1, "recoveryToken" => self.token });
        cluster().await.proxies[proxy].raw().await.run("admin", command).await
    }
}

async fn marked(pair: &mut Pair) -> Option<i64> {
    pair.proxy.ok(&pair.db, json("{'count': 'c', 'query': {'mark': true}}")).await.get_i64("n")
}

fn mark(filter: &str) -> String {
    format!("{{'update': 'c', 'updates': [{{'q': {filter}, 'u': {{'$set': {{'mark': true}}}}}}]}}")
}

fn is_transient(reply: &Document) -> bool {
    Error::from_doc(reply.doc()).has_label("TransientTransactionError")
}

#[tokio::test]
async fn writes_on_one_shard_commit_together_and_the_commit_can_be_repeated_anywhere() {
    let mut pair = Pair::new(numbered(10)).await;
    let mut transaction = Transaction::on(&pair).await;
    transaction.ok("{'insert': 'c', 'documents': [{'_id': 'new', 'k': 60, 'mark': true}]}").await;
    transaction.ok(&mark("{'_id': 2}")).await;
    assert_eq!(batch(&transaction.ok("{'find': 'c', 'filter': {'mark': true}}").await).len(), 2);
    assert_eq!(marked(&mut pair).await, Some(0));
    for proxy in [0, 0, 1] {
        let reply = transaction.end("commitTransaction", proxy).await;
        assert!(reply.flag("ok"), "{reply}");
        assert_eq!(marked(&mut pair).await, Some(2));
    }
}

#[tokio::test]
async fn a_write_to_a_second_shard_aborts_everything_and_says_why() {
    let mut pair = Pair::new(numbered(10)).await;
    let both = "{'update': 'c', 'updates': [{'q': {}, 'u': {'$set': {'mark': true}}, 'multi': true}]}";
    for statements in [vec![mark("{'k': 0}"), mark("{'k': 74}")], vec![both.into()]] {
        let mut transaction = Transaction::on(&pair).await;
        let (last, earlier) = statements.split_last().unwrap();
        for statement in earlier {
            transaction.ok(statement).await;
        }
        let refused = Error::check_write(transaction.run(last).await.doc()).unwrap_err();
        assert!(
            refused.message.contains("two shards") && !refused.has_label("TransientTransactionError"),
            "{refused:?}"
        );
        for proxy in [1, 0] {
            assert_eq!(code(&transaction.end("commitTransaction", proxy).await), 251);
        }
        assert_eq!(marked(&mut pair).await, Some(0));
    }
}

#[tokio::test]
async fn an_abort_or_an_error_undoes_the_writes() {
    let mut pair = Pair::new(numbered(10)).await;
    for ending in
        ["abort", "commit elsewhere", "{'count': 'c'}", "{'insert': 'c', 'documents': [{'_id': 2, 'k': 74}]}"]
    {
        let mut transaction = Transaction::on(&pair).await;
        transaction.ok(&mark("{'k': 0}")).await;
        match ending {
            "abort" => assert!(transaction.end("abortTransaction", 0).await.flag("ok")),
            "commit elsewhere" => assert!(is_transient(&transaction.end("commitTransaction", 1).await)),
            statement => assert!(Error::check_write(transaction.run(statement).await.doc()).is_err()),
        }
        let commit = transaction.end("commitTransaction", 0).await;
        assert!(code(&commit) == 251 && is_transient(&commit), "{ending}: {commit}");
        assert_eq!(marked(&mut pair).await, Some(0), "{ending}");
    }
}

#[tokio::test]
async fn transfers_keep_their_sum_while_their_range_moves() {
    let accounts = (0..4).map(|n| doc! { "_id" => n, "k" => n / 2, "balance" => 0 }).collect();
    let mut pair = Pair::new(accounts).await;
    let cluster = cluster().await;
    let moved = AtomicBool::new(false);
    let mover = async {
        for shard in ["s1", "s0", "s1", "s0"] {
            cluster.move_chunk(&pair.namespace(), bson::doc! { "k": 0 }, shard).await;
        }
        moved.store(true, Ordering::Relaxed);
    };
    let teller = async |key: i32| {
        let client = cluster.proxies[key as usize].client().await;
        let accounts = client.database(&pair.db).collection::<bson::Document>("c");
        let (mut session, mut transfers) = (client.start_session().await.unwrap(), 0);
        while transfers == 0 || !moved.load(Ordering::Relaxed) {
            let transaction = session.start_transaction().and_run(&accounts, |session, accounts| {
                async move {
                    for (id, by) in [(2 * key, -1), (2 * key + 1, 1)] {
                        let change = bson::doc! { "$inc": { "balance": by } };
                        accounts
                            .update_one(bson::doc! { "k": key, "_id": id }, change)
                            .session(&mut *session)
                            .await?;
                    }
                    Ok(())
                }
                .boxed()
            });
            transaction.await.unwrap();
            transfers += 1;
        }
        [-transfers, transfers]
    };
    let ((), expected) = join(mover, join_all([teller(0), teller(1)])).await;
    let accounts = batch(&pair.proxy.ok(&pair.db, json("{'find': 'c', 'sort': {'_id': 1}}")).await);
    assert_eq!(accounts.iter().filter_map(|it| it.get_i64("balance")).collect::<Vec<_>>(), expected.concat());
}
