//! Moving unsharded collections and whole databases, while they are written to.

use bson::{Document, doc};

use crate::kit::{Subject, cluster, code, contents, create_index, numbered, while_inserting};

#[tokio::test]
async fn an_unsharded_collection_moves_with_its_indexes_and_options() {
    let it = Subject::new(cluster().await, "moved").await;
    assert_eq!(it.refusal(doc! { "moveCollection": &it.ns, "toShard": "s1" }).await, 26);
    it.run(doc! { "create": "c", "validator": { "k": { "$gte": 0 } }, "collation": { "locale": "fr" } })
        .await;
    it.run(create_index(doc! { "k": 1 }, "k", doc! { "unique": true })).await;
    it.c.insert_many(numbered(0..500)).await.unwrap();
    let end = while_inserting(&it.c, 500, it.admin(doc! { "moveCollection": &it.ns, "toShard": "s1" })).await;
    assert_eq!(it.counts("c").await, [0, end as u64, 0]);
    assert_eq!(contents(&it.c).await, numbered(0..end));
    let options = it.options_on(1, "c").await;
    assert_eq!(options.get_document("validator").unwrap(), &doc! { "k": { "$gte": 0 } });
    assert_eq!(options.get_document("collation").unwrap().get_str("locale").unwrap(), "fr");
    assert_eq!(code(it.c.insert_one(doc! { "k": 1 }).await), 11000);
    assert!(it.listing().await.unwrap().get_bool("unsplittable").unwrap());
    assert_eq!(it.refusal(doc! { "split": &it.ns, "middle": { "_id": 5 } }).await, 118);
}

#[tokio::test]
async fn a_collection_is_gathered_and_sharded_again_by_another_key() {
    let it = Subject::spread(cluster().await, "gathered").await;
    assert_eq!(it.refusal(doc! { "moveCollection": &it.ns, "toShard": "s2" }).await, 26);
    it.admin(doc! { "addShardToZone": "s1", "zone": "high" }).await;
    it.admin(doc! { "updateZoneKeyRange": &it.ns, "min": { "k": 50 }, "max": { "k": 99 }, "zone": "high" })
        .await;
    let end =
        while_inserting(&it.c, 100, it.admin(doc! { "unshardCollection": &it.ns, "toShard": "s2" })).await;
    assert_eq!(it.counts("c").await, [0, 0, end as u64]);
    assert_eq!(it.listing().await.unwrap().get_document("key").unwrap(), &doc! { "_id": 1 });
    it.run(doc! { "dropIndexes": "c", "index": "k_1" }).await;
    it.shard(doc! { "_id": 1 }).await;
    it.admin(doc! { "moveRange": &it.ns, "max": { "_id": 10 }, "toShard": "s1", "waitForDelete": true })
        .await;
    assert_eq!(it.counts("c").await, [0, 10, end as u64 - 10]);
    assert_eq!(contents(&it.c).await, numbered(0..end));
}

#[tokio::test]
async fn a_new_primary_takes_the_unsharded_collections_and_the_views() {
    let it = Subject::spread(cluster().await, "handed").await;
    let [plain, capped, view] = ["plain", "capped", "view"].map(|name| it.db.collection::<Document>(name));
    plain.insert_many(numbered(0..200)).await.unwrap();
    it.run(doc! { "createIndexes": "plain", "indexes": [{ "key": { "k": -1 }, "name": "k" }] }).await;
    it.run(doc! { "create": "capped", "capped": true, "size": 65536 }).await;
    capped.insert_many(numbered(0..20).iter().rev()).await.unwrap();
    it.run(doc! { "create": "view", "viewOn": "plain", "pipeline": [{ "$match": { "k": { "$lt": 5 } } }] })
        .await;

    let end = while_inserting(&plain, 200, it.admin(doc! { "movePrimary": it.db.name(), "to": "s2" })).await;
    let database = it.config("databases").find_one(doc! { "_id": it.db.name() }).await.unwrap().unwrap();
    assert_eq!(database.get_str("primary").unwrap(), "s2");
    assert_eq!(it.names_on(0).await, ["c"]);
    assert_eq!(it.names_on(2).await, ["c", "capped", "plain", "view"]);
    assert_eq!(contents(&plain).await, numbered(0..end));
    assert_eq!(plain.list_index_names().await.unwrap(), ["_id_", "k"]);
    assert_eq!(capped.find_one(doc! {}).await.unwrap(), Some(doc! { "_id": 19, "k": 19 }));
    assert_eq!(contents(&view).await, numbered(0..5));
    assert_eq!(it.counts("c").await, [50, 50, 0]);
    let listed = doc! { "_id": { "$regex": format!("^{}\\.", it.db.name()) } };
    assert_eq!(it.config("collections").count_documents(listed).await.unwrap(), 1);

    it.admin(doc! { "movePrimary": it.db.name(), "to": "s0" }).await;
    assert_eq!(it.counts("plain").await, [end as u64, 0, 0]);
}

#[tokio::test]
async fn a_database_with_a_time_series_collection_stays_where_it_is() {
    let it = Subject::new(cluster().await, "series").await;
    it.c.insert_many(numbered(0..5)).await.unwrap();
    it.run(doc! { "create": "t", "timeseries": { "timeField": "t" } }).await;
    assert_eq!(it.refusal(doc! { "movePrimary": it.db.name(), "to": "s1" }).await, 115);
    assert_eq!(it.counts("c").await, [5, 0, 0]);
}
