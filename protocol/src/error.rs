//! An error as a client sees it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Array, Builder, Code, Doc, Document};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A code, a message and whatever else the reply carries. A shard's own error survives intact.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    pub code: Code,
    /// May quote a document or a key when it comes from a shard: log the code instead.
    pub message: String,
    /// Further reply fields, such as `errorLabels`, `keyValue` or `errInfo`.
    pub extra: Document,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Error {
        Error { code, message: message.into(), extra: Document::default() }
    }

    pub fn bad_value(message: impl Into<String>) -> Error {
        Error::new(Code::BAD_VALUE, message)
    }

    pub fn internal(message: impl Into<String>) -> Error {
        Error::new(Code::INTERNAL_ERROR, message)
    }

    /// Refuses a feature by name.
    pub fn unsupported(feature: impl fmt::Display) -> Error {
        Error::new(Code::COMMAND_NOT_SUPPORTED, format!("Shardgate does not support {feature}"))
    }

    /// Fails with the error in a reply whose `ok` is 0. Write errors are left to the caller.
    pub fn check(reply: Doc<'_>) -> Result<()> {
        if reply.flag("ok") { Ok(()) } else { Err(Error::from_doc(reply)) }
    }

    /// Like [`Error::check`], and fails on the first write error or a write concern error too.
    pub fn check_write(reply: Doc<'_>) -> Result<()> {
        Error::check(reply)?;
        let write_error = reply.get_array("writeErrors").and_then(|errors| errors.docs().next());
        write_error.or(reply.get_doc("writeConcernError")).map_or(Ok(()), |error| Err(Error::from_doc(error)))
    }

    /// Reads a failed reply, a write error or a write concern error.
    pub fn from_doc(doc: Doc<'_>) -> Error {
        let known = ["ok", "code", "errmsg", "index", "$clusterTime", "operationTime", "topologyVersion"];
        Error {
            code: doc.get_i64("code").map_or(Code::UNKNOWN_ERROR, |code| Code(code as i32)),
            message: doc.get("errmsg").map(|m| String::from_utf8_lossy(m.text()).into()).unwrap_or_default(),
            extra: doc.without(&known).finish(),
        }
    }

    /// Puts `what` before the message.
    pub fn context(mut self, what: impl fmt::Display) -> Error {
        self.message = format!("{what}: {}", self.message);
        self
    }

    pub fn has_label(&self, label: &str) -> bool {
        self.extra.get_array("errorLabels").is_some_and(|all| all.values().any(|v| v.as_str() == Some(label)))
    }

    pub fn with_label(mut self, label: &str) -> Error {
        if !self.has_label(label) {
            let mut labels: Array =
                self.extra.get_array("errorLabels").unwrap_or_default().values().collect();
            labels.push(label);
            self.extra = self.extra.with("errorLabels", labels);
        }
        self
    }

    pub fn to_reply(&self) -> Document {
        let mut reply = Builder::new();
        reply.put("ok", 0.0).put("errmsg", &self.message).put("code", self.code.0);
        if !self.extra.has("codeName") {
            reply.put(
                "codeName",
                self.code.name().map_or_else(|| format!("Location{}", self.code.0), Into::into),
            );
        }
        reply.extend(self.extra.iter()).finish()
    }

    /// An entry for a reply's `writeErrors`.
    pub fn to_write_error(&self, index: usize) -> Document {
        Builder::new()
            .put("index", index)
            .put("code", self.code.0)
            .put("errmsg", &self.message)
            .extend(self.extra.iter().filter(|element| !matches!(element.key(), "codeName" | "errorLabels")))
            .finish()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
