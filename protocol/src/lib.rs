//! MongoDB wire messages, raw BSON and shard keys for Shardgate.
