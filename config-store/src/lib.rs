//! Shardgate's catalog and the Raft store that keeps it.
