//! How an operator names a shard, and what that resolves to. No error here quotes a password.

use mongodb::error::ErrorKind;
use mongodb::options::{AuthMechanism, ClientOptions, ConnectionString, Credential, ServerAddress};
use shardgate_protocol::scram::Mechanism;
use shardgate_protocol::{Code, Error, Result};

use crate::Options;
use crate::error::unreachable;
use crate::login::{Account, Password};
use crate::tls::Tls;

const DEFAULT_PORT: u16 = 27017;

/// Turns `host:port`, `set/host:port,...` or a URI into a URI that parses.
pub fn normalise(address: &str) -> Result<String> {
    let uri = if address.contains("://") {
        address.to_owned()
    } else if address.contains(['@', '?', '&']) {
        return Err(invalid("credentials and options need a mongodb:// URI"));
    } else if let Some((set, hosts)) = address.split_once('/') {
        format!("mongodb://{hosts}/?replicaSet={set}")
    } else {
        format!("mongodb://{address}/")
    };
    parse(&uri)?;
    Ok(uri)
}

/// `uri` with the credentials of `lender` in place of its own. Both must parse.
pub fn with_account_of(uri: &str, lender: &str) -> String {
    let (uri, lender) = (Parts::of(uri), Parts::of(lender));
    let mut options: Vec<String> = uri.options(false).collect();
    if !lender.login.is_empty() {
        options.extend(lender.options(true));
        if !options.iter().any(|option| option.to_lowercase().starts_with("authsource=")) {
            options.push(format!("authSource={}", if lender.db.is_empty() { "admin" } else { lender.db }));
        }
    }
    let query = if options.is_empty() { String::new() } else { format!("?{}", options.join("&")) };
    format!("{}://{}{}/{query}", uri.scheme, lender.login, uri.hosts)
}

/// A URI's pieces, still percent-encoded.
struct Parts<'a> {
    scheme: &'a str,
    /// With its `@`.
    login: &'a str,
    hosts: &'a str,
    db: &'a str,
    query: &'a str,
}

impl Parts<'_> {
    fn of(uri: &str) -> Parts<'_> {
        let (scheme, rest) = uri.split_once("://").unwrap_or_default();
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (login, rest) = rest.split_at(rest.rfind('@').map_or(0, |at| at + 1));
        let (hosts, db) = rest.split_once('/').unwrap_or((rest, ""));
        Parts { scheme, login, hosts, db, query }
    }

    fn options(&self, about_login: bool) -> impl Iterator<Item = String> {
        let all = self.query.split('&').filter(|option| !option.is_empty());
        all.filter(move |option| option.to_lowercase().starts_with("auth") == about_login).map(String::from)
    }
}

/// Everything needed to reach a shard's servers.
pub(crate) struct Target {
    pub seeds: Vec<String>,
    pub set: Option<String>,
    /// Use the one seed, whatever it says about other members.
    pub direct: bool,
    pub tls: Option<Tls>,
    pub account: Account,
}

impl Target {
    /// Looks up the SRV and TXT records of a `mongodb+srv` URI.
    pub async fn resolve(uri: &str, options: &Options) -> Result<Target> {
        let resolved = ClientOptions::parse(parse(uri)?).await.map_err(|error| match *error.kind {
            ErrorKind::InvalidArgument { message, .. } => invalid(message),
            other => unreachable(other),
        })?;
        Ok(Target {
            seeds: resolved.hosts.iter().map(seed).collect::<Result<_>>()?,
            set: resolved.repl_set_name,
            direct: resolved.direct_connection == Some(true),
            tls: Tls::choose(resolved.tls, options),
            account: Account::new(
                resolved.credential.map(password).transpose()?.flatten(),
                options.credentials_file.clone(),
            ),
        })
    }
}

/// The host, without the brackets of an IPv6 address, and the port.
pub(crate) fn split(address: &str) -> (&str, u16) {
    let (host, port) = (address.rsplit_once(':'))
        .and_then(|(host, port)| Some((host, port.parse().ok()?)))
        .unwrap_or((address, DEFAULT_PORT));
    (host.trim_matches(['[', ']']), port)
}

