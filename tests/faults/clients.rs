//! The clients of one collection. Each uses a default driver, with journaled majority writes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use bson::{Bson, Document, doc};
use futures::TryStreamExt;
use futures::future::join_all;
use mongodb::options::{
    Acknowledgment, CollectionOptions, ReadPreference, ReturnDocument, SelectionCriteria, WriteConcern,
};
use mongodb::{Client, ClientSession, Collection};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use shardgate_testkit::Cluster;
use tokio::task::JoinSet;

use crate::history::{BULK, COUNTERS, History, Life, RETURNING, WANDERERS, has_repeats, numbers};

/// Shard keys are from 0 up to this.
pub const KEYS: i32 = 100;
/// Enough requests at once for them to share commands.
const CROWD: usize = 32;
const CROWD_ROUNDS: i64 = 4;
/// Enough for a move of most of the collection to take two slices.
const PAD_BYTES: usize = 20_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// With the global index that keeps `_id` unique.
    Ranged,
    Hashed,
    /// Unsharded, so that it moves in one piece.
    Whole,
}

pub struct Workload {
    /// Of its database.
    pub name: &'static str,
    pub history: History,
    pub moves: AtomicU64,
    pub stop: AtomicBool,
    layout: Layout,
    shards: usize,
    replicated: bool,
}

#[derive(Clone, Copy)]
enum Job {
    Increment,
    Read,
    UpdateMany,
    Churn,
    Crowd,
    Scan,
    Wander,
    Move,
}

struct Worker {
    workload: Arc<Workload>,
    client: Client,
    collection: Collection<Document>,
    rng: StdRng,
    /// The `_id` and key of documents that this worker has inserted.
    inserted: Vec<(String, i32)>,
    /// The `_id`s of those that it has deleted and will use again.
    deleted: Vec<String>,
}

fn counter_key(index: usize) -> i32 {
    index as i32 * KEYS / COUNTERS as i32
}

pub fn durable() -> WriteConcern {
    WriteConcern::builder().w(Acknowledgment::Majority).journal(true).build()
}

impl Workload {
    pub async fn load(cluster: &Cluster, layout: Layout) -> Arc<Workload> {
        let (name, key) = match layout {
            Layout::Ranged => ("ranged", Some(doc! { "k": 1 })),
            Layout::Hashed => ("hashed", Some(doc! { "k": "hashed" })),
            Layout::Whole => ("whole", None),
        };
        if let Some(key) = key {
            let unique_id = layout == Layout::Ranged;
            cluster.admin(doc! { "shardCollection": format!("{name}.c"), "key": key, "uniqueId": unique_id, "force": true }).await;
        }
        let pad = "x".repeat(PAD_BYTES);
        let counters =
            (0..COUNTERS).map(|n| doc! { "_id": format!("counter-{n}"), "k": counter_key(n), "n": 0i64 });
        let bulk = (0..BULK).map(|n| doc! { "_id": format!("bulk-{n}"), "k": n as i32 % KEYS, "bulk": true, "n": 0i64, "pad": &pad });
        let wanderers = (0..WANDERERS).map(|n| doc! { "_id": format!("wanderer-{n}"), "k": n as i32 });
        let collection = cluster.client().await.database(name).collection("c");
        collection.insert_many(counters.chain(bulk).chain(wanderers)).write_concern(durable()).await.unwrap();
        let (shards, replicated) = (cluster.shards.len(), cluster.shards[0].set.is_some());
        if replicated {
            // So that no secondary is older than the load.
            let everywhere = WriteConcern::nodes(cluster.shards[0].servers.len() as u32);
            collection
                .update_many(doc! {}, doc! { "$set": { "loaded": true } })
                .write_concern(everywhere)
                .await
                .unwrap();
        }
        let (history, moves, stop) = Default::default();
        Arc::new(Workload { name, history, moves, stop, layout, shards, replicated })
    }

    pub fn collection(&self, client: &Client) -> Collection<Document> {
        client.database(self.name).collection("c")
    }

