//! What `rankstore.torch` needs beyond the public classes.

use std::time::Duration;

use nix::net::if_::InterfaceFlags;
use pyo3::prelude::*;
use pyo3::types::PyString;
use rankstore::{Bytes, TcpStore};

use store_tcp::stock;

use crate::arguments::{Keys, Timeout};
use crate::call::Reply;
use crate::errors::OrRaise;
use crate::group::member;
use crate::store::Store;
use crate::url::Url;

/// The rank and the world size, from the launcher where they are not given.
#[pyfunction]
pub(crate) fn place(
    py: Python<'_>,
    rank: Option<i64>,
    world_size: Option<i64>,
) -> PyResult<(u32, u32)> {
    let member = member(py, rank, world_size)?;
    Ok((member.rank(), member.world_size()))
}

/// The seconds in a timeout, as any call would take it.
#[pyfunction]
pub(crate) fn timeout_seconds(timeout: Timeout) -> f64 {
    timeout.0.as_secs_f64()
}

/// A duration, as a URL would take it.
#[pyfunction]
pub(crate) fn seconds(py: Python<'_>, text: &str) -> PyResult<f64> {
    match rankstore::parse_duration(text).or_raise(py)? {
        Duration::MAX => Ok(f64::INFINITY),
        duration => Ok(duration.as_secs_f64()),
    }
}

#[pyfunction]
pub(crate) fn open_as(
    py: Python<'_>,
    url: &Url,
    rank: u32,
    world_size: Option<u32>,
    timeout: Option<Timeout>,
) -> Reply {
    let url = store_tcp::with_rank(url.0.clone(), rank, world_size);
    Store::open(py, url, timeout, false)
}

/// A handle on a namespace within `store`. Closing it leaves `store` open.
#[pyfunction]
pub(crate) fn prefixed(py: Python<'_>, store: &Store, prefix: &str) -> PyResult<Store> {
    store.connector.prefixed(py, prefix).map(Store::new)
}

#[pyfunction]
pub(crate) fn hosted_port(store: &Store) -> Option<u16> {
    let session = store.connector.open_session()?;
    Some(session.store.backend::<TcpStore>()?.hosted_addr()?.port())
}

/// Each address of this machine's interfaces that are up, after its interface's name.
#[pyfunction]
pub(crate) fn interfaces() -> PyResult<Vec<(String, String)>> {
    let all = nix::ifaddrs::getifaddrs().map_err(std::io::Error::from)?;
    let up = all.filter(|found| found.flags.contains(InterfaceFlags::IFF_UP));
    let addresses = up.filter_map(|found| {
        let address = found.address?;
        let v4 = address.as_sockaddr_in().map(|v4| v4.ip().to_string());
        let v6 = address.as_sockaddr_in6().map(|v6| v6.ip().to_string());
        Some((found.interface_name, v4.or(v6)?))
    });
    Ok(addresses.collect())
}

/// Closes the store. A host serves only the clients that it has, and for no longer than `linger`.
#[pyfunction]
pub(crate) fn leave(py: Python<'_>, store: &Store, linger: Option<Timeout>) -> Reply {
    if let Some(session) = store.connector.open_session() {
        let host = session.store.backend::<TcpStore>();
        host.iter().for_each(|host| host.stop_accepting());
        let deadline = Timeout::or_never(linger);
        let closing = async { Ok(deadline.run(session.store.close()).await) };
        let closed = session.runner.engine.run(py, closing);
        host.iter().for_each(|host| host.stop_serving());
        closed?;
    }
    store.close(py)
}

/// The value, if it is in this process's memory. Reading PyTorch's timeout would take longer.
#[pyfunction]
pub(crate) fn peek(store: &Store, key: &Bound<'_, PyAny>) -> Option<Bytes> {
    store.peek(key.cast::<PyString>().ok()?.to_str().ok()?)
}

/// As `check`, but a queue that has an item counts as present, as it does in `TCPStore`.
#[pyfunction]
pub(crate) fn check_names(py: Python<'_>, store: &Store, keys: Keys) -> Reply {
    store.call(py, move |store| async move {
        stock::check(&*store, &keys.borrowed()).await
    })
}

/// As `wait`, for what [`check_names`] counts as present.
#[pyfunction]
pub(crate) fn wait_names(py: Python<'_>, store: &Store, keys: Keys, timeout: Timeout) -> Reply {
    store.perform(py, move |store| async move {
        stock::wait_for(&*store, &keys.borrowed(), timeout.0).await
    })
}
