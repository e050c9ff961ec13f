//! The errors that callers tell apart.

use std::fmt::Display;
use std::path::Path;

use shardgate_protocol::{Code, Error, Id};

const UNAVAILABLE: &str = "ConfigStoreUnavailable";

/// The config store did not answer. A proposal that fails this way may or may not be applied.
pub fn is_unavailable(error: &Error) -> bool {
    error.has_label(UNAVAILABLE)
}

/// Has the code that `mongos` gives when its config servers are down.
pub(crate) fn unavailable(why: impl Display) -> Error {
    Error::new(Code::FAILED_TO_SATISFY_READ_PREFERENCE, format!("the config store is unavailable: {why}"))
        .with_label(UNAVAILABLE)
}

pub(crate) fn not_a_member(member: Id) -> Error {
    illegal(format!("member {member} is no longer part of the cluster"))
}

pub(crate) fn illegal(message: impl Into<String>) -> Error {
    Error::new(Code::ILLEGAL_OPERATION, message)
}

pub(crate) fn invalid_options(message: impl Into<String>) -> Error {
    Error::new(Code::INVALID_OPTIONS, message)
}

pub(crate) fn at_path(path: &Path, cause: impl Display) -> Error {
    Error::new(Code::OPERATION_FAILED, format!("{}: {cause}", path.display()))
}
