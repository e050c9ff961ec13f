//! Unique values in transactions and in writes that are sent twice.

use bson::{Document, doc};
use mongodb::ClientSession;
use mongodb::error::TRANSIENT_TRANSACTION_ERROR;

use crate::fixture::{DUPLICATE_KEY, Spread, all, code, counts, replica_sets, standalones};

/// With the values `a` and `b` on the first shard, and `c` on the second.
async fn people(name: &str) -> Spread<'static> {
    let spread = Spread::new(replica_sets().await, name).await;
    spread.index("email", "unique").await;
    let people = [(1, "a"), (2, "b"), (101, "c")];
    spread.c.insert_many(people.map(|(k, email)| doc! { "_id": k, "k": k, "email": email })).await.unwrap();
    spread
}

async fn begin(spread: &Spread<'_>) -> ClientSession {
    let mut session = spread.db.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    session
}

fn set(email: &str) -> Document {
    doc! { "$set": { "email": email } }
}

#[tokio::test]
async fn a_transaction_can_swap_and_reuse_values_and_an_abort_gives_them_back() {
    for commits in [true, false] {
        let spread = people("swap").await;
        let (c, session) = (&spread.c, &mut begin(&spread).await);
        for (k, email) in [(1, "spare"), (2, "a"), (1, "b")] {
            c.update_one(doc! { "k": k }, set(email)).session(&mut *session).await.unwrap();
        }
        c.delete_one(doc! { "k": 2 }).session(&mut *session).await.unwrap();
        c.delete_many(doc! { "k": 1 }).session(&mut *session).await.unwrap();
        let heirs = [doc! { "_id": 1, "k": 3, "email": "a" }, doc! { "_id": 4, "k": 4, "email": "b" }];
        c.insert_many(heirs).session(&mut *session).await.unwrap();
        if commits { session.commit_transaction().await } else { session.abort_transaction().await }.unwrap();

        let keys = Vec::from_iter(all(c, doc! {}).await.iter().map(|it| it.get_i32("k").unwrap()));
        assert_eq!(keys, if commits { [3, 4, 101] } else { [1, 2, 101] });
        for (email, expected) in [("a", DUPLICATE_KEY), ("b", DUPLICATE_KEY), ("spare", 0)] {
            assert_eq!(code(&c.insert_one(doc! { "k": 150, "email": email }).await), expected, "{email}");
        }
        assert_eq!(counts(&spread.check("email", true).await, ["missing", "duplicates"]), [0, 0]);
    }
}

#[tokio::test]
async fn a_duplicate_aborts_the_transaction_even_if_its_snapshot_cannot_see_the_holder() {
    let spread = people("unseen").await;
    for email in ["c", "late", "own"] {
        let (c, session) = (&spread.c, &mut begin(&spread).await);
        c.insert_one(doc! { "k": 5, "email": "own" }).session(&mut *session).await.unwrap();
        if email == "late" {
            c.insert_one(doc! { "k": 6, "email": email }).await.unwrap();
        }
        let taken = c.insert_one(doc! { "k": 7, "email": email }).session(&mut *session).await;
        assert_eq!(code(&taken), DUPLICATE_KEY, "{email}");
        assert!(session.commit_transaction().await.is_err());
    }
    assert!(all(&spread.c, doc! { "email": "own" }).await.is_empty());
}

#[tokio::test]
async fn an_open_transaction_holds_its_values_until_it_ends() {
    let spread = people("open").await;
    for (email, commits, expected) in [("x", true, DUPLICATE_KEY), ("y", false, 0)] {
        let (c, first, second) = (&spread.c, &mut begin(&spread).await, &mut begin(&spread).await);
        c.insert_one(doc! { "k": 5, "email": email }).session(&mut *first).await.unwrap();
        let rival = || c.insert_one(doc! { "k": 105, "email": email });
        let (outside, ()) = tokio::join!(rival().into_future(), async {
            assert!(rival().session(second).await.unwrap_err().contains_label(TRANSIENT_TRANSACTION_ERROR));
            if commits { first.commit_transaction().await } else { first.abort_transaction().await }.unwrap();
        });
        assert_eq!(code(&outside), expected);
    }
}

#[tokio::test]
async fn a_resent_write_gets_its_first_result_though_its_value_is_now_anothers() {
    for cluster in [replica_sets().await, standalones().await] {
        let spread = Spread::new(cluster, "resent").await;
        spread.index("email", "unique").await;
        let (mut raw, id) = (cluster.raw().await, bson::Uuid::new());
        for (number, mut write) in [
            (1_i64, doc! { "insert": "c", "documents": [{ "_id": 1, "k": 1, "email": "v1" }] }),
            (2, doc! { "update": "c", "updates": [{ "q": { "k": 1 }, "u": set("v2") }] }),
        ] {
            write.extend(doc! { "lsid": { "id": id }, "txnNumber": number });
            let write = shardgate_protocol::Document::from_bson(&write).unwrap();
            let first = raw.run(spread.db.name(), write.clone()).await;
            spread.c.update_one(doc! { "k": 1 }, set("other")).await.unwrap();
            spread.c.insert_one(doc! { "k": 101, "email": format!("v{number}") }).await.unwrap();
            let second = raw.run(spread.db.name(), write).await;
            for reply in [first, second] {
                assert!(reply.get_i64("n") == Some(1) && !reply.has("writeErrors"), "{reply}");
            }
        }
    }
}
