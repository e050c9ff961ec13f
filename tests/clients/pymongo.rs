//! PyMongo with its default settings, and with each of the options that change what goes on the wire.

use shardgate_testkit::programs::python;

use crate::{assert_mentions, assert_on_every_shard, same_as_one_mongod, sharded_database};

#[tokio::test]
async fn reads_and_writes_as_on_one_server() {
    let script = r#"
import os
from pymongo import DeleteMany, InsertOne, MongoClient, ReplaceOne, ReturnDocument, UpdateOne
from pymongo.errors import BulkWriteError, DuplicateKeyError

c = MongoClient(os.environ["URI"]).get_default_database().orders
print("inserted", len(c.insert_many({"_id": i, "customer": i % 40, "total": i * 3 % 101, "tags": ["a", str(i % 5)]} for i in range(500)).inserted_ids))
c.create_index([("total", -1)])
print(list(c.find({"total": {"$gt": 90}}, {"tags": 0}).sort([("total", -1), ("_id", 1)]).skip(3).limit(12).batch_size(5)))
print(c.count_documents({"tags": "3"}), c.estimated_document_count(), c.distinct("tags"))
print(c.update_one({"_id": 7}, {"$inc": {"total": 1}}).raw_result["n"])
print(c.update_many({"total": {"$lt": 20}}, [{"$set": {"cheap": True}}]).modified_count)
print(c.update_one({"customer": 99}, {"$setOnInsert": {"_id": 900}}, upsert=True).upserted_id)
print(c.find_one_and_update({"cheap": True}, {"$set": {"seen": 1}}, sort=[("_id", -1)], return_document=ReturnDocument.AFTER))
print(c.find_one_and_delete({}, sort=[("total", -1), ("_id", -1)]))
print(c.bulk_write([InsertOne({"_id": 901, "customer": 1}), UpdateOne({"_id": 901}, {"$set": {"a": 1}}), ReplaceOne({"_id": 2}, {"customer": 2}), DeleteMany({"total": 50})]).bulk_api_result)
try:
    c.insert_one({"_id": 3, "customer": 3})
except DuplicateKeyError as error:
    print("duplicate", error.details["keyValue"])
for ordered, first in ((True, 1000), (False, 2000)):
    try:
        c.insert_many([{"_id": first, "customer": 1}, {"_id": 4, "customer": 4}, {"_id": first + 1, "customer": 2}, {"_id": 5, "customer": 5}], ordered=ordered)
    except BulkWriteError as error:
        print(error.details["nInserted"], [(e["index"], e["code"]) for e in error.details["writeErrors"]])
print(list(c.aggregate([{"$unwind": "$tags"}, {"$group": {"_id": "$tags", "n": {"$sum": 1}, "mean": {"$avg": "$total"}}}, {"$sort": {"_id": 1}}])))
with c.database.client.start_session() as session:
    c.delete_one({"_id": 10}, session=session)
    print(c.find_one({"_id": 10}, session=session))
print(list(c.find().sort("_id")))
"#;
    let db = sharded_database("pymongo", &[("orders", "customer")]).await;
    let output = same_as_one_mongod(&db, |uri| python(uri, script)).await;
    assert_mentions(&output, &["inserted 500", "duplicate {'_id': 3}", "2 [(1, 11000), (3, 11000)]"]);
    assert_on_every_shard(&db, "orders").await;
}

#[tokio::test]
async fn works_with_each_wire_option() {
    let script = r#"
import os, time
from gridfs import GridFSBucket
from pymongo import CursorType, MongoClient, WriteConcern
from pymongo.server_api import ServerApi

options = [{"compressors": "zlib"}, {"server_api": ServerApi("1", strict=True)}, {"retryWrites": False}, {"timeoutMS": 100_000},
           {"readPreference": "secondaryPreferred"}, {"w": "majority", "readConcernLevel": "majority"}, {"directConnection": True}]
for round, option in enumerate(options):
    with MongoClient(os.environ["URI"], **option) as client:
        c = client.get_default_database().c
        c.insert_many({"_id": round * 200 + i, "pad": "x" * 500} for i in range(200))
        print(list(option), sum(d["_id"] for d in c.find()), c.count_documents({}))

db = MongoClient(os.environ["URI"]).get_default_database()
db.c.with_options(write_concern=WriteConcern(w=0)).insert_one({"_id": -1})
while not db.c.find_one({"_id": -1}):
    time.sleep(0.01)
if db.command("hello")["maxWireVersion"] >= 22:
    assert len(list(db.c.find(cursor_type=CursorType.EXHAUST, batch_size=100))) == 1401

bucket, data = GridFSBucket(db, chunk_size_bytes=1000), bytes(range(256)) * 400
bucket.upload_from_stream_with_id(1, "file", data)
print("file", bucket.open_download_stream_by_name("file").read() == data)
"#;
    let db = sharded_database("options", &[("c", "_id"), ("fs.chunks", "files_id")]).await;
    let output = same_as_one_mongod(&db, |uri| python(uri, script)).await;
    assert_mentions(&output, &["['directConnection'] 979300 1400", "file True"]);
}
