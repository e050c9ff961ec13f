//! What `shardgate dev` and the tests share: getting hold of MongoDB's programs, and running
//! children that never outlive their parent.

mod family;
mod install;

pub use family::{Family, Orphans};
pub use install::{DEFAULT_MONGODB_VERSION, cache_dir, database_tool, install_once, server_program};
