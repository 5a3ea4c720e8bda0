use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyFrozenSet};
use rankstore::{
    Appending, Bytes, Error, ErrorKind, HashStore, KeyCounting, KeyDeletion, KeyListing, Queues,
    StoreExt, StoreUrl, TcpStore,
};

use crate::arguments::{Key, Keys, Pairs, PyValue, Timeout, Value, all_bytes};
use crate::engine::Engine;
use crate::errors::{OrRaise, raise};

/// An open store. When the last Python object that uses it goes, it closes in the background.
pub(crate) struct Session {
    pub(crate) engine: &'static Engine,
    pub(crate) store: Arc<dyn rankstore::Store>,
    id: u64,
}

impl Session {
    fn open(py: Python<'_>, url: StoreUrl) -> PyResult<Arc<Self>> {
        let engine = Engine::current(py)?;
        let store = engine.run(py, rankstore::registry().open_url(url))?;
        let id = engine.adopt(&store);
        Ok(Arc::new(Self { engine, store, id }))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.engine.close_in_background(self.id);
    }
}

#[pyclass(frozen, weakref, module = "rankstore")]
pub(crate) struct Store {
    session: Mutex<Arc<Session>>,
    /// What a forked child opens, until the store is closed.
    url: Mutex<Option<StoreUrl>>,
}

#[pyfunction]
#[pyo3(signature = (url, timeout=None))]
pub(crate) fn open(py: Python<'_>, url: &str, timeout: Option<Timeout>) -> PyResult<Store> {
    let mut url: StoreUrl = url.parse().or_raise(py)?;
    if let Some(Timeout(timeout)) = timeout {
        url = url.with_timeout(timeout);
    }
    let session = Session::open(py, url.clone())?;
    if let (Some(tcp), "tcp") = (session.store.backend::<TcpStore>(), url.scheme()) {
        // With the real port, if that was 0.
        let actual: StoreUrl = rankstore::Store::info(tcp).url().parse().or_raise(py)?;
        url = url.with_authority(actual.authority());
    }
    Ok(Store {
        session: Mutex::new(session),
        url: Mutex::new(Some(url.into_visitor())),
    })
}

impl Store {
    fn last_session(&self) -> Arc<Session> {
        Arc::clone(&self.session.lock())
    }

    /// In a forked child, this connects anew, as an outsider to the job.
    pub(crate) fn session(&self, py: Python<'_>) -> PyResult<Arc<Session>> {
        let session = self.last_session();
        if !session.engine.is_inherited() {
            return Ok(session);
        }
        let closed = |message| raise(py, Error::new(ErrorKind::Closed, message));
        if session.store.backend::<HashStore>().is_some() {
            return Err(closed(
                "hash:// lives in one process, and does not outlast a fork",
            ));
        }
        let url = self.url.lock().clone();
        let session = Session::open(py, url.ok_or_else(|| closed("the handle is closed"))?)?;
        *self.session.lock() = Arc::clone(&session);
        Ok(session)
    }

    fn call<T: Send, Call>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(Arc<dyn rankstore::Store>) -> Call,
    ) -> PyResult<T>
    where
        Call: Future<Output = rankstore::Result<T>> + Send,
    {
        let session = self.session(py)?;
        session.engine.run(py, call(Arc::clone(&session.store)))
    }

    fn or_default(&self, timeout: Option<Timeout>) -> Duration {
        timeout.map_or_else(
            || self.last_session().store.info().timeout(),
            |timeout| timeout.0,
        )
    }
}

