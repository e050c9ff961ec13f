//! Point reads that share a backend command get what each would have had alone.

use futures::future::join_all;
use shardgate_protocol::{Document, doc};

use crate::fixture::{Pair, batch, cluster, json};

const CLIENTS: usize = 24;

/// Sends each of `finds` from many clients at once, until some have shared a command.
async fn race(pair: &mut Pair, finds: &[Document]) {
    let mut expected = Vec::new();
    for find in finds {
        let reply = pair.oracle.run(&pair.db, find.clone()).await;
        expected.push(reply.get_i64("code").map_or_else(|| Ok(batch(&reply)), Err));
    }
    let client = async |first: usize| {
        let mut client = cluster().await.raw().await;
        for index in (first..).take(3 * finds.len()).map(|turn| turn % finds.len()) {
            let reply = client.run(&pair.db, finds[index].clone()).await;
            assert_eq!(
                reply.get_i64("code").map_or_else(|| Ok(batch(&reply)), Err),
                expected[index],
                "{}",
                finds[index]
            );
        }
    };
    join_all((0..CLIENTS).map(client)).await;
}

fn finds(collection: &str, ids: &[&str], options: &[&str]) -> Vec<Document> {
    let each = options.iter().flat_map(|options| ids.iter().map(move |id| (id, options)));
    each.map(|(id, options)| json(&format!("{{'find': '{collection}', 'filter': {{'_id': {id}}}{options}}}")))
        .collect()
}

#[tokio::test]
async fn each_client_gets_its_own_answer() {
    let documents =
        ["1", "2.5", "70", "'a'", "'A'"].map(|id| json(&format!("{{'_id': {id}, 'x': 1, 'y': [{id}]}}")));
    let mut pair = Pair::keyed("_id", doc! {}, documents.into()).await;
    let ids = ["1", "1.0", "2.5", "3", "70", "{'$eq': 70}", "'a'", "'A'", "'b'"];
    let options = [
        "",
        ", 'limit': 1, 'singleBatch': true",
        ", 'projection': {'y': 0}",
        ", 'projection': {'x': 1, 'y': 0}",
    ];
    let proxy = &cluster().await.proxies[0];
    let before = proxy.metric("shardgate_coalesced_requests_total", &[]).await;
    race(&mut pair, &finds("c", &ids, &options)).await;
    assert!(proxy.metric("shardgate_coalesced_requests_total", &[]).await > before);
}

#[tokio::test]
async fn collations_and_repeated_ids_are_not_mistaken_for_point_reads() {
    let mut pair = Pair::new(Vec::new()).await;
    pair.on_both(json("{'create': 'folded', 'collation': {'locale': 'en', 'strength': 2}}")).await;
    pair.on_both(json("{'insert': 'folded', 'documents': [{'_id': 'A'}, {'_id': 'b'}]}")).await;
    pair.on_both(json("{'create': 'series', 'timeseries': {'timeField': 't'}}")).await;
    let at = "'t': {'$date': '2020-01-01T00:00:00Z'}";
    pair.on_both(json(&format!(
        "{{'insert': 'series', 'documents': [{{'_id': 1, {at}}}, {{'_id': 1, {at}}}, {{'_id': 2, {at}}}]}}"
    )))
    .await;
    let mut all = finds("folded", &["'a'", "'A'", "'B'"], &[""]);
    all.extend(finds("series", &["1", "2", "3"], &[""]));
    race(&mut pair, &all).await;
}

#[tokio::test]
async fn reads_of_any_one_field_are_shared_on_each_shard() {
    let document = |n: i32| doc! { "_id" => n, "k" => n * 37 % 100, "tags" => [n, n + 100, n], "same" => 1 };
    let mut pair = Pair::new((0..60).map(document).collect()).await;
    let mut all = Vec::new();
    for filter in [
        "{'_id': 2}",
        "{'_id': 99}",
        "{'k': 74}",
        "{'k': 75.5}",
        "{'tags': 3}",
        "{'tags': 104}",
        "{'tags': 70}",
    ] {
        for options in ["", ", 'limit': 1", ", 'projection': {'_id': 0, 'tags': 1}"] {
            all.push(json(&format!("{{'find': 'c', 'filter': {filter}{options}}}")));
        }
    }
    // It matches too many to be shared.
    all.push(json("{'find': 'c', 'filter': {'same': 1}, 'limit': 45, 'projection': {'_id': 0, 'same': 1}}"));
    race(&mut pair, &all).await;
}
