use std::sync::Arc;
use std::time::Duration;

use futures_util::future::poll_immediate;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyFrozenSet;
use rankstore::{
    Appending, Bytes, HashStore, KeyCounting, KeyDeletion, KeyListing, Leasing, PrefixDeletion,
    Queues, StoreExt, StoreUrl,
};

use crate::arguments::{Key, Keys, Pairs, Timeout, UrlText, Value, wrong_type};
use crate::call::{NONE, Output, Reply, Work};
use crate::errors::OrRaise;
use crate::lease::{Lease, Leases};
use crate::session::{Connector, Session, runner};

#[pyclass(frozen, weakref, module = "rankstore")]
pub(crate) struct Store {
    pub(crate) connector: Connector,
    /// The session, if this is a blocking handle on `hash://`.
    in_memory: Option<Arc<Session>>,
    // A handle that has not connected in this process knows its URL, timeout and capabilities too.
    #[pyo3(get)]
    url: String,
    timeout: Duration,
    capabilities: Vec<String>,
}

#[pyfunction]
#[pyo3(signature = (url, timeout=None))]
pub(crate) fn open(py: Python<'_>, url: UrlText, timeout: Option<Timeout>) -> Reply {
    Store::open(py, url.0.parse().or_raise(py)?, timeout, false)
}

#[pyfunction]
pub(crate) fn open_async(py: Python<'_>, url: UrlText, timeout: Option<Timeout>) -> Reply {
    Store::open(py, url.0.parse().or_raise(py)?, timeout, true)
}

const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

type Pickled = ((String, bool), String, f64, Vec<String>);

/// Pickles name this function.
#[pyfunction]
pub(crate) fn unpickle_store(
    py: Python<'_>,
    connection: (String, bool),
    url: String,
    timeout: Timeout,
    capabilities: Vec<String>,
) -> PyResult<Store> {
    let connector = Connector::unpickle(connection).or_raise(py)?;
    Ok(Store {
        connector,
        in_memory: None,
        url,
        timeout: timeout.0,
        capabilities,
    })
}

impl Store {
    pub(crate) fn open(
        py: Python<'_>,
        mut url: StoreUrl,
        timeout: Option<Timeout>,
        is_async: bool,
    ) -> Reply {
        if let Some(Timeout(timeout)) = timeout {
            url = url.with_timeout(timeout);
        }
        let runner = runner(py, is_async)?;
        runner.call(py, async move {
            Connector::open(runner, url).await.map(Self::new)
        })
    }

    pub(crate) fn new((connector, session): (Connector, Arc<Session>)) -> Self {
        let (info, capabilities) = (session.store.info(), session.store.capabilities());
        let is_in_memory =
            !session.runner.is_async && session.store.downcast_ref::<HashStore>().is_some();
        Self {
            connector,
            url: info.url().to_owned(),
            timeout: info.timeout(),
            capabilities: capabilities.into_iter().map(str::to_owned).collect(),
            in_memory: is_in_memory.then_some(session),
        }
    }

    /// A key that is in this process's memory, in less time than releasing the GIL would take.
    pub(crate) fn peek(&self, key: &str) -> Option<Bytes> {
        let session = (self.in_memory.as_ref()).filter(|session| !session.is_inherited())?;
        session.store.downcast_ref::<HashStore>()?.peek(key)
    }

    fn call_then<T: Send + 'static, W: Work<T>>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(Arc<Session>) -> W + Send + 'static,
        convert: fn(Python<'_>, T) -> Reply,
    ) -> Reply {
        let lazy = self.connector.lazy_session(py)?;
        let runner = lazy.runner;
        runner.call_then(
            py,
            async move { work(Arc::clone(lazy.session().await?)).await },
            convert,
        )
    }

    pub(crate) fn call_in_session<T: Output, W: Work<T>>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(Arc<Session>) -> W + Send + 'static,
    ) -> Reply {
        self.call_then(py, work, |py, result| result.into_py_any(py))
    }

    pub(crate) fn call<T: Output, W: Work<T>>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(Arc<dyn rankstore::Store>) -> W + Send + 'static,
    ) -> Reply {
        self.call_in_session(py, |session| work(Arc::clone(&session.store)))
    }

    /// Runs work that has no result.
    pub(crate) fn perform<W: Work<()>>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(Arc<dyn rankstore::Store>) -> W + Send + 'static,
    ) -> Reply {
        self.call(py, async |store| work(store).await.map(|()| NONE))
    }

    fn or_default(&self, timeout: Option<Timeout>) -> Duration {
        timeout.map_or(self.timeout, |timeout| timeout.0)
    }
}

