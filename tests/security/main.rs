//! Logins, privileges, TLS, replica-set shards and overload, through the running binary.

mod adding_shards;
mod commands;
mod fixture;
mod indexes;
mod logins;
mod overload;
mod own_account;
mod privacy;
mod replica_sets;
mod samples;
mod tls;
mod users;
