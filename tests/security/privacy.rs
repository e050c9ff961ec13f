//! What one user must not see of another, or of Shardgate.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use shardgate_protocol::{Code, Command, Id, doc};
use shardgate_testkit::{Member, ROOT_PASSWORD, free_address, scratch_dir};

use crate::fixture::*;

#[tokio::test]
async fn cursors_belong_to_their_user_even_under_one_session_id() {
    let cluster = protected().await;
    let db = spread_database(cluster, "cursors").await;
    let (mut ann, mut eve) =
        (new_user(cluster, &db, "ann", &["read"]).await, new_user(cluster, &db, "eve", &["read"]).await);
    let lsid = doc! { "id" => Id::random() };
    let opened = ann.ok(&db, doc! { "find" => "c", "batchSize" => 1, "lsid" => &lsid }).await;
    let id = opened.get_path("cursor.id");
    let more = doc! { "getMore" => id, "collection" => "c", "batchSize" => 1, "lsid" => &lsid };
    assert_eq!(code(&eve.run(&db, more.clone()).await), Some(Code::UNAUTHORIZED));
    assert_eq!(
        code(&eve.run(&db, doc! { "killCursors" => "c", "cursors" => [id] }).await),
        Some(Code::UNAUTHORIZED)
    );
    eve.ok("admin", doc! { "killSessions" => [&lsid] }).await;
    eve.ok("admin", doc! { "endSessions" => [&lsid] }).await;
    ann.ok(&db, more).await;
}

#[tokio::test]
async fn a_retry_is_recognised_only_for_the_user_who_sent_the_write() {
    let cluster = protected().await;
    let db = spread_database(cluster, "retries").await;
    let (mut ann, mut eve) =
        (new_user(cluster, &db, "ann", &["readWrite"]).await, new_user(cluster, &db, "eve", &[]).await);
    let write = doc! {
        "findAndModify" => "c", "query" => doc! { "_id" => 1 }, "update" => doc! { "$set" => doc! { "secret" => 1 } },
        "new" => true, "lsid" => doc! { "id" => Id::random() }, "txnNumber" => 1_i64,
    };
    ann.ok(&db, write.clone()).await;
    assert_eq!(code(&eve.run(&db, write).await), Some(Code::UNAUTHORIZED));
}

#[tokio::test]
async fn a_refused_write_creates_no_database() {
    let cluster = protected().await;
    let mut eve = new_user(cluster, "squatters", "eve", &["readWrite"]).await;
    for command in [doc! { "insert" => "c", "documents" => [doc! {}] }, doc! { "create" => "c" }] {
        assert_eq!(code(&eve.run("Wanted", command).await), Some(Code::UNAUTHORIZED));
    }
    cluster.raw().await.ok("wanted", doc! { "create" => "c" }).await;
}

#[tokio::test]
async fn what_is_checked_is_what_runs_with_shardgates_account() {
    let cluster = protected().await;
    let (ours, theirs) = (spread_database(cluster, "ours").await, spread_database(cluster, "theirs").await);
    let mut eve = new_user(cluster, &ours, "eve", &["readWrite"]).await;
    for (first, second) in [(&ours, &theirs), (&theirs, &ours)] {
        let twice = doc! { "drop" => "c", "$db" => first, "$db" => second };
        assert_refused(&eve.exchange(&twice.into()).await.unwrap(), Code(40413), "duplicate field");
    }
    let twice = doc! { "create" => "spy", "viewOn" => "c", "viewOn" => "system.profile" };
    assert_refused(&eve.run(&ours, twice).await, Code(40413), "duplicate field");

    let view = Command::from(doc! { "create" => "spy", "viewOn" => "c", "$db" => &ours });
    let view = view.with_sequence("pipeline", vec![doc! { "$unionWith" => "system.profile" }]);
    assert_eq!(code(&eve.exchange(&view).await.unwrap()), Some(Code::UNAUTHORIZED));
}

