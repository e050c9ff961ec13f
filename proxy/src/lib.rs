//! Shardgate's router: the part that clients connect to.
