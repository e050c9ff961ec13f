//! The official clients as in production: a login, TLS and replica sets.

use bson::doc;
use shardgate_testkit::programs::{database_tool, mongosh, node, outcome_of, output_of, python};
use shardgate_testkit::{Cluster, ROOT_PASSWORD, ROOT_USER, cluster, scratch_dir, shared, unique_name};

use crate::assert_mentions;

/// The URI of a new user who owns a new database. Its `accounts` are spread over the shards by `owner`.
async fn new_user(prefix: &str) -> String {
    let cluster = shared!(Cluster, cluster!().replica_sets(1).auth().tls().start());
    let name = unique_name(prefix);
    cluster.shard_collection(&format!("{name}.accounts"), doc! { "owner": "hashed" }).await;
    let user = doc! { "createUser": "app", "pwd": "s3cret", "roles": ["dbOwner"] };
    cluster.client().await.database(&name).run_command(user).await.unwrap();
    cluster
        .uri()
        .replace(&format!("{ROOT_USER}:{ROOT_PASSWORD}"), "app:s3cret")
        .replace("/?", &format!("/{name}?"))
}

#[tokio::test]
async fn pymongo_runs_transactions_causal_reads_and_change_streams() {
    let script = r#"
import os
from pymongo import MongoClient, ReadPreference
from pymongo.errors import OperationFailure

for option in ({"authMechanism": "SCRAM-SHA-1"}, {"authMechanism": "SCRAM-SHA-256"}, {"loadBalanced": True}):
    client = MongoClient(os.environ["URI"], **option)
    db = client.get_default_database()
    db.accounts.delete_many({})
    db.accounts.insert_many({"owner": i // 2, "kind": i % 2, "balance": 10} for i in range(40))

    def transfer(session):
        db.accounts.update_one({"owner": 3, "kind": 0}, {"$inc": {"balance": -4}}, session=session)
        db.accounts.update_one({"owner": 3, "kind": 1}, {"$inc": {"balance": 4}}, session=session)

    def touch_all(session):
        db.accounts.update_many({}, {"$set": {"balance": 0}}, session=session)

    with client.start_session() as session:
        session.with_transaction(transfer)
        try:
            session.with_transaction(touch_all)
            raise AssertionError("a transaction wrote to two shards")
        except OperationFailure as error:
            assert "two shards" in str(error), error
        lagging = db.accounts.with_options(read_preference=ReadPreference.SECONDARY_PREFERRED)
        balances = [d["balance"] for d in lagging.find(session=session).sort("balance").batch_size(7)]
        assert balances == [6] + [10] * 38 + [14], balances

db.events.insert_one({"_id": 0})
with db.events.watch() as stream:
    db.events.insert_many([{"_id": 1}, {"_id": 2}])
    token = next(stream)["_id"]
with db.events.watch(resume_after=token) as stream:
    print("resumed at", next(stream)["documentKey"])
"#;
    assert_mentions(&output_of(python(&new_user("python").await, script)).await, &["resumed at {'_id': 2}"]);
}

#[tokio::test]
async fn mongoose_commits_and_aborts_transactions() {
    let script = r#"
        const mongoose = require("mongoose");
        for (const loadBalanced of [false, true]) {
            const connection = await mongoose.createConnection(`${process.env.URI}&loadBalanced=${loadBalanced}`).asPromise();
            const Account = connection.model("Account", new mongoose.Schema({ owner: Number, balance: Number }));
            await Account.init();
            await Account.deleteMany({});
            await Account.insertMany(Array.from({ length: 20 }, (_, owner) => ({ owner, balance: 10 })));
            const { _id } = await Account.findOne({ owner: 5 });
            const deposit = async (session) => {
                const account = await Account.findById(_id).session(session);
                account.balance += 1;
                await account.save();
            };
            await Promise.all([1, 2, 3].map(() => connection.transaction(deposit)));
            await connection.transaction((session) => deposit(session).then(() => Promise.reject(new Error()))).catch(() => {});
            console.log(`balanced ${loadBalanced}:`, (await Account.findById(_id)).balance);
            await connection.close();
        }
    "#;
    let output = output_of(node(&new_user("mongoose").await, script)).await;
    assert_mentions(&output, &["balanced false: 13", "balanced true: 13"]);
}

#[tokio::test]
async fn the_shell_and_the_tools_have_their_users_rights_and_no_more() {
    let uri = new_user("shell").await;
    let script = r#"
        db.accounts.insertMany(Array.from({ length: 30 }, (_, owner) => ({ owner })));
        print("stats:", db.accounts.stats().count);
        try { sh.stopBalancer(); } catch (error) { print("balancer:", error.codeName); }
        try { db.getSiblingDB("other").c.findOne(); } catch (error) { print("other:", error.codeName); }
    "#;
    let output = output_of(mongosh(&uri, script)).await;
    assert_mentions(&output, &["stats: 30", "balancer: Unauthorized", "other: Unauthorized"]);

    let dump = |uri: &str| {
        let mut dump = database_tool("mongodump", uri);
        dump.arg("--out").arg(scratch_dir("dump"));
        dump
    };
    assert_mentions(&output_of(dump(&uri)).await, &["(30 documents)"]);
    let (succeeded, output) = outcome_of(dump(&uri.replace("s3cret", "wrong"))).await;
    assert!(!succeeded && output.contains("AuthenticationFailed"), "{output}");
}
