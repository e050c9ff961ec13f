//! A process fails in the middle of a move.

use bson::{Document, doc};
use mongodb::Collection;
use shardgate_testkit::{Cluster, Member, cluster, eventually, eventually_ok, shared};
use tokio::sync::{Mutex, MutexGuard};

use crate::fixture::{Fixture, cap_moves};

const DOCUMENTS: i32 = 500;

/// A collection that takes a second to move, and sole use of its cluster. It talks to the first proxy only.
async fn slow_move() -> (Fixture<'static>, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::const_new(());
    let cluster = shared!(Cluster, cluster!().separate(1, 2, 2).relayed().start());
    let turn = TURN.lock().await;
    cap_moves(cluster, 5).await;
    let mut fixture = Fixture::sharded(cluster, doc! {}).await;
    fixture.fill(DOCUMENTS, 10_000).await;
    fixture.client = cluster.proxies[0].client().await;
    fixture.proxied = fixture.client.database(fixture.db.name()).collection("c");
    (fixture, turn)
}

async fn active_migrator(cluster: &Cluster) -> &Member {
    eventually_ok("a migrator is active", || async {
        for migrator in &cluster.migrators {
            if migrator.metric("shardgate_migrator_active", &[]).await == 1.0 {
                return Ok(migrator);
            }
        }
        Err("none is")
    })
    .await
}

async fn through(proxy: &Member, fixture: &Fixture<'_>) -> Collection<Document> {
    proxy.client().await.database(fixture.db.name()).collection("c")
}

/// The shards stop hearing from a paused member, as they would once TCP gave up on its host.
fn drop_shard_connections(cluster: &Cluster) {
    cluster.shards.iter().for_each(|shard| shard.servers[0].relay().drop_connections());
}

/// Moves the collection to `s1`, with `fault` once some of it is there.
async fn move_despite(fixture: &Fixture<'_>, fault: impl Future<Output = ()>) {
    let fault = async {
        fixture.until_copying().await;
        fault.await;
    };
    tokio::join!(fixture.try_move(0, "s1"), fault).0.unwrap();
    fixture.assert_all_on(1, DOCUMENTS as u64).await;
}

#[tokio::test]
async fn a_successor_finishes_a_killed_migrators_move() {
    let (fixture, _turn) = slow_move().await;
    let migrator = active_migrator(fixture.cluster).await;
    move_despite(&fixture, async { migrator.kill() }).await;
    migrator.restart().await;
}

#[tokio::test]
async fn a_killed_proxys_last_write_arrives() {
    let (fixture, _turn) = slow_move().await;
    let proxy = &fixture.cluster.proxies[1];
    let collection = through(proxy, &fixture).await;
    move_despite(&fixture, async {
        collection.update_one(doc! { "_id": 0, "k": 0 }, doc! { "$set": { "last": true } }).await.unwrap();
        proxy.kill();
    })
    .await;
    assert_eq!(fixture.direct(1).await.count_documents(doc! { "last": true }).await.unwrap(), 1);
    proxy.restart().await;
}

#[tokio::test]
async fn a_move_starts_again_after_either_shard_restarts() {
    for shard in 0..2 {
        let (fixture, _turn) = slow_move().await;
        let concern = mongodb::options::WriteConcern::builder().journal(true).build();
        fixture
            .proxied
            .update_many(doc! {}, doc! { "$set": { "durable": 1 } })
            .write_concern(concern)
            .await
            .unwrap();
        move_despite(&fixture, fixture.cluster.shards[shard].servers[0].restart()).await;
    }
}

#[tokio::test]
async fn a_paused_proxy_delays_the_move_but_not_traffic_and_is_named() {
    let (fixture, _turn) = slow_move().await;
    let proxy = &fixture.cluster.proxies[1];
    let collection = through(proxy, &fixture).await;
    collection.count_documents(doc! {}).await.unwrap();
    move_despite(&fixture, async {
        proxy.pause();
        fixture.until_status(&proxy.address).await;
        fixture.proxied.update_many(doc! {}, doc! { "$set": { "served": true } }).await.unwrap();
        proxy.resume();
    })
    .await;
    assert_eq!(collection.count_documents(doc! { "served": true }).await.unwrap(), DOCUMENTS as u64);
}

#[tokio::test]
async fn a_write_that_outlives_its_proxy_arrives() {
    let (fixture, _turn) = slow_move().await;
    let proxy = &fixture.cluster.proxies[1];
    let collection = through(proxy, &fixture).await;
    let last = DOCUMENTS - 1;
    move_despite(&fixture, async {
        // It ends well after the proxy has been missed.
        let slow = doc! { "k": last, "$where": "sleep(4000) || true" };
        tokio::select! {
            ended = collection.update_many(slow, doc! { "$set": { "late": true } }) => panic!("{ended:?}"),
            () = fixture.until_running("update") => proxy.kill(),
        }
    })
    .await;
    assert_eq!(fixture.direct(1).await.count_documents(doc! { "late": true }).await.unwrap(), 1);
    proxy.restart().await;
}

