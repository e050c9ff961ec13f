use shardgate_config_store::catalog::{Collection, CollectionChange, Role};
use shardgate_protocol::{Id, Key, KeyPattern, Namespace, doc};

use crate::support::{Group, soon};

#[tokio::test]
async fn among_100_000_chunks_a_split_sends_only_the_change() {
    let group = Group::start(1).await;
    let (namespace, key) = (Namespace::new("db", "c"), |at: i32| Key::from(doc! { "k" => at }));
    let pattern = KeyPattern::parse(doc! { "k" => 1 }.doc()).unwrap();
    let mut collection = Collection::new(namespace.clone(), Id::random(), pattern, "a".into());
    (1..100_000).for_each(|at| collection.chunks.split(&key(2 * at), 0));
    group.client().propose(CollectionChange::Create(collection.into())).await.unwrap();

    let (proxy, _questions) = group.join(Role::Proxy).await;
    let sent = |kind| group.metric(0, &format!("watch_bytes_total{{kind=\"{kind}\"}}"));
    group.until_metric(0, "watch_bytes_total{kind=\"catalog\"}", |bytes| bytes > 1_000_000).await;
    let (whole, changes) = (sent("catalog"), sent("change"));
    let split = CollectionChange::Split { namespace: namespace.clone(), at: vec![key(777)] };
    soon(proxy.propose(split)).await.unwrap();
    group.until_metric(0, "watch_bytes_total{kind=\"change\"}", |bytes| bytes > changes).await;

    assert_eq!(proxy.catalog().collections[&namespace].chunks.count(), 100_001);
    assert_eq!(sent("catalog"), whole);
    let change = sent("change") - changes;
    println!("the catalog is {whole} bytes and the split {change}");
    assert!(change < 200, "{change} bytes");
}
