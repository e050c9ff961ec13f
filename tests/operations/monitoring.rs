use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use bson::doc;
use serde_json::Value;
use shardgate_launcher::install_once;
use shardgate_testkit::programs::output_of;
use shardgate_testkit::{Member, Process, cluster, command, free_address, http_get, scratch_dir};

use crate::support::{binary, halved};

fn grafana(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "grafana", name].iter().collect()
}

/// From PATH, else from Debian's package, unpacked into the cache. conda-forge's has no `promtool`.
fn program(name: &str) -> Command {
    if Command::new(name).arg("--version").output().is_ok() {
        return command(name);
    }
    let unpacked = install_once("prometheus-debian", |dir| {
        fs::create_dir_all(dir.join("lists/partial"))?;
        let script = r#"apt() { apt-get -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" "$@"; }
            apt update
            apt download promtool 2>/dev/null || true
            apt download prometheus
            for package in *.deb; do dpkg -x "$package" .; done
            rm -r lists *.deb"#;
        anyhow::ensure!(Command::new("sh").args(["-ec", script]).current_dir(dir).status()?.success());
        Ok(())
    });
    command(unpacked.expect("install prometheus and promtool on PATH").join("usr/bin").join(name))
}

fn panel_queries() -> Vec<String> {
    let mut queries = Vec::new();
    for file in fs::read_dir(grafana("dashboards")).unwrap() {
        let dashboard: Value = serde_json::from_slice(&fs::read(file.unwrap().path()).unwrap()).unwrap();
        let targets =
            dashboard["panels"].as_array().unwrap().iter().flat_map(|it| it["targets"].as_array().unwrap());
        queries
            .extend(targets.map(|target| target["expr"].as_str().unwrap().replace("$__rate_interval", "5m")));
    }
    queries
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    words.filter(|word| word.starts_with("shardgate_") && !word.ends_with('_')).collect()
}

#[tokio::test]
async fn promtool_accepts_the_configuration_and_sees_each_alert_fire() {
    for (verb, noun, file) in [("check", "config", "prometheus.yml"), ("test", "rules", "alerts.test.yml")] {
        let mut promtool = program("promtool");
        promtool.args([verb, noun]).arg(grafana(file));
        output_of(promtool).await;
    }
    let [rules, tests] =
        ["alerts.yml", "alerts.test.yml"].map(|file| fs::read_to_string(grafana(file)).unwrap());
    for rule in rules.split("- alert: ").skip(1) {
        let name = rule.lines().next().unwrap();
        assert!(tests.contains(&format!("- alertname: {name}\n")) && rule.contains("action: "), "{name}");
    }
}

#[tokio::test]
async fn every_family_is_there_from_the_start_and_in_the_manual() {
    let serve = Member::spawn(
        binary(),
        "serve",
        free_address(),
        &["--dir".into(), scratch_dir("idle").display().to_string()],
    );
    serve.ready().await;
    let (rules, queries) = (fs::read_to_string(grafana("alerts.yml")).unwrap(), panel_queries().join(" "));
    let manual = include_str!("../../docs/monitoring.md");
    let complete = || async {
        let text = serve.metrics().await;
        let (served, documented) = (metric_names(&text), metric_names(manual));
        let absent = Vec::from_iter(
            [&*rules, &queries, manual].into_iter().flat_map(metric_names).filter(|it| !served.contains(it)),
        );
        let families = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
        let undocumented = Vec::from_iter(families.filter(|family| !documented.contains(family)));
        anyhow::ensure!(
            absent.is_empty() && undocumented.is_empty(),
            "not served: {absent:?}; not in the manual: {undocumented:?}"
        );
        Ok(())
    };
    serve.until("serves what is used and documented", complete).await;
}

#[tokio::test]
async fn every_panel_has_data_from_a_busy_cluster() {
    let cluster = cluster!().separate(1, 1, 1).start().await;
    let (dir, address) = (scratch_dir("prometheus"), free_address());
    let config = fs::read_to_string(grafana("prometheus.yml")).unwrap();
    fs::write(dir.join("prometheus.yml"), config.replace("15s", "500ms")).unwrap();
    fs::copy(grafana("alerts.yml"), dir.join("alerts.yml")).unwrap();
    let targets = Vec::from_iter(cluster.members().map(|member| &member.metrics_address));
    fs::write(dir.join("targets.yml"), format!("- targets: {targets:?}\n")).unwrap();
    let mut prometheus = program("prometheus");
    prometheus.current_dir(&dir).args(["--config.file=prometheus.yml", "--web.listen-address", &address]);
    let prometheus = Process::start("prometheus", prometheus);

    let collection = halved(&cluster, "busy").await;
    let namespace = collection.namespace().to_string();
    let queries = panel_queries();
    assert!(queries.len() > 40);
    let all_answer = || async {
        for shard in ["s0", "s1"] {
            cluster.move_chunk(&namespace, doc! { "k": 50 }, shard).await;
            collection.find_one(doc! { "k": 1 }).await?;
            collection.update_many(doc! {}, doc! { "$inc": { "n": 1 } }).await?;
        }
        for query in &queries {
            let escaped: String = query.bytes().map(|byte| format!("%{byte:02X}")).collect();
            let reply: Value = serde_json::from_str(
                &http_get(&address, &format!("/api/v1/query?query={escaped}")).await?.1,
            )?;
            let series = reply["data"]["result"].as_array().into_iter().flatten();
            anyhow::ensure!(series.clone().any(|series| series["value"][1] != "NaN"), "{query} gave {reply}");
        }
        Ok(())
    };
    prometheus.until("answers every panel's query", all_answer).await;
}
