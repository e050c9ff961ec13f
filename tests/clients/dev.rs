//! `shardgate dev`.

use std::fs;
use std::path::Path;

use bson::{Document, doc};
use nix::sys::signal::Signal;
use shardgate_testkit::programs::{mongosh, outcome_of, output_of};
use shardgate_testkit::{Process, connect, eventually, free_address, mongodb_version, scratch_dir};

use crate::{assert_mentions, shardgate};

fn dev_command(dir: &Path, listen: &str, args: &[&str]) -> std::process::Command {
    let mut dev = shardgate(&["dev", "--metrics", "off", "--listen", listen]);
    dev.arg("--dir").arg(dir).args(args);
    dev.envs(mongodb_version(0).map(|version| ("SHARDGATE_MONGODB_VERSION", version)));
    dev
}

async fn start_dev(dir: &Path, listen: &str, args: &[&str]) -> Process {
    let dev = Process::start("dev", dev_command(dir, listen, args));
    dev.show_log_on_failure();
    dev.until("prints its URI", || async { dev.log().contains("Ctrl-C").then_some(()).ok_or("not yet") })
        .await;
    dev
}

/// How many of the directory's mongods are running, or died without shutting down.
fn unstopped_mongods(dir: &Path) -> usize {
    let locks = dir.read_dir().unwrap().map(|entry| entry.unwrap().path().join("mongod.lock"));
    locks.filter(|lock| fs::metadata(lock).is_ok_and(|lock| lock.len() > 0)).count()
}

#[tokio::test]
async fn its_advice_works_and_the_data_survives_a_restart() {
    let (dir, listen) = (scratch_dir("dev"), free_address());
    let dev = start_dev(&dir, &listen, &[]).await;
    let log = dev.log();
    let advice = log.lines().map(str::trim).skip_while(|line| !line.starts_with("mongosh "));
    let advice: Vec<&str> = advice.take_while(|line| !line.is_empty()).collect();
    let typed = output_of(mongosh(&advice[0]["mongosh ".len()..], &advice[1..].join(";"))).await;
    assert_mentions(&typed, &["Shard shard0", "Shard shard1", "docs: 1000"]);

    assert_eq!(unstopped_mongods(&dir), 2);
    dev.signal(Signal::SIGINT);
    assert!(dev.exited().await.success());
    assert_eq!(unstopped_mongods(&dir), 0);

    let (succeeded, output) = outcome_of(dev_command(&dir, &listen, &["--replica-sets"])).await;
    assert!(!succeeded && output.contains("are standalones"), "{output}");

    let dev = start_dev(&dir, &listen, &["--shards", "1"]).await;
    let orders =
        connect(&format!("mongodb://{listen}")).await.database("shop").collection::<Document>("orders");
    assert_eq!(orders.count_documents(doc! {}).await.unwrap(), 1000);
    assert!(dev.terminate().await.success());

    // An empty server in its place would make half of the orders pass for all.
    fs::remove_dir_all(dir.join("shard1")).unwrap();
    let (succeeded, output) = outcome_of(dev_command(&dir, &listen, &[])).await;
    assert!(!succeeded && output.contains("the data of shard1 is missing"), "{output}");
}

#[tokio::test]
async fn replica_sets_take_transactions_and_stop_when_dev_is_killed() {
    let (dir, listen) = (scratch_dir("dev"), free_address());
    let dev = start_dev(&dir, &listen, &["--replica-sets", "--shards", "1"]).await;
    let client = connect(&format!("mongodb://{listen}")).await;
    let collection = client.database("app").collection("c");
    collection.insert_one(doc! { "_id": 1 }).await.unwrap();
    let mut session = client.start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    collection.insert_one(doc! { "_id": 2 }).session(&mut session).await.unwrap();
    session.abort_transaction().await.unwrap();
    assert_eq!(collection.count_documents(doc! {}).await.unwrap(), 1);

    dev.kill();
    eventually("the mongod shuts down", || async { unstopped_mongods(&dir) == 0 }).await;
}

#[tokio::test]
async fn says_what_to_install() {
    let mut dev = dev_command(&scratch_dir("dev"), &free_address(), &[]);
    dev.env("PATH", scratch_dir("empty")).env("XDG_CACHE_HOME", scratch_dir("cache"));
    let (succeeded, output) = outcome_of(dev).await;
    assert!(!succeeded);
    assert_mentions(&output, &["mongod is not on PATH", "install micromamba"]);
}

#[tokio::test]
async fn leaves_a_directory_of_other_files_alone() {
    let dir = scratch_dir("mine");
    fs::write(dir.join("notes.txt"), "mine").unwrap();
    let (succeeded, output) = outcome_of(dev_command(&dir, &free_address(), &[])).await;
    assert!(!succeeded && output.contains("new or empty directory"), "{output}");
    assert_eq!(dir.read_dir().unwrap().count(), 1);
}
