//! Replica-set shards behind two proxies, with authentication and TLS throughout.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::time::Duration;

use bson::{Document, doc};
use mongodb::options::{ReadPreference, SelectionCriteria};
use mongodb::{Client, Collection};
use shardgate_protocol::{Code, Id};
use shardgate_testkit::{
    Access, Cluster, Deployment, MongodOptions, cluster, eventually, mongodb_version, shared,
};
use tokio::sync::Mutex;

use crate::fixture::{assert_refused, find_id, first_batch, json, spread_database, with_least_roles};

/// `s0` has one member and `s1` three. For one test at a time.
async fn replicated() -> (&'static Cluster, impl Drop) {
    static TURN: Mutex<()> = Mutex::const_new(());
    let start = async {
        let set = |index, members| {
            let (access, version) = (Access { auth: true, tls: true }, mongodb_version(index));
            Deployment::start(MongodOptions { members, access, version, ..MongodOptions::default() })
        };
        let (small, large) = tokio::join!(set(0, 1), set(1, 3));
        with_least_roles(cluster!().tls().separate(1, 2, 1), vec![small, large]).await
    };
    (shared!(Cluster, start), TURN.lock().await)
}

fn collection(client: &Client, db: &str) -> Collection<Document> {
    client.database(db).collection("c")
}

#[tokio::test]
async fn a_primarys_death_or_resignation_is_only_a_pause() {
    let (cluster, _turn) = replicated().await;
    let collection = collection(&cluster.client().await, &spread_database(cluster, "failover").await);
    let (done, stop) = (AtomicI32::new(0), AtomicBool::new(false));
    let counting = async {
        while !stop.load(SeqCst) {
            collection.update_one(doc! { "_id": 9 }, doc! { "$inc": { "n": 1 } }).await.unwrap();
            let count = done.fetch_add(1, SeqCst) + 1;
            assert_eq!(
                collection.find_one(doc! { "_id": 9 }).await.unwrap().unwrap().get_i32("n").unwrap(),
                count
            );
        }
    };
    let progress = async || {
        let before = done.load(SeqCst);
        eventually("writes go on", || async { done.load(SeqCst) > before + 5 }).await;
    };
    let faults = async {
        progress().await;
        cluster.shards[1].step_down().await;
        progress().await;
        let primary = cluster.shards[1].primary().await;
        primary.kill();
        progress().await;
        stop.store(true, SeqCst);
        primary.restart().await;
        let admin = primary.client().await.database("admin");
        let is_secondary = || async {
            admin
                .run_command(doc! { "hello": 1 })
                .await
                .is_ok_and(|hello| hello.get_bool("secondary").unwrap_or(false))
        };
        eventually("it rejoins", is_secondary).await;
    };
    tokio::join!(counting, faults);
}

#[tokio::test]
async fn a_session_reads_its_own_writes_from_secondaries_through_another_proxy() {
    let (cluster, _turn) = replicated().await;
    let db = spread_database(cluster, "causal").await;
    let (writer, reader) = (cluster.proxies[0].client().await, cluster.proxies[1].client().await);
    let secondary = || SelectionCriteria::from(ReadPreference::SecondaryPreferred { options: None });
    let (written, read) = (collection(&writer, &db), collection(&reader, &db));
    let only_secondary = SelectionCriteria::from(ReadPreference::Secondary { options: None });
    assert!(read.find_one(doc! { "_id": 9 }).selection_criteria(only_secondary).await.unwrap().is_some());
    // That read fixed the time which secondaries must have reached, and one that is stopped never would.
    let everywhere = mongodb::options::WriteConcern::nodes(3);
    written.insert_one(doc! { "_id": 19 }).write_concern(everywhere).await.unwrap();

    let replicate = async |mode: &str| {
        let primary = cluster.shards[1].primary().await.address();
        for server in cluster.shards[1].servers.iter().filter(|server| server.address() != primary) {
            let stop = shardgate_protocol::doc! { "configureFailPoint" => "rsSyncApplyStop", "mode" => mode };
            server.raw().await.ok("admin", stop).await;
        }
    };
    replicate("alwaysOn").await;
    let (mut writing, mut reading) =
        (writer.start_session().await.unwrap(), reader.start_session().await.unwrap());
    // A secondary that was already waiting for its next batch applies that one.
    let mut id = 20;
    loop {
        let unreplicated = mongodb::options::WriteConcern::nodes(1);
        written
            .insert_one(doc! { "_id": id })
            .write_concern(unreplicated)
            .session(&mut writing)
            .await
            .unwrap();
        tokio::time::sleep(Duration::from_millis(100)).await;
        let stale =
            read.find_one(doc! { "_id": id }).selection_criteria(secondary()).await.unwrap().is_none();
        if stale && id > 22 {
            break;
        }
        id += 1;
    }
    written.insert_one(doc! { "_id": -1 }).session(&mut writing).await.unwrap();
    reading.advance_operation_time(writing.operation_time().unwrap());

    let waiting = read
        .find_one(doc! { "_id": id })
        .selection_criteria(secondary())
        .max_time(Duration::from_millis(300));
    let error = waiting.session(&mut reading).await.unwrap_err();
    assert!(error.to_string().contains("MaxTimeMSExpired"), "{error}");
    replicate("off").await;
    let both = read.count_documents(doc! { "_id": { "$in": [-1, id] } }).selection_criteria(secondary());
    assert_eq!(both.session(&mut reading).await.unwrap(), 2);
}

