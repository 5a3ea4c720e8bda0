//! Refuses a server that can evict what a handle stores.

use store_core::{Error, ErrorKind, Result};

use crate::server_info::ServerInfo;

/// Only a handle that `has_ttl` gives keys an expiry, and `volatile-*` evicts no others.
pub(crate) fn check(server: &ServerInfo, has_ttl: bool) -> Result<()> {
    let Some(policy) = &server.eviction_policy else {
        return Ok(());
    };
    let (what, remedy) = match policy.starts_with("volatile-") {
        true if !has_ttl => return Ok(()),
        true => (
            "the keys of a job with a ttl",
            "leave ttl out, or set noeviction",
        ),
        false if has_ttl => ("any key", "set noeviction"),
        false => ("any key", "set noeviction or a volatile-* policy"),
    };
    let message = format!("Redis's maxmemory-policy is {policy}, which can evict {what}; {remedy}");
    Err(Error::new(ErrorKind::Io, message))
}
