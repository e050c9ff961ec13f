//! Shardgate's connections to its shards: discovery, pools, logins and the fence check.
//!
//! Nothing here resends a request that may have run, and no connection carries a request before its member has
//! been checked against the server's fence records.

mod address;
mod backends;
mod connection;
mod cursor;
mod description;
mod error;
mod exchange;
mod handshake;
mod journal;
mod login;
mod metrics;
mod monitor;
mod options;
mod pool;
mod presence;
mod protection;
mod read_preference;
pub mod records;
mod server;
mod shard;
mod site;
mod tenure;
pub mod terms;
mod tls;
mod topology;

pub use address::{normalise, with_account_of};
pub use backends::{Backends, app_name, member_named};
pub use cursor::Cursor;
pub use description::{Description, Reign, Role};
pub use error::SendError;
pub use exchange::Pin;
pub use login::Login;
pub use metrics::{Counted, Metrics};
pub use options::Options;
pub use presence::Presence;
pub use read_preference::ReadPreference;
pub use server::Server;
pub use shard::Shard;
pub use tenure::Tenure;
