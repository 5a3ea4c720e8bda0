//! Turns what etcd reports into our errors. `Unreachable` marks those that are worth a retry.

pub(crate) use store_core::backend::outage;
use store_core::{Endpoint, Error, ErrorKind};
use tonic::{Code, Status};

const NO_SPACE: &str = "database space exceeded";

pub(crate) fn reset() -> Error {
    let message = "the store lost its data: etcd was replaced, or the namespace was deleted";
    Error::new(ErrorKind::StoreReset, message)
}

pub(crate) fn restored() -> Error {
    let message = "the store lost its latest data: etcd was restored from an older snapshot";
    Error::new(ErrorKind::StoreReset, message)
}

// These tests go by an error's text, since a proxy passes that on but not the code.
pub(crate) fn is_full(error: &Error) -> bool {
    error.to_string().contains(NO_SPACE)
}

pub(crate) fn is_compacted(error: &Error) -> bool {
    error.to_string().contains("revision has been compacted")
}

pub(crate) fn is_future_revision(error: &Error) -> bool {
    error.to_string().contains("is a future revision")
}

pub(crate) fn unexpected_reply() -> Error {
    Error::new(ErrorKind::CorruptData, "etcd gave an unexpected reply")
}

/// The transport's own text is only "transport error".
pub(crate) fn transport_failure(member: &Endpoint, error: &dyn std::error::Error) -> Error {
    let root = std::iter::successors(Some(error), |error| error.source()).last();
    let text = root.unwrap_or(error).to_string();
    if ["certificate", "fatal alert"]
        .iter()
        .any(|word| text.contains(word))
    {
        let message = format!("TLS failed; see ca, cert and key: {member}: {text}");
        return Error::new(ErrorKind::CredentialsRefused, message);
    }
    outage(member, text)
}

pub(crate) fn classify(member: &Endpoint, status: &Status) -> Error {
    if let Some(source) = std::error::Error::source(status) {
        return transport_failure(member, source);
    }
    let text = status.message();
    let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
    let failed = |kind, what: &str| Error::new(kind, format!("{what}: {member}: {text}"));
    match status.code() {
        _ if says(&["authentication failed", "user name is empty"]) => failed(
            ErrorKind::CredentialsRefused,
            "the user or password is wrong or missing",
        ),
        _ if says(&["permission denied"]) => {
            failed(ErrorKind::CredentialsRefused, "the user lacks a permission")
        }
        _ if says(&["too large", "larger than max", "too many operations"]) => failed(
            ErrorKind::TooLarge,
            "this etcd has less than the default limits",
        ),
        _ if says(&[NO_SPACE]) => failed(
            ErrorKind::Io,
            "etcd has reached its quota (--quota-backend-bytes); compact and defragment it, and \
             disarm its alarm",
        ),
        _ if says(&["required revision"]) => failed(ErrorKind::Io, "etcd lacks a revision"),
        _ if says(&["not supported for learner"]) => outage(member, text),
        // A token that has expired is replaced with the connection.
        _ if says(&[
            "too many requests",
            "auth token",
            "revision of auth store",
            "revision in header",
        ]) =>
        {
            outage(member, text)
        }
        Code::Unavailable
        | Code::Cancelled
        | Code::DeadlineExceeded
        | Code::Unknown
        | Code::Internal
        | Code::Unauthenticated => outage(member, text),
        Code::Unimplemented => failed(ErrorKind::CorruptData, "this is not etcd v3"),
        _ => failed(ErrorKind::Io, "etcd refused the request"),
    }
}
