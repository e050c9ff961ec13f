//! Helps to choose a shard key: `analyzeShardKey`, and `shardgateAdvise` for `shardgate advise`.
//!
//! Both read a sample as the client and change nothing. `sample` and `traffic` gather the facts,
//! `profile` measures a key on them, and `verdict` says what the measurements mean.

mod candidates;
mod profile;
mod sample;
mod shape;
mod traffic;
mod verdict;

use std::sync::Arc;

use shardgate_protocol::{Code, Document, Error, KeyPattern, Namespace, Result, doc};

pub(crate) use traffic::Traffic;

use crate::commands::{Needs, Spec};
use crate::request::{check_db, missing_field, wrong_type};
use crate::{Request, auth};
use sample::{Sample, Size};
use traffic::Seen;
use verdict::Verdict;

pub(crate) const COMMANDS: &[Spec] = &[
    Spec::new("analyzeShardKey", Needs::Login, |request| Box::pin(analyze(request))).reads().admin_only(),
    Spec::new("shardgateAdvise", Needs::Login, |request| Box::pin(advise(request))).reads().admin_only(),
];

/// The spread is drawn over this many shards, unless the cluster has more or the client says otherwise.
const SHARDS: usize = 4;
const MAX_SHARDS: usize = 64;
const MAX_KEYS: usize = 16;

/// What keys are judged by.
struct Facts {
    sample: Sample,
    seen: Seen,
    shards: usize,
}

/// Fails if sharding `namespace` would break a change stream or a transaction that any proxy has seen.
pub(crate) async fn refuse_unless_forced(request: &Request, namespace: &Namespace) -> Result<()> {
    if request.body().flag("force") || request.proxy.gate.catalog().sharded(namespace).is_ok() {
        return Ok(());
    }
    let obstacles = verdict::of_traffic(&traffic::gather(&request.proxy, namespace).await);
    if obstacles.is_empty() {
        return Ok(());
    }
    let reasons: Vec<&str> = obstacles.iter().map(|obstacle| &*obstacle.text).collect();
    let message =
        format!("not sharding {namespace}: {}. To shard it anyway, add force: true", reasons.join("; "));
    Err(Error::new(Code::ILLEGAL_OPERATION, message))
}

async fn analyze(request: Arc<Request>) -> Result<Document> {
    let namespace = authorized(&request).await?;
    let missing = || missing_field("analyzeShardKey", "key");
    let key = KeyPattern::parse(request.doc_option("key")?.ok_or_else(missing)?)?;
    let wanted = |name| !request.body().has(name) || request.body().flag(name);
    let (characteristics, distribution) = (wanted("keyCharacteristics"), wanted("readWriteDistribution"));
    if !characteristics && !distribution {
        let message = "Cannot skip analyzing both the characteristics of the shard key and its distribution";
        return Err(Error::new(Code::INVALID_OPTIONS, message));
    }
    let facts = gather(&request, &namespace, std::slice::from_ref(&key)).await?;
    off_thread(move || {
        let verdict = Verdict::of(key, &facts);
        doc! {
            "keyCharacteristics" => characteristics.then(|| verdict.characteristics(&facts.sample)),
            "readDistribution" => distribution.then(|| verdict.reads.distribution("Reads")),
            "writeDistribution" => distribution.then(|| verdict.writes.distribution("Writes")),
            "advice" => verdict.to_document(&facts),
            "ok" => 1.0,
        }
    })
    .await
}

async fn advise(request: Arc<Request>) -> Result<Document> {
    let namespace = authorized(&request).await?;
    let malformed =
        || wrong_type(request.spec.name, "keys", &format!("an array of up to {MAX_KEYS} shard keys"));
    let given = request.body().get("keys").map(|keys| keys.as_array().ok_or_else(malformed)).transpose()?;
    let parse =
        given.unwrap_or_default().values().map(|key| KeyPattern::parse(key.as_doc().ok_or_else(malformed)?));
    let keys: Vec<KeyPattern> = parse.take(MAX_KEYS + 1).collect::<Result<_>>()?;
    if keys.len() > MAX_KEYS {
        return Err(malformed());
    }
    let facts = gather(&request, &namespace, &keys).await?;
    let current = request.proxy.gate.catalog().sharded(&namespace).ok().map(|it| it.key.declared().clone());
    off_thread(move || {
        let ranked = candidates::ranked(keys, &facts);
        doc! {
            "ns" => namespace,
            "shardedBy" => current,
            "documents" => facts.sample.total,
            "bytes" => facts.sample.bytes,
            "sampled" => facts.sample.rows.len(),
            "queries" => facts.seen.shapes.values().sum::<f64>().round() as u64,
            "candidates" => Vec::from_iter(ranked.iter().map(|verdict| verdict.to_document(&facts))),
            "ok" => 1.0,
        }
    })
    .await
}

/// As on `mongos`. The sample is read as the client, who therefore needs `find` too.
async fn authorized(request: &Request) -> Result<Namespace> {
    let name = request.spec.name;
    let namespace =
        Namespace::parse(request.argument().as_str().ok_or_else(|| wrong_type(name, name, "a string"))?)?;
    check_db(namespace.db())?;
    if auth::require(request, Needs::Namespace("analyzeShardKey")).await.is_err() {
        auth::require(request, Needs::Namespace("enableSharding")).await?;
    }
    if matches!(namespace.db(), "admin" | "config") {
        return Err(Error::new(Code::ILLEGAL_OPERATION, format!("{namespace} can't be sharded")));
    }
    Ok(namespace)
}

async fn gather(request: &Request, namespace: &Namespace, keys: &[KeyPattern]) -> Result<Facts> {
    let shards = request.count_option("shards")?;
    if shards.is_some_and(|shards| !(2..=MAX_SHARDS).contains(&shards)) {
        return Err(Error::bad_value(format!("shards must be from 2 to {MAX_SHARDS}")));
    }
    let shards = shards.unwrap_or(request.proxy.gate.catalog().shards.len().clamp(SHARDS, MAX_SHARDS));
    let size = Size::wanted(request)?;
    let seen = traffic::gather(&request.proxy, namespace).await;
    let choose = |indexes: &[Document], examples: &[Document]| match keys {
        [] => candidates::fields(&seen, indexes, examples),
        given => given.iter().flat_map(KeyPattern::fields).map(|field| field.path.clone()).collect(),
    };
    let sample = sample::take(request, namespace, size, choose).await?;
    Ok(Facts { sample, seen, shards })
}

/// Sorting the sample for each key would hold up the requests that share this thread.
async fn off_thread(work: impl FnOnce() -> Document + Send + 'static) -> Result<Document> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Error::internal(format!("the analysis failed: {error}")))
}
