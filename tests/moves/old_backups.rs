//! A catalog that has missed some moves is brought forward from the shards' decision records.

use std::path::Path;

use bson::{Document, doc};
use shardgate_config_store::catalog::HoldChange;
use shardgate_config_store::{Client, Security};
use shardgate_testkit::{Deployment, Member, cluster, command, eventually, free_address, scratch_dir};

use crate::fixture::Fixture;

async fn serve(dir: &Path) -> Member {
    let args = ["--dir".into(), dir.display().to_string()];
    let member = Member::spawn(Path::new(env!("CARGO_BIN_EXE_shardgate")), "serve", free_address(), &args);
    member.ready().await;
    member
}

async fn administer(member: &Member, commands: impl IntoIterator<Item = Document>) {
    let admin = member.client().await.database("admin");
    for command in commands {
        admin.run_command(command.clone()).await.unwrap_or_else(|error| panic!("{command}: {error}"));
    }
}

fn move_chunk(namespace: &str, key: i32, to: &str) -> Document {
    doc! { "moveChunk": namespace, "find": { "k": key }, "to": to, "_waitForDelete": true }
}

#[tokio::test]
async fn an_old_catalog_finds_the_ranges_that_have_moved_since() {
    let (s0, s1) = tokio::join!(Deployment::standalone(), Deployment::standalone());
    let (dir, backup) = (scratch_dir("state"), scratch_dir("backup").join("state"));
    let first = serve(&dir).await;
    let set_up = [
        doc! { "addShard": s0.uri(), "name": "s0" },
        doc! { "addShard": s1.uri(), "name": "s1" },
        doc! { "balancerStop": 1 },
        doc! { "enableSharding": "db", "primaryShard": "s0" },
        doc! { "shardCollection": "db.early", "key": { "k": 1 } },
    ];
    administer(&first, set_up).await;
    first.terminate().await;
    assert!(command("cp").arg("-Rp").args([&dir, &backup]).status().unwrap().success());

    first.restart().await;
    administer(&first, [doc! { "shardCollection": "db.late", "key": { "k": 1 } }]).await;
    for name in ["early", "late"] {
        let documents = (0..30).map(|k| doc! { "k": k });
        first.client().await.database("db").collection(name).insert_many(documents).await.unwrap();
        let namespace = &format!("db.{name}");
        let split = |k| doc! { "split": namespace, "middle": { "k": k } };
        let moves = [split(10), move_chunk(namespace, 10, "s1"), split(20), move_chunk(namespace, 20, "s0")];
        administer(&first, moves).await;
    }
    first.terminate().await;

    let restored = serve(&backup).await;
    for name in ["early", "late"] {
        let collection = restored.client().await.database("db").collection::<Document>(name);
        for k in [0, 10, 19, 20] {
            assert_eq!(collection.count_documents(doc! { "k": k }).await.unwrap(), 1, "{name} {k}");
        }
        administer(&restored, [move_chunk(&format!("db.{name}"), 10, "s0")]).await;
        assert_eq!(collection.count_documents(doc! {}).await.unwrap(), 30);
    }
}

#[tokio::test]
async fn a_shard_that_was_down_when_a_proxy_started_is_not_used_while_it_is_ahead() {
    let cluster = cluster!().separate(1, 1, 1).start().await;
    let store = Client::new(vec![cluster.config_nodes[0].address.clone()], Security::default());
    let fixture = Fixture::sharded(&cluster, doc! {}).await;
    fixture.fill(20, 0).await;
    cluster.split(&fixture.namespace, doc! { "k": 10 }).await;
    fixture.try_move(10, "s1").await.unwrap();
    cluster.migrators[0].terminate().await;
    let decisions =
        cluster.shards[0].client().await.database("shardgate").collection::<Document>("decisions");
    let ahead = doc! { "$set": { "details.sequence": 1000 } };
    assert_eq!(decisions.update_one(doc! { "verdict": "commit" }, ahead).await.unwrap().modified_count, 1);

    cluster.shards[0].servers[0].terminate().await;
    let proxy = cluster.start_member("proxy").await;
    cluster.shards[0].servers[0].restart().await;
    let collection = proxy.client().await.database(fixture.db.name()).collection::<Document>("c");
    let count = |k: i32| collection.count_documents(doc! { "k": k });
    assert_eq!(count(15).await.unwrap(), 1);
    eventually("the proxy has seen the record", || async {
        count(5).await.unwrap_err().to_string().contains("the catalog is older than the shard")
    })
    .await;
    store.propose(HoldChange::CaughtUp(1000)).await.unwrap();
    eventually("the shard is in use", || async { count(5).await.is_ok_and(|count| count == 1) }).await;
}
