use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

/// 32 hex digits that no other call gives, in any process.
///
/// Unlike a generator's output, it also differs among ranks that were seeded alike or forked from
/// one parent.
pub fn nonce() -> String {
    let half = || RandomState::new().hash_one((std::process::id(), SystemTime::now()));
    format!("{:016x}{:016x}", half(), half())
}
