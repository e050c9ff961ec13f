use bson::doc;
use serde_json::json;
use shardgate_testkit::{Process, cluster, command, eventually, free_address};

use crate::support::{binary, halved, healthy, shardgate};

#[tokio::test]
async fn status_shows_the_data_as_text_and_as_json() {
    let cluster = healthy().await;
    let (namespace, uri) = (halved(cluster, "status").await.namespace().to_string(), cluster.uri());
    shardgate(&["status", "--uri", &uri]).await.exits(0).says("█").says("The balancer is off").says("leader");

    let status = shardgate(&["status", "--json", "--uri", &uri]).await.exits(0).json();
    let listed = status["collections"].as_array().unwrap().iter().find(|it| it["ns"] == namespace).unwrap();
    let part = |name| json!({ "name": name, "chunks": 1, "documents": 50, "bytes": 50 * 21 });
    assert_eq!((&listed["key"], &listed["shards"]), (&json!({ "k": 1 }), &json!([part("s0"), part("s1")])));

    let mut watch = command(binary());
    watch.args(["status", "--watch", "--json", "--uri", &uri]);
    let watch = Process::start("watch", watch);
    eventually("it is shown twice", || async { watch.log().matches("\"configNodes\"").count() >= 2 }).await;
}

#[tokio::test]
async fn names_cannot_control_the_terminal() {
    let cluster = cluster!().shards(1).start().await;
    cluster.shard_collection("odd.\x1b[2J\u{9b}", doc! { "k\x07": 1 }).await;
    for format in [&[][..], &["--json"]] {
        let shown =
            shardgate(&[&["status", "--uri", &cluster.uri()], format].concat()).await.exits(0).says("odd.");
        assert!(!shown.out.contains(['\x1b', '\x07', '\u{9b}']), "{}", shown.out);
    }
}

#[tokio::test]
async fn a_wrong_address_is_explained_and_its_password_is_not_shown() {
    let server = healthy().await.shards[0].uri();
    shardgate(&["status", "--uri", &server]).await.exits(1).says("is not a Shardgate proxy");
    let absent = format!("mongodb://u:hunter2@{}/?serverSelectionTimeoutMS=200", free_address());
    for (uri, reason) in [(&*absent, "no proxy answers"), ("mongodb://u:hunter2@@:x", "not a usable")] {
        assert!(!shardgate(&["check", "--uri", uri]).await.exits(1).says(reason).err.contains("hunter2"));
    }
}

#[tokio::test]
async fn status_names_what_holds_a_move_up() {
    let cluster = cluster!().separate(1, 2, 1).start().await;
    let namespace = halved(&cluster, "blocked").await.namespace().to_string();
    let (watched, paused) = (&cluster.proxies[0], &cluster.proxies[1]);
    let (admin, uri) = (watched.client().await.database("admin"), watched.uri());
    let shows = async |texts: &[&str]| {
        let status = || async {
            let shown = shardgate(&["status", "--uri", &uri]).await.out;
            anyhow::ensure!(texts.iter().all(|text| shown.contains(text)), "{shown}");
            Ok(())
        };
        watched.until("shows the trouble", status).await;
    };

    paused.pause();
    let moving = admin.run_command(doc! { "moveChunk": &namespace, "find": { "k": 0 }, "to": "s1" });
    let (moved, ()) = tokio::join!(moving.into_future(), async {
        shows(&["s0 → s1", "Needs attention", &format!("proxy {}", paused.address)]).await;
        // A check does not wait for the move.
        shardgate(&["check", "--uri", &uri]).await.exits(0);
        paused.resume();
    });
    moved.unwrap();

    cluster.shards[1].servers[0].kill();
    shows(&["shard s1 is down"]).await;
    shardgate(&["check", "--uri", &uri]).await.exits(1).says("could not check");
}
