//! What is particular to stores in files. The contract itself is in `conformance.rs`.

mod both;
mod log;
#[path = "../place/mod.rs"]
mod place;
mod sqlite;
#[cfg(target_os = "linux")]
mod system_calls;

use std::fmt::Debug;

use store_core::{ErrorKind, Result};

#[track_caller]
fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, complaint: &str) {
    let error = outcome.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(complaint),
        "{error:?}"
    );
}
