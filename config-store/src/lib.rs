//! The catalog, the Raft group that keeps it, and the client that watches it.

pub mod catalog;
pub mod question;
