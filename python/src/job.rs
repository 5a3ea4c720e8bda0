//! What the torchrun handler needs beyond the public classes.

use std::sync::Arc;

use pyo3::prelude::*;
use rankstore::backend::Deadline;
use rankstore::{PrefixStore, Result};
use store_coord::supervised::Outcome;

use crate::arguments::Timeout;
use crate::errors::{OrRaise, invalid};
use crate::membership::{Generation, Membership, SharedMembership};
use crate::session::Session;
use crate::store::Store;

#[pyclass(module = "rankstore._native")]
pub(crate) struct Job {
    job: store_job::Job,
    member: Arc<SharedMembership>,
    session: Arc<Session>,
}

/// Gives `None` after `timeout`.
async fn within<T>(
    Timeout(timeout): Timeout,
    call: impl Future<Output = Result<T>>,
) -> Result<Option<T>> {
    Deadline::after(timeout).run(call).await.transpose()
}

#[pymethods]
impl Job {
    #[new]
    fn new(
        py: Python<'_>,
        store: &Store,
        membership: &Membership,
        is_repeatable: bool,
    ) -> PyResult<Self> {
        let url = store.connector.visitor_url().or_raise(py)?;
        let inner = membership.member.membership.claim()?.take();
        let inner = inner.ok_or_else(|| invalid(py, "this membership belongs to a job"))?;
        let reopen = move || {
            let url = url.clone();
            Box::pin(async move { rankstore::registry().open_url(url).await }) as _
        };
        let job = store_job::Job::new(inner, Arc::new(reopen), is_repeatable).or_raise(py)?;
        Ok(Self {
            job,
            member: Arc::clone(&membership.member),
            session: Arc::clone(&membership.member.session),
        })
    }

    fn join(&mut self, py: Python<'_>, timeout: Timeout) -> PyResult<Option<Generation>> {
        let generation = self
            .session
            .runner
            .engine
            .run(py, within(timeout, self.job.join()))?;
        Ok(generation.map(|generation| Generation {
            generation,
            member: Arc::clone(&self.member),
        }))
    }

    fn progress(&self, py: Python<'_>) -> PyResult<String> {
        self.session
            .runner
            .engine
            .run(py, async { Ok(self.job.progress().await) })
    }

    #[getter]
    fn running(&self) -> Option<u32> {
        self.job.status().running
    }

    #[getter]
    fn should_restart(&self) -> bool {
        self.job.should_restart()
    }

    #[getter]
    fn seconds_out_of_touch(&self) -> f64 {
        self.job.status().out_of_touch.as_secs_f64()
    }

    #[getter]
    fn has_succeeded(&self) -> bool {
        self.job.status().outcome == Some(Outcome::Succeeded)
    }

    #[getter]
    fn has_taken_part(&self) -> bool {
        self.job.status().has_taken_part
    }

    #[getter]
    fn came_late(&self) -> bool {
        self.job.status().came_late
    }

    #[getter]
    fn is_closed(&self) -> bool {
        self.job.status().outcome.is_some()
    }

    fn store(&self, prefix: &str) -> Store {
        self.member
            .view(Arc::new(PrefixStore::new(prefix, self.job.store())))
    }

    fn set_note(&self, server: Option<String>, ranks: Option<(u32, u32)>) {
        self.job.set_note(server, ranks);
    }

    fn finish(&self, py: Python<'_>, timeout: Timeout) -> PyResult<bool> {
        let finishing = async {
            Ok(Deadline::after(timeout.0)
                .run(self.job.finish())
                .await
                .is_some())
        };
        self.session.runner.engine.run(py, finishing)
    }

    fn leave(&mut self, py: Python<'_>, reason: &str, ends_job: bool) -> PyResult<()> {
        self.session
            .runner
            .engine
            .run(py, self.job.leave(reason, ends_job))
    }
}
