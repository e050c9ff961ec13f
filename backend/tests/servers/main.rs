//! The crate against real servers.

mod claims;
mod fencing;
mod logins;
mod pools;
mod replica_sets;

use std::sync::Arc;

use prometheus::Registry;
use shardgate_backend::{Backends, Metrics, Options, Shard};
use shardgate_protocol::{Document, Id, doc};
use shardgate_testkit::{Deployment, MongodOptions, shared};

/// One member's view of one deployment.
struct Member {
    id: Id,
    backends: Backends,
    shard: Arc<Shard>,
    registry: Registry,
}

impl Member {
    fn new(uri: &str, options: Options) -> Member {
        let (id, registry) = (Id::random(), Registry::new());
        let backends = Backends::new(id, options, Metrics::new(&registry).into());
        Member { id, shard: backends.shard("s", uri), backends, registry }
    }

    fn gauge(&self, name: &str) -> f64 {
        let families = self.registry.gather();
        let family =
            families.iter().find(|family| family.name() == format!("shardgate_backend_{name}")).unwrap();
        family.get_metric().iter().map(|metric| metric.get_gauge().get_value()).sum()
    }
}

/// For tests that leave the server and its network alone.
async fn standalone() -> &'static Deployment {
    shared!(Deployment, Deployment::standalone())
}

async fn relayed() -> Deployment {
    Deployment::start(MongodOptions { relayed: true, ..MongodOptions::default() }).await
}

fn ping() -> Document {
    doc! { "ping" => 1, "$db" => "admin" }
}

/// Keeps its connection busy, and no lock.
fn nap(millis: i32) -> Document {
    doc! { "sleep" => 1, "millis" => millis, "lock" => "none", "$db" => "admin" }
}
