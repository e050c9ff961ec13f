//! A standalone's word that a write is durable is taken only once the write is in its journal.

use std::time::Duration;

use bson::doc;
use mongodb::options::WriteConcern;
use shardgate_testkit::cluster;
use tokio::time::timeout;

use crate::fixture::Fixture;

#[tokio::test]
async fn neither_a_move_nor_a_majority_write_ends_before_the_journal_is_flushed() {
    let cluster = cluster!().start().await;
    let fixture = Fixture::sharded(&cluster, doc! {}).await;
    for middle in [100, 200] {
        cluster.split(&fixture.namespace, doc! { "k": middle }).await;
    }
    fixture.try_move(200, "s1").await.unwrap();
    fixture.fill(10, 0).await;

    let admin = cluster.shards[1].client().await.database("admin");
    let pause = |mode| doc! { "configureFailPoint": "pauseJournalFlusherBeforeFlush", "mode": mode };
    let entered = admin.run_command(pause("alwaysOn")).await.unwrap();
    let times =
        entered.get("count").and_then(|count| count.as_i64().or(count.as_i32().map(i64::from))).unwrap();
    let paused = doc! { "waitForFailPoint": "pauseJournalFlusherBeforeFlush", "timesEntered": times + 1, "maxTimeMS": 60_000 };
    admin.run_command(paused).await.unwrap();

    let write = fixture.proxied.insert_one(doc! { "k": 200 }).write_concern(WriteConcern::majority());
    let (mut write, mut moving) = (Box::pin(write.into_future()), Box::pin(fixture.try_move(0, "s1")));
    let either = futures::future::select(&mut write, &mut moving);
    assert!(timeout(Duration::from_secs(2), either).await.is_err());
    assert_eq!(fixture.count_on(0).await, 10);

    admin.run_command(pause("off")).await.unwrap();
    tokio::try_join!(write, moving).unwrap();
    fixture.assert_all_on(1, 11).await;
}
