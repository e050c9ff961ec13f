//! Generated pipelines give what one `mongod` gives, while ranges move.

use std::sync::atomic::{AtomicBool, Ordering};

use bson::bson;
use rand::prelude::*;
use shardgate_testkit::{seed, size_from_env};

use crate::data::Database;
use crate::generate;
use crate::pair::{Pair, SHARDS, cluster, raw, upper};

/// How many differences are collected before the test stops.
const SHOWN: usize = 8;

#[tokio::test]
async fn generated_pipelines_equal_one_mongod_while_ranges_move() {
    let (seed, cases) = (seed(), size_from_env("SHARDGATE_TEST_PIPELINES", 300));
    let [mut first, mut second, mut rng] = [0, 1, 2].map(|part| StdRng::seed_from_u64(seed * 4 + part));
    let databases: [Database; 2] =
        tokio::join!(Database::create(&mut first, false), Database::create(&mut second, true)).into();
    let done = AtomicBool::new(false);

    let compare_all = async {
        let mut pair = Pair::open("").await;
        let (mut differences, mut with_documents) = (Vec::new(), 0);
        for _ in 0..cases {
            let database = &databases[usize::from(rng.random_bool(0.25))];
            let (command, order) = generate::case(&mut rng, database);
            pair.db.clone_from(&database.name);
            match pair.compare(&command, order).await {
                Ok(answer) => {
                    with_documents += u64::from(answer.is_ok_and(|documents| !documents.is_empty()))
                }
                Err(difference) => differences.push(format!("on {}: {difference}", database.name)),
            }
            if differences.len() == SHOWN {
                break;
            }
        }
        done.store(true, Ordering::Relaxed);
        (differences, with_documents)
    };
    let ((differences, with_documents), moves) =
        tokio::join!(compare_all, keep_moving(&databases, seed, &done));
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
    println!("{cases} pipelines, {with_documents} with documents in their answer, during {moves} moves");
    assert!(with_documents > cases * 2 / 3 && moves > 0);
}

async fn keep_moving(databases: &[Database], seed: u64, done: &AtomicBool) -> usize {
    let (mut rng, mut client) = (StdRng::seed_from_u64(seed), cluster().await.raw().await);
    let mut moves = 0;
    while !done.load(Ordering::Relaxed) {
        let database = databases.choose(&mut rng).expect("there are some");
        let sharded = database.sharded.choose(&mut rng).expect("there are some");
        let (namespace, to) =
            (format!("{}.{}", database.name, sharded.name), format!("s{}", rng.random_range(0..SHARDS)));
        let command = match (0..sharded.bounds.len()).choose(&mut rng) {
            Some(index) => {
                let bounds = [sharded.bounds[index].clone(), upper(&sharded.key, &sharded.bounds, index)];
                bson!({"moveChunk": &namespace, "bounds": &bounds, "to": &to, "_waitForDelete": true})
            }
            None => {
                bson!({"moveChunk": &namespace, "find": {"_id": 1, "k": 1}, "to": &to, "_waitForDelete": true})
            }
        };
        client.ok("admin", raw(&command)).await;
        moves += 1;
    }
    moves
}
