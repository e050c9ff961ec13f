use shardgate_config_store::catalog::Role;
use shardgate_config_store::{Client, NodeOptions, Security};

use crate::support::{Group, assert_refused, mark, marks, soon};

#[tokio::test]
async fn one_node_grows_to_three_and_its_members_outlive_it() {
    let mut group = Group::plan(1, Security::default());
    let alone = NodeOptions { peers: vec![], ..group.options(0) };
    group.start_with(0, alone.clone()).await.unwrap();
    let client = group.client();
    let (member, _questions) = group.join(Role::Proxy).await;
    member.propose(mark(1)).await.unwrap();

    group.size = 3;
    for node in [1, 2] {
        group.start_node(node).await;
        assert!(!group.node(node).is_ready());
        client.add_node(&group.address(node)).await.unwrap();
    }
    client.add_node(&group.address(2)).await.unwrap();
    member.propose(mark(2)).await.unwrap();
    group.stop(0).await;
    member.propose(mark(3)).await.unwrap();
    assert_eq!(marks(&member.catalog()), [1, 2, 3]);

    group.start_with(0, alone).await.unwrap();
    group.settles_on(&[0, 1, 2]).await;
}

#[tokio::test]
async fn one_address_finds_the_leader_unless_discovery_is_off() {
    let group = Group::start(3).await;
    let follower = vec![group.address((group.leader().await + 1) % 3)];
    Client::new(follower.clone(), Security::default()).propose(mark(1)).await.unwrap();
    assert_refused(Client::without_discovery(follower, Security::default()).read().await, "not the leader");
}

#[tokio::test]
async fn a_dead_node_is_replaced_and_the_leader_can_be_removed() {
    let mut group = Group::start(3).await;
    let client = group.client();
    client.propose(mark(1)).await.unwrap();
    group.settles_on(&[0, 1, 2]).await;
    group.stop(0).await;
    assert_refused(client.remove_node(&group.address(1)).await, "without a majority");
    assert_refused(client.add_node(&group.address(3)).await, "can't add");
    assert_refused(client.remove_node(&group.address(3)).await, "has no node at");

    let peers = vec![group.address(1), group.address(2), group.address(3)];
    group.start_with(3, NodeOptions { peers: peers.clone(), ..group.options(3) }).await.unwrap();
    client.replace_node(&group.address(0), &group.address(3)).await.unwrap();
    group.settles_on(&[1, 2, 3]).await;
    // A node restarts with the addresses that it had, or with the group's present ones.
    group.stop(1).await;
    group.start_node(1).await;
    group.stop(2).await;
    group.start_with(2, NodeOptions { peers, ..group.options(2) }).await.unwrap();
    group.start_node(0).await;
    assert_refused(client.add_node(&group.address(0)).await, "start it with an empty directory");

    let mut remaining = vec![1, 2, 3];
    for _ in 0..2 {
        let leader = group.leader().await;
        client.remove_node(&group.address(leader)).await.unwrap();
        remaining.retain(|node| *node != leader);
        group.stop(leader).await;
        client.propose(mark(2)).await.unwrap();
    }
    assert_refused(client.remove_node(&group.address(remaining[0])).await, "last node");
    assert_eq!(marks(&client.read().await.unwrap()), [1, 2, 2]);
}

#[tokio::test]
async fn an_emptied_node_has_no_vote_until_it_has_the_catalog() {
    let mut group = Group::start(3).await;
    group.settles_on(&[0, 1, 2]).await;
    group.stop(2).await;
    group.client().propose(mark(1)).await.unwrap();
    // Now only node 1 has the change. If node 0 could vote, node 2 would lead without it.
    group.stop(1).await;
    group.wipe(0).await;
    group.start_node(0).await;
    group.start_node(2).await;
    assert_refused(group.client().read().await, "not yet part of a group");

    group.start_node(1).await;
    group.settles_on(&[0, 1, 2]).await;
    group.stop(1).await;
    assert_eq!(marks(&group.client().read().await.unwrap()), [1]);
}

#[tokio::test]
async fn a_restarted_node_knows_its_group_from_the_first_moment() {
    let mut group = Group::start(3).await;
    group.settles_on(&[0, 1, 2]).await;
    group.stop_all().await;
    group.start_node(0).await;
    assert_eq!(group.metric(0, "voters"), 3);
}

#[tokio::test]
async fn a_directory_is_refused_under_other_addresses() {
    let mut group = Group::start(3).await;
    group.settles_on(&[0, 1, 2]).await;
    group.stop_all().await;
    let [own, second, spare] = [0, 1, 3].map(|node| group.address(node));
    for (peers, reason) in [
        (vec![], "belongs to the group"),
        (vec![own.clone()], "belongs to the group"),
        (vec![own.clone(), second.clone(), spare.clone()], "belongs to the group"),
        (vec![second, spare], "must include this node's own address"),
        (vec![own.clone(), own.clone()], "twice"),
        (vec![own, "no-port".into()], "expected host:port"),
    ] {
        assert_refused(group.start_with(0, NodeOptions { peers, ..group.options(0) }).await, reason);
    }
    let swapped = NodeOptions { dir: group.dir(1), ..group.options(0) };
    assert_refused(group.start_with(0, swapped).await, "belongs to the node at");
    group.start_all().await;
    soon(group.client().read()).await.unwrap();
}