fn optional(py: Python<'_>, value: Option<Bytes>) -> Option<PyValue<'_>> {
    value.map(|value| PyBytes::new(py, &value))
}

#[pymethods]
impl Store {
    #[getter]
    fn url(&self) -> String {
        self.last_session().store.info().url().to_owned()
    }

    #[getter]
    fn timeout(&self) -> f64 {
        match self.or_default(None) {
            Duration::MAX => f64::INFINITY,
            timeout => timeout.as_secs_f64(),
        }
    }

    #[getter]
    fn capabilities<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyFrozenSet>> {
        PyFrozenSet::new(py, self.last_session().store.capabilities())
    }

    fn set(&self, py: Python<'_>, key: Key, value: Value) -> PyResult<()> {
        self.call(py, async |store| store.set(&key.0, &value).await)
    }

    #[pyo3(signature = (key, timeout=None))]
    fn get<'py>(
        &self,
        py: Python<'py>,
        key: Key,
        timeout: Option<Timeout>,
    ) -> PyResult<PyValue<'py>> {
        let timeout = self.or_default(timeout);
        let value = self.call(py, async |store| store.get_for(&key.0, timeout).await)?;
        Ok(PyBytes::new(py, &value))
    }

    fn try_get<'py>(&self, py: Python<'py>, key: Key) -> PyResult<Option<PyValue<'py>>> {
        Ok(optional(
            py,
            self.call(py, async |store| store.try_get(&key.0).await)?,
        ))
    }

    fn add(&self, py: Python<'_>, key: Key, delta: i64) -> PyResult<i64> {
        self.call(py, async |store| store.add(&key.0, delta).await)
    }

    fn compare_set<'py>(
        &self,
        py: Python<'py>,
        key: Key,
        expected: Value,
        desired: Value,
    ) -> PyResult<Option<PyValue<'py>>> {
        let after = self.call(py, async |store| {
            store.compare_set(&key.0, &expected, &desired).await
        })?;
        Ok(optional(py, after))
    }

    fn check(&self, py: Python<'_>, keys: Keys) -> PyResult<bool> {
        self.call(py, async |store| store.check(&keys.borrowed()).await)
    }

    #[pyo3(signature = (keys, timeout=None))]
    fn wait(&self, py: Python<'_>, keys: Keys, timeout: Option<Timeout>) -> PyResult<()> {
        let timeout = self.or_default(timeout);
        self.call(py, async |store| {
            store.wait_for(&keys.borrowed(), timeout).await
        })
    }

    #[pyo3(signature = (keys, timeout=None))]
    fn multi_get<'py>(
        &self,
        py: Python<'py>,
        keys: Keys,
        timeout: Option<Timeout>,
    ) -> PyResult<Vec<PyValue<'py>>> {
        let timeout = self.or_default(timeout);
        let values = self.call(py, async |store| {
            store.multi_get_for(&keys.borrowed(), timeout).await
        })?;
        Ok(all_bytes(py, &values))
    }

    fn multi_set(&self, py: Python<'_>, pairs: Pairs) -> PyResult<()> {
        self.call(py, async |store| store.multi_set(&pairs.borrowed()).await)
    }

    fn num_keys(&self, py: Python<'_>) -> PyResult<u64> {
        self.call(py, async |store| {
            store.capability::<dyn KeyCounting>()?.num_keys().await
        })
    }

    fn delete_key(&self, py: Python<'_>, key: Key) -> PyResult<bool> {
        self.call(py, async |store| {
            store
                .capability::<dyn KeyDeletion>()?
                .delete_key(&key.0)
                .await
        })
    }

    #[pyo3(signature = (prefix=None))]
    fn list_keys(&self, py: Python<'_>, prefix: Option<Key>) -> PyResult<Vec<String>> {
        let prefix = prefix.map(|prefix| prefix.0).unwrap_or_default();
        self.call(py, async |store| {
            store
                .capability::<dyn KeyListing>()?
                .list_keys(&prefix)
                .await
        })
    }

    fn append(&self, py: Python<'_>, key: Key, value: Value) -> PyResult<()> {
        self.call(py, async |store| {
            store
                .capability::<dyn Appending>()?
                .append(&key.0, &value)
                .await
        })
    }

    fn queue_push(&self, py: Python<'_>, queue: Key, item: Value) -> PyResult<()> {
        self.call(py, async |store| {
            store
                .capability::<dyn Queues>()?
                .queue_push(&queue.0, &item)
                .await
        })
    }

    #[pyo3(signature = (queue, timeout=None))]
    fn queue_pop<'py>(
        &self,
        py: Python<'py>,
        queue: Key,
        timeout: Option<Timeout>,
    ) -> PyResult<PyValue<'py>> {
        self.queue_pop_for(py, queue, Timeout(self.or_default(timeout)))
    }

    fn queue_pop_for<'py>(
        &self,
        py: Python<'py>,
        queue: Key,
        timeout: Timeout,
    ) -> PyResult<PyValue<'py>> {
        let item = self.call(py, async |store| {
            store
                .capability::<dyn Queues>()?
                .queue_pop_for(&queue.0, timeout.0)
                .await
        })?;
        Ok(PyBytes::new(py, &item))
    }

    fn queue_try_pop<'py>(&self, py: Python<'py>, queue: Key) -> PyResult<Option<PyValue<'py>>> {
        let item = self.call(py, async |store| {
            store
                .capability::<dyn Queues>()?
                .queue_try_pop(&queue.0)
                .await
        })?;
        Ok(optional(py, item))
    }

    fn queue_len(&self, py: Python<'_>, queue: Key) -> PyResult<u64> {
        self.call(py, async |store| {
            store.capability::<dyn Queues>()?.queue_len(&queue.0).await
        })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.url.lock().take();
        match self.last_session() {
            session if session.engine.is_inherited() => Ok(()),
            session => session.engine.run(py, session.store.close()),
        }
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
    ) -> PyResult<()> {
        let session = self.last_session();
        if kind.is_none() || session.engine.is_inherited() {
            return self.close(py);
        }
        // An exception must not wait for peers. If it is caught, they are served in the background.
        self.url.lock().take();
        session.engine.run(py, async {
            futures_util::future::poll_immediate(session.store.close()).await;
            Ok(())
        })
    }

    fn __repr__(&self) -> String {
        format!("<rankstore.Store {}>", self.url())
    }
}
