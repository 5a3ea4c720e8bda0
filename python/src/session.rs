//! What is behind a `Store`: its session in this process, and how to open one in another.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use rankstore::{Error, ErrorKind, PrefixStore, Result, Store, StoreUrl, TcpStore};
use tokio::sync::OnceCell;

use crate::call::Runner;
use crate::engine::Engine;
use crate::errors::raise;

/// An open store. When the last Python object that uses it goes, it closes in the background.
pub(crate) struct Session {
    pub(crate) runner: Runner,
    pub(crate) store: Arc<dyn Store>,
    owner: Owner,
}

enum Owner {
    /// The store is registered with the engine under this id.
    Engine(u64),
    /// The store is a view, which needs its base to last: another session, or a member that has one.
    Base { _base: Arc<dyn Send + Sync> },
}

impl Session {
    fn new(runner: Runner, store: Arc<dyn Store>, owner: Owner) -> Arc<Self> {
        Arc::new(Self {
            runner,
            store,
            owner,
        })
    }

    async fn open(runner: Runner, url: StoreUrl) -> Result<Arc<Self>> {
        let store = rankstore::registry().open_url(url).await?;
        let owner = Owner::Engine(runner.engine.register(&store));
        Ok(Self::new(runner, store, owner))
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.runner.engine.is_inherited()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Owner::Engine(id) = self.owner {
            self.runner.engine.close_in_background(id);
        }
    }
}

pub(crate) fn runner(py: Python<'_>, is_async: bool) -> PyResult<Runner> {
    let engine = Engine::current(|| crate::exit::watch(py))?;
    Ok(Runner { engine, is_async })
}

/// A session of one process, which the first call opens if it is not open yet.
pub(crate) struct LazySession {
    pub(crate) runner: Runner,
    session: OnceCell<Arc<Session>>,
    url: Option<StoreUrl>,
}

impl LazySession {
    pub(crate) async fn session(&self) -> Result<&Arc<Session>> {
        // The opening is boxed, or each call's future would have room for it.
        let open = || {
            Box::pin(async {
                Session::open(self.runner, self.url.clone().ok_or_else(closed)?).await
            })
        };
        self.session.get_or_try_init(open).await
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the handle is closed")
}

/// Whether a handle can open its store again in another process.
#[derive(Clone)]
enum Reopening {
    /// The handle opens this URL, as an outsider to the job.
    AsVisitor(Box<StoreUrl>),
    Refused(&'static str),
}

/// Gives a handle its session, and opens a new one after a fork or unpickling.
pub(crate) struct Connector {
    lazy: Mutex<Option<Arc<LazySession>>>,
    reopening: Mutex<Reopening>,
    is_async: bool,
}

impl Connector {
    pub(crate) async fn open(runner: Runner, url: StoreUrl) -> Result<(Self, Arc<Session>)> {
        // Another process may have other variables.
        let mut url = rankstore::registry().resolve(url)?;
        let session = Session::open(runner, url.clone()).await?;
        if let Some(tcp) = session.store.backend::<TcpStore>() {
            // The store's own URL has the real port, if the given one was 0.
            let actual: StoreUrl = tcp.info().url().parse()?;
            url = url.with_authority(actual.authority());
        }
        let reopening = match url.scheme() {
            "hash" => Reopening::Refused(
                "hash:// lives in one process, and outlasts neither a fork nor pickling; to share a store, open tcp://127.0.0.1:0?serve=true",
            ),
            _ => Reopening::AsVisitor(Box::new(url.into_visitor())),
        };
        Ok(Self::to(session, reopening))
    }

    /// A connector to `store`, which lasts as long as `base`.
    pub(crate) fn view(
        runner: Runner,
        base: Arc<dyn Send + Sync>,
        store: Arc<dyn Store>,
    ) -> (Self, Arc<Session>) {
        let refusal = "a generation's store cannot leave its member's process";
        Self::to(
            Session::new(runner, store, Owner::Base { _base: base }),
            Reopening::Refused(refusal),
        )
    }