    pub async fn start(self: &Arc<Self>, cluster: &Cluster, tasks: &mut JoinSet<()>, rng: &mut StdRng) {
        use Job::*;
        let client = cluster.client().await;
        let options = CollectionOptions::builder().write_concern(durable()).build();
        let pauses = [
            (Increment, 50),
            (Increment, 50),
            (Read, 40),
            (UpdateMany, 600),
            (Churn, 60),
            (Crowd, 1000),
            (Scan, 200),
            (Wander, 500),
            (Move, 150),
        ];
        for (job, pause) in pauses {
            let mut worker = Worker {
                workload: Arc::clone(self),
                collection: client.database(self.name).collection_with_options("c", options.clone()),
                client: client.clone(),
                rng: StdRng::from_rng(rng),
                inserted: Vec::new(),
                deleted: Vec::new(),
            };
            tasks.spawn(async move {
                while !worker.workload.stop.load(SeqCst) {
                    worker.work(job).await;
                    tokio::time::sleep(Duration::from_millis(worker.rng.random_range(0..pause * 2))).await;
                }
            });
        }
    }
}

impl Worker {
    async fn work(&mut self, job: Job) -> Option<()> {
        match job {
            Job::Increment => self.increment().await,
            Job::Read => self.read().await,
            Job::UpdateMany => self.update_many().await,
            Job::Churn if self.inserted.len() > 20 => self.delete().await,
            Job::Churn if !self.deleted.is_empty() => self.revive().await,
            Job::Churn => self.insert().await,
            Job::Crowd => self.crowd().await,
            Job::Scan => self.scan().await,
            Job::Wander => self.wander().await,
            Job::Move => self.move_range().await,
        }
    }

    /// A counter, and a filter for it that has its shard key most of the time.
    fn pick_counter(&mut self) -> (usize, Document) {
        let index = self.rng.random_range(0..COUNTERS);
        let mut filter = doc! { "_id": format!("counter-{index}") };
        if self.rng.random_bool(0.8) {
            filter.insert("k", counter_key(index));
        }
        (index, filter)
    }

    async fn increment(&mut self) -> Option<()> {
        let (index, filter) = self.pick_counter();
        let history = &self.workload.history;
        let (start, number) = (history.start(), history.begin_increment(index));
        let update = doc! { "$inc": { "n": 1i64 }, "$push": { "log": number } };
        let value = match self.rng.random_range(0..if self.workload.replicated { 5 } else { 4 }) {
            0 | 1 => {
                let result =
                    history.outcome("updateOne", self.collection.update_one(filter, update).await)?;
                history.require(result.modified_count == 1, || format!("updateOne missed counter-{index}"));
                None
            }
            2 | 3 => {
                let modify = self.collection.find_one_and_update(filter, update).projection(doc! { "n": 1 });
                let found =
                    history.outcome("findAndModify", modify.return_document(ReturnDocument::After).await)?;
                history.require(found.is_some(), || format!("findAndModify missed counter-{index}"));
                Some(found?.get_i64("n").unwrap())
            }
            _ => {
                let filter = doc! { "_id": format!("counter-{index}"), "k": counter_key(index) };
                let found = history.outcome("transaction", self.in_transaction(filter, update).await)?;
                history.require(found.is_some(), || format!("a transaction missed counter-{index}"));
                Some(found?.get_i64("n").unwrap())
            }
        };
        history.incremented(&start, index, number, value);
        Some(())
    }

    async fn in_transaction(
        &self,
        filter: Document,
        update: Document,
    ) -> mongodb::error::Result<Option<Document>> {
        let mut session = self.client.start_session().await?;
        let collection = self.workload.collection(&self.client);
        let body = async move |session: &mut ClientSession| {
            collection.update_one(filter.clone(), update.clone()).session(&mut *session).await?;
            collection.find_one(filter.clone()).projection(doc! { "n": 1 }).session(session).await
        };
        session.start_transaction().write_concern(durable()).and_run2(body).await
    }

    async fn read(&mut self) -> Option<()> {
        let (index, filter) = self.pick_counter();
        let history = &self.workload.history;
        let start = history.start();
        let found =
            history.outcome("find", self.collection.find_one(filter).projection(doc! { "n": 1 }).await)?;
        history.require(found.is_some(), || format!("a read missed counter-{index}"));
        history.read(&start, index, found?.get_i64("n").unwrap());
        Some(())
    }

    async fn update_many(&mut self) -> Option<()> {
        let history = &self.workload.history;
        let log = doc! { "rounds": { "$each": [history.begin_round()], "$slice": -8 } };
        let update =
            self.collection.update_many(doc! { "bulk": true }, doc! { "$inc": { "n": 1i64 }, "$push": log });
        let result = history.outcome("updateMany", update.await)?;
        let counts = [result.matched_count, result.modified_count];
        history.require(counts == [BULK as u64; 2], || format!("updateMany matched and modified {counts:?}"));
        history.round_acknowledged();
        Some(())
    }

