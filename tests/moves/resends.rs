//! A write that is sent again after its document has moved doesn't run again.

use std::time::Duration;

use bson::doc;
use shardgate_protocol::{Document, Id};
use shardgate_testkit::{Deployment, cluster};

use crate::fixture::{Fixture, all, cap_moves};

const WRITES: u32 = 50;

fn increment(id: i32) -> Document {
    use shardgate_protocol::doc;
    let update = doc! { "q" => doc! { "_id" => id, "k" => id }, "u" => doc! { "$inc" => doc! { "n" => 1 } } };
    doc! { "update" => "c", "updates" => [update], "lsid" => doc! { "id" => Id::random() }, "txnNumber" => 1i64 }
}

#[tokio::test]
async fn whether_it_first_ran_before_or_during_the_move() {
    let (standalone, set) = tokio::join!(Deployment::standalone(), Deployment::replica_set(1));
    let cluster = cluster!().start_on(vec![standalone, set]).await;
    cap_moves(&cluster, 5).await;
    let fixture = Fixture::sharded(&cluster, doc! {}).await;
    fixture.fill(500, 10_000).await;
    let (mut raw, db, mut sent) = (cluster.raw().await, fixture.db.name(), Vec::new());

    // Each kind of shard keeps its own kind of record.
    for to in ["s1", "s0"] {
        let write = async {
            // A new session each time, and a document of each slice in turn, for as long as the move takes.
            for _ in 0..WRITES {
                sent.push(increment(sent.len() as i32 * 101 % 500));
                raw.ok(db, sent[sent.len() - 1].clone()).await;
                tokio::time::sleep(Duration::from_secs(1) / WRITES).await;
            }
        };
        tokio::join!(write, fixture.try_move(0, to)).1.unwrap();
        for write in &sent {
            let reply = raw.ok(db, write.clone()).await;
            assert_eq!(reply.get_i64("n"), Some(1), "{reply}");
        }
        let counts = all(&fixture.proxied).await.into_iter().filter_map(|it| it.get_i32("n").ok());
        assert_eq!(counts.sum::<i32>(), sent.len() as i32);
    }
}
