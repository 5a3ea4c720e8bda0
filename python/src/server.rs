//! The servers that a torchrun agent hosts for one attempt.

use pyo3::prelude::*;
use rankstore::{Result, ServerBuilder, StoreUrl};

use crate::errors::OrRaise;

#[pyclass(module = "rankstore._native")]
pub(crate) struct Server {
    server: Option<rankstore::Server>,
    #[pyo3(get)]
    port: u16,
}

impl Server {
    fn start(py: Python<'_>, builder: Result<ServerBuilder>, ip: &str) -> PyResult<Self> {
        let server = py.detach(|| builder?.bind((ip, 0))).or_raise(py)?;
        Ok(Self {
            port: server.local_addr().port(),
            server: Some(server),
        })
    }
}

#[pymethods]
impl Server {
    #[staticmethod]
    fn relay(py: Python<'_>, upstream: &str) -> PyResult<Self> {
        let upstream = upstream.parse::<StoreUrl>().or_raise(py)?;
        let builder = rankstore::Server::builder().upstream(rankstore::registry(), upstream);
        // Stock workers have no token, whatever the environment says.
        Self::start(py, builder.allow("127.0.0.0/8"), "127.0.0.1")
    }

    #[staticmethod]
    fn for_agents(py: Python<'_>, ip: &str, secret: &str) -> PyResult<Self> {
        Self::start(py, rankstore::Server::builder().token(secret), ip)
    }

    #[staticmethod]
    fn for_workers(py: Python<'_>, ip: &str, secret: &str, allow: Vec<String>) -> PyResult<Self> {
        let builder = (allow.iter()).try_fold(rankstore::Server::builder(), |builder, network| {
            builder.allow(network)
        });
        let builder = builder.and_then(|builder| builder.admit_machines().token(secret));
        Self::start(py, builder, ip)
    }

    fn stop(&mut self) {
        self.server = None;
    }
}