#[tokio::test]
async fn a_proxy_that_wakes_up_fenced_writes_to_the_new_owner() {
    let (fixture, _turn) = slow_move().await;
    let proxy = &fixture.cluster.proxies[1];
    let mut sleeper = proxy.raw().await;
    sleeper.ok(fixture.db.name(), shardgate_protocol::doc! { "count" => "c" }).await;
    proxy.pause();
    drop_shard_connections(fixture.cluster);
    fixture.try_move(0, "s1").await.unwrap();

    // The request is waiting when it wakes, and the news of the move is not.
    proxy.config_relays[0].stall();
    let insert = shardgate_protocol::doc! { "insert" => "c", "documents" => [shardgate_protocol::doc! { "k" => 0 }], "$db" => fixture.db.name() };
    sleeper.send(Default::default(), &insert.into()).await.unwrap();
    proxy.resume();
    eventually("it finds its fence", || async { proxy.log().contains("fenced") }).await;
    proxy.config_relays[0].mend();
    let acknowledged = sleeper.receive().await.is_ok_and(|(_, reply)| reply.body.get_i64("n") == Some(1));

    let collection = through(proxy, &fixture).await;
    eventually_ok("it serves again", || collection.count_documents(doc! {}).into_future()).await;
    collection.insert_one(doc! { "k": 0 }).await.unwrap();
    fixture.assert_all_on(1, DOCUMENTS as u64 + 1 + u64::from(acknowledged)).await;
}

#[tokio::test]
async fn a_migrator_that_wakes_up_fenced_changes_nothing() {
    let (fixture, _turn) = slow_move().await;
    let migrator = active_migrator(fixture.cluster).await;
    move_despite(&fixture, async {
        migrator.pause();
        drop_shard_connections(fixture.cluster);
    })
    .await;
    // Whatever it was about to insert would now be a document that had been deleted.
    fixture.proxied.delete_many(doc! {}).await.unwrap();
    migrator.resume();
    eventually("it stands by", || async { migrator.metric("shardgate_migrator_active", &[]).await == 0.0 })
        .await;
    fixture.assert_all_on(1, 0).await;
}

#[tokio::test]
async fn a_hold_ends_without_the_migrator_and_the_config_store() {
    let (fixture, _turn) = slow_move().await;
    let (cluster, proxy) = (fixture.cluster, &fixture.cluster.proxies[0]);
    let migrator = active_migrator(cluster).await;
    move_despite(&fixture, async {
        // The slow write keeps the first hold that it meets from committing.
        let slow = doc! { "_id": 0, "$where": "sleep(5000) || true" };
        let slow = fixture.proxied.update_many(slow, doc! { "$set": { "slow": true } }).into_future();
        let outage = async {
            fixture.until_status("finish its writes").await;
            migrator.pause();
            cluster.config_nodes[0].pause();
            let served = fixture.proxied.update_many(doc! { "_id": 1 }, doc! { "$set": { "served": true } });
            assert_eq!(served.await.unwrap().modified_count, 1);
            cluster.config_nodes[0].resume();
            migrator.resume();
        };
        tokio::join!(slow, outage).0.unwrap();
    })
    .await;
    let marked = doc! { "$or": [{ "slow": true }, { "served": true }] };
    assert_eq!(through(proxy, &fixture).await.count_documents(marked).await.unwrap(), 2);
}

#[tokio::test]
async fn a_server_that_is_declared_dead_no_longer_holds_up_fencing() {
    let cluster = cluster!().shards(3).separate(1, 2, 1).start().await;
    let mut fixture = Fixture::sharded(&cluster, doc! {}).await;
    fixture.fill(10, 0).await;
    fixture.client = cluster.proxies[0].client().await;
    fixture.proxied = through(&cluster.proxies[0], &fixture).await;
    let bystander = &cluster.shards[2].servers[0];
    bystander.kill();
    cluster.proxies[1].kill();
    let declare = async {
        fixture.until_status("declareServerDead").await;
        assert_eq!(fixture.count_on(1).await, 0);
        let declare = doc! { "declareServerDead": bystander.address() };
        fixture.client.database("admin").run_command(declare).await.unwrap();
    };
    tokio::join!(fixture.try_move(0, "s1"), declare).0.unwrap();
    fixture.assert_all_on(1, 10).await;
}
