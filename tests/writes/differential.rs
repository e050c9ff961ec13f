//! Random reads and writes give what one plain `mongod` gives, and leave what it leaves.
//!
//! `SHARDGATE_TEST_STEPS` sets how many commands each kind of key gets.

use bson::{Bson, Document, doc};
use shardgate_testkit::{Cluster, seed, size_from_env};

use crate::generate::Generator;
use crate::kit::{Table, both, insert, number, raw, replica_sets, standalones, with};

#[tokio::test]
async fn range_key() {
    compare(standalones().await, doc! { "k": 1 }, &mixed_bounds("k"), doc! {}).await;
}

#[tokio::test]
async fn hashed_key() {
    compare(replica_sets().await, doc! { "k": "hashed" }, &[], doc! {}).await;
}

#[tokio::test]
async fn compound_key() {
    let bounds = [doc! { "k": 2, "j": 3 }, doc! { "k": 5, "j": Bson::MinKey }, doc! { "k": "a", "j": "a" }];
    compare(standalones().await, doc! { "k": 1, "j": -1 }, &bounds, doc! {}).await;
}

#[tokio::test]
async fn dotted_key() {
    compare(replica_sets().await, doc! { "a.b": 1 }, &mixed_bounds("a.b"), doc! {}).await;
}

#[tokio::test]
async fn compound_hashed_key() {
    let bounds = [doc! { "j": 3, "k": 0_i64 }, doc! { "j": "a", "k": 0_i64 }];
    let table = Table::unsharded(standalones().await);
    table.shard(doc! { "j": 1, "k": "hashed" }, &[]).await;
    for (bound, to) in bounds.into_iter().zip(["s1", "s2"]) {
        table.cluster.split(&table.namespace, bound.clone()).await;
        let top = doc! { "j": Bson::MaxKey, "k": Bson::MaxKey };
        let range = doc! { "min": bound, "max": top, "toShard": to, "waitForDelete": true };
        table.cluster.admin(with(doc! { "moveRange": &table.namespace }, range)).await;
    }
    run(&table, doc! { "j": 1, "k": "hashed" }).await;
}

#[tokio::test]
async fn id_as_the_key() {
    let bounds = [doc! { "_id": 20 }, doc! { "_id": "id3" }, doc! { "_id": { "n": 30 } }];
    compare(standalones().await, doc! { "_id": 1 }, &bounds, doc! {}).await;
}

#[tokio::test]
async fn hashed_id_as_the_key() {
    compare(replica_sets().await, doc! { "_id": "hashed" }, &[], doc! {}).await;
}

#[tokio::test]
async fn a_collection_with_a_collation() {
    let options = doc! { "collation": { "locale": "en", "strength": 2 } };
    compare(standalones().await, doc! { "k": 1 }, &mixed_bounds("k"), options).await;
}

#[tokio::test]
async fn unique_indexes_off_the_key() {
    for cluster in both().await {
        let table = Table { unique_ids: true, ..Table::unsharded(cluster) };
        table.shard(doc! { "k": 1 }, &mixed_bounds("k")).await;
        let index = doc! { "key": { "e": 1 }, "name": "e", "unique": true, "sparse": true };
        table.pair().await.same(doc! { "createIndexes": "c", "indexes": [index] }).await;
        run(&table, doc! { "k": 1 }).await;
    }
}

#[tokio::test]
async fn ids_that_are_unique_across_shards() {
    let table = Table { unique_ids: true, ..Table::unsharded(replica_sets().await) };
    table.shard(doc! { "k": 1 }, &mixed_bounds("k")).await;
    run(&table, doc! { "k": 1 }).await;
}

fn mixed_bounds(path: &str) -> Vec<Document> {
    [Bson::from(2), "B".into(), "b".into(), doc! { "x": "a" }.into()].map(|bound| doc! { path: bound }).into()
}

async fn compare(cluster: &Cluster, key: Document, bounds: &[Document], options: Document) {
    let table = Table::unsharded(cluster);
    cluster.admin(doc! { "enableSharding": &table.db, "primaryShard": "s0" }).await;
    table.pair().await.same(with(doc! { "create": "c" }, options)).await;
    table.shard(key.clone(), bounds).await;
    run(&table, key).await;
}

async fn run(table: &Table<'_>, key: Document) {
    let mut generator = Generator::new(seed(), &key);
    generator.contested = table.unique_ids;
    let mut pair = table.pair().await;
    pair.same(with(insert((0..50).map(|_| generator.document())), doc! { "ordered": false })).await;
    generator.documents = pair.assert_same_contents("the first insert").await;
    let steps = size_from_env("SHARDGATE_TEST_STEPS", 100);
    for step in 0..steps {
        if step == steps / 2 {
            hide_copies(table, &mut generator).await;
        }
        let command = generator.command();
        let changes = !["find", "count", "distinct"].iter().any(|read| command.contains_key(read));
        pair.same(command.clone()).await;
        if changes {
            generator.documents = pair.assert_same_contents(command).await;
        }
    }
}

/// Leaves on each shard, hidden, documents that belong to a chunk of another's.
async fn hide_copies(table: &Table<'_>, generator: &mut Generator) {
    let catalog = table.store().read().await.unwrap();
    let collection = &catalog.collections[&table.name()];
    let mut strays: Vec<_> = (0..150).map(|_| generator.document()).collect();
    strays.iter_mut().for_each(|stray| _ = stray.insert("e", format!("stray {}", number(stray, "u"))));
    for place in 0..table.cluster.shards.len() {
        let shard = format!("s{place}");
        let inside = |range: &shardgate_protocol::KeyRange| -> Vec<Document> {
            let holds =
                |stray: &&Document| range.contains(collection.key.key_of(raw(stray).doc()).unwrap().order());
            strays.iter().filter(holds).cloned().collect()
        };
        let foreign = collection.chunks.iter().filter(|chunk| chunk.owner.as_str() != shard);
        let range = foreign.map(|chunk| &chunk.range).max_by_key(|range| inside(range).len()).unwrap();
        table.on_shard(place).await.ok(&insert(inside(range))).await;
        table.hide(&shard, range.clone(), true).await;
    }
}
