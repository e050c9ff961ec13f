//! From a socket to a connection that may carry requests: `hello`, the login, then the checks.
//!
//! The order is what makes fencing work. `hello` puts the member's name in `$currentOp`, and only
//! then is the fence record read, so whoever fences the member either sees this connection or is
//! seen by it.

use shardgate_protocol::{Code, Document, Error, Result, cursor, doc};

use crate::connection::Connection;
use crate::login::{Login, Who};
use crate::records::{fence, identity};
use crate::{Description, Server, app_name};

/// MongoDB 6.0.
const MIN_WIRE_VERSION: i32 = 17;

#[derive(PartialEq, Eq)]
pub(crate) enum Purpose {
    Monitoring,
    Requests,
}

impl Server {
    /// Connects and logs in, with no deadline and no checks.
    pub(crate) async fn greet(&self, login: &Login, purpose: Purpose) -> Result<(Connection, Description)> {
        let account = &self.target.account;
        let password = if login.0 == Who::Own { account.password().await? } else { None };
        let mut connection = Connection::open(self.address(), self.target.tls.as_ref()).await?;
        let hello = doc! {
            "hello" => 1,
            "client" => doc! {
                "application" => doc! { "name" => app_name(self.site.member.id) },
                "driver" => doc! { "name" => "shardgate", "version" => env!("CARGO_PKG_VERSION") },
                "os" => doc! { "type" => std::env::consts::OS },
            },
            "saslSupportedMechs" => password.as_ref().map(|own| format!("{}.{}", own.db, own.user)),
            "$db" => "admin",
        };
        let description = Description::read(connection.run(hello).await?);
        if description.max_wire_version < MIN_WIRE_VERSION {
            return Err(Error::unsupported("servers older than MongoDB 6.0"));
        }
        if purpose == Purpose::Monitoring {
            self.test_protection(&mut connection).await?;
        }
        match (&login.0, password) {
            (Who::User(user), _) => user.log_in(&mut connection).await?,
            // An arbiter has no users.
            (_, Some(password)) if !description.hello.flag("arbiterOnly") => {
                account.log_in(&mut connection, &password, &description.hello).await?;
            }
            _ => {}
        }
        Ok((connection, description))
    }

    /// Opens a connection for a pool.
    pub(crate) async fn connect(&self, login: &Login) -> Result<(Connection, Description)> {
        if matches!(login.0, Who::User(_)) {
            self.check_enforces_roles()?;
        }
        let (mut connection, description) = self.greet(login, Purpose::Requests).await?;
        if login.0 == Who::Own {
            self.check_identity(&mut connection).await?;
            self.check_fence(&mut connection).await?;
        } else {
            // A user may not read the records. Should the server restart between the two
            // connections, this one is dead anyway.
            self.heed_fence(&self.run_boxed(fence::query(self.site.member.id)).await?)?;
        }
        Ok((connection, description))
    }

    pub(crate) async fn check_fence(&self, connection: &mut Connection) -> Result<()> {
        let reply = connection.run(fence::query(self.site.member.id)).await.map_err(explain)?;
        self.heed_fence(&reply)
    }

    pub(crate) async fn check_identity(&self, connection: &mut Connection) -> Result<()> {
        let Some(expected) = &self.site.identity else { return Ok(()) };
        let reply = connection.run(identity::query()).await.map_err(explain)?;
        expected.confirm(cursor::first(&reply))
    }

    fn heed_fence(&self, reply: &Document) -> Result<()> {
        if cursor::first(reply).is_some() {
            self.site.member.fence();
            return Err(self.site.closed());
        }
        Ok(())
    }
}

fn explain(error: Error) -> Error {
    match error.code {
        Code::UNAUTHORIZED => Error::new(
            Code::UNAUTHORIZED,
            "the server requires authentication, and Shardgate has no account there that may use the \
             `shardgate` database: name one in the shard's URI or in a credentials file",
        ),
        Code::INVALID_NAMESPACE => {
            Error::new(Code::INVALID_OPTIONS, "it is a Shardgate proxy, and a shard must be a plain mongod")
        }
        _ => error,
    }
}
