//! Turns what Redis reports into our errors. `Unreachable` marks those that are worth a retry.

use redis::RedisError;
use store_core::{Endpoint, Error, ErrorKind, backend};

/// What a server at its limit of connections is said to have done.
pub(crate) const MAXCLIENTS_REACHED: &str = "reached maxclients";

/// A Unix socket is kept as a path with port 0.
fn shown(address: &Endpoint) -> String {
    match address.host().starts_with('/') {
        true => address.host().escape_debug().to_string(),
        false => address.to_string(),
    }
}

pub(crate) fn outage(address: &Endpoint, cause: impl std::fmt::Display) -> Error {
    backend::outage(shown(address), cause.to_string())
}

pub(crate) fn too_many_clients(address: &Endpoint) -> Error {
    let cause = format!(
        "it has {MAXCLIENTS_REACHED} and refuses connections; a handle that waits needs two or more, so raise that limit"
    );
    outage(address, cause)
}

fn reset(cause: &str) -> Error {
    let message = format!("the store lost its data: {cause}");
    Error::new(ErrorKind::StoreReset, message)
}

/// The code of a server's error. When a command fails in a script, Redis 6 puts its code in the
/// text: `ERR Error running script (...): @user_script:1: @user_script: 1: -READONLY You can't...`.
pub(crate) fn code(cause: &RedisError) -> Option<&str> {
    let outer = cause.code()?;
    if !matches!(outer, "ERR" | "@user_script:") {
        return Some(outer);
    }
    let detail = cause.detail().unwrap_or_default();
    let after_place = match detail.rsplit_once("@user_script:") {
        Some((_, rest)) => rest,
        None if outer == "ERR" => "",
        None => detail,
    };
    let inner = after_place.split_once(": ");
    let inner = inner.and_then(|(_line, text)| text.trim_start_matches('-').split(' ').next());
    inner.or(Some(outer))
}

/// Whether a certificate was sound, but for other names.
pub(crate) fn is_wrong_name(cause: &RedisError) -> bool {
    let text = cause.to_string();
    text.contains("not valid for name") || text.contains("NotValidForName")
}

pub(crate) fn unexpected_reply() -> Error {
    Error::new(ErrorKind::CorruptData, "Redis gave an unexpected reply")
}

pub(crate) fn classify(address: &Endpoint, cause: &RedisError) -> Error {
    let text = cause.to_string();
    let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
    let server = shown(address);
    let failed = |kind, what: &str| Error::new(kind, format!("{what}: {server}: {text}"));
    match code(cause) {
        Some("RESET") => reset("Redis was restarted or flushed, or the ttl ran out"),
        Some("ROLLBACK") => {
            reset("Redis lacks the last writes, after a failover or a restart from an older copy")
        }
        Some(
            "MOVED" | "ASK" | "TRYAGAIN" | "CLUSTERDOWN" | "LOADING" | "MASTERDOWN" | "READONLY"
            | "BUSY" | "NOREPLICAS" | "UNBLOCKED",
        ) => outage(address, text),
        _ if says(&["cannot be used with replica"]) => outage(address, text),
        _ if says(&["max number of clients"]) => too_many_clients(address),
        // Such a server may quote the password back.
        _ if says(&["unknown command"]) && says(&["HELLO"]) || says(&["RESP3"]) => {
            let message = format!("{server} does not speak RESP3, as Redis 6 and later do");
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
        _ if cause.is_io_error() => outage(address, text),
        _ if says(&["DB index"]) => failed(ErrorKind::BadUrl, "no such database"),
        // Only by its text does the `redis` crate tell a reply that was cut short from a malformed one.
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
        "ROLLBACK",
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
    code(cause).is_some_and(|code| before_any_write.contains(&code))
}
