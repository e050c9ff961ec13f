//! Whole groups and their clients, in one process, over loopback.

mod backups;
mod failures;
mod members;
mod roster;
mod scale;
mod security;
mod support;
