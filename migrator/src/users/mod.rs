//! Keeps users and roles the same on every shard, salts and keys included.
//!
//! A user or role command runs once, on one shard, sent by the proxy as the client who gave it. So
//! `mongod` checks the client's privileges, and no password enters the catalog. The migrator picks
//! that shard, waits for the command to end there, and copies its effect to the others.

mod joining;
mod plan;
mod stored;

use futures::future::join_all;
use shardgate_config_store::catalog::{Operation, OperationChange, Scope, ShardName};
use shardgate_config_store::question::{Answer, Question};
use shardgate_protocol::{Code, Doc, Document, Error, Result, doc};

pub(crate) use joining::{check, copy_to, probe};
use plan::Subject;
use stored::Accounts;
pub(crate) use stored::own_account;

use crate::context::Context;
use crate::fence;

/// Carries out `{_changeUsers: token, command, name, $db}`, from the start or after a crash.
pub(crate) async fn run(cx: &Context, operation: &Operation) -> Result<Document> {
    let _lock = cx.lock(Scope::Database("admin".into())).await;
    let order = operation.command.doc();
    let subject = Subject::of(order);
    let recorded = operation.state.get_str("source").map(ShardName::from);
    let source = match recorded.clone() {
        Some(source) => source,
        None => {
            let source = reachable_shard(cx).await?;
            protect_own_account(cx, &source, order, &subject).await?;
            cx.propose(OperationChange::Record { id: operation.id, state: doc! { "source" => &source } })
                .await?;
            source
        }
    };
    let question = doc! { "runUserCommand" => order.first().map(|token| token.value), "on" => &source };
    let answer = match operation.submitter {
        Some(proxy) => Some(cx.membership.ask(proxy, Question::Command(question)).await?),
        None => None,
    };
    let changed = match answer {
        Some(Some(Answer::Reply(reply))) => reply.get_bool("changed").unwrap_or(recorded.is_some()),
        // The proxy was fenced, so whatever it had sent has ended.
        Some(_) => true,
        None => recorded.is_some(),
    };
    if changed {
        spread(cx, &source, &subject).await?;
    }
    Ok(doc! { "ok" => 1.0 })
}

/// Waiting for a shard that was declared dead would keep `removeShard` waiting too.
fn living(cx: &Context) -> Vec<ShardName> {
    let catalog = cx.catalog();
    fence::living(&catalog).cloned().collect()
}

/// Proxies look users up on the first shard that answers, so the change starts there.
async fn reachable_shard(cx: &Context) -> Result<ShardName> {
    let mut failure = Error::new(Code::SHARD_NOT_FOUND, "the cluster has no shard to keep users on");
    for name in &living(cx) {
        match cx.shard(name)?.primary().await {
            Ok(_) => return Ok(name.clone()),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// Refuses a command that could lock Shardgate out of its shards.
async fn protect_own_account(
    cx: &Context,
    source: &ShardName,
    order: Doc<'_>,
    subject: &Subject,
) -> Result<()> {
    let command = order.get_str("command").unwrap_or_default();
    if command.starts_with("grant") || command.starts_with("create") {
        return Ok(());
    }
    for name in cx.catalog().shards.keys() {
        let Some((db, user)) = cx.shard(name)?.account().await? else { continue };
        let mut affected = subject.covers_user(&db, &user);
        if subject.is_about_roles() {
            let whom = doc! { "user" => &user, "db" => &db };
            let ask = doc! { "usersInfo" => whom, "showPrivileges" => true, "$db" => "admin" };
            let reply = cx.shard(source)?.run(ask).await?;
            let users = reply.get_array("users").unwrap_or_default().docs();
            affected =
                users.filter_map(|user| user.get_array("inheritedRoles")).flat_map(Doc::docs).any(|role| {
                    subject.covers_role(
                        role.get_str("db").unwrap_or_default(),
                        role.get_str("role").unwrap_or_default(),
                    )
                });
        }
        if affected {
            let message = format!(
                "{command} would change {user}@{db}, Shardgate's own account on shard {name}; \
                 give Shardgate another account first"
            );
            return Err(Error::new(Code::OPERATION_FAILED, message));
        }
    }
    Ok(())
}

/// Reachable shards get the change at once, and the others when they return.
async fn spread(cx: &Context, source: &ShardName, subject: &Subject) -> Result<()> {
    let catalog = cx.catalog();
    let read = || async {
        if !living(cx).contains(source) {
            return Err(Error::new(
                Code::OPERATION_FAILED,
                format!("shard {source} died; repeat the command"),
            ));
        }
        Accounts::read(&*cx.shard(source)?).await
    };
    let wanted = &cx.outlast(&format!("read the users of shard {source}"), passes, read).await?;
    let copies = catalog.shards.keys().filter(|name| *name != source).map(|name| async move {
        let copy = || async {
            if !living(cx).contains(name) {
                return Ok(());
            }
            let shard = cx.shard(name)?;
            let present = Accounts::read(&shard).await?;
            let own = own_account(&shard).await?;
            present.replace(&shard, &plan::after_command(wanted, &present, subject, own.as_deref())).await
        };
        cx.outlast(&format!("copy users to shard {name}"), passes, copy).await.map_err(|error| {
            error.context(format!(
                "shard {source} has the change; repeat the command once shard {name} can take it"
            ))
        })
    });
    join_all(copies).await.into_iter().collect()
}

/// Whether a shard is only down or busy. Waiting out a refusal would keep every later command waiting too.
fn passes(error: &Error) -> bool {
    const PASSING: [Code; 3] =
        [Code::FAILED_TO_SATISFY_READ_PREFERENCE, Code::TEMPORARILY_UNAVAILABLE, Code::WRITE_CONCERN_FAILED];
    error.code.is_retryable() || PASSING.contains(&error.code)
}
