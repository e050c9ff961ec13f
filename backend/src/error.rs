//! Why a request got no reply.

use shardgate_protocol::{Code, Error};

#[derive(Clone, Debug, thiserror::Error)]
pub enum SendError {
    /// The request did not run and never will.
    #[error("{0}")]
    NotSent(Error),
    /// The request may have run, or may still be running.
    #[error("{0}")]
    OutcomeUnknown(Error),
}

impl From<SendError> for Error {
    fn from(error: SendError) -> Error {
        match error {
            SendError::NotSent(error) | SendError::OutcomeUnknown(error) => error,
        }
    }
}

pub(crate) fn unreachable(why: impl ToString) -> Error {
    Error::new(Code::HOST_UNREACHABLE, why.to_string())
}

pub(crate) fn misconfigured(why: impl ToString) -> Error {
    Error::new(Code::INVALID_OPTIONS, why.to_string())
}
