//! On replica sets that demand a login: privileges, change streams and transactions.

use bson::{Bson, bson};
use shardgate_protocol::{Code, Document, Error, Id, doc};
use shardgate_testkit::{Cluster, RawClient, cluster, first_batch, shared, unique_name};

use crate::pair::{aggregate, raw, read, shard};

async fn cluster() -> &'static Cluster {
    shared!(Cluster, cluster!().replica_sets(1).auth().start())
}

async fn administrator() -> RawClient {
    let proxy = &cluster().await.proxies[0];
    RawClient::connect_with(&proxy.address, proxy.access).await.expect("a login")
}

/// A database with the sharded `c` and the unsharded `plain`, and its administrator.
async fn database(name: &str) -> (String, RawClient) {
    let (db, mut root) = (unique_name(name), administrator().await);
    root.ok("admin", doc! { "enableSharding" => db, "primaryShard" => "s0" }).await;
    shard(&mut root, &format!("{db}.c"), &bson!({"_id": "hashed"}), &[], 2).await;
    let documents: Vec<Bson> = (0..20).map(|id| bson!({"_id": &id, "g": id % 2, "secret": "s"})).collect();
    for collection in ["c", "plain"] {
        root.ok(&db, raw(&bson!({"insert": &collection, "documents": &documents}))).await;
    }
    (db, root)
}

#[tokio::test]
async fn a_pipeline_has_its_users_rights_and_no_more() {
    let (db, mut root) = database("rights").await;
    let hiding = bson!([{"$match": {"g": 1}}, {"$unset": "secret"}]);
    root.ok(&db, raw(&bson!({"create": "public", "viewOn": "c", "pipeline": &hiding}))).await;
    shard(&mut root, &format!("{db}.target"), &bson!({"_id": "hashed"}), &[], 2).await;
    let may = |collection: &str, actions: Bson| bson!({"resource": {"db": &db, "collection": &collection}, "actions": &actions});
    let privileges = [may("public", bson!(["find"])), may("mine", bson!(["find", "insert", "remove"]))];
    root.ok(&db, raw(&bson!({"createRole": "narrow", "privileges": &privileges, "roles": []}))).await;
    root.ok(&db, raw(&bson!({"createUser": "ann", "pwd": "ann's password", "roles": ["narrow"]}))).await;
    let mut ann = RawClient::connect(&cluster().await.proxies[0].address).await.unwrap();
    ann.log_in(&db, "ann", "ann's password").await.unwrap();

    let visible = read(&mut ann, &db, &bson!({"find": "public"})).await.unwrap();
    assert!(visible.len() == 10 && !visible.iter().any(|document| document.has("secret")));
    // Ten megabytes, which must be merged in a temporary collection.
    let megabyte = bson!({"$reduce": {"input": {"$range": [0, 20]}, "initialValue": "x", "in": {"$concat": ["$$value", "$$value"]}}});
    let spill =
        |then: Bson| aggregate("public", bson!([{"$set": {"pad": &megabyte}}, {"$sort": {"a.b": 1}}, &then]));
    assert_eq!(read(&mut ann, &db, &spill(bson!({"$unset": "pad"}))).await.unwrap().len(), 10);
    read(&mut ann, &db, &spill(bson!({"$out": "mine"}))).await.unwrap();
    assert_eq!(ann.ok(&db, doc! { "count" => "mine" }).await.get_i64("n"), Some(10));

    let join = |from: &str| bson!({"$lookup": {"from": &from, "localField": "_id", "foreignField": "_id", "as": "x"}});
    for stage in [
        join("c"),
        join("plain"),
        bson!({"$unionWith": "c"}),
        bson!({"$facet": {"f": [{"$unionWith": {"coll": "public", "pipeline": [join("c")]}}]}}),
        bson!({"$graphLookup": {"from": "c", "startWith": 1, "connectFromField": "g", "connectToField": "_id", "as": "x"}}),
        bson!({"$lookup": {"from": "public", "pipeline": [{"$collStats": {}}], "as": "x"}}),
        bson!({"$out": "plain"}),
        bson!({"$merge": "plain"}),
        bson!({"$merge": "target"}),
    ] {
        for command in [spill(stage.clone()), aggregate("mine", bson!([{"$match": {"_id": "none"}}, &stage]))]
        {
            let code = read(&mut ann, &db, &command).await.map(drop).map_err(|error| error.code);
            assert_eq!(code, Err(Code::UNAUTHORIZED), "{command}");
        }
    }
    for command in [aggregate("c", bson!([{"$count": "n"}])), bson!({"explain": aggregate("c", bson!([]))})] {
        assert_eq!(read(&mut ann, &db, &command).await.unwrap_err().code, Code::UNAUTHORIZED);
    }
    assert_eq!(root.ok(&db, doc! { "count" => "plain" }).await.get_i64("n"), Some(20));
}

