//! `rankstore._native`. Its documentation is in the stub, `rankstore/_native.pyi`.

#![cfg(feature = "module")]

mod arguments;
mod attempt;
mod call;
mod engine;
mod errors;
mod exclusive;
mod exit;
mod fan_in;
mod forks;
mod group;
mod inspect;
mod job;
mod lease;
mod ledger;
mod membership;
mod probes;
mod recorder;
mod server;
mod session;
mod store;
mod torch;
mod url;

use std::ffi::OsString;

use pyo3::prelude::*;

#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| rankstore::run_command_with(&rankstore::registry(), arguments))
}

#[pyfunction]
fn schemes() -> Vec<String> {
    rankstore::registry().schemes().map(str::to_owned).collect()
}

// Locks that a fork could catch held are taken only under the GIL.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;
    use pyo3::types::PyMapping;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    use super::{
        attempt::Attempt,
        call::{Call, Wakeups},
        fan_in::{Collected, FanIn, RoundResult, collect_round},
        group::{Group, join_group},
        job::{Job, JobStatus, Verdicts},
        lease::{Lease, Leases},
        ledger::Ledger,
        membership::{Generation, Membership},
        probes::Probes,
        run_command, schemes,
        server::Server,
        store::{Store, open, open_async, unpickle_store},
        torch::{
            check_names, hosted_port, interfaces, leave, open_as, peek, place, prefixed, seconds,
            timeout_seconds, wait_names,
        },
        url::Url,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        PyMapping::register::<Leases>(module.py())
    }
}
