use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use store_core::{Error, ErrorKind, Registry, Result, Store, StoreUrl, async_trait};

type Opener = Box<dyn Fn(Duration) -> BoxFuture<'static, Result<Arc<dyn Store>>> + Send + Sync>;

/// One fresh, empty store, on which a case opens as many handles as it needs.
pub struct Fixture {
    pub(crate) open: Opener,
    pub(crate) faults: Option<Box<dyn Faults>>,
    held: Vec<Box<dyn Any + Send + Sync>>,
}

impl Fixture {
    /// A store that `open` opens, with the given default timeout, once for each handle.
    pub fn new<F, Fut>(open: F) -> Self
    where
        F: Fn(Duration) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Arc<dyn Store>>> + Send + 'static,
    {
        Self {
            open: Box::new(move |timeout| open(timeout).boxed()),
            faults: None,
            held: Vec::new(),
        }
    }

    /// The store at `url`.
    pub fn from_url(registry: Registry, url: &str) -> Result<Self> {
        let url: StoreUrl = url.parse()?;
        Ok(Self::new(move |timeout| {
            let url = url.clone().with_timeout(timeout);
            let registry = registry.clone();
            async move { registry.open_url(url).await }
        }))
    }

    /// Adds the hooks that drive the fault cases, which are skipped without them.
    #[must_use]
    pub fn with_faults(mut self, faults: impl Faults) -> Self {
        self.faults = Some(Box::new(faults));
        self
    }

    /// Keeps something, such as a server or a temporary folder, until the case is over.
    #[must_use]
    pub fn holding(mut self, resource: impl Any + Send + Sync) -> Self {
        self.held.push(Box::new(resource));
        self
    }
}

impl fmt::Debug for Fixture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fixture").finish_non_exhaustive()
    }
}

/// What can go wrong between handles and a store across a network. Each hook returns once it has
/// taken effect.
///
/// A backend that is not networked may answer a hook with [`Unsupported`](ErrorKind::Unsupported),
/// which skips the cases that need it. Any backend may leave out a hook that has a default, to the
/// same effect.
#[async_trait]
pub trait Faults: Send + Sync + 'static {
    /// Breaks every open connection. New ones are accepted as before.
    async fn cut_connections(&self) -> Result<()>;

    /// Makes the store answer nothing, with its connections left open.
    async fn stall(&self) -> Result<()>;

    /// Ends a stall.
    async fn resume(&self) -> Result<()>;

    /// Replaces the store with an empty one at the same address, which breaks every connection.
    async fn restart_empty(&self) -> Result<()>;

    /// Lets `len` more bytes reach the handles, and breaks the connection that would carry the next.
    /// It counts from its first poll, and breaks nothing once it is dropped.
    async fn cut_replies_after(&self, len: usize) -> Result<()> {
        let _ = len;
        Err(cannot("cut a reply short"))
    }

    /// Makes every open connection pass nothing more, without closing it, as a firewall does that has
    /// forgotten it. New ones work as before.
    async fn silence_connections(&self) -> Result<()> {
        Err(cannot("silence a connection"))
    }
}

fn cannot(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the fixture cannot {what}"))
}

/// A name that no other call gives, for a fresh table or prefix.
pub fn unique_name() -> String {
    store_core::backend::nonce()
}
