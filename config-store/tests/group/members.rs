use futures::FutureExt;
use futures::future::try_join_all;
use shardgate_config_store::catalog::{MemberChange, OperationChange, Role, Scope, Version};
use shardgate_config_store::question::{Answer, Barrier, Notes, Question, WaitsFor};
use shardgate_config_store::{Client, Node, NodeOptions, Security};
use shardgate_protocol::{Code, Id, doc};

use crate::support::{Group, eventually, mark, marks, soon};

fn barrier(version: Version) -> Barrier {
    Barrier { version, scopes: vec![Scope::Cluster], waits_for: WaitsFor::Writes, notes: None }
}

#[tokio::test]
async fn a_node_on_its_own_keeps_its_catalog_at_a_new_port() {
    let dir = tempfile::tempdir().unwrap();
    let mut clusters = Vec::new();
    for round in 0..2 {
        let (listen, security) = ("127.0.0.1:0".into(), Security::default());
        let options = NodeOptions { listen, peers: vec![], dir: dir.path().into(), security };
        let node = soon(Node::start(options, &Default::default())).await.unwrap();
        assert!(node.is_ready());
        let client = Client::new(vec![node.address().to_string()], Security::default());
        client.propose(mark(round)).await.unwrap();
        let catalog = client.read().await.unwrap();
        assert_eq!(marks(&catalog), Vec::from_iter(0..=round));
        assert_eq!(client.nodes().await.unwrap()[0].address, node.address().to_string());
        clusters.push(catalog.cluster);
        node.stop().await;
    }
    assert_eq!(clusters[0], clusters[1]);
    assert_ne!(clusters[0], Id::default());
}

#[tokio::test]
async fn a_member_waits_for_the_store_and_then_follows_it() {
    let mut group = Group::plan(3, Security::default());
    let client = group.client();
    let (joined, ()) = tokio::join!(soon(client.join(Role::Proxy, "here".into())), group.start_all());
    let (member, _questions) = joined.unwrap();
    assert_eq!(member.catalog().members[&member.id()].address, "here");

    let version = member.propose(mark(1)).await.unwrap();
    assert_eq!(member.catalog().version, version);
    client.propose(mark(2)).await.unwrap();
    assert_eq!(member.sync().await.unwrap(), client.read().await.unwrap());
    assert_eq!(marks(&member.catalog()), [1, 2]);
    let current = vec![(member.id(), version + 1)];
    eventually(async || (member.connected().await.unwrap() == current).then_some(())).await;
}

#[tokio::test]
async fn a_refusal_is_the_catalogs_own_and_changes_nothing() {
    let group = Group::start(1).await;
    let (member, _questions) = group.join(Role::Proxy).await;
    let before = member.catalog();
    let change = vec![mark(1), OperationChange::Finish { id: Id::random(), reply: doc! {} }.into()];
    let expected = before.apply(&change.clone().into()).unwrap_err();
    assert_eq!(member.propose(change).await.unwrap_err(), expected);
    assert_eq!(member.sync().await.unwrap(), before);
}

#[tokio::test]
async fn a_removed_member_learns_it_and_can_change_nothing() {
    let group = Group::start(1).await;
    let (member, _questions) = group.join(Role::Migrator).await;
    assert!(member.removed().now_or_never().is_none());
    group.client().propose(MemberChange::Leave(member.id())).await.unwrap();
    assert_eq!(member.propose(mark(1)).await.unwrap_err().code, Code::ILLEGAL_OPERATION);
    soon(member.removed()).await;
    assert!(marks(&group.client().read().await.unwrap()).is_empty());
}

#[tokio::test]
async fn a_barrier_waits_for_each_proxy_to_pass_or_leave() {
    let group = Group::start(1).await;
    let (migrator, _questions) = group.join(Role::Migrator).await;
    let (passing, mut asked_of_passing) = group.join(Role::Proxy).await;
    let (leaving, mut asked_of_leaving) = group.join(Role::Proxy).await;
    let version = migrator.propose(mark(1)).await.unwrap();
    let proxies = [passing.id(), leaving.id()];
    let waiting = tokio::spawn(async move {
        try_join_all(proxies.map(|proxy| migrator.ask(proxy, Question::Barrier(barrier(version))))).await
    });

    let notes = Notes { anything: true, ..Notes::default() };
    let asked = soon(asked_of_passing.next()).await.unwrap();
    assert!(passing.catalog().version >= version);
    asked.answer(Answer::Passed(Some(notes.clone())));
    let _unanswered = soon(asked_of_leaving.next()).await.unwrap();
    passing.sync().await.unwrap();
    assert!(!waiting.is_finished());
    leaving.leave().await;
    let answers = soon(waiting).await.unwrap().unwrap();
    assert!(matches!(&answers[..], [Some(Answer::Passed(Some(given))), None] if *given == notes));
}

#[tokio::test]
async fn a_question_is_asked_until_it_is_answered() {
    let mut group = Group::start(3).await;
    let (asker, _questions) = group.join(Role::Migrator).await;
    let (proxy, mut questions) = group.join(Role::Proxy).await;
    let proxy_id = proxy.id();
    let answer = tokio::spawn(async move { asker.ask(proxy_id, Question::Written).await });

    drop(soon(questions.next()).await.unwrap());
    let second = soon(questions.next()).await.unwrap();
    group.stop(group.leader().await).await;
    soon(second.cancelled()).await;
    tokio::spawn(async move {
        while let Some(asked) = questions.next().await {
            asked.answer(Answer::Reply(doc! { "ok" => 1 }));
        }
    });
    assert!(matches!(soon(answer).await.unwrap(), Ok(Some(Answer::Reply(reply))) if reply.flag("ok")));
}

#[tokio::test]
async fn giving_up_on_a_question_withdraws_it() {
    let group = Group::start(1).await;
    let (member, mut questions) = group.join(Role::Proxy).await;
    let asked = tokio::select! {
        _ = member.ask(member.id(), Question::Written) => panic!("nobody answered"),
        asked = soon(questions.next()) => asked.unwrap(),
    };
    soon(asked.cancelled()).await;
    assert!(member.ask(Id::random(), Question::Written).await.unwrap().is_none());
}

#[tokio::test]
async fn a_member_that_vanishes_stays_listed_but_not_connected() {
    let group = Group::start(1).await;
    drop(group.join(Role::Proxy).await);
    group.until_metric(0, "members_silent", |silent| silent == 1).await;
    assert_eq!(group.client().read().await.unwrap().members.len(), 1);
    assert_eq!(group.client().connected().await.unwrap(), []);
}

#[tokio::test]
async fn an_idle_node_lets_its_thread_sleep() {
    let _group = Group::start(1).await;
    let runtime = tokio::runtime::Handle::current().metrics();
    let parked = runtime.worker_park_count(0);
    eventually(async || (runtime.worker_park_count(0) > parked + 10).then_some(())).await;
}
