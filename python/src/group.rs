use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rankstore::Member;

use crate::arguments::{PyValue, Timeout, Value, all_bytes};
use crate::errors::{OrRaise, invalid};
use crate::store::{Session, Store};

#[pyclass(module = "rankstore")]
pub(crate) struct Group {
    group: rankstore::Group,
    session: Arc<Session>,
}

#[pymethods]
impl Group {
    #[new]
    #[pyo3(signature = (store, name, rank=None, world_size=None, timeout=None))]
    fn new(
        py: Python<'_>,
        store: &Store,
        name: &str,
        rank: Option<i64>,
        world_size: Option<i64>,
        timeout: Option<Timeout>,
    ) -> PyResult<Self> {
        let number = |what, given: Option<i64>| {
            let refuse = |given| invalid(py, format!("{what} {given} is out of range"));
            given
                .map(|given| u32::try_from(given).map_err(|_| refuse(given)))
                .transpose()
        };
        let mut member = Member::or_env(number("rank", rank)?, number("world size", world_size)?)
            .or_raise(py)?;
        if let Some(Timeout(timeout)) = timeout {
            member = member.with_timeout(timeout);
        }
        let session = store.session(py)?;
        let group = (session.engine).run(py, member.join(Arc::clone(&session.store), name))?;
        Ok(Self { group, session })
    }

    #[getter]
    fn rank(&self) -> u32 {
        self.group.rank()
    }

    #[getter]
    fn world_size(&self) -> u32 {
        self.group.world_size()
    }

    #[getter]
    fn id(&self) -> &str {
        self.group.id()
    }

    fn set_timeout(&mut self, timeout: Timeout) {
        self.group.set_timeout(timeout.0);
    }

    fn barrier(&mut self, py: Python<'_>) -> PyResult<()> {
        self.session.engine.run(py, self.group.barrier())
    }

    #[pyo3(signature = (value=None, root=0))]
    fn broadcast<'py>(
        &mut self,
        py: Python<'py>,
        value: Option<Value>,
        root: u32,
    ) -> PyResult<PyValue<'py>> {
        if value.is_none() && self.group.rank() == root {
            return Err(invalid(
                py,
                format!("rank {root} is the root, and must give a value"),
            ));
        }
        let broadcasting = self
            .group
            .broadcast(root, value.as_deref().unwrap_or_default());
        Ok(PyBytes::new(
            py,
            &self.session.engine.run(py, broadcasting)?,
        ))
    }

    #[pyo3(signature = (value, root=0))]
    fn gather<'py>(
        &mut self,
        py: Python<'py>,
        value: Value,
        root: u32,
    ) -> PyResult<Option<Vec<PyValue<'py>>>> {
        let values = self
            .session
            .engine
            .run(py, self.group.gather(root, &value))?;
        Ok(values.map(|values| all_bytes(py, &values)))
    }

    fn all_gather<'py>(&mut self, py: Python<'py>, value: Value) -> PyResult<Vec<PyValue<'py>>> {
        Ok(all_bytes(
            py,
            &self.session.engine.run(py, self.group.all_gather(&value))?,
        ))
    }

    fn __repr__(&self) -> String {
        format!("<rankstore.{:?}>", self.group)
    }
}
