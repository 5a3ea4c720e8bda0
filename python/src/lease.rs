use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyIterator};

use crate::arguments::Timeout;
use crate::call::Reply;
use crate::session::Session;

#[pyclass(frozen, module = "rankstore")]
pub(crate) struct Lease {
    lease: Arc<rankstore::Lease>,
    session: Arc<Session>,
}

impl Lease {
    /// A task keeps the lease and its store until the lease ends, since the caller may keep neither.
    pub(crate) fn new(lease: rankstore::Lease, session: Arc<Session>) -> Self {
        let lease = Arc::new(lease);
        let (kept, store) = (Arc::clone(&lease), Arc::clone(&session));
        session.runner.engine.spawn(async move {
            kept.lost().await;
            drop(store);
        });
        Self { lease, session }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // Releasing the lease takes locks, which the parent's renewal thread may have held at the fork.
        if self.session.is_inherited() {
            std::mem::forget(Arc::clone(&self.lease));
        }
    }
}

#[pymethods]
impl Lease {
    #[getter]
    fn token(&self) -> u64 {
        self.lease.token()
    }

    #[pyo3(signature = (timeout=None))]
    fn lost(&self, py: Python<'_>, timeout: Option<Timeout>) -> Reply {
        let (lease, deadline) = (Arc::clone(&self.lease), Timeout::or_never(timeout));
        (self.session.runner).call(
            py,
            async move { Ok(deadline.run(lease.lost()).await.is_some()) },
        )
    }

    fn release(&self, py: Python<'_>) -> Reply {
        let lease = Arc::clone(&self.lease);
        (self.session.runner).perform(py, async move { lease.release().await })
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __exit__(
        &self,
        py: Python<'_>,
        kind: Option<Py<PyAny>>,
        _value: Py<PyAny>,
        _traceback: Py<PyAny>,
    ) -> Reply {
        if self.session.is_inherited() {
            return Ok(py.None());
        }
        // A lease that is not released in time runs out.
        let lease = Arc::clone(&self.lease);
        (self.session.runner).leave_block(py, kind.is_some(), async move { lease.release().await })
    }
}

/// A native class cannot inherit from `Mapping`, so it passes the methods of one on to a dict.
#[pyclass(frozen, mapping, module = "rankstore")]
pub(crate) struct Leases {
    pub(crate) snapshot: Arc<rankstore::Leases>,
    values: Py<PyAny>,
}

impl Leases {
    pub(crate) fn of(py: Python<'_>, snapshot: rankstore::Leases) -> Reply {
        let values = PyDict::new(py);
        for (name, _, value) in snapshot.iter() {
            values.set_item(name, PyBytes::new(py, value))?;
        }
        let (snapshot, values) = (Arc::new(snapshot), values.into_any().unbind());
        Self { snapshot, values }.into_py_any(py)
    }
}

#[pymethods]
impl Leases {
    fn __len__(&self) -> usize {
        self.snapshot.len()
    }

    fn __getitem__<'py>(&self, name: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.values.bind(name.py()).get_item(name)
    }

    fn __contains__(&self, name: &Bound<'_, PyAny>) -> PyResult<bool> {
        self.values.bind(name.py()).contains(name)
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        self.values.bind(py).try_iter()
    }

    fn __eq__(&self, other: &Bound<'_, PyAny>) -> PyResult<bool> {
        self.values.bind(other.py()).eq(other)
    }

    fn __repr__(&self) -> String {
        format!("<rankstore.Leases {}>", self.values)
    }

    #[pyo3(signature = (key, default=None, /), text_signature = "($self, key, default=..., /)")]
    fn get(
        &self,
        py: Python<'_>,
        key: Py<PyAny>,
        default: Option<Py<PyAny>>,
    ) -> PyResult<Py<PyAny>> {
        self.values.call_method1(py, "get", (key, default))
    }

    fn keys(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.values.call_method0(py, "keys")
    }

    fn values(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.values.call_method0(py, "values")
    }

    fn items(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.values.call_method0(py, "items")
    }
}
