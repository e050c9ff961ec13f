//! Whole groups and their clients, in one process, over loopback.

mod members;
mod support;
