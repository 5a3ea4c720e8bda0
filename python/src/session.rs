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
use crate::pops::PopLines;

/// An open store. When the last Python object that uses it goes, it closes in the background.
pub(crate) struct Session {
    pub(crate) runner: Runner,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) pop_lines: PopLines,
    owner: Owner,
}

enum Owner {
    /// It is registered with the engine under this id.
    Engine(u64),
    /// It is a view, and needs this to last: another session, or a member that has one.
    Base { _base: Arc<dyn Send + Sync> },
}

impl Session {
    fn new(runner: Runner, store: Arc<dyn Store>, owner: Owner) -> Arc<Self> {
        let pop_lines = PopLines::default();
        Arc::new(Self {
            runner,
            store,
            pop_lines,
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
pub(crate) struct Link {
    pub(crate) runner: Runner,
    session: OnceCell<Arc<Session>>,
    url: Option<StoreUrl>,
}

impl Link {
    pub(crate) async fn session(&self) -> Result<&Arc<Session>> {
        // Boxed, or each call's future would have room for it.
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

/// How a handle fares in another process.
#[derive(Clone)]
enum Elsewhere {
    /// It opens this URL, as an outsider to the job.
    Visits(Box<StoreUrl>),
    Fails(&'static str),
}

pub(crate) struct Connection {
    link: Mutex<Option<Arc<Link>>>,
    elsewhere: Mutex<Elsewhere>,
    is_async: bool,
}

impl Connection {
    pub(crate) async fn open(runner: Runner, url: StoreUrl) -> Result<(Self, Arc<Session>)> {
        // Another process may have other variables.
        let mut url = rankstore::registry().resolve(url)?;
        let session = Session::open(runner, url.clone()).await?;
        if let Some(tcp) = session.store.backend::<TcpStore>() {
            // With the real port, if that was 0.
            let actual: StoreUrl = tcp.info().url().parse()?;
            url = url.with_authority(actual.authority());
        }
        let elsewhere = match url.scheme() {
            "hash" => Elsewhere::Fails(
                "hash:// lives in one process, and outlasts neither a fork nor pickling; to share a store, open tcp://127.0.0.1:0?serve=true",
            ),
            _ => Elsewhere::Visits(Box::new(url.into_visitor())),
        };
        Ok(Self::to(session, elsewhere))
    }

    /// To `store`, which lasts as long as `base`.
    pub(crate) fn view(
        runner: Runner,
        base: Arc<dyn Send + Sync>,
        store: Arc<dyn Store>,
    ) -> (Self, Arc<Session>) {
        let refusal = "a generation's store cannot leave its member's process";
        Self::to(
            Session::new(runner, store, Owner::Base { _base: base }),
            Elsewhere::Fails(refusal),
        )
    }

    /// To a namespace within this store, over the same connection.
    pub(crate) fn prefixed(&self, py: Python<'_>, prefix: &str) -> PyResult<(Self, Arc<Session>)> {
        let base = self.session(py)?;
        let store = Arc::new(PrefixStore::new(prefix, Arc::clone(&base.store)));
        let elsewhere = match self.elsewhere.lock().clone() {
            Elsewhere::Visits(url) => Elsewhere::Visits(Box::new(url.with_prefix(prefix))),
            fails => fails,
        };
        let session = Session::new(base.runner, store, Owner::Base { _base: base });
        Ok(Self::to(session, elsewhere))
    }

    fn to(session: Arc<Session>, elsewhere: Elsewhere) -> (Self, Arc<Session>) {
        let link = Link {
            runner: session.runner,
            session: OnceCell::from(Arc::clone(&session)),
            url: None,
        };
        let connection = Self {
            link: Mutex::new(Some(Arc::new(link))),
            elsewhere: Mutex::new(elsewhere),
            is_async: session.runner.is_async,
        };
        (connection, session)
    }

    /// It connects at its first call. An error while unpickling would hang a pool of workers.
    pub(crate) fn unpickle((url, is_async): (String, bool)) -> Result<Self> {
        let url = url.parse::<StoreUrl>()?.into_visitor();
        Ok(Self {
            link: Mutex::new(None),
            elsewhere: Mutex::new(Elsewhere::Visits(Box::new(url))),
            is_async,
        })
    }

    pub(crate) fn pickle(&self) -> PyResult<(String, bool)> {
        let url = (self.visitor_url())
            .map_err(|cause| PyTypeError::new_err(format!("cannot pickle this store: {cause}")))?;
        Ok((url.with_secrets(), self.is_async))
    }

    pub(crate) fn visitor_url(&self) -> Result<StoreUrl> {
        match &*self.elsewhere.lock() {
            Elsewhere::Visits(url) => Ok((**url).clone()),
            Elsewhere::Fails(cause) => Err(Error::new(ErrorKind::Closed, *cause)),
        }
    }

    fn own_link(&self) -> Option<Arc<Link>> {
        (self.link.lock().clone()).filter(|link| !link.runner.engine.is_inherited())
    }

    pub(crate) fn link(&self, py: Python<'_>) -> PyResult<Arc<Link>> {
        if let Some(link) = self.own_link() {
            return Ok(link);
        }
        let url = self.visitor_url().map_err(|error| raise(py, error))?;
        let link = Arc::new(Link {
            runner: runner(py, self.is_async)?,
            session: OnceCell::new(),
            url: Some(url),
        });
        // Starting the engine runs Python, during which another thread may have come by.
        Ok(self.own_link().unwrap_or_else(|| {
            *self.link.lock() = Some(Arc::clone(&link));
            link
        }))
    }

    /// It blocks if it has to connect.
    pub(crate) fn session(&self, py: Python<'_>) -> PyResult<Arc<Session>> {
        let link = self.link(py)?;
        match link.session.get() {
            Some(session) => Ok(Arc::clone(session)),
            None => link.runner.engine.run(py, link.session()).cloned(),
        }
    }

    /// The session that this process has opened, if any.
    pub(crate) fn open_session(&self) -> Option<Arc<Session>> {
        self.own_link()?.session.get().cloned()
    }

    /// No session is opened from now on. It gives the one that is left to close.
    pub(crate) fn retire(&self) -> Option<Arc<Session>> {
        *self.elsewhere.lock() = Elsewhere::Fails("the handle is closed");
        let session = self.open_session();
        if session.is_none() && self.own_link().is_some() {
            self.link.lock().take();
        }
        session
    }
}
