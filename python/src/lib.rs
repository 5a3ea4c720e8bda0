//! `rankstore._native`. Its documentation is in the stub, `rankstore/_native.pyi`.

#![cfg(feature = "module")]

mod arguments;
mod engine;
mod errors;
mod exit;
mod fan_in;
mod forks;
mod group;
mod ledger;
mod store;

use std::ffi::OsString;

use pyo3::prelude::*;

#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| rankstore::cli::main(arguments))
}

#[pyfunction]
fn schemes() -> Vec<String> {
    rankstore::registry().schemes().map(str::to_owned).collect()
}

// Locks that a fork could catch held are taken only under the GIL.
#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    use super::{
        exit::close_all,
        fan_in::{FanIn, RoundResult},
        group::Group,
        ledger::Ledger,
        run_command, schemes,
        store::{Store, open},
    };
}
