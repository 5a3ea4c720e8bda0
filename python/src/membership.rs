use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tokio::sync::{OwnedMappedMutexGuard, OwnedMutexGuard};

use crate::arguments::{Timeout, in_range};
use crate::call::Reply;
use crate::errors::{OrRaise, invalid, raise};
use crate::exclusive::Exclusive;
use crate::session::{Connector, Session};
use crate::store::{Store, StoreArgument};

/// A membership, its generations and their stores share this, so the member stays while one is in use.
pub(crate) struct SharedMembership {
    /// The membership is taken out when the last user goes, or when it becomes a job.
    pub(crate) membership: Exclusive<Option<rankstore::Membership>>,
    pub(crate) session: Arc<Session>,
}

impl SharedMembership {
    /// A handle on `store`, which no other process can use.
    pub(crate) fn view(self: &Arc<Self>, store: Arc<dyn rankstore::Store>) -> Store {
        Store::new(Connector::view(self.session.runner, self.clone(), store))
    }
}

#[pyclass(frozen, module = "rankstore")]
pub(crate) struct Membership {
    pub(crate) member: Arc<SharedMembership>,
    text: String,
}

type Claimed = OwnedMappedMutexGuard<Option<rankstore::Membership>, rankstore::Membership>;

impl Membership {
    fn claim(&self, py: Python<'_>) -> PyResult<Claimed> {
        OwnedMutexGuard::try_map(self.member.membership.claim()?, Option::as_mut)
            .map_err(|_| invalid(py, "this membership belongs to a job"))
    }
}

#[pymethods]
impl Membership {
    #[new]
    #[pyo3(signature = (store, name, min_size, max_size=None, *, ttl=None, label=None, settle=None, rejoin=None, rank=None, timeout=None))]
    #[allow(clippy::too_many_arguments)] // The arguments are Python's keywords.
    fn new(
        py: Python<'_>,
        store: StoreArgument<'_>,
        name: &str,
        min_size: i64,
        max_size: Option<i64>,
        ttl: Option<Timeout>,
        label: Option<String>,
        settle: Option<Timeout>,
        rejoin: Option<Timeout>,
        rank: Option<i64>,
        timeout: Option<Timeout>,
    ) -> PyResult<Self> {
        use rankstore::Membership as Inner;
        let (session, sizes) = (
            store.connector.session(py)?,
            in_range(py, "size", min_size)?..=in_range(py, "size", max_size.unwrap_or(min_size))?,
        );
        let mut membership = Inner::new(Arc::clone(&session.store), name, sizes).or_raise(py)?;
        let setters = [
            Inner::with_ttl,
            Inner::with_settle,
            Inner::with_rejoin,
            Inner::with_timeout,
        ];
        for (set, given) in setters.into_iter().zip([ttl, settle, rejoin, timeout]) {
            if let Some(Timeout(duration)) = given {
                membership = set(membership, duration);
            }
        }
        if let Some(label) = label {
            membership = membership.with_label(label);
        }
        if let Some(rank) = rank {
            membership = membership.with_rank(in_range(py, "rank", rank)?);
        }
        Ok(Self {
            text: format!("<rankstore.{membership:?}>"),
            member: Arc::new(SharedMembership {
                membership: Exclusive::new(Some(membership)),
                session,
            }),
        })
    }

    fn join(&self, py: Python<'_>) -> Reply {
        let (mut membership, member) = (self.claim(py)?, Arc::clone(&self.member));
        self.member.session.runner.call(py, async move {
            let generation = membership.join().await?;
            Ok(Generation { generation, member })
        })
    }

    fn leave(&self, py: Python<'_>) -> Reply {
        let mut membership = self.claim(py)?;
        (self.member.session.runner).perform(py, async move { membership.leave().await })
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __exit__(
        &self,
        py: Python<'_>,
        _kind: Py<PyAny>,
        error: Option<Bound<'_, PyAny>>,
        _traceback: Py<PyAny>,
    ) -> Reply {
        // After a fork, the parent is still the member.
        if self.member.session.is_inherited() {
            return Ok(py.None());
        }
        let is_clean_exit = |error: &Bound<'_, PyAny>| {
            error.is_instance_of::<pyo3::exceptions::PySystemExit>()
                && error
                    .getattr("code")
                    .and_then(|code| code.is_truthy())
                    .is_ok_and(|has_failed| !has_failed)
        };
        let Some(error) = error.filter(|error| !is_clean_exit(error)) else {
            return self.leave(py);
        };
        let reason = format!("failed with {}", error.repr()?);
        // The exception that is on its way says more than a failure to report it would.
        let Ok(mut membership) = self.claim(py) else {
            return Ok(py.None());
        };
        let quitting = async move { membership.quit(&reason).await };
        self.member.session.runner.leave_block(py, true, quitting)
    }

    fn __repr__(&self) -> &str {
        &self.text
    }
}

impl Drop for SharedMembership {
    fn drop(&mut self) {
        let (membership, session) = (Arc::clone(&self.membership.0), Arc::clone(&self.session));
        self.session.runner.engine.spawn(async move {
            if let Some(mut membership) = membership.lock().await.take() {
                let _ = membership.quit("was dropped").await;
            }
            drop(session);
        });
    }
}

#[pyclass(frozen, module = "rankstore")]
pub(crate) struct Generation {
    pub(crate) generation: rankstore::Generation,
    pub(crate) member: Arc<SharedMembership>,
}

#[pymethods]
impl Generation {
    #[getter]
    fn number(&self) -> u64 {
        self.generation.number()
    }

    #[getter]
    fn rank(&self) -> u32 {
        self.generation.rank()
    }

    #[getter]
    fn size(&self) -> u32 {
        self.generation.size()
    }

    #[getter]
    fn store(&self) -> Store {
        self.member.view(self.generation.store())
    }

    #[getter]
    fn waiting(&self) -> u32 {
        self.generation.waiting()
    }

    fn members(&self, py: Python<'_>) -> Reply {
        let generation = self.generation.clone();
        (self.member.session.runner).call(py, async move { generation.members().await })
    }

    #[pyo3(signature = (timeout=None))]
    fn wait_ended(&self, py: Python<'_>, timeout: Option<Timeout>) -> Reply {
        let (generation, deadline) = (self.generation.clone(), Timeout::or_never(timeout));
        let ending = async move { Ok(deadline.run(generation.ended()).await) };
        self.member
            .session
            .runner
            .call_then(py, ending, |py, cause| {
                cause.map(|cause| raise(py, cause)).into_py_any(py)
            })
    }

    fn abort(&self, py: Python<'_>, reason: String) -> Reply {
        let generation = self.generation.clone();
        (self.member.session.runner).perform(py, async move { generation.abort(&reason).await })
    }

    fn __repr__(&self) -> String {
        format!("<rankstore.{:?}>", self.generation)
    }
}
