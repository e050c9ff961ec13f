//! The shell's `sh.*` helpers, which read and write `config` as well as run commands.

use shardgate_testkit::programs::{mongosh, output_of};
use shardgate_testkit::unique_name;

use crate::{assert_mentions, cluster};

#[tokio::test]
async fn shards_splits_moves_and_reports() {
    let script = r#"
        const assert = require("assert");
        const ns = db.orders.getFullName();
        sh.enableSharding(db.getName(), "s0");
        db.orders.insertMany(Array.from({ length: 200 }, (_, i) => ({ _id: i, customer: i, total: i % 7 })));
        db.orders.createIndex({ customer: 1 });
        assert.equal(sh.shardCollection(ns, { customer: 1 }).collectionsharded, ns);
        sh.splitAt(ns, { customer: 150 });
        sh.splitFind(ns, { customer: 10 });
        sh.moveChunk(ns, { customer: 150 }, "s1");
        db.adminCommand({ moveRange: ns, toShard: "s1", min: { customer: 140 }, max: { customer: 150 }, waitForDelete: true });
        assert.equal(db.orders.countDocuments(), 200);

        const plan = (filter) => db.orders.find(filter).explain().queryPlanner.winningPlan;
        assert.equal(plan({ customer: 160 }).stage, "SINGLE_SHARD");
        assert.equal(plan({ customer: 160 }).shards[0].shardName, "s1");
        assert.equal(plan({ total: 3 }).stage, "SHARD_MERGE");

        while (db.orders.stats().count != 200) sleep(50);
        const stats = db.orders.stats();
        assert(stats.sharded);
        assert.deepEqual([stats.shards.s0.count, stats.shards.s1.count], [140, 60]);
        assert.equal(db.stats().objects, 200);
        const spread = sh.getShardedDataDistribution().toArray().find((entry) => entry.ns == ns);
        assert.deepEqual(spread.shards.map((shard) => Number(shard.numOwnedDocuments)).sort(), [140, 60]);
        assert(db.getMongo().getDBNames().includes(db.getName()));
        assert(!db.getMongo().getDBNames().includes("shardgate"));

        print(db.orders.getShardDistribution());
        print(sh.status());
    "#;
    let name = unique_name("shell");
    let output = output_of(mongosh(&format!("{}{name}", cluster().await.uri()), script)).await;
    assert_mentions(&output, &["Shard s0 at", "Shard s1 at", "docs: 140", "docs: 60", "Totals"]);
    assert_mentions(&output, &["shardingVersion", "active mongoses", "Currently enabled", "chunkMetadata"]);
    assert_mentions(&output, &[&format!("{name}.orders"), "shardKey", "'on shard': 's1'", "Success"]);
}

#[tokio::test]
async fn administers_the_balancer_zones_and_shards() {
    let script = r#"
        const assert = require("assert");
        const config = db.getSiblingDB("config");
        const until = (holds) => { while (!holds()) sleep(50); };
        const count = (shard) => db.people.stats().shards[shard]?.count ?? 0;

        assert.equal(sh.addShard(process.env.SPARE).ok, 1);
        const spare = sh.listShards().find((shard) => shard.host == process.env.SPARE)._id;
        assert.equal(sh.addShard(process.env.SPARE).shardAdded, spare);

        sh.enableSharding("app", "s0");
        sh.shardCollection("app.people", { region: 1, _id: 1 });
        db.people.insertMany(Array.from({ length: 30 }, (_, i) => ({ _id: i, region: i % 3 ? "us" : "eu" })));
        sh.addShardToZone(spare, "eu");
        sh.updateZoneKeyRange("app.people", { region: "eu", _id: MinKey }, { region: "eu", _id: MaxKey }, "eu");
        assert.equal(sh.balancerCollectionStatus("app.people").balancerCompliant, false);

        sh.disableBalancing("app.people");
        assert(config.collections.findOne({ _id: "app.people" }).noBalance);
        sh.enableBalancing("app.people");
        config.settings.updateOne({ _id: "chunksize" }, { $set: { value: 32 } }, { upsert: true });
        assert.equal(sh.balancerCollectionStatus("app.people").chunkSize, 32);
        try {
            config.settings.updateOne({ _id: "chunksize" }, { $set: { value: 0 } });
        } catch (error) {
            print("refused:", error.code);
        }

        assert.equal(sh.getBalancerState(), false);
        sh.startBalancer();
        assert.equal(sh.getBalancerState(), true);
        assert.equal(sh.isBalancerRunning().mode, "full");
        until(() => count(spare) == 10);
        print(sh.status());

        sh.removeRangeFromZone("app.people", { region: "eu", _id: MinKey }, { region: "eu", _id: MaxKey });
        sh.removeShardFromZone(spare, "eu");
        until(() => db.adminCommand({ removeShard: spare }).state == "completed");
        sh.stopBalancer();
        assert.deepEqual(sh.listShards().map((shard) => shard._id), ["s0"]);
        sh.unshardCollection("app.people", "s0");
        print("people:", db.people.countDocuments());
    "#;
    let cluster = cluster!().shards(1).spares(1).start().await;
    let mut shell = mongosh(&format!("{}app", cluster.uri()), script);
    shell.env("SPARE", cluster.shards[1].address());
    assert_mentions(&output_of(shell).await, &["tag: 'eu'", "refused: 121", "people: 30"]);
}
