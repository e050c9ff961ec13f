//! Cluster commands, DDL, the `config` database and the balancer, on real servers.

mod aliases;
mod balancer;
mod chunks;
mod config;
mod crashes;
mod ddl;
mod growth;
mod kit;
mod placement;
mod privileges;
mod sharding;
mod shards;