    /// A connector to a namespace within this store, over the same connection.
    pub(crate) fn prefixed(&self, py: Python<'_>, prefix: &str) -> PyResult<(Self, Arc<Session>)> {
        let base = self.session(py)?;
        let store = Arc::new(PrefixStore::new(prefix, Arc::clone(&base.store)));
        let reopening = match self.reopening.lock().clone() {
            Reopening::AsVisitor(url) => Reopening::AsVisitor(Box::new(url.with_prefix(prefix))),
            refused => refused,
        };
        let session = Session::new(base.runner, store, Owner::Base { _base: base });
        Ok(Self::to(session, reopening))
    }

    fn to(session: Arc<Session>, reopening: Reopening) -> (Self, Arc<Session>) {
        let lazy = LazySession {
            runner: session.runner,
            session: OnceCell::from(Arc::clone(&session)),
            url: None,
        };
        let connector = Self {
            lazy: Mutex::new(Some(Arc::new(lazy))),
            reopening: Mutex::new(reopening),
            is_async: session.runner.is_async,
        };
        (connector, session)
    }

    /// The handle connects at its first call, since an error while unpickling would hang a pool of workers.
    pub(crate) fn unpickle((url, is_async): (String, bool)) -> Result<Self> {
        let url = url.parse::<StoreUrl>()?.into_visitor();
        Ok(Self {
            lazy: Mutex::new(None),
            reopening: Mutex::new(Reopening::AsVisitor(Box::new(url))),
            is_async,
        })
    }

    pub(crate) fn pickle(&self) -> PyResult<(String, bool)> {
        let url = (self.visitor_url())
            .map_err(|cause| PyTypeError::new_err(format!("cannot pickle this store: {cause}")))?;
        Ok((url.with_secrets(), self.is_async))
    }

    pub(crate) fn visitor_url(&self) -> Result<StoreUrl> {
        match &*self.reopening.lock() {
            Reopening::AsVisitor(url) => Ok((**url).clone()),
            Reopening::Refused(cause) => Err(Error::new(ErrorKind::Closed, *cause)),
        }
    }

    fn own_lazy_session(&self) -> Option<Arc<LazySession>> {
        (self.lazy.lock().clone()).filter(|lazy| !lazy.runner.engine.is_inherited())
    }

    pub(crate) fn lazy_session(&self, py: Python<'_>) -> PyResult<Arc<LazySession>> {
        if let Some(lazy) = self.own_lazy_session() {
            return Ok(lazy);
        }
        let url = self.visitor_url().map_err(|error| raise(py, error))?;
        let lazy = Arc::new(LazySession {
            runner: runner(py, self.is_async)?,
            session: OnceCell::new(),
            url: Some(url),
        });
        // Starting the engine runs Python, during which another thread may have come by.
        Ok(self.own_lazy_session().unwrap_or_else(|| {
            *self.lazy.lock() = Some(Arc::clone(&lazy));
            lazy
        }))
    }

    /// Gives the session, and blocks if it has to connect for that.
    pub(crate) fn session(&self, py: Python<'_>) -> PyResult<Arc<Session>> {
        let lazy = self.lazy_session(py)?;
        match lazy.session.get() {
            Some(session) => Ok(Arc::clone(session)),
            None => lazy.runner.engine.run(py, lazy.session()).cloned(),
        }
    }

    /// The session that this process has opened, if any.
    pub(crate) fn open_session(&self) -> Option<Arc<Session>> {
        self.own_lazy_session()?.session.get().cloned()
    }

    /// Stops sessions from being opened, and gives the one that is left to close.
    pub(crate) fn retire(&self) -> Option<Arc<Session>> {
        *self.reopening.lock() = Reopening::Refused("the handle is closed");
        let session = self.open_session();
        if session.is_none() && self.own_lazy_session().is_some() {
            self.lazy.lock().take();
        }
        session
    }
}
