//! A standalone or a replica set: what becomes one shard.

use bson::doc;
use futures::future::{join_all, select_ok};
use mongodb::Client;

use crate::{
    Access, Mongod, MongodOptions, ROOT_PASSWORD, ROOT_USER, connect, eventually_ok, shared, unique_name,
};

/// One plain `mongod` for the whole test binary, to compare answers with.
pub async fn oracle() -> &'static Deployment {
    shared!(Deployment, Deployment::standalone())
}

pub struct Deployment {
    pub servers: Vec<Mongod>,
    /// The replica set's name.
    pub set: Option<String>,
}

impl Deployment {
    pub async fn standalone() -> Deployment {
        Deployment::start(MongodOptions::default()).await
    }

    pub async fn replica_set(members: usize) -> Deployment {
        Deployment::start(MongodOptions { members, ..MongodOptions::default() }).await
    }

    /// Returns once it takes writes and has all its secondaries.
    pub async fn start(options: MongodOptions) -> Deployment {
        let set = (options.members > 0).then(|| unique_name("rs"));
        let servers = (0..options.members.max(1)).map(|_| Mongod::start(&options, set.as_deref()));
        let deployment = Deployment { servers: join_all(servers).await, set };
        if let Some(set) = &deployment.set {
            deployment.initiate(set, options.args.iter().any(|arg| arg == "--configsvr")).await;
        }
        if options.access.auth {
            let root = doc! { "createUser": ROOT_USER, "pwd": ROOT_PASSWORD, "roles": ["root"] };
            let admin = anonymous(deployment.primary().await).await.database("admin");
            admin.run_command(root).await.expect("the localhost exception allows the first user");
        }
        deployment
    }

    /// `host:port` or `set/host:port,...`, as `addShard` takes it.
    pub fn address(&self) -> String {
        self.set.as_ref().map_or_else(|| self.hosts(), |set| format!("{set}/{}", self.hosts()))
    }

    /// With the administrator's credentials and the TLS options, where it needs them.
    pub fn uri(&self) -> String {
        let set = self.set.as_ref().map(|set| format!("replicaSet={set}"));
        self.servers[0].access.uri(&self.hosts(), set.as_deref().as_slice())
    }

    pub async fn client(&self) -> Client {
        connect(&self.uri()).await
    }

    /// Waits for a server that takes writes.
    pub async fn primary(&self) -> &Mongod {
        let asking = self.servers.iter().map(|server| {
            Box::pin(async move {
                await_role(server, &["isWritablePrimary"]).await;
                Ok::<_, ()>(server)
            })
        });
        select_ok(asking).await.expect("none fails").0
    }

    /// Has the primary hand over to a secondary.
    pub async fn step_down(&self) {
        eventually_ok("a secondary takes over", || async {
            let admin = self.primary().await.client().await.database("admin");
            admin.run_command(doc! { "replSetStepDown": 5, "secondaryCatchUpPeriodSecs": 4 }).await
        })
        .await;
    }

    fn hosts(&self) -> String {
        self.servers.iter().map(Mongod::address).collect::<Vec<_>>().join(",")
    }

    async fn initiate(&self, set: &str, configsvr: bool) {
        let members =
            self.servers.iter().zip(0..).map(|(server, id)| doc! { "_id": id, "host": server.address() });
        let settings = doc! { "heartbeatIntervalMillis": 500, "electionTimeoutMillis": 4000 };
        let config = doc! { "_id": set, "configsvr": configsvr, "members": members.collect::<Vec<_>>(), "settings": settings };
        let admin = anonymous(&self.servers[0]).await.database("admin");
        eventually_ok("the set is initiated", || {
            admin.run_command(doc! { "replSetInitiate": &config }).into_future()
        })
        .await;
        join_all(self.servers.iter().map(|server| await_role(server, &["isWritablePrimary", "secondary"])))
            .await;
        if self.servers.len() > 1 {
            // Saves waiting out the election timeout; if it fails, an election follows anyway.
            let _ = admin.run_command(doc! { "replSetStepUp": 1 }).await;
        }
        self.primary().await;
    }
}

async fn anonymous(server: &Mongod) -> Client {
    connect(&server.uri_with(Access { auth: false, ..server.access })).await
}

async fn await_role(server: &Mongod, roles: &[&str]) {
    let admin = anonymous(server).await.database("admin");
    eventually_ok(&format!("{} is one of {roles:?}", server.address()), || async {
        let hello = admin.run_command(doc! { "hello": 1 }).await?;
        anyhow::ensure!(roles.iter().any(|role| hello.get_bool(role).unwrap_or(false)), "{hello}");
        Ok(())
    })
    .await;
}