    async fn insert(&mut self) -> Option<()> {
        let history = &self.workload.history;
        let mut new = Vec::new();
        for _ in 0..self.rng.random_range(1..4) {
            let kind = if self.rng.random_bool(0.2) { RETURNING } else { "churn" };
            new.push((format!("{kind}-{:x}", self.rng.random::<u64>()), self.rng.random_range(0..KEYS)));
        }
        let documents = new.iter().map(|(id, key)| doc! { "_id": id, "k": key });
        history.outcome("insert", self.collection.insert_many(documents).await)?;
        new.iter().for_each(|(id, _)| history.set_life(id, Life::Present));
        self.inserted.extend(new);
        Some(())
    }

    async fn delete(&mut self) -> Option<()> {
        let history = &self.workload.history;
        let (id, key) = self.inserted.swap_remove(self.rng.random_range(0..self.inserted.len()));
        history.set_life(&id, Life::Unknown);
        let filter = if self.rng.random() {
            doc! { "_id": &id, "k": key }
        } else {
            doc! { "_id": &id }
        };
        let result = history.outcome("delete", self.collection.delete_one(filter).await)?;
        history.require(result.deleted_count == 1, || format!("deleteOne missed {id}"));
        history.set_life(&id, Life::Gone);
        self.deleted.extend(id.starts_with(RETURNING).then_some(id));
        Some(())
    }

    /// Inserts, reads and updates many documents of one shard, each by itself, and deletes them by `_id` in one batch.
    async fn crowd(&mut self) -> Option<()> {
        let (history, key) = (&self.workload.history, self.rng.random_range(0..KEYS));
        let ids = Vec::from_iter((0..CROWD).map(|_| format!("crowd-{:x}", self.rng.random::<u64>())));
        let insert = |id| self.collection.insert_one(doc! { "_id": id, "k": key }).into_future();
        let results = ids.iter().zip(join_all(ids.iter().map(insert)).await);
        let ids = Vec::from_iter(
            results.filter_map(|(id, result)| history.outcome("crowd's insert", result).map(|_| id)),
        );
        ids.iter().for_each(|id| history.set_life(id, Life::Present));

        let find = |id: &&String| self.collection.find_one(doc! { "_id": *id }).into_future();
        for (id, result) in ids.iter().zip(join_all(ids.iter().map(find)).await) {
            if let Some(found) = history.outcome("crowd's find", result) {
                history.require(found == Some(doc! { "_id": id, "k": key }), || {
                    format!("a read of {id} gave {found:?}")
                });
            }
        }

        ids.first()?;
        self.update_each(&ids, key).await;
        ids.iter().for_each(|id| history.set_life(id, Life::Unknown));
        let deletes = Vec::from_iter(ids.iter().map(|id| doc! { "q": { "_id": id }, "limit": 1 }));
        let delete =
            doc! { "delete": "c", "deletes": deletes, "writeConcern": { "w": "majority", "j": true } };
        let reply = history.outcome(
            "batch of deletes",
            self.client.database(self.workload.name).run_command(delete).await,
        )?;
        if !reply.contains_key("writeErrors") && !reply.contains_key("writeConcernError") {
            let all = reply.get_i32("n").is_ok_and(|count| count as usize == ids.len());
            history.require(all, || format!("a batch of {} deletes gave {reply}", ids.len()));
            ids.iter().for_each(|id| history.set_life(id, Life::Gone));
        }
        Some(())
    }

