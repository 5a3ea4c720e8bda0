//! Turns what Redis reports into our errors. `Unreachable` marks those that are worth a retry.

use redis::RedisError;
pub(crate) use store_core::internal::outage;
use store_core::{Endpoint, Error, ErrorKind};

pub(crate) fn reset() -> Error {
    let message = "the store lost its data: Redis was restarted or flushed, or the ttl ran out";
    Error::new(ErrorKind::StoreReset, message)
}

pub(crate) fn unexpected_reply() -> Error {
    Error::new(ErrorKind::CorruptData, "Redis gave an unexpected reply")
}

pub(crate) fn classify(address: &Endpoint, cause: &RedisError) -> Error {
    let text = cause.to_string();
    let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
    let failed = |kind, what: &str| Error::new(kind, format!("{what}: {address}: {text}"));
    match cause.code() {
        Some("RESET") => reset(),
        Some(
            "MOVED" | "ASK" | "TRYAGAIN" | "CLUSTERDOWN" | "LOADING" | "MASTERDOWN" | "READONLY"
            | "BUSY" | "NOREPLICAS" | "UNBLOCKED",
        ) => outage(address, text),
        // Such a server may quote the password back.
        _ if says(&["unknown command"]) && says(&["HELLO"]) || says(&["RESP3"]) => {
            let message = format!("{address} does not speak RESP3, as Redis 6 and later do");
            Error::new(ErrorKind::Unsupported, message)
        }
        _ if says(&["WRONGPASS", "NOAUTH"])
            || cause.kind() == redis::ErrorKind::AuthenticationFailed =>
        {
            let what = "the user or password is wrong or missing";
            failed(ErrorKind::CredentialsRefused, what)
        }
        _ if says(&[
            "NOPERM",
            "NoPerm",
            "ACL failure",
            "The user executing the script",
        ]) =>
        {
            failed(ErrorKind::CredentialsRefused, "the user lacks a permission")
        }
        None if says(&["certificate", "Certificate", "fatal alert"]) => failed(
            ErrorKind::CredentialsRefused,
            "TLS failed; see ca, cert and key",
        ),
        _ if cause.is_io_error() || says(&["max number of clients"]) => outage(address, text),
        _ if says(&["DB index", "switch database"]) => {
            failed(ErrorKind::BadUrl, "no such database")
        }
        // Only by its text does the crate tell a reply that was cut short from a malformed one.
        None if cause.kind() == redis::ErrorKind::Parse => match says(&["end of input"]) {
            true => outage(address, "the connection closed in the middle of a reply"),
            false => failed(ErrorKind::CorruptData, "this is not Redis"),
        },
        None => outage(address, text),
        Some(_) => failed(ErrorKind::Io, "Redis refused the request"),
    }
}

/// Whether a write that failed so has certainly not been applied. Redis does not roll back a script
/// that fails midway.
pub(crate) fn is_refusal(cause: &RedisError) -> bool {
    let before_any_write = [
        "RESET",
        "MOVED",
        "ASK",
        "TRYAGAIN",
        "CLUSTERDOWN",
        "LOADING",
        "MASTERDOWN",
        "READONLY",
        "BUSY",
        "NOREPLICAS",
        "OOM",
        "NOPERM",
        "MISCONF",
        "WRONGTYPE",
    ];
    cause
        .code()
        .is_some_and(|code| before_any_write.contains(&code))
}
