//! Writes through the proxy, held against one plain `mongod`.

mod batches;
mod by_id;
mod crowds;
mod differential;
mod faults;
mod generate;
mod hidden;
mod keys;
mod kit;
mod resends;
mod sharing;
