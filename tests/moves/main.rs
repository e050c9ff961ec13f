//! Moves on real servers: what arrives, what stops them, and what crashes leave behind.

mod adopted;
mod crashes;
mod elections;
mod fidelity;
mod fixture;
mod journal;
mod key_changes;
mod old_backups;
mod resends;
mod whole_collections;

use shardgate_testkit::{Cluster, cluster, shared};

async fn cluster() -> &'static Cluster {
    shared!(Cluster, cluster!().shards(2).start())
}
