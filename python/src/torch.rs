//! What `rankstore.torch` needs beyond the public classes.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyString;
use rankstore::backend::{Backoff, Deadline};
use rankstore::{Bytes, ErrorKind, TcpStore};

use store_core::internal::{from_first_absent, poll_until_present};
use store_tcp::internal::unseen_queues;

use crate::arguments::{Keys, Timeout};
use crate::call::Reply;
use crate::errors::OrRaise;
use crate::group::member;
use crate::store::Store;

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
    url: &str,
    rank: u32,
    world_size: Option<u32>,
    timeout: Option<Timeout>,
) -> Reply {
    let url = store_tcp::internal::with_rank(url.parse().or_raise(py)?, rank, world_size);
    Store::open(py, url, timeout, false)
}

/// A handle on a namespace within `store`. Closing it leaves `store` open.
#[pyfunction]
pub(crate) fn prefixed(py: Python<'_>, store: &Store, prefix: &str) -> PyResult<Store> {
    store.connection.prefixed(py, prefix).map(Store::new)
}

#[pyfunction]
pub(crate) fn hosted_port(store: &Store) -> Option<u16> {
    let session = store.connection.open_session()?;
    Some(session.store.backend::<TcpStore>()?.hosted_addr()?.port())
}

/// Closes the store. A host serves only the clients that it has, and for no longer than `linger`.
#[pyfunction]
pub(crate) fn leave(py: Python<'_>, store: &Store, linger: Option<Timeout>) -> Reply {
    if let Some(session) = store.connection.open_session() {
        store_tcp::internal::stop_accepting(&*session.store);
        let deadline = Timeout::or_never(linger);
        let closing = async { Ok(deadline.run(session.store.close()).await) };
        let closed = session.runner.engine.run(py, closing);
        store_tcp::internal::stop_serving(&*session.store);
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
        let names = keys.borrowed();
        match unseen_queues(&*store) {
            Some(queues) => Ok(from_first_absent(&*store, queues, &names).await?.is_empty()),
            None => store.check(&names).await,
        }
    })
}

/// As `wait`, for what [`check_names`] counts as present.
#[pyfunction]
pub(crate) fn wait_names(py: Python<'_>, store: &Store, keys: Keys, timeout: Timeout) -> Reply {
    store.perform(py, move |store| async move {
        let names = keys.borrowed();
        let as_keys = store.wait_for(&names, timeout.0);
        let Some(queues) = unseen_queues(&*store) else {
            return as_keys.await;
        };
        let pauses = Backoff::new(Duration::from_millis(20), Duration::from_secs(2));
        let error = tokio::select! {
            () = poll_until_present(&*store, queues, &names, pauses) => return Ok(()),
            waited = as_keys => match waited {
                Err(error) if error.kind() == ErrorKind::Timeout => error,
                waited => return waited,
            },
        };
        let last_check = Deadline::grace().run(from_first_absent(&*store, queues, &names));
        match last_check.await {
            Some(Ok([])) => Ok(()),
            _ => Err(error),
        }
    })
}