/// The URI without its user name and password.
pub(crate) fn redact(uri: &str) -> String {
    match (uri.split_once("://"), uri.rsplit_once('@')) {
        (Some((scheme, _)), Some((_, rest))) if !scheme.contains('@') => format!("{scheme}://{rest}"),
        (_, Some((_, rest))) => rest.into(),
        _ => uri.into(),
    }
}

fn parse(uri: &str) -> Result<ConnectionString> {
    // The driver quotes what it could not read, which in a badly escaped URI is the password.
    ConnectionString::parse(uri).map_err(|_| match ConnectionString::parse(redact(uri)) {
        Err(error) if !uri.contains('@') => invalid(error.kind),
        Err(_) => invalid("check its scheme, hosts and options"),
        Ok(_) => invalid("its user name and password must be percent-encoded"),
    })
}

fn seed(address: &ServerAddress) -> Result<String> {
    let ServerAddress::Tcp { host, port } = address else {
        return Err(Error::unsupported("shards on Unix sockets"));
    };
    let (host, port) = (host.to_lowercase(), port.unwrap_or(DEFAULT_PORT));
    Ok(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
}

fn password(credential: Credential) -> Result<Option<Password>> {
    let mechanism = match credential.mechanism {
        None => None,
        Some(AuthMechanism::ScramSha1) => Some(Mechanism::Sha1),
        Some(AuthMechanism::ScramSha256) => Some(Mechanism::Sha256),
        Some(other) => return Err(Error::unsupported(format!("{} logins to shards", other.as_str()))),
    };
    let Some(user) = credential.username else { return Ok(None) };
    let password = credential.password.ok_or_else(|| invalid("it names a user but no password"))?;
    Ok(Some(Password { db: credential.source.unwrap_or_else(|| "admin".into()), user, password, mechanism }))
}

fn invalid(why: impl std::fmt::Display) -> Error {
    Error::new(Code::FAILED_TO_PARSE, format!("invalid shard address: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_becomes_a_uri() {
        assert_eq!(normalise("db:27018").unwrap(), "mongodb://db:27018/");
        assert_eq!(normalise("rs/a:1,b:2").unwrap(), "mongodb://a:1,b:2/?replicaSet=rs");
        assert_eq!(normalise("mongodb+srv://db.example.test").unwrap(), "mongodb+srv://db.example.test");
        assert!(normalise("").is_err() && normalise("db:port").is_err());
    }

    #[test]
    fn a_borrowed_account_brings_its_database_and_nothing_else() {
        let uri = "mongodb://old:pw@a:1,b:2/x?authSource=y&tls=true";
        let borrowing = |lender| with_account_of(uri, lender);
        assert_eq!(
            borrowing("mongodb://u:p%40@c/ops?w=1"),
            "mongodb://u:p%40@a:1,b:2/?tls=true&authSource=ops"
        );
        assert_eq!(borrowing("mongodb://u:p@c?authSource=z"), "mongodb://u:p@a:1,b:2/?tls=true&authSource=z");
        assert_eq!(borrowing("mongodb://c"), "mongodb://a:1,b:2/?tls=true");
    }

    #[test]
    fn errors_leave_the_password_out() {
        for address in [
            "mongodb://ann:hunter2/x@db:1",
            "mongodb://ann:x@hunter2@db:1",
            "mongodb://ann:hunter2?x@db:1",
            "mongodb://ann:hunter2@db:port",
            "mongo://ann:hunter2@db:1",
            "ann:hunter2@db:1",
        ] {
            let error = normalise(address).unwrap_err();
            assert!(!error.message.contains("hunter2"), "{error}");
        }
    }

    #[tokio::test]
    async fn seeds_are_written_as_replica_sets_write_them() {
        let target =
            Target::resolve("mongodb://DB,[::1]:5/?replicaSet=rs", &Options::default()).await.unwrap();
        assert_eq!(target.seeds, ["db:27017", "[::1]:5"]);
        assert_eq!(split(&target.seeds[1]), ("::1", 5));
    }
}
