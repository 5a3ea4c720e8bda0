//! An agent's part in one attempt of a job, which its threads share.

use std::sync::Arc;

use pyo3::prelude::*;
use rankstore::backend::Deadline;

use crate::arguments::Timeout;
use crate::engine::Engine;

#[pyclass(frozen, module = "rankstore._native")]
pub(crate) struct Attempt {
    pub(crate) attempt: Arc<store_job::Attempt>,
    pub(crate) engine: &'static Engine,
}

#[pymethods]
impl Attempt {
    #[getter]
    fn id(&self) -> &str {
        &self.attempt.meeting().id
    }

    #[getter]
    fn host(&self) -> &str {
        &self.attempt.meeting().host
    }

    #[getter]
    fn port(&self) -> u16 {
        self.attempt.meeting().port
    }

    #[getter]
    fn secret(&self) -> &str {
        &self.attempt.meeting().secret.0
    }

    #[getter]
    fn outer_address(&self) -> Option<String> {
        (self.attempt.meeting().outer_address).map(|address| address.to_string())
    }

    #[getter]
    fn look_interval(&self) -> f64 {
        self.attempt.look_interval().as_secs_f64()
    }

    fn hold(&self) -> Option<String> {
        self.attempt.hold().map(|hold| hold.to_string())
    }

    fn note_store_has_gone(&self) {
        self.attempt.note_store_has_gone();
    }

    fn should_restart(&self) -> bool {
        self.attempt.should_restart()
    }

    fn is_deadlocked(&self) -> bool {
        self.attempt.is_deadlocked()
    }

    fn is_superseded(&self) -> bool {
        self.attempt.is_superseded()
    }

    fn have_all_finished(&self, py: Python<'_>) -> PyResult<bool> {
        (self.engine).run(py, async { Ok(self.attempt.have_all_finished().await) })
    }

    fn wait_until_all_have_stopped(&self, py: Python<'_>, timeout: Timeout) -> PyResult<bool> {
        let waiting = Deadline::after(timeout.0).run(self.attempt.until_all_have_stopped());
        self.engine.run(py, async { Ok(waiting.await.is_some()) })
    }
}
