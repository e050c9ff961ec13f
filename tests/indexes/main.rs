//! Global indexes and balancing by load, on real servers.

mod builds;
mod differential;
mod faults;
mod fixture;
mod load;
mod lookups;
mod terms;
mod transactions;
mod unique;
