//! On a server that held data before Shardgate came, a document written past the proxy is never destroyed.

use bson::{Document, doc};
use shardgate_testkit::{Cluster, Deployment, cluster, eventually, shared};

use crate::fidelity::store_awkward_documents;
use crate::fixture::{Fixture, all, cap_moves, sorted};

async fn start() -> Cluster {
    let (old, new) = tokio::join!(Deployment::standalone(), Deployment::standalone());
    old.client().await.database("legacy").collection("c").insert_one(doc! {}).await.unwrap();
    let cluster = cluster!().start_on(vec![old, new]).await;
    cap_moves(&cluster, 8).await;
    cluster
}

async fn adopted() -> &'static Cluster {
    shared!(Cluster, start())
}

#[tokio::test]
async fn awkward_documents_are_recognised_as_copies() {
    let fixture = Fixture::sharded(adopted().await, doc! {}).await;
    let before = store_awkward_documents(&fixture).await;
    fixture.try_move(0, "s1").await.unwrap();
    assert!(sorted(fixture.stored(1).await) == before);
    fixture.assert_all_on(1, 8).await;
}

#[tokio::test]
async fn a_direct_write_that_races_the_deletion_of_its_document_survives() {
    let caseless = doc! { "collation": { "locale": "en", "strength": 2 } };
    // Sole use of a server, as its deletes are made to wait.
    let cluster = start().await;
    let fixture = Fixture::sharded(&cluster, caseless).await;
    let documents = (0..10).map(|n| doc! { "_id": format!("Id{n}"), "k": n, "price": 1.25, "name": "a" });
    fixture.proxied.insert_many(documents).await.unwrap();
    let (admin, direct) = (cluster.shards[0].client().await.database("admin"), fixture.direct(0).await);
    let fail_point = |mode| doc! { "configureFailPoint": "hangDuringBatchRemove", "mode": mode };
    admin.run_command(fail_point("alwaysOn")).await.unwrap();
    let race = async {
        fixture.until_running("remove").await;
        direct.update_one(doc! { "k": 1 }, doc! { "$set": { "price": 1.5 } }).await.unwrap();
        direct.update_one(doc! { "k": 2 }, doc! { "$set": { "name": "A" } }).await.unwrap();
        admin.run_command(fail_point("off")).await.unwrap();
    };
    tokio::join!(fixture.try_move(0, "s1"), race).0.unwrap();
    assert_eq!(Vec::from_iter(all(&direct).await.iter().map(|it| it.get_i32("k").unwrap())), [1, 2]);
    assert_eq!(fixture.proxied.count_documents(doc! {}).await.unwrap(), 10);
}

#[tokio::test]
async fn direct_writes_during_a_move_either_arrive_or_stay() {
    let fixture = Fixture::sharded(adopted().await, doc! {}).await;
    fixture.fill(600, 10_000).await;
    let (direct, moved, mut written) = (fixture.direct(0).await, std::cell::Cell::new(false), Vec::new());
    let write = async {
        for n in (0..).take_while(|_| !moved.get()) {
            let id = n * 37 % 600;
            let update =
                direct.update_one(doc! { "_id": id }, doc! { "$push": { "direct": n } }).await.unwrap();
            written.extend((update.matched_count == 1).then_some(n));
            direct.insert_one(doc! { "_id": 1000 + n, "k": id, "direct": [-1 - n] }).await.unwrap();
            written.push(-1 - n);
        }
    };
    tokio::join!(write, async { moved.set(fixture.try_move(0, "s1").await.map(|_| true).unwrap()) });

    let (left, arrived) = (all(&direct).await, all(&fixture.direct(1).await).await);
    let marks = |document: &Document| document.get_array("direct").cloned().unwrap_or_default();
    let mut kept = sorted(Vec::from_iter(
        left.iter().chain(&arrived).flat_map(marks).map(|mark| mark.as_i32().unwrap()),
    ));
    kept.dedup();
    assert_eq!(kept, sorted(written));
    assert!(left.iter().all(|document| document.contains_key("direct")), "an untouched copy was left");
    assert_eq!(fixture.proxied.count_documents(doc! { "_id": { "$lt": 600 } }).await.unwrap(), 600);

    // With the strays gone, the range can come back.
    direct.delete_many(doc! {}).await.unwrap();
    eventually("the range returns", || async { fixture.try_move(0, "s0").await.is_ok() }).await;
    fixture.assert_all_on(0, arrived.len() as u64).await;
}
