//! The records that keep a member, or a whole cluster, off a server.

use futures::future::join_all;
use shardgate_backend::Options;
use shardgate_backend::records::decision::{self, Verdict};
use shardgate_backend::records::fence;
use shardgate_backend::records::identity::{self, Identity};
use shardgate_protocol::{Id, doc};
use shardgate_testkit::eventually;

use crate::{Member, ping, standalone};

#[tokio::test]
async fn a_fenced_member_closes_every_connection() {
    let uri = standalone().await.uri();
    let (victim, fencer) = (Member::new(&uri, Options::default()), Member::new(&uri, Options::default()));
    victim.shard.run(ping()).await.unwrap();
    let server = fencer.shard.primary().await.unwrap();
    assert_eq!(server.presence(victim.id).await.unwrap().connections, 2, "the monitor's and a pooled one");

    fence::write(&fencer.shard, victim.id).await.unwrap();
    assert!(fence::is_visible(&server, victim.id).await.unwrap());
    eventually("its connections are gone", || async {
        server.presence(victim.id).await.unwrap().connections == 0
    })
    .await;
    victim.backends.fenced().await;
    assert!(victim.shard.run(ping()).await.unwrap_err().message.contains("fenced"));
}

#[tokio::test]
async fn a_server_is_used_only_as_the_shard_that_it_records() {
    let uri = standalone().await.uri();
    let ours = Identity { cluster: Id::random(), shard: "s".into() };
    let member_of = |cluster| Member::new(&uri, Options { cluster: Some(cluster), ..Options::default() });
    let member = member_of(ours.cluster);
    assert!(member.shard.run(ping()).await.unwrap_err().message.contains("no identity record"));

    let probe = member.backends.probe(&uri);
    assert_eq!(identity::claim(&probe, &ours).await.unwrap(), ours);
    let theirs = Identity { cluster: Id::random(), shard: "s".into() };
    assert_eq!(identity::claim(&probe, &theirs).await.unwrap(), ours);
    member_of(ours.cluster).shard.run(ping()).await.unwrap();
    let error = member_of(theirs.cluster).shard.run(ping()).await.unwrap_err();
    assert!(error.message.contains(&format!("it is shard s of cluster {}", ours.cluster)), "{error}");
}

#[tokio::test]
async fn racing_proposals_all_learn_one_verdict() {
    let member = Member::new(&standalone().await.uri(), Options::default());
    let attempt = Id::random();
    let verdicts = [Verdict::Commit, Verdict::Abort].into_iter().cycle().zip(0..12);
    let decided =
        join_all(verdicts.map(|(it, by)| decision::decide(&member.shard, attempt, it, doc! { "by" => by })))
            .await;
    let stored = decision::find(&member.shard, doc! { "_id" => attempt }).await.unwrap();
    assert!(decided.iter().all(|record| record.as_ref() == Ok(&stored[0])), "{decided:?}");
}
