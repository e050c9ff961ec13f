//! MongoDB's error codes.

use serde::{Deserialize, Serialize};

/// An error code. Drivers act on some of them, so each must mean what it means on `mongod`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Code(pub i32);

impl Code {
    /// The server is no longer the primary, or is shutting down. A driver that sees one of these
    /// marks its peer unknown, so a shard's must be translated before it reaches a client.
    pub fn is_state_change(self) -> bool {
        matches!(self.0, 91 | 189 | 10058 | 10107 | 11600 | 11602 | 13435 | 13436)
    }

    /// Drivers retry a read on these.
    pub fn is_retryable(self) -> bool {
        self.is_state_change() || matches!(self.0, 6 | 7 | 89 | 134 | 262 | 9001)
    }
}

macro_rules! codes {
    ($($constant:ident = $number:literal, $name:literal;)+) => {
        impl Code {
            $(pub const $constant: Code = Code($number);)+

            pub fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($number => Some($name),)+
                    _ => None,
                }
            }
        }
    };
}

codes! {
    INTERNAL_ERROR = 1, "InternalError";
    BAD_VALUE = 2, "BadValue";
    NO_SUCH_KEY = 4, "NoSuchKey";
    HOST_UNREACHABLE = 6, "HostUnreachable";
    HOST_NOT_FOUND = 7, "HostNotFound";
    UNKNOWN_ERROR = 8, "UnknownError";
    FAILED_TO_PARSE = 9, "FailedToParse";
    USER_NOT_FOUND = 11, "UserNotFound";
    UNAUTHORIZED = 13, "Unauthorized";
    TYPE_MISMATCH = 14, "TypeMismatch";
    OVERFLOW = 15, "Overflow";
    INVALID_LENGTH = 16, "InvalidLength";
    PROTOCOL_ERROR = 17, "ProtocolError";
    AUTHENTICATION_FAILED = 18, "AuthenticationFailed";
    ILLEGAL_OPERATION = 20, "IllegalOperation";
    INVALID_BSON = 22, "InvalidBSON";
    ALREADY_INITIALIZED = 23, "AlreadyInitialized";
    LOCK_TIMEOUT = 24, "LockTimeout";
    NAMESPACE_NOT_FOUND = 26, "NamespaceNotFound";
    INDEX_NOT_FOUND = 27, "IndexNotFound";
    PATH_NOT_VIABLE = 28, "PathNotViable";
    ROLE_NOT_FOUND = 31, "RoleNotFound";
    CURSOR_NOT_FOUND = 43, "CursorNotFound";
    LOCK_BUSY = 46, "LockBusy";
    NO_MATCHING_DOCUMENT = 47, "NoMatchingDocument";
    NAMESPACE_EXISTS = 48, "NamespaceExists";
    MAX_TIME_MS_EXPIRED = 50, "MaxTimeMSExpired";
    INVALID_ID_FIELD = 53, "InvalidIdField";
    NOT_SINGLE_VALUE_FIELD = 54, "NotSingleValueField";
    COMMAND_NOT_FOUND = 59, "CommandNotFound";
    SHARD_KEY_NOT_FOUND = 61, "ShardKeyNotFound";
    WRITE_CONCERN_FAILED = 64, "WriteConcernFailed";
    IMMUTABLE_FIELD = 66, "ImmutableField";
    CANNOT_CREATE_INDEX = 67, "CannotCreateIndex";
    INDEX_ALREADY_EXISTS = 68, "IndexAlreadyExists";
    SHARD_NOT_FOUND = 70, "ShardNotFound";
    INVALID_OPTIONS = 72, "InvalidOptions";
    INVALID_NAMESPACE = 73, "InvalidNamespace";
    NO_REPLICATION_ENABLED = 76, "NoReplicationEnabled";
    UNKNOWN_REPL_WRITE_CONCERN = 79, "UnknownReplWriteConcern";
    INDEX_OPTIONS_CONFLICT = 85, "IndexOptionsConflict";
    INDEX_KEY_SPECS_CONFLICT = 86, "IndexKeySpecsConflict";
    NETWORK_TIMEOUT = 89, "NetworkTimeout";
    SHUTDOWN_IN_PROGRESS = 91, "ShutdownInProgress";
    OPERATION_FAILED = 96, "OperationFailed";
    UNSATISFIABLE_WRITE_CONCERN = 100, "UnsatisfiableWriteConcern";
    WRITE_CONFLICT = 112, "WriteConflict";
    COMMAND_NOT_SUPPORTED = 115, "CommandNotSupported";
    CONFLICTING_OPERATION_IN_PROGRESS = 117, "ConflictingOperationInProgress";
    NAMESPACE_NOT_SHARDED = 118, "NamespaceNotSharded";
    DOCUMENT_VALIDATION_FAILURE = 121, "DocumentValidationFailure";
    COMMAND_FAILED = 125, "CommandFailed";
    FAILED_TO_SATISFY_READ_PREFERENCE = 133, "FailedToSatisfyReadPreference";
    READ_CONCERN_MAJORITY_NOT_AVAILABLE_YET = 134, "ReadConcernMajorityNotAvailableYet";
    EXCEEDED_MEMORY_LIMIT = 146, "ExceededMemoryLimit";
    ZONE_STILL_IN_USE = 163, "ZoneStillInUse";
    VIEW_DEPTH_LIMIT_EXCEEDED = 165, "ViewDepthLimitExceeded";
    COMMAND_NOT_SUPPORTED_ON_VIEW = 166, "CommandNotSupportedOnView";
    OPTION_NOT_SUPPORTED_ON_VIEW = 167, "OptionNotSupportedOnView";
    INVALID_PIPELINE_OPERATOR = 168, "InvalidPipelineOperator";
    QUERY_PLAN_KILLED = 175, "QueryPlanKilled";
    ZONE_NOT_FOUND = 177, "ZoneNotFound";
    KEY_NOT_FOUND = 211, "KeyNotFound";
    RANGE_OVERLAP_CONFLICT = 178, "RangeOverlapConflict";
    PRIMARY_STEPPED_DOWN = 189, "PrimarySteppedDown";
    INVALID_INDEX_SPECIFICATION_OPTION = 197, "InvalidIndexSpecificationOption";
    NO_SUCH_SESSION = 206, "NoSuchSession";
    INCOMPLETE_TRANSACTION_HISTORY = 217, "IncompleteTransactionHistory";
    QUERY_FEATURE_NOT_ALLOWED = 224, "QueryFeatureNotAllowed";
    TRANSACTION_TOO_OLD = 225, "TransactionTooOld";
    CURSOR_KILLED = 237, "CursorKilled";
    NOT_IMPLEMENTED = 238, "NotImplemented";
    NO_SUCH_TRANSACTION = 251, "NoSuchTransaction";
    TRANSACTION_COMMITTED = 256, "TransactionCommitted";
    TOO_MANY_LOGICAL_SESSIONS = 261, "TooManyLogicalSessions";
    EXCEEDED_TIME_LIMIT = 262, "ExceededTimeLimit";
    OPERATION_NOT_SUPPORTED_IN_TRANSACTION = 263, "OperationNotSupportedInTransaction";
    CLIENT_DISCONNECT = 279, "ClientDisconnect";
    CHANGE_STREAM_FATAL_ERROR = 280, "ChangeStreamFatalError";
    CURSOR_IN_USE = 292, "CursorInUse";
    API_VERSION_ERROR = 322, "APIVersionError";
    API_STRICT_ERROR = 323, "APIStrictError";
    MECHANISM_UNAVAILABLE = 334, "MechanismUnavailable";
    API_MISMATCH_ERROR = 347, "APIMismatchError";
    UNSUPPORTED_OP_QUERY_COMMAND = 352, "UnsupportedOpQueryCommand";
    LOAD_BALANCER_SUPPORT_MISMATCH = 354, "LoadBalancerSupportMismatch";
    COLLECTION_UUID_MISMATCH = 361, "CollectionUUIDMismatch";
    TEMPORARILY_UNAVAILABLE = 365, "TemporarilyUnavailable";
    CANNOT_DROP_SHARD_KEY_INDEX = 370, "CannotDropShardKeyIndex";
    SOCKET_EXCEPTION = 9001, "SocketException";
    LEGACY_NOT_PRIMARY = 10058, "LegacyNotPrimary";
    NOT_WRITABLE_PRIMARY = 10107, "NotWritablePrimary";
    BSON_OBJECT_TOO_LARGE = 10334, "BSONObjectTooLarge";
    DUPLICATE_KEY = 11000, "DuplicateKey";
    INTERRUPTED_AT_SHUTDOWN = 11600, "InterruptedAtShutdown";
    INTERRUPTED = 11601, "Interrupted";
    INTERRUPTED_DUE_TO_REPL_STATE_CHANGE = 11602, "InterruptedDueToReplStateChange";
    DATABASE_DIFFER_CASE = 13297, "DatabaseDifferCase";
    NOT_PRIMARY_NO_SECONDARY_OK = 13435, "NotPrimaryNoSecondaryOk";
    NOT_PRIMARY_OR_SECONDARY = 13436, "NotPrimaryOrSecondary";
    OUT_OF_DISK_SPACE = 14031, "OutOfDiskSpace";
}
