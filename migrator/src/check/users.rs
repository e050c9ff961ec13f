//! Every shard has the same users and roles, but for Shardgate's own account there.

use futures::future::join_all;
use shardgate_config_store::catalog::ShardName;
use shardgate_protocol::{Document, Result, doc};

use super::Finding;
use super::specs::{Spec, Specs, compare};
use crate::context::Context;
use crate::users::own_account;

struct Accounts {
    users: Specs,
    roles: Specs,
    /// `db.name`.
    own: Option<String>,
}

pub(super) async fn look(cx: &Context) -> Vec<Finding> {
    let catalog = cx.catalog();
    let read_all = catalog.shards.keys().map(|shard| async move { (shard, read(cx, shard).await) });
    let (mut findings, mut shards) = (Vec::new(), Vec::new());
    for (shard, accounts) in join_all(read_all).await {
        match accounts {
            Ok(accounts) => shards.push((shard, accounts)),
            Err(error) => findings.push(Finding::unchecked("the users", shard, &error)),
        }
    }
    let is_own = |name: &String| shards.iter().any(|(_, accounts)| accounts.own.as_ref() == Some(name));
    let users = compare(&Vec::from_iter(shards.iter().map(|(shard, accounts)| (*shard, &accounts.users))));
    for (name, fault) in users.into_iter().filter(|(name, _)| !is_own(name)) {
        findings.push(Finding::new("InconsistentUser", format!("user {name} {fault}")));
    }
    for (name, fault) in compare(&Vec::from_iter(shards.iter().map(|(shard, it)| (*shard, &it.roles)))) {
        findings.push(Finding::new("InconsistentRole", format!("role {name} {fault}")));
    }
    findings
}

async fn read(cx: &Context, shard: &ShardName) -> Result<Accounts> {
    let shard = cx.shard(shard)?;
    let all = |collection| shard.read_all(doc! { "find" => collection, "$db" => "admin" });
    let by_id = |documents: Vec<Document>| -> Specs {
        documents
            .iter()
            .map(|it| (it.get_str("_id").unwrap_or_default().into(), Spec::of(it.doc())))
            .collect()
    };
    Ok(Accounts {
        users: by_id(all("system.users").await?),
        roles: by_id(all("system.roles").await?),
        own: own_account(&shard).await?,
    })
}
