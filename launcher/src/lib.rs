//! What `shardgate dev` and the tests share: getting hold of MongoDB's programs, and running
//! children that never outlive their parent.

mod family;
mod install;
mod port;

pub use family::{Family, Orphans};
pub use install::{find_program, from_conda_forge, install_once, server_program};
pub use port::free_address;
