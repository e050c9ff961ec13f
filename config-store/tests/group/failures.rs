use futures::FutureExt;
use futures::future::join_all;
use shardgate_config_store::catalog::Role;
use shardgate_config_store::{NodeOptions, is_unavailable};
use tokio_util::sync::CancellationToken;

use crate::support::{Group, assert_refused, mark, marks, soon};

#[tokio::test]
async fn each_proposal_applies_once_while_leaders_come_and_go() {
    let mut group = Group::start(3).await;
    let (member, _questions) = group.join(Role::Migrator).await;
    let (bystander, _questions) = group.join(Role::Proxy).await;
    let start = member.sync().await.unwrap().version;
    let done = CancellationToken::new();
    let proposing = (0..4).map(async |_| {
        let mut versions = Vec::new();
        while !done.is_cancelled() {
            versions.push(member.propose(mark(0)).await.unwrap());
        }
        versions
    });
    let failing = async {
        for _ in 0..4 {
            let leader = group.leader().await;
            let goal = group.metric(leader, "catalog_version") + 10;
            group.until_metric(leader, "catalog_version", |version| version >= goal).await;
            group.stop(leader).await;
            group.leader().await;
            group.start_node(leader).await;
            group.until_metric(leader, "catalog_version", |version| version >= goal).await;
        }
        done.cancel();
    };
    let mut versions = tokio::join!(join_all(proposing), failing).0.concat();
    versions.sort();
    let catalog = group.client().read().await.unwrap();
    assert_eq!(versions, Vec::from_iter(start + 1..=catalog.version));
    assert_eq!(bystander.sync().await.unwrap(), catalog);
}

#[tokio::test]
async fn without_a_majority_nothing_is_decided_and_members_keep_their_catalog() {
    let mut group = Group::start(3).await;
    let (member, _questions) = group.join(Role::Proxy).await;
    member.propose(mark(1)).await.unwrap();
    let leader = group.leader().await;
    for follower in [(leader + 1) % 3, (leader + 2) % 3] {
        group.stop(follower).await;
    }
    let client = group.client();
    let (proposed, synced, read) = tokio::join!(member.propose(mark(2)), member.sync(), client.read());
    assert!(
        [proposed.err(), synced.err(), read.err()].iter().all(|e| e.as_ref().is_some_and(is_unavailable))
    );
    assert!(!group.node(leader).is_ready());
    assert_eq!(marks(&member.catalog()), [1]);

    group.stop_all().await;
    group.start_all().await;
    member.propose(mark(3)).await.unwrap();
    assert!(matches!(marks(&member.catalog())[..], [1, 3] | [1, 2, 3]));
}

#[tokio::test]
async fn a_node_that_missed_a_purged_log_gets_a_snapshot() {
    let mut group = Group::start(3).await;
    let (idle, _questions) = group.join(Role::Proxy).await;
    let absent = (group.leader().await + 1) % 3;
    group.stop(absent).await;
    let client = group.client();
    for round in 0..43 {
        let proposals = (0..100).map(|number| client.propose(mark(100 * round + number)));
        assert!(join_all(proposals).await.iter().all(Result::is_ok));
    }
    // Its last proposal is older than any that the store remembers.
    idle.propose(mark(-1)).await.unwrap();
    group.start_node(absent).await;
    group.settles_on(&[0, 1, 2]).await;
    group.until_metric(absent, "snapshot_index", |index| index > 0).await;

    group.stop_all().await;
    assert_eq!(shardgate_config_store::backup::salvage(&group.dir(absent)).unwrap(), *idle.catalog());
    group.start_all().await;
    assert_eq!(group.client().read().await.unwrap(), idle.catalog());
}

#[tokio::test]
async fn a_member_ignores_a_store_of_another_cluster() {
    let mut group = Group::start(1).await;
    let (member, _questions) = group.join(Role::Proxy).await;
    let before = member.catalog();
    group.stop(0).await;
    group.start_with(0, NodeOptions { dir: group.dir(1), ..group.options(0) }).await.unwrap();
    for number in 0..5 {
        group.client().propose(mark(number)).await.unwrap();
    }
    assert_refused(member.propose(mark(9)).await, "belongs to another cluster");
    assert_eq!(member.catalog(), before);
    assert!(member.removed().now_or_never().is_none());

    group.stop(0).await;
    group.start_node(0).await;
    member.propose(mark(7)).await.unwrap();
    assert_eq!(marks(&member.catalog()), [7]);
}

#[tokio::test]
async fn a_member_that_is_ahead_of_the_store_is_removed() {
    let mut group = Group::start(1).await;
    let (member, _questions) = group.join(Role::Proxy).await;
    group.stop(0).await;
    group.copy_dir(0, 1);
    group.start_node(0).await;
    member.propose(mark(1)).await.unwrap();
    group.stop(0).await;

    // The old copy overtakes the member's version before the member finds it.
    let old = NodeOptions { dir: group.dir(1), peers: vec![], ..group.options(1) };
    group.start_with(1, old.clone()).await.unwrap();
    let elsewhere = shardgate_config_store::Client::new(vec![group.address(1)], Default::default());
    for number in 2..5 {
        elsewhere.propose(mark(number)).await.unwrap();
    }
    group.stop(1).await;
    group.start_with(0, NodeOptions { listen: group.address(0), ..old }).await.unwrap();

    soon(member.removed()).await;
    assert_eq!(marks(&member.catalog()), [1]);
    assert_refused(member.propose(mark(5)).await, "no longer part of the cluster");
}

#[tokio::test]
async fn a_follower_with_an_old_copy_of_its_directory_catches_up() {
    let mut group = Group::start(3).await;
    let follower = (group.leader().await + 1) % 3;
    group.settles_on(&[0, 1, 2]).await;
    group.stop(follower).await;
    group.copy_dir(follower, 3);
    group.start_node(follower).await;
    group.client().propose(mark(1)).await.unwrap();
    group.settles_on(&[0, 1, 2]).await;
    group.wipe(follower).await;
    group.copy_dir(3, follower);
    group.start_node(follower).await;
    group.settles_on(&[0, 1, 2]).await;
}