#[tokio::test]
async fn read_preferences_follow_tags_and_write_concerns_reach_the_set() {
    let (cluster, _turn) = replicated().await;
    let (db, primary) = (spread_database(cluster, "tagged").await, cluster.shards[1].primary().await);
    let tagged = cluster.shards[1].servers.iter().find(|it| it.address() != primary.address()).unwrap();
    let admin = primary.client().await.database("admin");
    let mut reply = admin.run_command(doc! { "replSetGetConfig": 1 }).await.unwrap();
    let config = reply.get_document_mut("config").unwrap();
    config.insert("version", config.get_i32("version").unwrap() + 1);
    let mut members =
        config.get_array_mut("members").unwrap().iter_mut().filter_map(|it| it.as_document_mut());
    members
        .find(|it| it.get_str("host").unwrap() == tagged.address())
        .unwrap()
        .insert("tags", doc! { "use": "reports" });
    admin.run_command(doc! { "replSetReconfig": &*config }).await.unwrap();

    let mut client = cluster.raw().await;
    let insert = |id, w| {
        json(&format!(r#"{{"insert": "c", "documents": [{{"_id": {id}}}], "writeConcern": {{"w": {w}}}}}"#))
    };
    client.ok(&db, insert(20, 3)).await;
    assert_refused(&client.run(&db, insert(21, 4)).await, Code::UNSATISFIABLE_WRITE_CONCERN, "");
    let mut direct = tagged.raw().await;
    direct.ok(&db, json(r#"{"profile": 2}"#)).await;
    let preference = json(
        r#"{"mode": "nearest", "tags": [{"use": "none"}, {"use": "reports"}], "maxStalenessSeconds": 90}"#,
    );
    for _ in 0..10 {
        assert_eq!(
            first_batch(&client.ok(&db, find_id(20).with("$readPreference", &preference)).await).len(),
            1
        );
    }
    let served = json(r#"{"count": "system.profile", "query": {"command.filter._id": 20}}"#);
    assert_eq!(direct.ok(&db, served.with("$readPreference", &preference)).await.get_i64("n"), Some(10));
}

#[tokio::test]
async fn transactions_are_limited_and_a_dead_proxys_are_aborted() {
    let (cluster, _turn) = replicated().await;
    let db = spread_database(cluster, "transactions").await;
    let proxy = cluster.spawn_member("proxy", &["--max-transactions", "1"]);
    proxy.ready().await;
    let begin = || {
        let update = r#"{"update": "c", "updates": [{"q": {"_id": 1}, "u": {"n": 1}}], "startTransaction": true, "autocommit": false}"#;
        json(update).with("txnNumber", 1_i64).with("lsid", shardgate_protocol::doc! { "id" => Id::random() })
    };
    let mut client = proxy.raw().await;
    client.ok(&db, begin()).await;
    assert_refused(&client.run(&db, begin()).await, Code::TEMPORARILY_UNAVAILABLE, "limit of 1 transactions");

    // The move has to fence the proxy, with the least roles, and end another user's transaction.
    proxy.kill();
    cluster.move_chunk(&format!("{db}.c"), doc! { "_id": 1 }, "s1").await;
    assert_eq!(first_batch(&cluster.raw().await.ok(&db, find_id(1)).await), [json(r#"{"_id": 1}"#)]);
}

#[tokio::test]
async fn a_shard_that_hangs_or_dies_holds_up_no_other() {
    let (cluster, _turn) = replicated().await;
    let (db, sick) = (spread_database(cluster, "isolated").await, &cluster.shards[0].servers[0]);
    sick.pause();
    let mut stuck = Vec::new();
    for _ in 0..80 {
        let mut client = cluster.raw().await;
        client
            .send(Default::default(), &find_id(1).with("comment", "alone").with("$db", &db).into())
            .await
            .unwrap();
        stuck.push(client);
    }
    let mut client = cluster.raw().await;
    for id in [20, 21] {
        client.ok(&db, shardgate_protocol::doc! { "insert" => "c", "documents" => [shardgate_protocol::doc! { "_id" => id }] }).await;
        assert_eq!(first_batch(&client.ok(&db, find_id(id)).await).len(), 1);
        sick.kill();
    }
    drop(stuck);
    sick.restart().await;
    assert!(collection(&cluster.client().await, &db).find_one(doc! { "_id": 1 }).await.unwrap().is_some());
}
