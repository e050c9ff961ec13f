//! Shardgate's connections to its shards.
