//! What a server last said about itself.

use std::time::{Duration, Instant};

use shardgate_protocol::{Code, Doc, Document, Error, Value};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// Not reached yet, or not since something went wrong.
    #[default]
    Unknown,
    Standalone,
    Mongos,
    Primary,
    Secondary,
    /// An arbiter, or a member that is starting, recovering or removed.
    Other,
}

#[derive(Clone, Debug, Default)]
pub struct Description {
    pub role: Role,
    pub set_name: Option<String>,
    pub max_wire_version: i32,
    /// Grows with each election. Only a primary has one.
    pub election_id: Option<[u8; 12]>,
    /// New at each start of the server.
    pub process_id: Option<[u8; 12]>,
    /// The whole reply, or nothing if the server is unknown.
    pub hello: Document,
    /// Why the last check failed.
    pub error: Option<Error>,
    pub round_trip: Duration,
    /// When the reply arrived, or when the failed check began.
    pub(crate) checked: Option<Instant>,
}

/// Changes with every restart and election of a primary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reign {
    process: Option<[u8; 12]>,
    election: Option<[u8; 12]>,
}

impl Description {
    pub fn read(hello: Document) -> Description {
        let set_name = hello.get_str("setName").map(String::from);
        let role = match (&set_name, hello.flag("isWritablePrimary")) {
            _ if hello.get_str("msg") == Some("isdbgrid") => Role::Mongos,
            (None, true) => Role::Standalone,
            (Some(_), true) => Role::Primary,
            (Some(_), false) if hello.flag("secondary") => Role::Secondary,
            _ => Role::Other,
        };
        Description {
            role,
            set_name,
            max_wire_version: hello.get_i64("maxWireVersion").unwrap_or(0) as i32,
            election_id: hello.get("electionId").and_then(object_id),
            process_id: hello.get_path("topologyVersion.processId").and_then(object_id),
            checked: Some(Instant::now()),
            hello,
            ..Description::default()
        }
    }

    pub(crate) fn failed(error: Error, began: Instant) -> Description {
        Description { error: Some(error), checked: Some(began), ..Description::default() }
    }

    pub fn reign(&self) -> Reign {
        Reign { process: self.process_id, election: self.election_id }
    }

    pub fn is_writable(&self) -> bool {
        matches!(self.role, Role::Standalone | Role::Mongos | Role::Primary)
    }

    pub fn is_readable(&self) -> bool {
        self.is_writable() || self.role == Role::Secondary
    }

    /// The members of its replica set that may serve requests.
    pub fn members(&self) -> impl Iterator<Item = String> {
        let lists = ["hosts", "passives"].into_iter().filter_map(|name| self.hello.get_array(name));
        lists.flat_map(Doc::values).filter_map(Value::as_str).map(str::to_lowercase)
    }

    /// Whether this is at least as recent as a reply that carried `version` as its `topologyVersion`.
    pub(crate) fn covers(&self, version: Doc<'_>) -> bool {
        let counter = self.hello.get_path("topologyVersion.counter").and_then(Value::as_i64);
        self.process_id == version.get("processId").and_then(object_id)
            && counter >= version.get_i64("counter")
    }

    /// Whether the last check failed for a reason that waiting won't cure.
    pub(crate) fn is_misconfigured(&self) -> bool {
        let lasting = [
            Code::AUTHENTICATION_FAILED,
            Code::UNAUTHORIZED,
            Code::INVALID_OPTIONS,
            Code::COMMAND_NOT_SUPPORTED,
            Code::MECHANISM_UNAVAILABLE,
        ];
        self.error.as_ref().is_some_and(|error| lasting.contains(&error.code))
    }
}

fn object_id(value: Value<'_>) -> Option<[u8; 12]> {
    value.bytes().try_into().ok()
}
