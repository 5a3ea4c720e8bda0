//! What is particular to stores in files. The contract itself is in `conformance.rs`.

mod both;
#[cfg(target_os = "linux")]
mod leases;
mod log;
#[path = "../place/mod.rs"]
mod place;
mod sqlite;
#[cfg(target_os = "linux")]
mod system_calls;

use test_support::assert_fails;
