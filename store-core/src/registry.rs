use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;

use crate::call::{Deadline, Effect, overdue};
use crate::error::bad_url;
use crate::{ErrorKind, PrefixStore, Result, Store, StoreUrl};

type Opening = Pin<Box<dyn Future<Output = Result<Arc<dyn Store>>> + Send>>;
type Factory = dyn Fn(StoreUrl) -> Opening + Send + Sync;

#[derive(Clone)]
enum Scheme {
    Backend(Arc<Factory>),
    Alias(Arc<dyn Fn(StoreUrl) -> Result<StoreUrl> + Send + Sync>),
}

/// Maps URL schemes to the backends that open them. It is a plain value with no global state:
/// clone one to add a scheme of your own.
///
/// ```
/// # use store_core::*;
/// # #[tokio::main] async fn main() -> Result<()> {
/// let mut registry = Registry::new();
/// registry.register("scratch", |url| async move {
///     url.finish()?;
///     Ok(store_hash::HashStore::new())
/// });
/// let store = registry.open("scratch://?prefix=job-7").await?;
/// assert!(store.downcast_ref::<PrefixStore>().is_some());
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct Registry {
    schemes: BTreeMap<String, Scheme>,
}

impl Registry {
    /// A registry that knows no scheme.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a scheme, or replaces it.
    ///
    /// The factory reads its options from the URL and calls [`StoreUrl::finish`] before any I/O.
    /// The registry itself applies `prefix`, drops a factory that outlasts the URL's `timeout`, and
    /// names the store in its errors.
    pub fn register<F, Fut, S>(&mut self, scheme: &str, factory: F) -> &mut Self
    where
        F: Fn(StoreUrl) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<S>> + Send + 'static,
        S: Store,
    {
        let factory = move |url| -> Opening {
            let opening = factory(url);
            Box::pin(async move { Ok(Arc::new(opening.await?) as Arc<dyn Store>) })
        };
        self.insert(scheme, Scheme::Backend(Arc::new(factory)))
    }

    /// Adds a scheme that stands for another URL, as `env://` does.
    ///
    /// Options that `resolve` does not read carry over to the URL that it returns, and win over
    /// those there. Two prefixes nest.
    pub fn register_alias<F>(&mut self, scheme: &str, resolve: F) -> &mut Self
    where
        F: Fn(StoreUrl) -> Result<StoreUrl> + Send + Sync + 'static,
    {
        self.insert(scheme, Scheme::Alias(Arc::new(resolve)))
    }

    fn insert(&mut self, name: &str, scheme: Scheme) -> &mut Self {
        self.schemes.insert(name.to_ascii_lowercase(), scheme);
        self
    }

    /// The known schemes, sorted.
    pub fn schemes(&self) -> impl Iterator<Item = &str> {
        self.schemes.keys().map(String::as_str)
    }

    /// Opens the store at `url`.
    pub async fn open(&self, url: &str) -> Result<Arc<dyn Store>> {
        self.open_url(url.parse()?).await
    }

    /// Opens the store at a URL that is already parsed.
    pub async fn open_url(&self, url: StoreUrl) -> Result<Arc<dyn Store>> {
        let (url, factory) = self.find(url)?;
        open_backend(factory, url).await
    }

    /// The URL that `url` stands for now, which is itself unless it is an alias such as `env://`.
    #[doc(hidden)]
    pub fn resolve(&self, url: StoreUrl) -> Result<StoreUrl> {
        Ok(self.find(url)?.0)
    }

    fn find(&self, url: StoreUrl) -> Result<(StoreUrl, &Factory)> {
        let mut url = url.unread();
        // A chain of aliases that is longer than the list of schemes is a loop.
        for _ in 0..=self.schemes.len() {
            match self.scheme(url.scheme())? {
                Scheme::Alias(resolve) => url = resolve(url.clone())?.standing_for(&url),
                Scheme::Backend(factory) => return Ok((url, &**factory)),
            }
        }
        Err(bad_url(format!("{}:// leads back to itself", url.scheme())))
    }

    fn scheme(&self, name: &str) -> Result<&Scheme> {
        self.schemes.get(name).ok_or_else(|| {
            let known = self.schemes().collect::<Vec<_>>().join(", ");
            bad_url(format!("unknown scheme {name:?}; the schemes are {known}"))
        })
    }
}

async fn open_backend(factory: &Factory, mut url: StoreUrl) -> Result<Arc<dyn Store>> {
    let name = url.to_string();
    let prefix = url.take_prefix()?;
    let timeout = url.timeout()?;
    // With grace, so that a factory which keeps the deadline gets to tell the cause.
    let deadline = Deadline::after(timeout).with_grace();
    let opened = deadline.run(factory(url.clone())).await;
    let opened = opened.unwrap_or_else(|| Err(overdue(&deadline, Effect::Read)));
    let store = opened.map_err(|error| match error.kind() {
        // Any part of a mistyped URL may be a password.
        ErrorKind::BadUrl => error,
        _ => error.or_store(&name),
    })?;
    // For a factory that did not call `finish` itself.
    url.finish()?;
    Ok(match prefix {
        Some(prefix) => Arc::new(PrefixStore::owning(&prefix, store)),
        None => store,
    })
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.schemes()).finish()
    }
}