#[pymethods]
impl Store {
    #[getter]
    fn timeout(&self) -> f64 {
        match self.timeout {
            Duration::MAX => f64::INFINITY,
            timeout => timeout.as_secs_f64(),
        }
    }

    #[getter]
    fn capabilities<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyFrozenSet>> {
        PyFrozenSet::new(py, &self.capabilities)
    }

    fn set(&self, py: Python<'_>, key: Key, value: Value) -> Reply {
        self.perform(
            py,
            move |store| async move { store.set(&key.0, &value.0).await },
        )
    }

    #[pyo3(signature = (key, timeout=None))]
    fn get(&self, py: Python<'_>, key: Key, timeout: Option<Timeout>) -> Reply {
        if let Some(value) = self.peek(&key.0) {
            return value.into_py_any(py);
        }
        let timeout = self.or_default(timeout);
        self.call(py, move |store| async move {
            store.get_for(&key.0, timeout).await
        })
    }

    fn try_get(&self, py: Python<'_>, key: Key) -> Reply {
        self.call(py, move |store| async move { store.try_get(&key.0).await })
    }

    fn add(&self, py: Python<'_>, key: Key, delta: i64) -> Reply {
        self.call(
            py,
            move |store| async move { store.add(&key.0, delta).await },
        )
    }

    fn compare_set(&self, py: Python<'_>, key: Key, expected: Value, desired: Value) -> Reply {
        self.call(py, move |store| async move {
            store.compare_set(&key.0, &expected.0, &desired.0).await
        })
    }

    fn check(&self, py: Python<'_>, keys: Keys) -> Reply {
        self.call(py, move |store| async move {
            store.check(&keys.borrowed()).await
        })
    }

    #[pyo3(signature = (keys, timeout=None))]
    fn wait(&self, py: Python<'_>, keys: Keys, timeout: Option<Timeout>) -> Reply {
        let timeout = self.or_default(timeout);
        self.perform(py, move |store| async move {
            store.wait_for(&keys.borrowed(), timeout).await
        })
    }

    #[pyo3(signature = (keys, timeout=None))]
    fn multi_get(&self, py: Python<'_>, keys: Keys, timeout: Option<Timeout>) -> Reply {
        let timeout = self.or_default(timeout);
        self.call(py, move |store| async move {
            store.multi_get_for(&keys.borrowed(), timeout).await
        })
    }

    fn multi_set(&self, py: Python<'_>, pairs: Pairs) -> Reply {
        self.perform(py, move |store| async move {
            store.multi_set(&pairs.borrowed()).await
        })
    }

    fn num_keys(&self, py: Python<'_>) -> Reply {
        self.call(py, move |store| async move {
            store.capability::<dyn KeyCounting>()?.num_keys().await
        })
    }

    fn delete_key(&self, py: Python<'_>, key: Key) -> Reply {
        self.call(py, move |store| async move {
            let deletion = store.capability::<dyn KeyDeletion>()?;
            deletion.delete_key(&key.0).await
        })
    }

    fn delete_prefix(&self, py: Python<'_>, prefix: Key) -> Reply {
        self.call(py, move |store| async move {
            let deletion = store.capability::<dyn PrefixDeletion>()?;
            deletion.delete_prefix(&prefix.0).await
        })
    }

    #[pyo3(signature = (prefix=None))]
    fn list_keys(&self, py: Python<'_>, prefix: Option<Key>) -> Reply {
        let prefix = prefix.map(|prefix| prefix.0).unwrap_or_default();
        self.call(py, move |store| async move {
            let listing = store.capability::<dyn KeyListing>()?;
            listing.list_keys(&prefix).await
        })
    }

    fn append(&self, py: Python<'_>, key: Key, value: Value) -> Reply {
        self.perform(py, move |store| async move {
            let appending = store.capability::<dyn Appending>()?;
            appending.append(&key.0, &value.0).await
        })
    }

