//! The `config` database, and the shell's helpers that are built on it.

use bson::{Bson, Document, doc};
use futures::TryStreamExt;
use shardgate_testkit::programs::{mongosh, output_of};
use shardgate_testkit::size_from_env;

use crate::kit::{Subject, cluster, code, number};

#[tokio::test]
async fn queries_filter_sort_and_group() {
    let it = Subject::spread(cluster().await, "queries").await;
    it.move_from(80, "s2").await;
    let (chunks, uuid) = (it.config("chunks"), it.listing().await.unwrap()["uuid"].clone());
    let last = chunks.find_one(doc! { "uuid": &uuid, "shard": { "$ne": "s2" } }).sort(doc! { "min": -1 });
    let last = last.projection(doc! { "_id": 0, "min": 1, "max": 1 }).await.unwrap();
    assert_eq!(last, Some(doc! { "min": { "k": 50 }, "max": { "k": 80 } }));
    assert_eq!(chunks.count_documents(doc! { "uuid": &uuid, "shard": "s1" }).await.unwrap(), 1);
    assert_eq!(
        chunks.distinct("shard", doc! { "uuid": &uuid }).await.unwrap(),
        ["s0", "s1", "s2"].map(Bson::from)
    );
    assert_eq!(it.config("shards").estimated_document_count().await.unwrap(), 3);
    assert_eq!(it.config("actionlog").find_one(doc! {}).await.unwrap(), None);
    assert!(it.client.database("config").list_collection_names().await.unwrap().contains(&"chunks".into()));

    let join = doc! { "from": "chunks", "localField": "uuid", "foreignField": "uuid", "pipeline": [{ "$match": { "ns": &it.ns } }], "as": "chunks" };
    let joined = [doc! { "$match": { "_id": &it.ns } }, doc! { "$lookup": join }];
    let joined = it.config("collections").aggregate(joined).await.unwrap().try_next().await.unwrap().unwrap();
    assert_eq!(joined.get_array("chunks").unwrap().len(), 3);

    let listed = it.admin(doc! { "listShards": 1 }).await;
    let first = doc! { "_id": "s0", "host": it.cluster.shards[0].address(), "state": 1 };
    assert_eq!(listed.get_array("shards").unwrap()[0], first.into());
    let bytes = it.bytes().await;
    assert_eq!(Vec::from_iter(bytes.values().map(|bytes| bytes / 21)), [50, 30, 20]);
}

#[tokio::test]
async fn only_settings_can_be_written() {
    let it = Subject::spread(cluster().await, "writes").await;
    let set = |name, id: &str, fields: Document| {
        let (collection, id) = (it.config(name), id.to_owned());
        async move { collection.update_one(doc! { "_id": id }, doc! { "$set": fields }).upsert(true).await }
    };
    assert_eq!(code(set("settings", "chunksize", doc! { "value": 0 }).await), 121);
    assert_eq!(code(set("settings", "balancer", doc! { "activeWindow": { "start": "25:00" } }).await), 121);
    assert_eq!(code(set("settings", "autosplit", doc! { "enabled": false }).await), 121);
    assert_eq!(code(set("collections", &it.ns, doc! { "key": { "j": 1 } }).await), 115);
    assert_eq!(code(it.config("chunks").delete_many(doc! {}).await), 115);
    assert_eq!(code(it.config("chunks").drop().await), 115);
    assert_eq!(it.layout().await, "MinKey:s0 50:s1");

    assert_eq!(
        set("settings", "automerge", doc! { "enabled": false }).await.unwrap().upserted_id,
        Some("automerge".into())
    );
    assert_eq!(set("settings", "automerge", doc! { "enabled": true }).await.unwrap().modified_count, 1);
    assert_eq!(set("settings", "automerge", doc! { "enabled": true }).await.unwrap().modified_count, 0);
    assert_eq!(it.config("settings").delete_one(doc! { "_id": "automerge" }).await.unwrap().deleted_count, 1);
}

/// `SHARDGATE_TEST_CHUNKS=100000` makes the chunks more than one command to a shard can hold.
#[tokio::test]
async fn the_shell_shows_and_tunes_a_collection_of_many_chunks() {
    let it = Subject::spread(cluster().await, "shell").await;
    let count = size_from_env("SHARDGATE_TEST_CHUNKS", 2000) as i32;
    let points = Vec::from_iter((2..count).map(|n| doc! { "k": 1000 + n }));
    it.admin(doc! { "split": &it.ns, "middle": points }).await;
    let by_shard = [doc! { "$match": { "ns": &it.ns } }, doc! { "$sortByCount": "$shard" }];
    let most = it.config("chunks").aggregate(by_shard).await.unwrap().try_next().await.unwrap().unwrap();
    assert_eq!(number(&most["count"]), i64::from(count - 1));

    let script = format!(
        "const ns = {:?}, c = db.getSiblingDB({:?}).c;
         sh.disableBalancing(ns); sh.disableAutoMerger(ns);
         const status = sh.status().value;
         const shown = status.databases.find(d => d.collections?.[ns]).collections[ns];
         print(JSON.stringify([status.shards.length, shown.chunkMetadata, shown.balancing, sh.getBalancerState()]));
         print(JSON.stringify(c.getShardDistribution().value.Totals));
         print(sh.getShardedDataDistribution().toArray().some(entry => entry.ns == ns), sh.isBalancerRunning().mode);",
        it.ns,
        it.db.name()
    );
    let output = output_of(mongosh(&it.cluster.uri(), &script)).await;
    let chunks = format!(r#"[{{"shard":"s0","nChunks":1}},{{"shard":"s1","nChunks":{}}}]"#, count - 1);
    assert!(output.contains(&format!("[3,{chunks},false,false]")), "{output}");
    assert!(output.contains(&format!(r#""docs":100,"chunks":{count}"#)), "{output}");
    assert!(output.contains("true off"), "{output}");
    assert_eq!(it.listing().await.unwrap().get_bool("enableAutoMerge").ok(), Some(false));
    it.db.drop().await.unwrap();
}
