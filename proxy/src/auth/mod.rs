//! Who a client is, and what it may ask of the proxy.
//!
//! The shards enforce a user's roles on whatever is sent as that user. The checks here are for what
//! the proxy answers itself or runs with Shardgate's own account.

mod directory;
mod identity;
mod management;
mod privileges;
mod restrictions;
mod sasl;
mod user;

use std::sync::Arc;

use futures::future::select_ok;
use shardgate_backend::ReadPreference;
use shardgate_protocol::{Code, Document, Error, Result};

pub(crate) use identity::Identity;
pub(crate) use management::run_for_migrator;
pub(crate) use privileges::Resource;
pub(crate) use sasl::greet;
use user::User;

use crate::commands::{self, Needs, Spec};
use crate::front::Client;
use crate::{Proxy, Request};

pub(crate) const COMMANDS: &[Spec] = &[
    Spec::new("saslStart", Needs::Nothing, |request| Box::pin(sasl::start(request))),
    Spec::new("saslContinue", Needs::Nothing, |request| Box::pin(sasl::proceed(request))),
    Spec::new("authenticate", Needs::Nothing, |request| Box::pin(sasl::authenticate(request))),
    Spec::new("logout", Needs::Login, |request| Box::pin(identity::logout(request))),
    Spec::new("connectionStatus", Needs::Nothing, |request| Box::pin(identity::status(request))),
    Spec::new("usersInfo", Needs::Login, |request| Box::pin(describe(request))).reads(),
    Spec::new("rolesInfo", Needs::Login, |request| Box::pin(describe(request))).reads(),
    Spec::new("invalidateUserCache", Needs::Cluster("invalidateUserCache"), |request| {
        request.proxy.auth.directory.expire();
        Box::pin(std::future::ready(Ok(commands::ok())))
    })
    .admin_only(),
    management::spec("createUser"),
    management::spec("updateUser"),
    management::spec("dropUser"),
    management::spec("dropAllUsersFromDatabase"),
    management::spec("grantRolesToUser"),
    management::spec("revokeRolesFromUser"),
    management::spec("createRole"),
    management::spec("updateRole"),
    management::spec("dropRole"),
    management::spec("dropAllRolesFromDatabase"),
    management::spec("grantRolesToRole"),
    management::spec("revokeRolesFromRole"),
    management::spec("grantPrivilegesToRole"),
    management::spec("revokePrivilegesFromRole"),
];

#[derive(Default)]
pub(crate) struct State {
    directory: directory::Directory,
    pending: management::Pending,
}

async fn describe(request: Arc<Request>) -> Result<Document> {
    commands::on_any_shard(&request, request.command.body.clone()).await
}

/// Runs before every handler.
pub(crate) async fn authorize(request: &Request) -> Result<()> {
    require(request, request.spec.needs).await?;
    management::refuse_direct_write(request)
}

pub(crate) async fn require(request: &Request, needs: Needs) -> Result<()> {
    let named = || request.argument().as_str().unwrap_or_default();
    let (resource, action) = match needs {
        Needs::Nothing => return Ok(()),
        Needs::Login => return principal(request).await.map(drop),
        Needs::Cluster(action) => (Resource::Cluster, action),
        Needs::Database(action) => (Resource::Database(&request.db), action),
        Needs::Collection(action) => (Resource::Collection(&request.db, named()), action),
        Needs::Namespace(action) => (Resource::named(named()), action),
    };
    Box::pin(require_on(request, resource, action)).await
}

pub(crate) async fn require_on(request: &Request, resource: Resource<'_>, action: &str) -> Result<()> {
    if allows(request, resource, action).await? {
        return Ok(());
    }
    let refusal = unauthorized(request);
    Err(Error { message: format!("{refusal}: it needs {action} on {resource}"), ..refusal })
}

/// An error if the client has to log in first.
pub(crate) async fn allows(request: &Request, resource: Resource<'_>, action: &str) -> Result<bool> {
    satisfies(request, |user| user.record().privileges.allow(resource, action)).await
}

/// A write lists its database in the catalog before any shard has checked the writer.
pub(crate) async fn require_to_create(request: &Request, db: &str) -> Result<()> {
    // A pipeline that writes also lists the database that it reads.
    let mut actions = vec!["insert", "update", "remove", "createCollection", "createIndex", "enableSharding"];
    actions.extend(request.spec.reads.then_some("find"));
    let has_any =
        |user: &User| actions.iter().any(|action| user.record().privileges.allow_within(db, action));
    satisfies(request, has_any).await?.then_some(()).ok_or_else(|| unauthorized(request))
}

fn unauthorized(request: &Request) -> Error {
    let message = format!("not authorized on {} to execute command {}", request.db, request.spec.name);
    Error::new(Code::UNAUTHORIZED, message)
}

/// A privilege that was granted a moment ago counts, so a refusal is checked against the shards.
async fn satisfies(request: &Request, condition: impl Fn(&User) -> bool) -> Result<bool> {
    let Some(user) = principal(request).await? else { return Ok(true) };
    if !condition(&user) {
        user.read_since(&request.proxy, request.received).await?;
    }
    Ok(condition(&user) && !user.is_dropped())
}

/// Whether a client has logged in, or doesn't have to. Until then its time and messages are limited.
pub(crate) fn is_admitted(proxy: &Proxy, client: &Client) -> bool {
    proxy.backends.requires_login() != Some(true) || client.identity.is_logged_in()
}

/// The user whose privileges count, or `None` where anybody may do anything.
async fn principal(request: &Request) -> Result<Option<Arc<User>>> {
    let user = request.client.identity.current(request).await;
    let protected = match request.proxy.backends.requires_login() {
        Some(protected) => protected,
        None => Box::pin(await_protection(request)).await?,
    };
    match user {
        _ if !protected => Ok(None),
        Some(user) => Ok(Some(user)),
        None => Err(Error::new(
            Code::UNAUTHORIZED,
            format!("Command {} requires authentication", request.spec.name),
        )),
    }
}

/// Whether the shards require a login, when none of them has said yet.
async fn await_protection(request: &Request) -> Result<bool> {
    let (proxy, catalog) = (&request.proxy, request.proxy.gate.catalog());
    if catalog.shards.is_empty() {
        // Whoever adds the first shard decides who the users are.
        let has_account = proxy.options.backend.credentials_file.is_some();
        if has_account && !request.client.peer.ip().to_canonical().is_loopback() {
            let message =
                "until the cluster has its first shard, only clients on the proxy's own host may use it";
            return Err(Error::new(Code::UNAUTHORIZED, message));
        }
        return Ok(false);
    }
    let shards = proxy.unvetted_shards(&catalog)?;
    let any = ReadPreference::PRIMARY_PREFERRED;
    let heard = select_ok(shards.iter().map(|shard| Box::pin(shard.select(&any)))).await;
    match (proxy.backends.requires_login(), heard) {
        (Some(protected), _) => Ok(protected),
        (None, Ok(_)) => Ok(true),
        // The error names servers and Shardgate's account, and this client may be anybody.
        (None, Err(error)) => Err(Error::new(
            error.code,
            "cannot tell whether the shards require a login: none can be used; see the proxy's log",
        )),
    }
}