    /// A session's first updates share no command, so there are several rounds. Some match nothing.
    async fn update_each(&self, ids: &[&String], key: i32) -> Option<()> {
        let (history, mut acknowledged) = (&self.workload.history, vec![Vec::new(); ids.len()]);
        for round in 0..CROWD_ROUNDS {
            let matches = |place: usize| round % 2 == 0 || !place.is_multiple_of(5);
            let push = |(place, id)| {
                let filter = doc! { "_id": id, "k": key, "absent": { "$exists": !matches(place) } };
                self.collection.update_one(filter, doc! { "$push": { "log": round } }).into_future()
            };
            for (place, result) in
                join_all(ids.iter().copied().enumerate().map(push)).await.into_iter().enumerate()
            {
                let Some(result) = history.outcome("crowd's update", result) else { continue };
                let counts = [result.matched_count, result.modified_count];
                history.require(counts == [u64::from(matches(place)); 2], || {
                    format!("an update of {} matched and modified {counts:?}", ids[place])
                });
                acknowledged[place].extend(matches(place).then_some(round));
            }
        }
        let find = async { self.collection.find(doc! { "_id": { "$in": ids } }).await?.try_collect().await };
        let found: Vec<Document> = history.outcome("crowd's list", find.await)?;
        for document in found {
            let place = ids.iter().position(|id| document.get_str("_id").is_ok_and(|it| it == *id))?;
            let log = numbers(&document, "log");
            let is_right = !has_repeats(&log) && acknowledged[place].iter().all(|round| log.contains(round));
            history.require(is_right, || format!("{document} after the updates {:?}", acknowledged[place]));
        }
        Some(())
    }

    /// Upserts a deleted `_id` under a new key, where a hidden copy of the old document may be in the way.
    async fn revive(&mut self) -> Option<()> {
        let history = &self.workload.history;
        let (id, key) = (self.deleted.pop()?, self.rng.random_range(0..KEYS));
        history.set_life(&id, Life::Unknown);
        let upsert =
            self.collection.update_one(doc! { "_id": &id, "k": key }, doc! { "$set": { "back": true } });
        let result = history.outcome("upsert", upsert.upsert(true).await)?;
        history.require(result.upserted_id.is_some(), || format!("an upsert found the deleted {id}"));
        history.set_life(&id, Life::Present);
        self.inserted.push((id, key));
        Some(())
    }

    async fn scan(&mut self) -> Option<()> {
        let history = &self.workload.history;
        let current = !self.workload.replicated || self.rng.random_bool(0.7);
        let preference = if current {
            ReadPreference::Primary
        } else {
            ReadPreference::SecondaryPreferred { options: None }
        };
        let start = history.start();
        let find = self.collection.find(doc! {}).projection(doc! { "pad": 0, "log": 0 }).batch_size(50);
        let scan =
            async { find.selection_criteria(SelectionCriteria::from(preference)).await?.try_collect().await };
        let documents: Vec<Document> =
            history.outcome(if current { "scan" } else { "secondary scan" }, scan.await)?;
        history.scanned(&start, &documents, current);
        Some(())
    }

    async fn wander(&mut self) -> Option<()> {
        let history = &self.workload.history;
        let id = format!("wanderer-{}", self.rng.random_range(0..WANDERERS));
        let found = history.outcome("find", self.collection.find_one(doc! { "_id": &id }).await)?;
        history.require(found.is_some(), || format!("a read missed {id}"));
        let (filter, key) = (doc! { "_id": &id, "k": found?.get("k") }, self.rng.random_range(0..KEYS));
        history
            .outcome("key change", self.collection.update_one(filter, doc! { "$set": { "k": key } }).await)
            .map(drop)
    }

    async fn move_range(&mut self) -> Option<()> {
        let admin = self.client.database("admin");
        let Workload { name, layout, shards, .. } = *self.workload;
        let namespace = format!("{name}.c");
        if layout != Layout::Whole && self.rng.random_bool(0.1) {
            // A few bounds only, so that chunks stay large. It fails where one is there already.
            let step = self.rng.random_range(-2..=2);
            let middle = if layout == Layout::Hashed {
                Bson::from(step * (i64::MAX / 3))
            } else {
                Bson::from(50 + step * 20)
            };
            return admin
                .run_command(doc! { "split": namespace, "middle": { "k": middle } })
                .await
                .ok()
                .map(drop);
        }
        let to = format!("s{}", self.rng.random_range(0..shards));
        let mut command = match layout {
            Layout::Whole if self.rng.random() => doc! { "movePrimary": name, "to": to },
            Layout::Whole => doc! { "moveCollection": namespace, "toShard": to },
            _ => doc! { "moveChunk": namespace, "find": { "k": self.rng.random_range(0..KEYS) }, "to": to },
        };
        // The test itself is connected to the shards.
        command.insert("force", true);
        self.workload.history.outcome("move", admin.run_command(command).await)?;
        self.workload.moves.fetch_add(1, SeqCst);
        Some(())
    }
}
