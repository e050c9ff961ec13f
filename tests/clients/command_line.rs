//! Arguments, logs, signals and health checks.

use shardgate_testkit::programs::{outcome_of, output_of};
use shardgate_testkit::{Member, Process, eventually, free_address, http_get, scratch_dir};

use crate::{assert_mentions, shardgate};

async fn refusal(args: &[&str]) -> String {
    let (succeeded, output) = outcome_of(shardgate(args)).await;
    assert!(!succeeded, "{args:?} succeeded:\n{output}");
    output
}

#[tokio::test]
async fn prints_completions() {
    for shell in ["bash", "zsh", "fish"] {
        assert_mentions(&output_of(shardgate(&["completions", shell])).await, &["migrator", "replica-sets"]);
    }
}

#[tokio::test]
async fn bad_arguments_are_named() {
    let (dir, listen) = (scratch_dir("state").display().to_string(), free_address());
    assert_mentions(&refusal(&["serve"]).await, &["--dir"]);
    assert_mentions(
        &refusal(&["serve", "--dir", &dir, "--listen", "27017"]).await,
        &["--listen", "host:port"],
    );
    assert_mentions(
        &refusal(&["serve", "--dir", &dir, "--listen", &listen, "--log", "loud"]).await,
        &["--log"],
    );
    assert_mentions(&refusal(&["serve", "--dir", "/dev/null/x", "--listen", &listen]).await, &["--dir"]);

    let uri = "postgres://user:hunter2@127.0.0.1:1";
    let output = refusal(&["serve", "--dir", &dir, "--listen", &listen, "--shard", uri]).await;
    assert!(output.contains("--shard") && !output.contains("hunter2"), "{output}");

    let _taken = std::net::TcpListener::bind(&listen).unwrap();
    assert_mentions(&refusal(&["serve", "--dir", &dir, "--listen", &listen]).await, &[&listen, "in use"]);
}

#[tokio::test]
async fn a_proxy_is_alive_but_not_ready_until_the_config_store_is_up() {
    let (config, metrics) = (free_address(), free_address());
    let mut proxy = shardgate(&["proxy"]);
    proxy.env("SHARDGATE_LISTEN", free_address()).env("SHARDGATE_CONFIG", &config);
    proxy.env("SHARDGATE_METRICS", &metrics).env("SHARDGATE_LOG_FORMAT", "json").env("SHARDGATE_LOG", "info");
    let proxy = Process::start("proxy", proxy);
    assert_eq!(proxy.until("is alive", || http_get(&metrics, "/healthz")).await.0, 200);
    assert_eq!(http_get(&metrics, "/readyz").await.unwrap().0, 503);

    let args = ["--peers".into(), config.clone(), "--dir".into(), scratch_dir("state").display().to_string()];
    let node = Member::spawn(env!("CARGO_BIN_EXE_shardgate").as_ref(), "config", config, &args);
    eventually("the proxy is ready", || async { http_get(&metrics, "/readyz").await.unwrap().0 == 200 })
        .await;
    assert_mentions(
        &http_get(&metrics, "/metrics").await.unwrap().1,
        &["shardgate_build_info{role=\"proxy\""],
    );

    assert!(proxy.terminate().await.success());
    assert!(node.terminate().await.success());
    let log = proxy.log();
    let lines: Vec<serde_json::Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["message"] == "proxy started"), "{log}");
}

#[tokio::test]
async fn a_role_that_is_still_waiting_stops_on_sigterm() {
    let (nowhere, dir) = (free_address(), scratch_dir("state").display().to_string());
    let listen = free_address();
    let peers = format!("{listen},{nowhere},{}", free_address());
    for (role, args) in [
        ("proxy", vec!["--config", &nowhere]),
        ("migrator", vec!["--config", &nowhere]),
        ("config", vec!["--peers", &peers, "--dir", &dir]),
        ("serve", vec!["--shard", &nowhere, "--dir", &format!("{dir}/serve")]),
    ] {
        let args: Vec<String> = args.into_iter().map(Into::into).collect();
        let member = Member::spawn(env!("CARGO_BIN_EXE_shardgate").as_ref(), role, listen.clone(), &args);
        let asked = member.until("answers", || http_get(&member.metrics_address, "/readyz")).await;
        assert_eq!(asked.0, 503, "{role}");
        assert!(member.terminate().await.success(), "{role}");
    }
}
