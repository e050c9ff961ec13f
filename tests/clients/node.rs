//! The Node driver, and Mongoose with a schema that knows nothing of the shard key.

use shardgate_testkit::programs::{node, output_of};

use crate::{assert_mentions, assert_on_every_shard, cluster, same_as_one_mongod, sharded_database};

#[tokio::test]
async fn the_driver_reads_and_writes_as_on_one_server() {
    let script = r#"
        const { MongoClient } = require("mongodb");
        const show = (...values) => console.log(JSON.stringify(values));
        const client = new MongoClient(process.env.URI, { compressors: ["zlib"] });
        const [orders, customers] = ["orders", "customers"].map((name) => client.db().collection(name));

        await customers.insertMany(Array.from({ length: 20 }, (_, i) => ({ _id: i, name: `c${i}` })));
        await Promise.all(Array.from({ length: 200 }, (_, i) => orders.insertOne({ _id: i, customer: i % 20, total: i % 13 })));
        await Promise.all(Array.from({ length: 100 }, () => orders.updateOne({ _id: 5 }, { $inc: { total: 1 } })));
        show("counter", await orders.findOne({ _id: 5 }));
        show(await orders.bulkWrite([
            { updateMany: { filter: { total: 3 }, update: { $set: { flag: true } } } },
            { updateOne: { filter: { customer: 77 }, update: { $setOnInsert: { _id: 500 } }, upsert: true } },
            { deleteOne: { filter: { _id: 6 } } },
        ]));
        show(await orders.updateOne({ _id: 8, customer: 8 }, { $set: { customer: 9 } }));
        show(await orders.findOneAndReplace({ _id: 9 }, { customer: 9, total: 0 }, { returnDocument: "after" }));
        show(await orders.insertOne({ _id: 1, customer: 1 }).catch((error) => [error.code, error.keyValue]));
        show(await orders.aggregate([
            { $group: { _id: "$customer", spent: { $sum: "$total" } } },
            { $sort: { spent: -1, _id: 1 } },
            { $limit: 5 },
            { $lookup: { from: "customers", localField: "_id", foreignField: "_id", as: "who" } },
        ]).toArray());
        const abandoned = orders.find().sort({ _id: 1 }).batchSize(2);
        show(await abandoned.next());
        await abandoned.close();
        for await (const order of orders.find().sort({ total: 1, _id: -1 }).batchSize(17)) show(order);
        await client.close();
    "#;
    let db = sharded_database("node", &[("orders", "customer"), ("customers", "_id")]).await;
    let output = same_as_one_mongod(&db, |uri| node(uri, script)).await;
    assert_mentions(&output, &[r#"["counter",{"_id":5,"customer":5,"total":105}]"#]);
    assert_on_every_shard(&db, "orders").await;
}

#[tokio::test]
async fn mongoose_saves_populates_and_syncs_indexes() {
    let script = r#"
        const mongoose = require("mongoose");
        const show = (...values) => console.log(JSON.stringify(values));
        await mongoose.connect(process.env.URI);
        const Team = mongoose.model("Team", new mongoose.Schema({ _id: Number, name: String }));
        const User = mongoose.model("User", new mongoose.Schema({
            _id: Number, team: { type: Number, ref: "Team" }, name: { type: String, index: true }, tags: [String],
        }));
        await Promise.all([Team.init(), User.init()]);
        await Team.insertMany(Array.from({ length: 10 }, (_, i) => ({ _id: i, name: `t${i}` })));
        await User.create(Array.from({ length: 40 }, (_, i) => ({ _id: i, team: i % 10, name: `u${i}` })));

        const user = await User.findById(7);
        user.name = "renamed";
        user.tags.push("new");
        show("saved", await user.save());
        for (const team of [1, 2, 3, 4]) {
            user.team = team;
            await user.save();
        }
        show(await User.findByIdAndUpdate(8, { name: "eight" }, { returnDocument: "after" }));
        show(await (await User.findById(9)).deleteOne());
        show(await User.find().sort("name").populate("team"), await User.countDocuments(), await User.exists({ name: "eight" }));

        await User.collection.createIndex({ stale: 1 });
        User.schema.index({ team: "hashed" });
        show("dropped", await User.syncIndexes());
        show((await User.listIndexes()).map((index) => index.name).sort());
        await mongoose.disconnect();
    "#;
    let db = sharded_database("mongoose", &[("users", "team"), ("teams", "_id")]).await;
    let output = same_as_one_mongod(&db, |uri| node(uri, script)).await;
    assert_mentions(&output, &[r#""name":"renamed""#, r#"["dropped",["stale_1"]]"#]);
    assert_on_every_shard(&db, "users").await;
}

#[tokio::test]
async fn mongoose_cannot_sync_away_the_shard_key_index() {
    let script = r#"
        const mongoose = require("mongoose");
        await mongoose.connect(process.env.URI);
        const User = mongoose.model("User", new mongoose.Schema({ team: Number }));
        await User.init();
        await User.syncIndexes().catch((error) => console.log(error.code, error.message));
        console.log((await User.listIndexes()).map((index) => index.name));
        await mongoose.disconnect();
    "#;
    let db = sharded_database("undeclared", &[("users", "team")]).await;
    let output = output_of(node(&format!("{}{}", cluster().await.uri(), db.name()), script)).await;
    assert_mentions(&output, &["shard key", "'team_hashed'"]);
}
