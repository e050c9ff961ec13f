//! Every command that the proxy knows, sent by each kind of user, against MongoDB's own verdict.

use std::collections::BTreeSet;

use shardgate_protocol::{Code, Document, doc};
use shardgate_testkit::{Access, MongodOptions, Mongos, RawClient};

use crate::fixture::*;
use crate::samples::{CLUSTER, OURS, SERVER};

/// Each is a name and a role, on `app` or `admin`. The powerful come last, since they change things.
const USERS: [(&str, &str, &str); 8] = [
    ("roleless", "", ""),
    ("outsider", "readWrite", "other"),
    ("reader", "read", "app"),
    ("monitor", "clusterMonitor", "admin"),
    ("writer", "readWrite", "app"),
    ("owner", "dbOwner", "app"),
    ("manager", "clusterManager", "admin"),
    ("administrator", "root", "admin"),
];

/// One server's connections: nobody's, then one for each of [`USERS`].
struct Server {
    root: RawClient,
    callers: Vec<RawClient>,
}

impl Server {
    async fn at(address: &str) -> Server {
        let mut root = RawClient::connect_with(address, Access { auth: true, tls: false }).await.unwrap();
        let mut callers = vec![RawClient::connect(address).await.unwrap()];
        for (name, role, db) in USERS {
            let roles = [(!role.is_empty()).then(|| doc! { "role" => role, "db" => db })];
            root.ok(
                "callers",
                create_user(name, &[]).with("roles", roles).with("mechanisms", ["SCRAM-SHA-256"]),
            )
            .await;
            let mut caller = RawClient::connect(address).await.unwrap();
            caller.log_in("callers", name, PASSWORD).await.unwrap();
            callers.push(caller);
        }
        for (db, collection) in [("app", "plain"), ("secret", "c")] {
            root.ok(db, doc! { "insert" => collection, "documents" => [doc! { "_id" => 1 }] }).await;
        }
        Server { root, callers }
    }

    async fn verdicts(&mut self, db: &str, command: &Document) -> Vec<Document> {
        let mut replies = Vec::new();
        for caller in &mut self.callers {
            replies.push(caller.run(db, command.clone()).await);
        }
        replies
    }
}

fn is_unauthorized(reply: &Document) -> bool {
    code(reply) == Some(Code::UNAUTHORIZED)
}

fn callers() -> impl Iterator<Item = &'static str> {
    ["nobody"].into_iter().chain(USERS.map(|(name, ..)| name))
}

/// Each line is a database and a command.
fn samples(table: &str) -> impl Iterator<Item = (&str, Document)> {
    table.lines().filter_map(|line| line.split_once(' ')).map(|(db, command)| (db, json(command)))
}

fn name(command: &Document) -> &str {
    command.doc().first().unwrap().key()
}

#[tokio::test]
async fn the_proxy_refuses_what_mongodb_refuses_and_allows_what_it_allows() {
    let options = MongodOptions { access: Access { auth: true, tls: false }, ..MongodOptions::default() };
    let (cluster, mongod, mongos) = tokio::join!(protected(), protected_server(0), Mongos::start(1, options));
    let (mut proxy, mut plain, mut router) = tokio::join!(
        async {
            spread(&mut cluster.raw().await, "app").await;
            Server::at(&cluster.proxies[0].address).await
        },
        Server::at(mongod.servers[0].address()),
        Server::at(&mongos.address)
    );
    plain.root.ok("app", doc! { "insert" => "c", "documents" => [doc! { "_id" => 1 }] }).await;
    router.root.ok("admin", doc! { "shardCollection" => "app.c", "key" => doc! { "_id" => 1 } }).await;

    let listed = proxy.root.ok("admin", doc! { "listCommands" => 1 }).await;
    let mut untried: BTreeSet<_> = listed.get_doc("commands").unwrap().iter().map(|it| it.key()).collect();
    let mut faults = Vec::new();
    for (table, oracle) in [(SERVER, &mut plain), (CLUSTER, &mut router)] {
        for (db, command) in samples(table) {
            untried.remove(name(&command));
            let (ours, theirs) = tokio::join!(proxy.verdicts(db, &command), oracle.verdicts(db, &command));
            for ((caller, ours), theirs) in callers().zip(ours).zip(theirs) {
                let by_name =
                    matches!(code(&ours), Some(Code::COMMAND_NOT_SUPPORTED | Code::COMMAND_NOT_FOUND));
                // Servers differ by version on whether these need a login.
                let may_be_stricter = caller == "nobody"
                    && matches!(name(&command), "whatsmyuri" | "isdbgrid" | "buildInfo" | "buildinfo");
                if is_unauthorized(&theirs) && !is_unauthorized(&ours) && !by_name {
                    faults.push(format!("{caller} got past the checks of {command} on {db}: {ours}"));
                } else if is_unauthorized(&ours)
                    && !may_be_stricter
                    && (code(&theirs).is_none() || caller == "administrator" && !is_unauthorized(&theirs))
                {
                    faults.push(format!("{caller} was refused {command} on {db}: {ours}"));
                }
            }
        }
    }

    // MongoDB has no verdict on the rest, which are for administrators only.
    let mut ours: Vec<_> = samples(OURS).collect();
    untried.retain(|listed| ours.iter().all(|(_, command)| name(command) != *listed));
    ours.extend(untried.into_iter().map(|name| ("admin", doc! { name => "secret.c" })));
    for (db, command) in ours {
        for (caller, reply) in callers().zip(proxy.verdicts(db, &command).await) {
            let expected = match caller {
                "monitor" | "manager" => continue,
                other => other != "administrator",
            };
            if is_unauthorized(&reply) != expected {
                faults.push(format!("{caller} sent {command} on {db}, and got {reply}"));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
