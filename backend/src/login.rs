//! Who a connection is logged in as, and the SCRAM conversation that makes it so.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use shardgate_protocol::scram::{Challenge, Greeting, Keys, Mechanism, Salt, random_nonce};
use shardgate_protocol::{Code, Document, Error, Result, doc};
use tokio::sync::Mutex;

use crate::connection::Connection;
use crate::error::misconfigured;

/// Whose rights a request runs with. Cloning is cheap.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Login(pub(crate) Who);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Who {
    Own,
    Nobody,
    User(Arc<User>),
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct User {
    db: String,
    name: String,
    keys: Keys,
}

impl Login {
    /// Shardgate's account, or no login on a shard for which it has none.
    pub const fn own() -> Login {
        Login(Who::Own)
    }

    /// No login. A server's localhost exception is never within its reach: the fence check of each
    /// new connection needs an account on the server, and the exception ends with the first one.
    pub const fn nobody() -> Login {
        Login(Who::Nobody)
    }

    /// A user who has proved to hold `keys`.
    pub fn user(db: &str, name: &str, keys: Keys) -> Login {
        Login(Who::User(Arc::new(User { db: db.into(), name: name.into(), keys })))
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Who::Own => f.write_str("Shardgate's account"),
            Who::Nobody => f.write_str("nobody"),
            Who::User(user) => write!(f, "{}@{}", user.name, user.db),
        }
    }
}

impl User {
    pub async fn log_in(&self, connection: &mut Connection) -> Result<()> {
        let derive = |_| std::future::ready(Ok(self.keys.clone()));
        converse(connection, &self.db, &self.name, self.keys.mechanism(), derive).await
    }
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Password {
    pub db: String,
    pub user: String,
    pub password: String,
    pub mechanism: Option<Mechanism>,
}

/// Shardgate's own account on one shard.
pub(crate) struct Account {
    in_uri: Option<Password>,
    file: Option<PathBuf>,
    derived: Mutex<Option<(Password, Salt, Keys)>>,
}

impl Account {
    pub fn new(in_uri: Option<Password>, file: Option<PathBuf>) -> Account {
        Account { in_uri, file, derived: Mutex::default() }
    }

    pub fn is_absent(&self) -> bool {
        self.in_uri.is_none() && self.file.is_none()
    }

    pub async fn password(&self) -> Result<Option<Password>> {
        let (None, Some(path)) = (&self.in_uri, &self.file) else { return Ok(self.in_uri.clone()) };
        let failed = |why: String| misconfigured(format!("the credentials file {}: {why}", path.display()));
        let text = tokio::fs::read_to_string(path).await.map_err(|error| failed(error.to_string()))?;
        let (user, password) = (text.trim_end_matches(['\r', '\n']).split_once(':'))
            .ok_or_else(|| failed("it must hold one line, user:password".into()))?;
        Ok(Some(Password {
            db: "admin".into(),
            user: user.into(),
            password: password.into(),
            mechanism: None,
        }))
    }

    /// `hello` is the reply to a handshake that asked for this user's mechanisms.
    pub async fn log_in(
        &self,
        connection: &mut Connection,
        password: &Password,
        hello: &Document,
    ) -> Result<()> {
        let offered = hello.get_array("saslSupportedMechs").unwrap_or_default();
        let sha1_only = offered.values().map(|name| name.as_str()).eq([Some(Mechanism::Sha1.name())]);
        let mechanism =
            password.mechanism.unwrap_or(if sha1_only { Mechanism::Sha1 } else { Mechanism::Sha256 });
        let derive = |salt| self.keys(password, mechanism, salt);
        converse(connection, &password.db, &password.user, mechanism, derive).await
    }

    /// The lock makes a burst of new connections stretch the password once.
    async fn keys(&self, password: &Password, mechanism: Mechanism, salt: Salt) -> Result<Keys> {
        let mut derived = self.derived.lock().await;
        if let Some((known, salted, keys)) = &*derived
            && (known, salted, keys.mechanism()) == (password, &salt, mechanism)
        {
            return Ok(keys.clone());
        }
        let password = password.clone();
        let derive = move || {
            Keys::derive(mechanism, &password.user, &password.password, &salt)
                .map(|keys| (password, salt, keys))
        };
        let fresh =
            tokio::task::spawn_blocking(derive).await.map_err(|error| Error::internal(error.to_string()))?;
        Ok(derived.insert(fresh?).2.clone())
    }
}

async fn converse<F: Future<Output = Result<Keys>>>(
    connection: &mut Connection,
    db: &str,
    user: &str,
    mechanism: Mechanism,
    derive: impl FnOnce(Salt) -> F,
) -> Result<()> {
    let conversation = async {
        let greeting = Greeting::new(user, random_nonce());
        let start = doc! {
            "saslStart" => 1,
            "mechanism" => mechanism.name(),
            "payload" => Bytes::from(greeting.message()),
            "options" => doc! { "skipEmptyExchange" => true },
            "$db" => db,
        };
        let first = connection.run(start).await?;
        let challenge: Challenge = greeting.challenged(payload(&first))?;
        let (proof, expected) = challenge.prove(&derive(challenge.salt().clone()).await?);
        let next = doc! {
            "saslContinue" => 1,
            "conversationId" => first.get("conversationId"),
            "payload" => Bytes::from(proof),
            "$db" => db,
        };
        let last = connection.run(next).await?;
        if payload(&last) == expected.as_bytes() && last.flag("done") {
            Ok(())
        } else {
            Err(Error::new(Code::AUTHENTICATION_FAILED, "the server did not prove that it knows the user"))
        }
    };
    conversation.await.map_err(|error| error.context(format!("logging in as {user}@{db}")))
}

fn payload(reply: &Document) -> &[u8] {
    reply.get("payload").and_then(|value| value.as_binary()).map_or(&[], |(_, bytes)| bytes)
}
