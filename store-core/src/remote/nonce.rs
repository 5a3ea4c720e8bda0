use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

/// 64 random bits. Unlike a generator's output, they also differ among ranks that were seeded alike
/// or forked from one parent.
#[doc(hidden)]
pub fn unique_number() -> u64 {
    RandomState::new().hash_one((std::process::id(), SystemTime::now()))
}

/// 32 hex digits that no other call gives, in any process.
pub fn nonce() -> String {
    format!("{:016x}{:016x}", unique_number(), unique_number())
}
