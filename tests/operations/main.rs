//! What an operator does: adopting a server, choosing a key, watching, checking and repairing.

mod adoption;
mod advice;
mod check;
mod config_store;
mod formats;
mod monitoring;
mod status;
mod support;
