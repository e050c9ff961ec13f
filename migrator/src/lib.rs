//! Shardgate's migrator: moves, balancing and cluster-wide DDL.