#[tokio::test]
async fn a_transaction_reads_its_own_writes_through_a_pipeline() {
    let (db, mut root) = database("transaction").await;
    let session = doc! { "id" => Id::random() };
    let in_transaction = |command: Bson| {
        raw(&command).with("lsid", &session).with("txnNumber", 1_i64).with("autocommit", false)
    };
    root.ok(
        &db,
        in_transaction(bson!({"insert": "plain", "documents": [{"_id": 100}], "startTransaction": true})),
    )
    .await;
    let pipeline = bson!([
        {"$lookup": {"from": "plain", "let": {"id": "$_id"}, "pipeline": [{"$match": {"$expr": {"$gt": ["$_id", 50]}}}], "as": "new"}},
        {"$lookup": {"from": "c", "localField": "g", "foreignField": "_id", "as": "other"}},
        {"$group": {"_id": null, "new": {"$sum": {"$size": "$new"}}, "other": {"$sum": {"$size": "$other"}}}},
    ]);
    let reply = root.ok(&db, in_transaction(aggregate("c", pipeline))).await;
    let totals = &first_batch(&reply)[0];
    assert_eq!((totals.get_i64("new"), totals.get_i64("other")), (Some(20), Some(20)));
    root.ok("admin", in_transaction(bson!({"commitTransaction": 1}))).await;
}

struct Watch {
    client: RawClient,
    db: String,
    collection: String,
    id: i64,
}

impl Watch {
    async fn open(db: &str, collection: Bson, options: Document) -> Result<Watch, Error> {
        let mut client = administrator().await;
        let command = raw(&bson!({"aggregate": &collection, "cursor": {"batchSize": 0}}));
        let reply = client.run(db, command.with("pipeline", [doc! { "$changeStream" => options }])).await;
        Error::check(reply.doc())?;
        let cursor = reply.get_doc("cursor").unwrap();
        let collection = cursor.get_str("ns").unwrap()[db.len() + 1..].to_owned();
        Ok(Watch { client, db: db.into(), collection, id: cursor.get_i64("id").unwrap() })
    }

    async fn next(&mut self) -> Result<Document, Error> {
        loop {
            let reply = self
                .client
                .run(
                    &self.db,
                    doc! { "getMore" => self.id, "collection" => self.collection, "batchSize" => 1 },
                )
                .await;
            Error::check(reply.doc())?;
            if let Some(event) =
                reply.get_path("cursor.nextBatch").and_then(|batch| batch.as_array()?.docs().next())
            {
                return Ok(event.to_document());
            }
        }
    }
}

#[tokio::test]
async fn a_change_stream_resumes_until_its_collection_is_sharded() {
    let (db, mut root) = database("changes").await;
    let mut watch = Watch::open(&db, bson!("plain"), doc! {}).await.unwrap();
    root.ok(&db, raw(&bson!({"insert": "plain", "documents": [{"_id": 101}, {"_id": 102}]}))).await;
    let first = watch.next().await.unwrap();
    let resume = doc! { "resumeAfter" => first.get("_id") };
    let mut watch = Watch::open(&db, bson!("plain"), resume.clone()).await.unwrap();
    assert_eq!(watch.next().await.unwrap().get_path("documentKey._id").unwrap().as_i64(), Some(102));

    for (db, target, options) in [
        (&*db, bson!("c"), doc! {}),
        (&db, bson!(1), doc! {}),
        ("admin", bson!(1), doc! { "allChangesForCluster" => true }),
    ] {
        let error = Watch::open(db, target, options).await.err().unwrap();
        assert!(
            error.code == Code::COMMAND_NOT_SUPPORTED && error.message.contains("change stream"),
            "{error}"
        );
    }

    let namespace = format!("{db}.plain");
    root.ok("admin", raw(&bson!({"shardCollection": &namespace, "key": {"_id": 1}, "force": true}))).await;
    root.ok(
        "admin",
        raw(&bson!({"moveChunk": &namespace, "find": {"_id": 1}, "to": "s1", "_waitForDelete": true})),
    )
    .await;
    let ended = watch.next().await.unwrap_err();
    assert!(ended.message.contains("moved") && !ended.has_label("ResumableChangeStreamError"), "{ended}");
    assert!(Watch::open(&db, bson!("plain"), resume.clone()).await.is_err());
    // Unsharded again, its oplog here still has the move's deletes.
    root.ok(&db, doc! { "drop" => "plain" }).await;
    assert_eq!(
        Watch::open(&db, bson!("plain"), resume).await.err().unwrap().code,
        Code::CHANGE_STREAM_FATAL_ERROR
    );
    assert!(Watch::open(&db, bson!("plain"), doc! {}).await.is_ok());
}

#[tokio::test]
async fn a_databases_change_stream_outlives_changes_that_move_nothing() {
    let (db, mut root) = (unique_name("watched"), administrator().await);
    let mut watch = Watch::open(&db, bson!(1), doc! {}).await.unwrap();
    let insert = bson!({"insert": "plain", "documents": [{}]});
    root.ok(&db, raw(&insert)).await;
    root.ok(&db, raw(&bson!({"create": "view", "viewOn": "plain", "pipeline": []}))).await;
    root.ok("admin", doc! { "renameCollection" => format!("{db}.plain"), "to" => format!("{db}.old") }).await;
    root.ok(&db, doc! { "drop" => "old" }).await;
    root.ok(&db, raw(&insert)).await;
    for expected in ["insert", "rename", "drop", "insert"] {
        assert_eq!(watch.next().await.unwrap().get_str("operationType"), Some(expected));
    }
}
