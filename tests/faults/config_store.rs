//! Config nodes die: one at a time, all together, and with every other process.

use std::time::{Duration, Instant};

use bson::{Document, doc};
use futures::TryStreamExt;
use futures::future::join_all;
use mongodb::Client;
use shardgate_testkit::Cluster;

use crate::clients::durable;
use crate::{builder, is_timed};

const NAMESPACE: &str = "outage.c";
const ADMIN_WAITS_AT_MOST: Duration = Duration::from_secs(3);

#[tokio::test]
async fn the_catalog_and_traffic_outlive_config_nodes() {
    let cluster = builder().separate(3, 2, 1).start().await;
    cluster.admin(doc! { "enableSharding": "outage", "primaryShard": "s0" }).await;
    cluster.shard_collection(NAMESPACE, doc! { "k": 1 }).await;
    cluster.split(NAMESPACE, doc! { "k": 50 }).await;
    cluster.move_chunk(NAMESPACE, doc! { "k": 50 }, "s1").await;
    work(&cluster, 1).await;

    // One of these is the leader when its turn comes.
    let admin = cluster.client().await.database("admin");
    for (node, middle) in cluster.config_nodes.iter().zip([10, 20, 60]) {
        node.kill();
        let killed = Instant::now();
        admin.run_command(doc! { "split": NAMESPACE, "middle": { "k": middle } }).await.unwrap();
        println!("a split took {:?} after a config node was killed", killed.elapsed());
        assert!(!is_timed() || killed.elapsed() < ADMIN_WAITS_AT_MOST);
        node.restart().await;
    }
    cluster.move_chunk(NAMESPACE, doc! { "k": 10 }, "s1").await;
    let before = catalog(&cluster.client().await).await;

    cluster.config_nodes.iter().for_each(|node| node.kill());
    work(&cluster, 2).await;

    let servers = || cluster.shards.iter().flat_map(|shard| &shard.servers);
    cluster.members().for_each(|member| member.kill());
    servers().for_each(|server| server.kill());
    tokio::join!(
        join_all(cluster.members().map(|member| member.restart())),
        join_all(servers().map(|server| server.restart()))
    );
    assert_eq!(catalog(&cluster.client().await).await, before);
    cluster.move_chunk(NAMESPACE, doc! { "k": 60 }, "s0").await;
    work(&cluster, 3).await;
}

/// Adds a document for each key through one proxy, and finds those of every round through the other.
async fn work(cluster: &Cluster, round: u64) {
    let collection =
        async |proxy: usize| cluster.proxies[proxy].client().await.database("outage").collection("c");
    let (writer, reader) = (collection(0).await, collection(1).await);
    writer.insert_many((0..100).map(|k| doc! { "k": k })).write_concern(durable()).await.unwrap();
    let update = reader.update_many(doc! {}, doc! { "$inc": { "n": 1 } }).write_concern(durable());
    assert_eq!(update.await.unwrap().modified_count, 100 * round);
    for k in [0, 10, 20, 50, 99] {
        assert_eq!(reader.count_documents(doc! { "k": k }).await.unwrap(), round);
    }
}

async fn catalog(client: &Client) -> Vec<Document> {
    let mut all = Vec::new();
    for name in ["version", "shards", "databases", "collections", "chunks", "settings"] {
        let find = client.database("config").collection::<Document>(name).find(doc! {}).await.unwrap();
        all.extend(find.try_collect::<Vec<_>>().await.unwrap());
    }
    all
}
