//! `serve --shard`, in front of servers that hold data already.

use std::path::Path;

use bson::{Document, doc};
use shardgate_testkit::{Deployment, Member, eventually, free_address, scratch_dir};

use crate::{assert_mentions, contents};

fn serve(dir: &Path, shards: &[&Deployment]) -> Member {
    let mut args = vec!["--dir".into(), dir.display().to_string()];
    args.extend(shards.iter().flat_map(|shard| ["--shard".into(), shard.uri()]));
    Member::spawn(env!("CARGO_BIN_EXE_shardgate").as_ref(), "serve", free_address(), &args)
}

async fn admin(member: &Member, command: Document) -> Document {
    member.client().await.database("admin").run_command(command).await.unwrap()
}

async fn shard_names(member: &Member) -> Vec<String> {
    let listed = admin(member, doc! { "listShards": 1 }).await;
    let shards = listed.get_array("shards").unwrap().iter();
    shards.map(|shard| shard.as_document().unwrap().get_str("_id").unwrap().into()).collect()
}

#[tokio::test]
async fn adds_its_shards_once_and_only_from_their_own_directory() {
    let (a, b) = tokio::join!(Deployment::replica_set(1), Deployment::standalone());
    let documents: Vec<Document> = (0..100).map(|id| doc! { "_id": id }).collect();
    a.client().await.database("app").collection::<Document>("c").insert_many(&documents).await.unwrap();
    let dir = scratch_dir("state");

    let first = serve(&dir, &[&a, &b]);
    first.ready().await;
    eventually("the URI is printed", || async { first.log().contains("replicaSet=") }).await;
    assert_mentions(&first.log(), &[&format!("mongodb://{}", first.address), &b.address()]);
    let names = shard_names(&first).await;
    assert_eq!(names.len(), 2);
    admin(&first, doc! { "balancerStop": 1 }).await;
    admin(&first, doc! { "shardCollection": "app.c", "key": { "_id": 1 } }).await;
    admin(&first, doc! { "split": "app.c", "middle": { "_id": 50 } }).await;
    let other = names.iter().find(|name| Some(*name) != a.set.as_ref()).unwrap();
    admin(&first, doc! { "moveChunk": "app.c", "find": { "_id": 50 }, "to": other, "_waitForDelete": true, "force": true }).await;

    let twin = serve(&dir, &[&a, &b]);
    assert!(!twin.exited().await.success());
    assert_mentions(&twin.log(), &["another Shardgate process"]);
    assert!(first.terminate().await.success());

    // Here the first server alone would pass for the whole collection.
    let wrong = serve(&scratch_dir("state"), &[&a]);
    assert!(!wrong.exited().await.success());
    assert_mentions(&wrong.log(), &["another cluster", "the directory that holds its catalog"]);
    assert!(!wrong.log().contains("is ready"));

    b.servers[0].kill();
    let again = serve(&dir, &[&a, &b]);
    again.ready().await;
    b.servers[0].restart().await;
    assert_eq!(shard_names(&again).await, names);
    assert_eq!(contents(&again.client().await.database("app").collection("c")).await, documents);

    admin(&again, doc! { "balancerStart": 1 }).await;
    let remove = || admin(&again, doc! { "removeShard": other });
    eventually("the shard is removed", || async { remove().await.get_str("state").unwrap() == "completed" })
        .await;
    again.restart().await;
    assert_eq!(shard_names(&again).await.len(), 1, "a restart brought back a removed shard");
}
