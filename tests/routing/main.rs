//! The proxy's front end, reads, cursors and transactions, against one plain `mongod`.

mod coalescing;
mod commands;
mod cursors;
mod fixture;
mod order;
mod reads;
mod transactions;
mod wire;
