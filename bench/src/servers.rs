//! The three sides, each on `mongod`s of its own with the same settings.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result};
use clap::ValueEnum;
use futures::future::{OptionFuture, join3};
use shardgate_testkit::{
    Access, Cluster, ClusterBuilder, Deployment, Member, MongodOptions, Mongos, RawClient,
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Side {
    Direct,
    Mongos,
    Shardgate,
}

impl Side {
    pub fn name(self) -> &'static str {
        match self {
            Side::Direct => "direct",
            Side::Mongos => "mongos",
            Side::Shardgate => "Shardgate",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Setup {
    pub shards: usize,
    pub secure: bool,
    pub standalone: bool,
}

/// Where a workload's requests go, and the processes that serve them.
pub struct Target {
    pub side: Side,
    pub address: String,
    pub access: Access,
    pub router: Option<u32>,
    pub mongods: Vec<u32>,
    /// Whether it takes a `txnNumber`.
    pub retries_writes: bool,
    /// A proxy that was started for one workload, and ends with it.
    _process: Option<Member>,
}

pub struct Servers {
    pub setup: Setup,
    /// The collections that are ready, by side and name.
    pub loaded: RefCell<HashSet<(&'static str, String)>>,
    targets: Vec<Rc<Target>>,
    shardgate: Option<Cluster>,
    _others: (Option<Deployment>, Option<Mongos>),
}

impl Servers {
    pub async fn start(binary: &Path, setup: Setup, sides: &[Side]) -> Servers {
        let access = Access { auth: setup.secure, tls: setup.secure };
        let mut args = vec!["--quiet", "--wiredTigerCacheSizeGB", "1", "--slowms", "10000"];
        args.extend(if setup.standalone { &[][..] } else { &["--oplogSize", "1000"] });
        let mongod = MongodOptions {
            members: usize::from(!setup.standalone),
            access,
            stock: true,
            args: args.into_iter().map(Into::into).collect(),
            ..MongodOptions::default()
        };
        let cluster = ClusterBuilder::new(binary).shards(setup.shards).separate(1, 1, 1);
        let cluster = cluster.mongod(|options| *options = mongod.clone());
        let (direct, mongos, shardgate) = join3(
            OptionFuture::from(sides.contains(&Side::Direct).then(|| Deployment::start(mongod.clone()))),
            OptionFuture::from(
                sides.contains(&Side::Mongos).then(|| Mongos::start(setup.shards, mongod.clone())),
            ),
            OptionFuture::from(sides.contains(&Side::Shardgate).then(|| cluster.start())),
        )
        .await;

        let target = |side, address: &str, router: Option<u32>, shards: &[Deployment]| {
            Rc::new(Target {
                side,
                address: address.into(),
                access,
                router,
                mongods: shards.iter().map(|shard| shard.servers[0].pid()).collect(),
                retries_writes: router.is_some() || !setup.standalone,
                _process: None,
            })
        };
        let targets = [
            direct
                .as_ref()
                .map(|one| target(Side::Direct, one.servers[0].address(), None, direct.as_slice())),
            mongos
                .as_ref()
                .map(|mongos| target(Side::Mongos, &mongos.address, Some(mongos.pid()), &mongos.shards)),
            shardgate.as_ref().map(|Cluster { proxies, shards, .. }| {
                target(Side::Shardgate, &proxies[0].address, Some(proxies[0].pid()), shards)
            }),
        ];
        Servers {
            setup,
            loaded: RefCell::default(),
            targets: targets.into_iter().flatten().collect(),
            shardgate,
            _others: (direct, mongos),
        }
    }

    pub fn target(&self, side: Side) -> Option<&Rc<Target>> {
        self.targets.iter().find(|target| target.side == side)
    }

    pub async fn proxy_without_metrics(&self) -> Result<Rc<Target>> {
        let (cluster, first) =
            self.shardgate.as_ref().zip(self.target(Side::Shardgate)).context("no Shardgate")?;
        let proxy = cluster.spawn_member("proxy", &["--metrics", "off"]);
        proxy.until("listens", || RawClient::connect_with(&proxy.address, first.access)).await;
        Ok(Rc::new(Target {
            address: proxy.address.clone(),
            router: Some(proxy.pid()),
            mongods: first.mongods.clone(),
            _process: Some(proxy),
            ..**first
        }))
    }
}