    fn queue_push(&self, py: Python<'_>, queue: Key, item: Value) -> Reply {
        self.perform(py, move |store| async move {
            let queues = store.capability::<dyn Queues>()?;
            queues.queue_push(&queue.0, &item.0).await
        })
    }

    #[pyo3(signature = (queue, timeout=None))]
    fn queue_pop(&self, py: Python<'_>, queue: Key, timeout: Option<Timeout>) -> Reply {
        // On `hash://`, only pops that have a deadline are kept in order.
        let timeout = self.or_default(timeout).min(TEN_YEARS);
        self.call(py, move |store| async move {
            let queues = store.capability::<dyn Queues>()?;
            queues.queue_pop_for(&queue.0, timeout).await
        })
    }

    fn queue_try_pop(&self, py: Python<'_>, queue: Key) -> Reply {
        self.call(py, move |store| async move {
            let queues = store.capability::<dyn Queues>()?;
            queues.queue_try_pop(&queue.0).await
        })
    }

    fn queue_len(&self, py: Python<'_>, queue: Key) -> Reply {
        self.call(py, move |store| async move {
            store.capability::<dyn Queues>()?.queue_len(&queue.0).await
        })
    }

    fn acquire_lease(&self, py: Python<'_>, name: Key, value: Value, ttl: Timeout) -> Reply {
        self.call_in_session(py, move |session| async move {
            let leasing = session.store.capability::<dyn Leasing>()?;
            let lease = leasing.acquire_lease(&name.0, &value.0, ttl.0).await?;
            Ok(lease.map(|lease| Lease::new(lease, session)))
        })
    }

    #[pyo3(signature = (prefix=Key(String::new())), text_signature = "($self, prefix='')")]
    fn leases(&self, py: Python<'_>, prefix: Key) -> Reply {
        let listing = move |session: Arc<Session>| async move {
            let leasing = session.store.capability::<dyn Leasing>()?;
            leasing.leases(&prefix.0).await
        };
        self.call_then(py, listing, Leases::of)
    }

    #[pyo3(signature = (seen, timeout=None))]
    fn leases_changed(&self, py: Python<'_>, seen: &Leases, timeout: Option<Timeout>) -> Reply {
        let (seen, timeout) = (Arc::clone(&seen.snapshot), self.or_default(timeout));
        let waiting = move |session: Arc<Session>| async move {
            let leasing = session.store.capability::<dyn Leasing>()?;
            leasing.leases_changed(&seen, timeout).await
        };
        self.call_then(py, waiting, Leases::of)
    }

    pub(crate) fn close(&self, py: Python<'_>) -> Reply {
        let Some(session) = self.connector.retire() else {
            return Ok(py.None());
        };
        (session.runner).perform(py, async move { session.store.close().await })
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
        let Some(session) = kind.and_then(|_| self.connector.retire()) else {
            return self.close(py);
        };
        // An exception must not wait for peers. If it is caught, the peers are served in the background.
        session.runner.perform(py, async move {
            poll_immediate(session.store.close()).await;
            Ok(())
        })
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, Pickled)> {
        let unpickle = py.import("rankstore._native")?.getattr("unpickle_store")?;
        let (url, capabilities) = (self.url.clone(), self.capabilities.clone());
        Ok((
            unpickle,
            (self.connector.pickle()?, url, self.timeout(), capabilities),
        ))
    }

    fn __repr__(&self) -> String {
        format!("<rankstore.Store {}>", self.url)
    }
}

/// A recipe's `store` argument. Three classes are named `Store`, so the error for the wrong one has its
/// module.
pub(crate) struct StoreArgument<'py>(Bound<'py, Store>);

impl std::ops::Deref for StoreArgument<'_> {
    type Target = Store;

    fn deref(&self) -> &Store {
        self.0.get()
    }
}

impl<'py> FromPyObject<'_, 'py> for StoreArgument<'py> {
    type Error = PyErr;

    fn extract(store: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        match store.cast::<Store>() {
            Ok(store) => Ok(Self(store.to_owned())),
            Err(_) => Err(wrong_type("store must be a rankstore.Store", &store)),
        }
    }
}
