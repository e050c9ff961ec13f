//! A catalog that has missed some moves is brought forward from the shards' decision records.

use std::path::Path;

use bson::{Document, doc};
use shardgate_testkit::{Deployment, Member, command, free_address, scratch_dir};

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
