//! A primary that doesn't know it is deposed lacks what a move has brought since.

use std::time::Duration;

use bson::doc;
use shardgate_config_store::catalog::TopologyChange;
use shardgate_config_store::{Client, Security};
use shardgate_testkit::{cluster, eventually};

use crate::fixture::Fixture;

#[tokio::test]
async fn no_primary_from_before_a_moves_election_is_read_unless_a_majority_follows_it() {
    let cluster = cluster!().replica_sets(2).separate(1, 1, 1).start().await;
    let store = Client::new(vec![cluster.config_nodes[0].address.clone()], Security::default());
    let fixture = Fixture::sharded(&cluster, doc! {}).await;
    fixture.fill(10, 0).await;
    fixture.try_move(0, "s1").await.unwrap();
    for (shard, listed) in cluster.shards.iter().zip(store.read().await.unwrap().shards.values()) {
        let hello = shard.client().await.database("admin").run_command(doc! { "hello": 1 }).await.unwrap();
        assert_eq!(listed.election, Some(hello.get_object_id("electionId").unwrap().bytes()));
    }

    // As if a move had used a primary that this proxy has yet to hear of.
    cluster.migrators[0].terminate().await;
    store.propose(TopologyChange::Elected { shard: "s1".into(), election: [0xff; 12] }).await.unwrap();
    let count = || fixture.proxied.count_documents(doc! {}).max_time(Duration::from_millis(500));
    eventually("the old primary is left alone", || async { count().await.is_err() }).await;

    cluster.migrators[0].restart().await;
    eventually("it has shown that it leads", || async { count().await.is_ok_and(|count| count == 10) }).await;
}
