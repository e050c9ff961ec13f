//! The catalog, the Raft group that keeps it, and the client that watches it.
//!
//! A [`Node`] is one server of the group. A [`Client`] finds the group's leader, and
//! [`Client::join`] makes its caller a member, with a catalog that follows the group's.

pub mod backup;
pub mod catalog;
mod client;
mod encoding;
mod errors;
mod node;
pub mod question;
mod raft;
mod rpc;
mod security;
mod state;
mod storage;

pub use client::{Asked, Client, Membership, Questions};
pub use errors::is_unavailable;
pub use node::{Node, NodeOptions};
pub use rpc::NodeReport;
pub use security::{Security, tls};
