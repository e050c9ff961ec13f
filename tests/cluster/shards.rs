//! `addShard` and `removeShard`.

use bson::{Bson, doc};
use shardgate_testkit::{Deployment, MongodOptions, cluster, eventually};

use crate::kit::{Subject, contents, numbered};

#[tokio::test]
async fn a_server_joins_with_its_databases_and_leaves_once_it_is_drained() {
    let cluster = cluster!().shards(1).spares(1).replica_sets(1).balancer().start().await;
    let it = Subject::new(&cluster, "joining").await;
    let (spare, direct) = (&cluster.shards[1], cluster.shards[1].client().await);
    assert_eq!(it.refusal(doc! { "removeShard": "s0" }).await, 20);
    assert_eq!(it.refusal(doc! { "addShard": spare.uri(), "name": "s0" }).await, 20);
    let clash = direct.database(&it.db.name().to_uppercase());
    clash.collection("c").insert_one(doc! {}).await.unwrap();
    assert_eq!(it.refusal(doc! { "addShard": spare.uri() }).await, 96);
    clash.drop().await.unwrap();

    direct.database("brought").collection("c").insert_many(numbered(0..10)).await.unwrap();
    direct.database("brought").run_command(doc! { "create": "v", "viewOn": "c" }).await.unwrap();
    direct.shutdown().await;
    let name = spare.set.as_deref().unwrap();
    for address in [spare.address(), spare.uri(), spare.servers[0].address().into()] {
        assert_eq!(it.admin(doc! { "addShard": address }).await.get_str("shardAdded").unwrap(), name);
    }
    assert_eq!(it.refusal(doc! { "addShard": spare.uri(), "name": "other" }).await, 20);
    it.admin(doc! { "shardCollection": "brought.c", "key": { "_id": 1 } }).await;
    it.client.database("brought").collection("plain").insert_many(numbered(0..3)).await.unwrap();

    let remove = || it.admin(doc! { "removeShard": name });
    let started = remove().await;
    assert_eq!(started.get_str("state").unwrap(), "started");
    assert_eq!(started.get_array("dbsToMove").unwrap(), &[Bson::from("brought")]);
    assert_eq!(it.refusal(doc! { "movePrimary": it.db.name(), "to": name }).await, 70);
    let drained = doc! { "chunks": 0i64, "collectionsToMove": 0i64, "dbs": 1i64, "jumboChunks": 0i64 };
    eventually("its chunk leaves", || async {
        remove().await.get_document("remaining").unwrap() == &drained
    })
    .await;
    it.admin(doc! { "movePrimary": "brought", "to": "s0" }).await;
    assert_eq!(remove().await.get_str("state").unwrap(), "completed");
    assert_eq!(it.refusal(doc! { "removeShard": name }).await, 70);
    assert_eq!(contents(&it.client.database("brought").collection("v")).await, numbered(0..10));
    assert_eq!(contents(&it.client.database("brought").collection("plain")).await, numbered(0..3));

    cluster.add_shard(1).await;
    it.admin(doc! { "moveChunk": "brought.c", "find": { "_id": 1 }, "to": "s1" }).await;
    assert_eq!(contents(&it.client.database("brought").collection("v")).await, numbered(0..10));
}

#[tokio::test]
async fn only_a_plain_server_that_is_nobodys_shard_can_be_added() {
    let it = Subject::new(crate::kit::cluster().await, "refused").await;
    let taken = it.cluster.shards[0].address();
    let refusal = async |cluster: &shardgate_testkit::Cluster, address: &str| {
        cluster.try_admin(doc! { "addShard": address }).await.unwrap_err().to_string()
    };
    assert!(
        refusal(it.cluster, &taken.replace("127.0.0.1", "localhost")).await.contains("is already shard s0")
    );
    assert!(refusal(it.cluster, &it.cluster.proxies[0].address).await.contains("plain mongod"));
    assert!(refusal(it.cluster, "not an address").await.contains("address"));
    assert_eq!(it.refusal(doc! { "addShard": &taken, "name": "a\nb" }).await, 2);

    let other = cluster!().shards(0).start().await;
    assert!(refusal(&other, &taken).await.contains("of another cluster"));
    let options = MongodOptions { members: 1, args: vec!["--shardsvr".into()], ..MongodOptions::default() };
    assert!(refusal(&other, &Deployment::start(options).await.uri()).await.contains("--shardsvr"));
    assert_eq!(other.admin(doc! { "listShards": 1 }).await.get_array("shards").unwrap(), &[]);
}
