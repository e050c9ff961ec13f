//! What a graphical client asks on opening, and the wire options that need no driver to try.

use shardgate_protocol::wire::Envelope;
use shardgate_protocol::{Compressor, Document, array, doc};
use shardgate_testkit::first_batch;

use crate::{cluster, sharded_database};

#[tokio::test]
async fn answers_a_guis_opening_commands() {
    let db = sharded_database("gui", &[("c", "_id")]).await;
    let mut client = cluster().await.raw().await;
    let documents: Vec<Document> = (0..50).map(|id| doc! { "_id" => id }).collect();
    client.ok(db.name(), doc! { "insert" => "c", "documents" => documents }).await;

    let aggregate = |stage| doc! { "aggregate" => "c", "pipeline" => [stage], "cursor" => doc! {} };
    let asked = [
        ("admin", doc! { "connectionStatus" => 1, "showPrivileges" => true }, "authInfo.authenticatedUsers"),
        ("admin", doc! { "hostInfo" => 1 }, "system.numCores"),
        ("admin", doc! { "buildInfo" => 1 }, "versionArray"),
        ("admin", doc! { "getCmdLineOpts" => 1 }, "parsed"),
        ("admin", doc! { "getParameter" => "*" }, "enableTestCommands"),
        ("admin", doc! { "getLog" => "startupWarnings" }, "log"),
        ("admin", doc! { "serverStatus" => 1 }, "connections.current"),
        ("admin", doc! { "currentOp" => 1 }, "inprog"),
        ("admin", doc! { "listDatabases" => 1, "nameOnly" => true }, "databases.0.name"),
        (db.name(), doc! { "dbStats" => 1 }, "dataSize"),
        (
            db.name(),
            doc! { "listCollections" => 1, "authorizedCollections" => true, "nameOnly" => true },
            "cursor.firstBatch.0.name",
        ),
        (db.name(), doc! { "listIndexes" => "c" }, "cursor.firstBatch.1.key"),
        (
            db.name(),
            aggregate(doc! { "$collStats" => doc! { "storageStats" => doc! {} } }),
            "cursor.firstBatch.1.shard",
        ),
        (db.name(), aggregate(doc! { "$indexStats" => doc! {} }), "cursor.firstBatch.3.accesses"),
        (db.name(), aggregate(doc! { "$sample" => doc! { "size" => 10 } }), "cursor.firstBatch.9._id"),
    ];
    let mut missing = Vec::new();
    for (db, command, path) in asked {
        let reply = client.run(db, command.clone()).await;
        let found =
            path.split('.').try_fold(reply.doc().as_value(), |value, part| value.children()?.get(part));
        if found.is_none() {
            missing.push(format!("{command} has no {path}: {reply}"));
        }
    }
    assert!(missing.is_empty(), "{}", missing.join("\n"));
}

#[tokio::test]
async fn replies_with_the_compressor_that_the_client_used() {
    let db = sharded_database("compressed", &[("c", "_id")]).await;
    for (name, compressor) in
        [("snappy", Compressor::Snappy), ("zlib", Compressor::Zlib), ("zstd", Compressor::Zstd)]
    {
        let mut client = cluster().await.raw().await;
        let hello = client.ok("admin", doc! { "hello" => 1, "compression" => array![name, "unknown"] }).await;
        assert_eq!(
            hello.get_array("compression").unwrap().values().map(|v| v.as_str()).collect::<Vec<_>>(),
            [Some(name)]
        );

        let document = doc! { "_id" => name, "text" => "squeeze ".repeat(10_000) };
        let insert = doc! { "insert" => "c", "documents" => [&document], "$db" => db.name() };
        let find = doc! { "find" => "c", "filter" => doc! { "_id" => name }, "$db" => db.name() };
        let mut last = Document::default();
        for command in [insert, find] {
            client
                .send(Envelope { compressor: Some(compressor), ..Envelope::default() }, &command.into())
                .await
                .unwrap();
            let (envelope, reply) = client.receive().await.unwrap();
            assert_eq!(envelope.compressor, Some(compressor));
            last = reply.body;
        }
        assert_eq!(first_batch(&last), [document]);
    }
}
