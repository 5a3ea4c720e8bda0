//! Capabilities that other crates define.
//!
//! A wrapper cannot implement a trait that it has never heard of. So it adds what it does to a request,
//! and the backend makes a handle that is bound to the result.

use std::any::{Any, TypeId};
use std::sync::Arc;

use futures_util::FutureExt;

use crate::call::fence::{Fence, fenced};
use crate::call::{Deadline, Effect, Lifecycle, overdue};
use crate::{Error, Result, StoreInfo};

/// A call of [`StoreExt::extension`](crate::StoreExt::extension), on its way down through wrappers to the
/// backend.
#[derive(Debug)]
pub struct ExtensionRequest {
    wanted: TypeId,
    scope: Scope,
}

/// What a store gives for an [`ExtensionRequest`].
#[derive(Debug)]
pub struct Extension(Box<dyn Any + Send + Sync>);

impl Extension {
    pub(crate) fn downcast<E: ?Sized + 'static>(self) -> Option<Arc<E>> {
        self.0.downcast().ok().map(|extension| *extension)
    }
}

impl ExtensionRequest {
    pub(crate) fn new<E: ?Sized + 'static>(info: &StoreInfo) -> Self {
        Self {
            wanted: TypeId::of::<E>(),
            scope: Scope {
                info: info.clone(),
                prefix: String::new(),
                lifecycles: Vec::new(),
                fences: Vec::new(),
                explain: Arc::new(|error| error),
            },
        }
    }

    /// Answers with what `make` gives, if `E` is what is asked for. Chain several with
    /// [`Option::or_else`].
    pub fn offer<E>(&self, make: impl FnOnce(Scope) -> Arc<E>) -> Option<Extension>
    where
        E: ?Sized + Send + Sync + 'static,
    {
        let is_wanted = self.wanted == TypeId::of::<E>();
        is_wanted.then(|| Extension(Box::new(make(self.scope.clone()))))
    }

    /// For a wrapper that puts `prefix` before every key. It is taken as it is, with no slash added.
    #[must_use]
    pub fn with_prefix(&self, prefix: &str) -> Self {
        self.changed(|scope| scope.prefix.insert_str(0, prefix))
    }

    /// Makes the extension's calls fail as closed once `lifecycle` is.
    /// [`Driven`](crate::backend::Driven) does this itself.
    #[must_use]
    pub fn with_lifecycle(&self, lifecycle: &Lifecycle) -> Self {
        self.changed(|scope| scope.lifecycles.push(Arc::new(lifecycle.share())))
    }

    pub(crate) fn with_fence(mut self, fence: Option<Arc<dyn Fence>>) -> Self {
        self.scope.fences.extend(fence);
        self
    }

    /// Passes the errors of the extension's calls through `explain`.
    pub(crate) fn explained_by(
        mut self,
        explain: impl Fn(Error) -> Error + Send + Sync + 'static,
    ) -> Self {
        self.scope.explain = Arc::new(explain);
        self
    }

    fn changed(&self, change: impl FnOnce(&mut Scope)) -> Self {
        let (wanted, mut scope) = (self.wanted, self.scope.clone());
        change(&mut scope);
        Self { wanted, scope }
    }
}

/// What binds an extension to the handle that it was asked of: that handle's prefix, limits, timeout and
/// closing. Pass every key through [`key`](Self::key), and every call through [`call`](Self::call).
#[derive(Clone)]
pub struct Scope {
    info: StoreInfo,
    prefix: String,
    lifecycles: Vec<Arc<Lifecycle>>,
    fences: Vec<Arc<dyn Fence>>,
    explain: Arc<dyn Fn(Error) -> Error + Send + Sync>,
}

impl std::fmt::Debug for Scope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Scope({}, {:?})", self.info.url(), self.prefix)
    }
}

impl Scope {
    /// The backend's name for a key of the caller's. It fails if the key is too long.
    pub fn key(&self, key: &str) -> Result<String> {
        self.info.limits().check_key(key)?;
        Ok([&self.prefix, key].concat())
    }

    /// The caller's name for a key of the backend's, unless that is outside the scope.
    pub fn callers_key<'a>(&self, key: &'a str) -> Option<&'a str> {
        key.strip_prefix(&self.prefix)
    }

    /// As [`Lifecycle::call`]: runs a call within the handle's timeout.
    pub async fn call<T: Send>(
        &self,
        effect: Effect,
        call: impl Future<Output = Result<T>> + Send,
    ) -> Result<T> {
        let deadline = Deadline::for_call(self.info.timeout());
        let outcome = deadline.run(self.until_closed(effect, call)).await;
        outcome.unwrap_or_else(|| Err(self.explained(overdue(&deadline, effect))))
    }

    /// As [`Lifecycle::until_closed`]: runs a call that keeps its own deadline.
    pub async fn until_closed<T: Send>(
        &self,
        effect: Effect,
        call: impl Future<Output = Result<T>> + Send,
    ) -> Result<T> {
        let call = self.fences.iter().fold(call.boxed(), |call, fence| {
            fenced(&**fence, effect, self.info.timeout(), call).boxed()
        });
        // A closed one comes outermost, so that the call fails as one that was never begun.
        let closed = self.lifecycles.iter().find(|life| life.is_closed());
        let call = (self.lifecycles.iter().chain(closed))
            .fold(call, |call, life| life.until_closed(effect, call).boxed());
        call.await.map_err(|error| self.explained(error))
    }

    fn explained(&self, error: Error) -> Error {
        (self.explain)(error.with_store(self.info.url()))
    }
}
