//! Discovery, read preferences and failover.

use std::time::Duration;

use shardgate_backend::{Login, Options, ReadPreference, SendError, Tenure};
use shardgate_protocol::{Code, doc};
use shardgate_testkit::{Deployment, eventually, eventually_ok};

use crate::{Member, ping};

#[tokio::test]
async fn one_seed_leads_to_the_set_and_through_its_elections() {
    let set = Deployment::replica_set(3).await;
    let seed = format!("mongodb://{}/", set.servers[2].address());
    let member =
        Member::new(&seed, Options { selection_timeout: shardgate_testkit::PATIENCE, ..Options::default() });
    let first = member.shard.primary().await.unwrap();
    assert_eq!(first.address(), set.primary().await.address());
    assert_eq!(member.shard.servers().await.unwrap().len(), 3);

    let secondary = ReadPreference::parse(doc! { "mode" => "secondary" }.doc()).unwrap();
    let chosen = member.shard.select(&secondary).await.unwrap();
    assert!(chosen.run(doc! { "hello" => 1, "$db" => "admin" }).await.unwrap().flag("secondary"));

    let impatient =
        Member::new(&seed, Options { selection_timeout: Duration::from_millis(200), ..Options::default() });
    eventually_ok("it finds the primary", || impatient.shard.run(ping())).await;
    let nowhere =
        ReadPreference::parse(doc! { "mode" => "secondary", "tags" => [doc! { "dc" => "moon" }] }.doc())
            .unwrap();
    assert_eq!(
        impatient.shard.select(&nowhere).await.err().unwrap().code,
        Code::FAILED_TO_SATISFY_READ_PREFERENCE
    );

    set.step_down().await;
    eventually("the old primary is passed over", || async { !first.is_primary() }).await;
    let insert = doc! { "insert" => "c", "documents" => [doc! {}], "$db" => "app" };
    member.shard.write(insert.clone()).await.unwrap();

    let second = member.shard.primary().await.unwrap();
    set.servers.iter().find(|server| server.address() == second.address()).unwrap().kill();
    eventually("its death is noticed", || async { !second.is_primary() }).await;
    member.shard.write(insert).await.unwrap();
    assert_eq!(
        member.shard.run(doc! { "count" => "c", "$db" => "app" }).await.unwrap().get_i64("n"),
        Some(2)
    );
}

#[tokio::test]
async fn nothing_is_sent_in_a_tenure_that_a_restart_or_an_election_has_ended() {
    let (standalone, set) = tokio::join!(Deployment::standalone(), Deployment::replica_set(1));
    let insert = doc! { "insert" => "c", "documents" => [doc! {}], "writeConcern" => doc! { "j" => true }, "$db" => "app" };
    for deployment in [standalone, set] {
        let member = Member::new(&deployment.uri(), Options::default());
        let current = async || member.shard.primary().await.map(Tenure::of);
        let write = async |tenure: &Tenure| tenure.send(&Login::own(), &insert.clone().into(), None).await;
        let first = eventually_ok("it has a primary", current).await;
        assert!(write(&first).await.unwrap().flag("ok"));
        if deployment.set.is_some() {
            member
                .shard
                .run(doc! { "replSetStepDown" => 1, "force" => true, "$db" => "admin" })
                .await
                .unwrap();
        } else {
            deployment.servers[0].restart().await;
        }
        eventually("the next tenure takes a write", || async {
            let Ok(next) = current().await else { return false };
            next.reign != first.reign && write(&next).await.is_ok_and(|reply| reply.flag("ok"))
        })
        .await;
        assert!(matches!(write(&first).await, Err(SendError::NotSent(_))));
        assert_eq!(member.shard.read_all(doc! { "find" => "c", "$db" => "app" }).await.unwrap().len(), 2);
    }
}