#[tokio::test]
async fn a_view_lends_its_reader_nothing_but_its_own_rows() {
    let cluster = protected().await;
    let (db, mut root) = (spread_database(cluster, "views").await, cluster.raw().await);
    root.ok(
        &db,
        json(r#"{"create": "odd", "viewOn": "c", "pipeline": [{"$match": {"_id": {"$mod": [2, 1]}}}]}"#),
    )
    .await;
    let on_view = doc! { "resource" => doc! { "db" => &db, "collection" => "odd" }, "actions" => ["find"] };
    root.ok(&db, doc! { "createRole" => "viewer", "privileges" => [on_view], "roles" => [0; 0] }).await;
    let mut ann = new_user(cluster, &db, "ann", &["viewer"]).await;
    assert_eq!(first_batch(&ann.ok(&db, doc! { "find" => "odd" }).await).len(), 5);
    assert_eq!(code(&ann.run(&db, doc! { "find" => "c" }).await), Some(Code::UNAUTHORIZED));
    for stage in [
        r#"{"$unionWith": "c"}"#,
        r#"{"$lookup": {"from": "c", "localField": "_id", "foreignField": "_id", "as": "x"}}"#,
        r#"{"$facet": {"x": [{"$lookup": {"from": "odd", "as": "x", "pipeline": [{"$unionWith": "c"}]}}]}}"#,
        r#"{"$graphLookup": {"from": "c", "startWith": 2, "connectFromField": "a", "connectToField": "_id", "as": "x"}}"#,
        r#"{"$out": "copy"}"#,
        r#"{"$merge": "c"}"#,
    ] {
        let reply = ann
            .run(&db, json(&format!(r#"{{"aggregate": "odd", "cursor": {{}}, "pipeline": [{stage}]}}"#)))
            .await;
        assert_eq!(code(&reply), Some(Code::UNAUTHORIZED), "{stage}: {reply}");
    }
}

#[tokio::test]
async fn not_even_root_can_name_shardgates_database() {
    let cluster = protected().await;
    let (db, mut root) = (spread_database(cluster, "internal").await, cluster.raw().await);
    let pipeline = |stage: &str| format!(r#"{{"aggregate": "c", "cursor": {{}}, "pipeline": [{stage}]}}"#);
    for (on, command) in [
        ("shardgate", r#"{"find": "identity"}"#.into()),
        ("shardgate", r#"{"dropDatabase": 1}"#.into()),
        (&db, pipeline(r#"{"$out": {"db": "shardgate", "coll": "fences"}}"#)),
        (&db, pipeline(r#"{"$merge": {"into": {"db": "shardgate", "coll": "fences"}}}"#)),
        (&db, r#"{"mapReduce": "c", "map": "function() { emit(1, 1) }", "reduce": "function() { return 1 }",
                  "out": {"replace": "fences", "db": "shardgate"}}"#.into()),
        ("admin", format!(r#"{{"renameCollection": "shardgate.identity", "to": "{db}.stolen"}}"#)),
        ("admin", format!(r#"{{"renameCollection": "{db}.c", "to": "shardgate.planted"}}"#)),
        ("admin", r#"{"shardCollection": "shardgate.identity", "key": {"_id": 1}}"#.into()),
        ("admin", r#"{"dataSize": "shardgate.identity"}"#.into()),
        ("admin", r#"{"bulkWrite": 1, "ops": [{"insert": 0, "document": {}}], "nsInfo": [{"ns": "shardgate.fences"}]}"#.into()),
    ] {
        let reply = root.run(on, json(&command)).await;
        assert!(code(&reply).is_some(), "{command}: {reply}");
    }
    let smuggled =
        root.run(&db, doc! { "explain" => doc! { "find" => "identity", "$db" => "shardgate" } }).await;
    assert!(code(&smuggled).is_some() || !smuggled.to_string().contains("shardgate.identity"), "{smuggled}");
    assert!(!root.ok("admin", doc! { "listDatabases" => 1 }).await.to_string().contains("shardgate"));
}

#[tokio::test]
async fn no_password_is_shown_and_state_is_private() {
    let server = protected_server(0).await;
    let dir = scratch_dir("private").join("state");
    let args = ["--dir", dir.to_str().unwrap(), "--shard", &server.uri(), "--slow-ms", "0"].map(String::from);
    let mut proxy = Member::spawn(Path::new(env!("CARGO_BIN_EXE_shardgate")), "serve", free_address(), &args);
    proxy.access.auth = true;
    proxy.ready().await;

    let mut root = proxy.raw().await;
    root.ok("app", create_user("ann", &["read"])).await;
    let mut shown = Vec::new();
    for (db, command) in [
        ("app", create_user("ann", &["read"])),
        ("app", doc! { "updateUser" => "ann", "pwd" => PASSWORD, "roles" => ["missing"] }),
        ("admin", doc! { "addShard" => format!("mongodb://ann:{PASSWORD}@{}/", free_address()) }),
        ("admin", doc! { "addShard" => format!("mongodb://ann:{PASSWORD}@:/") }),
        ("admin", doc! { "listShards" => 1 }),
        ("admin", doc! { "getCmdLineOpts" => 1 }),
        ("admin", doc! { "getLog" => "global" }),
        ("admin", doc! { "currentOp" => 1, "$all" => true }),
        ("config", doc! { "find" => "shards" }),
        ("config", doc! { "find" => "changelog" }),
    ] {
        shown.push(root.run(db, command).await.to_string());
    }
    shown.extend([proxy.metrics().await, proxy.log()]);
    for text in shown {
        assert!(!text.contains(PASSWORD) && !text.contains(ROOT_PASSWORD), "{text}");
    }
    assert_eq!(dir.metadata().unwrap().permissions().mode() & 0o077, 0);
}
