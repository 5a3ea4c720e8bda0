use std::sync::Arc;

use pyo3::prelude::*;

use crate::errors::invalid;
use crate::store::{Session, Store};

#[pyclass(frozen, module = "rankstore")]
pub(crate) struct Ledger {
    ledger: rankstore::Ledger,
    session: Arc<Session>,
}

impl Ledger {
    fn made_by<Making>(
        py: Python<'_>,
        store: &Store,
        make: impl FnOnce(Arc<dyn rankstore::Store>) -> Making,
    ) -> PyResult<Self>
    where
        Making: Future<Output = rankstore::Result<rankstore::Ledger>> + Send,
    {
        let session = store.session(py)?;
        let ledger = session.engine.run(py, make(Arc::clone(&session.store)))?;
        Ok(Self { ledger, session })
    }
}

#[pymethods]
impl Ledger {
    #[staticmethod]
    fn start(py: Python<'_>, store: &Store, name: &str, items: u64) -> PyResult<Self> {
        Self::made_by(py, store, |store| {
            rankstore::Ledger::start(store, name, items)
        })
    }

    #[staticmethod]
    fn resume(
        py: Python<'_>,
        store: &Store,
        name: &str,
        checkpoint: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let text: String = py
            .import("json")?
            .call_method1("dumps", (checkpoint,))?
            .extract()?;
        let checkpoint = serde_json::from_str(&text)
            .map_err(|cause| invalid(py, format!("this is no usable checkpoint: {cause}")))?;
        Self::made_by(py, store, |store| {
            rankstore::Ledger::resume(store, name, &checkpoint)
        })
    }

    #[staticmethod]
    fn join(py: Python<'_>, store: &Store, name: &str) -> PyResult<Self> {
        Self::made_by(py, store, |store| rankstore::Ledger::join(store, name))
    }

    #[getter]
    fn items(&self) -> u64 {
        self.ledger.items()
    }

    #[pyo3(signature = (count=1))]
    fn claim(&self, py: Python<'_>, count: usize) -> PyResult<Vec<u64>> {
        self.session.engine.run(py, self.ledger.claim(count))
    }

    fn finish(&self, py: Python<'_>, items: &Bound<'_, PyAny>) -> PyResult<()> {
        let items: Vec<u64> = items
            .try_iter()?
            .map(|item| item?.extract())
            .collect::<PyResult<_>>()?;
        self.session.engine.run(py, self.ledger.finish(&items))
    }

    fn checkpoint<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let checkpoint = self.session.engine.run(py, self.ledger.checkpoint())?;
        let text =
            serde_json::to_string(&checkpoint).map_err(|cause| invalid(py, cause.to_string()))?;
        py.import("json")?.call_method1("loads", (text,))
    }
}
