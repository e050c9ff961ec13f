//! Messages as clients send them, well-formed or not.

use bytes::{BufMut, BytesMut};
use shardgate_protocol::wire::{self, Envelope};
use shardgate_protocol::{Command, Compressor, Document, MAX_DEPTH, doc};
use shardgate_testkit::{connect, unique_name};

use crate::fixture::{Pair, batch, cluster, code, cursor_id, json, numbered};

fn ping() -> Command {
    doc! { "ping" => 1, "$db" => "admin" }.into()
}

fn op_query(body: &Document) -> Vec<u8> {
    let mut rest = vec![0; 4];
    rest.extend([&b"admin.$cmd\0"[..], &[0; 4], &(-1i32).to_le_bytes(), body.as_bytes()].concat());
    let mut message = Vec::new();
    [16 + rest.len() as i32, 7, 0, 2004].into_iter().for_each(|word| message.put_i32_le(word));
    [message, rest].concat()
}

#[tokio::test]
async fn op_query_serves_the_handshake_and_nothing_else() {
    let mut client = cluster().await.raw().await;
    let mut ask = async |body| {
        client.send_bytes(&op_query(&body)).await.unwrap();
        let reply = client.receive_frame().await.unwrap();
        assert_eq!(reply[8..16], [7, 0, 0, 0, 1, 0, 0, 0], "an OP_REPLY to message 7");
        Document::from_bytes(reply.slice(36..)).unwrap()
    };
    let hello = ask(json("{'ismaster': 1, 'helloOk': true, 'compression': ['lz4', 'zstd']}")).await;
    assert_eq!(
        (hello.get_str("msg"), hello.flag("ismaster"), hello.flag("helloOk")),
        (Some("isdbgrid"), true, true)
    );
    assert_eq!(hello.get("compression"), doc! { "c" => ["zstd"] }.get("c"));
    assert_eq!(code(&ask(doc! { "ping" => 1 }).await), 352);
}

#[tokio::test]
async fn a_reply_has_its_requests_checksum_and_compression() {
    let mut client = cluster().await.raw().await;
    for compressor in [None, Some(Compressor::Snappy), Some(Compressor::Zlib), Some(Compressor::Zstd)] {
        let id = client
            .send(Envelope { checksum: true, compressor, ..Envelope::default() }, &ping())
            .await
            .unwrap();
        let (envelope, reply) = client.receive().await.unwrap();
        assert_eq!((envelope.response_to, envelope.checksum, envelope.compressor), (id, true, compressor));
        assert!(reply.body.flag("ok"));
    }
}

#[tokio::test]
async fn an_unacknowledged_write_gets_no_reply_and_precedes_the_next_request() {
    let Pair { db, mut proxy, .. } = Pair::new(Vec::new()).await;
    let insert = doc! { "insert" => "c", "writeConcern" => doc! { "w" => 0 }, "$db" => db };
    let insert = Command::from(insert).with_sequence("documents", numbered(10));
    proxy.send(Envelope { more_to_come: true, ..Envelope::default() }, &insert).await.unwrap();
    assert_eq!(proxy.ok(&db, doc! { "count" => "c" }).await.get_i64("n"), Some(10));
}

#[tokio::test]
async fn an_exhaust_cursor_streams_to_its_end() {
    let Pair { db, mut proxy, .. } = Pair::new(numbered(100)).await;
    let first = proxy.ok(&db, json("{'find': 'c', 'sort': {'_id': 1}, 'batchSize': 10}")).await;
    let more = doc! { "getMore" => cursor_id(&first), "collection" => "c", "batchSize" => 25, "$db" => db };
    let mut expected =
        proxy.send(Envelope { exhaust_allowed: true, ..Envelope::default() }, &more.into()).await.unwrap();
    let mut all = batch(&first);
    loop {
        let (envelope, reply) = proxy.receive().await.unwrap();
        assert_eq!(std::mem::replace(&mut expected, envelope.id), envelope.response_to);
        all.extend(batch(&reply.body));
        if !envelope.more_to_come {
            break;
        }
    }
    assert_eq!(all, numbered(100));
}

#[tokio::test]
async fn a_malformed_message_costs_only_its_sender() {
    let cluster = cluster().await;
    let mut bystander = cluster.raw().await;
    let mut good = BytesMut::new();
    wire::encode(Envelope { checksum: true, ..Envelope::default() }, &ping(), &mut good);
    let changed = |at: usize, bytes: &[u8]| [&good[..at], bytes, &good[at + bytes.len()..]].concat();
    for message in [
        changed(0, &i32::MAX.to_le_bytes()),
        changed(0, &(-1i32).to_le_bytes()),
        changed(12, &2002i32.to_le_bytes()),
        changed(16, &[0x80]),
        changed(26, b"x"),
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(),
    ] {
        let mut sender = cluster.raw().await;
        sender.send_bytes(&message).await.unwrap();
        assert_eq!(code(&sender.receive().await.unwrap().1.body), 17);
        assert!(sender.receive().await.is_err(), "the connection is closed");
        assert!(bystander.exchange(&ping()).await.unwrap().flag("ok"));
    }
    let deep = (0..10 * MAX_DEPTH).fold(doc! {}, |inner, _| doc! { "a" => inner });
    assert_eq!(code(&bystander.run("test", doc! { "find" => "c", "filter" => deep }).await), 15);
    assert!(bystander.exchange(&ping()).await.unwrap().flag("ok"));
}

#[tokio::test]
async fn the_stable_api_is_enforced() {
    let mut client = cluster().await.raw().await;
    for (command, expected) in [
        ("{'ping': 1, 'apiVersion': '2'}", 322),
        ("{'buildInfo': 1, 'apiVersion': '1', 'apiStrict': true}", 323),
        ("{'ping': 1, 'apiStrict': true}", 4886600),
    ] {
        assert_eq!(code(&client.run("admin", json(command)).await), expected, "{command}");
    }
    let mut pair = Pair::new(numbered(200)).await;
    let strict = json("{'find': 'c', 'sort': {'_id': 1}, 'limit': 3, 'apiVersion': '1', 'apiStrict': true}");
    assert_eq!(batch(&pair.proxy.ok(&pair.db, strict).await), numbered(3));
}

#[tokio::test]
async fn a_load_balanced_driver_uses_the_ordinary_port() {
    let address = &cluster().await.proxies[0].address;
    let client = connect(&format!("mongodb://{address}/?loadBalanced=true")).await;
    let collection = client.database(&unique_name("balanced")).collection("c");
    collection.insert_many((0..5).map(|n| bson::doc! { "_id": n })).await.unwrap();
    let found = futures::StreamExt::count(collection.find(bson::doc! {}).batch_size(2).await.unwrap()).await;
    assert_eq!(found, 5);
}
