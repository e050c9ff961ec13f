//! Real servers and Shardgate processes for the end-to-end tests and the benchmark.
//!
//! A failure here is a panic that shows the end of the logs which the test touched. Every child and
//! temporary file goes when the test process does, even if that is killed.
//!
//! ```text
//! async fn cluster() -> &'static Cluster {
//!     shared!(Cluster, cluster!().shards(2).start())
//! }
//!
//! #[tokio::test]
//! async fn finds_what_it_inserted() {
//!     let cluster = cluster().await;
//!     let db = cluster.client().await.database(&unique_name("finds"));
//!     cluster.shard_collection(&format!("{}.c", db.name()), doc! { "k": 1 }).await;
//! }
//! ```
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SHARDGATE_TEST_MONGODB` | The MongoDB version, or several with commas for shards to take in turn |
//! | `SHARDGATE_TEST_SEED` | Repeats a random test |
//! | `SHARDGATE_TEST_LOG_LINES` | How much of each log a failure shows (25) |
//! | `SHARDGATE_LOG` | Passed on to Shardgate's processes |

mod certificates;
mod cluster;
mod deployment;
mod http;
mod member;
mod mongod;
mod mongos;
mod process;
pub mod programs;
mod raw;
mod read;
mod relay;
mod scratch;
mod shared;
mod wait;

pub use certificates::Certificates;
pub use cluster::{Cluster, ClusterBuilder};
pub use deployment::{Deployment, oracle};
pub use http::http_get;
pub use member::Member;
pub use mongod::{
    Access, Mongod, MongodOptions, ROOT_PASSWORD, ROOT_USER, connect, key_file, mongodb_version,
};
pub use mongos::Mongos;
pub use process::Process;
pub use raw::{RawClient, json};
pub use read::{batch, contents, cursor_id, first_batch};
pub use relay::Relay;
pub use scratch::{command, scratch_dir, seed, size_from_env, unique_name};
pub use shardgate_launcher::free_address;
pub use shared::Shared;
pub use wait::{PATIENCE, eventually, eventually_ok};

/// A [`ClusterBuilder`] for the `shardgate` binary under test.
#[macro_export]
macro_rules! cluster {
    () => {
        $crate::ClusterBuilder::new(env!("CARGO_BIN_EXE_shardgate"))
    };
}

/// Awaits `$start` once for the whole test binary, and gives every caller a `&'static $type`.
#[macro_export]
macro_rules! shared {
    ($type:ty, $start:expr) => {{
        static SHARED: $crate::Shared<$type> = $crate::Shared::new();
        SHARED.get(async move { $start.await }).await
    }};
}
