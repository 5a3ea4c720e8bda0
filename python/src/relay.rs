//! A server in front of another, which a torchrun agent hosts for its own workers.

use pyo3::prelude::*;
use rankstore::{Server, StoreUrl};

use crate::errors::OrRaise;

#[pyclass(module = "rankstore._native")]
pub(crate) struct Relay(Option<Server>);

#[pymethods]
impl Relay {
    #[new]
    fn new(py: Python<'_>, upstream: &str) -> PyResult<Self> {
        let builder = Server::builder().upstream(
            rankstore::registry(),
            upstream.parse::<StoreUrl>().or_raise(py)?,
        );
        Ok(Self(Some(
            py.detach(|| builder.bind("127.0.0.1:0")).or_raise(py)?,
        )))
    }

    #[getter]
    fn port(&self) -> Option<u16> {
        self.0.as_ref().map(|server| server.local_addr().port())
    }

    fn stop(&mut self) {
        self.0 = None;
    }
}
