//! Cases that other crates add for capabilities of their own.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use store_core::{Result, Store, StoreExt};

use crate::context::Context;
use crate::verdict::{Stop, Verdict};

/// Opens handles for a case of [`Suite::with_extension_case`](crate::Suite::with_extension_case).
#[derive(Clone)]
pub struct Handles(Arc<Context>);

impl Handles {
    /// A new handle on the case's store, under the prefix in the prefixed run. The suite closes it
    /// after the case.
    ///
    /// It may be a wrapper, so reach the backend's own type with `backend::<T>()`.
    pub async fn open(&self) -> Result<Arc<dyn Store>> {
        self.0.open().await
    }
}

impl std::fmt::Debug for Handles {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Handles").finish_non_exhaustive()
    }
}

#[derive(Clone)]
pub(crate) struct ExtensionCase {
    pub(crate) trait_name: &'static str,
    pub(crate) name: String,
    pub(crate) rule: String,
    pub(crate) is_offered_by: fn(&dyn Store) -> bool,
    body: Arc<dyn Fn(Handles) -> BoxFuture<'static, Result<()>> + Send + Sync>,
}

impl ExtensionCase {
    pub(crate) fn new<E, F, Fut>(name: &str, rule: &str, body: F) -> Self
    where
        E: ?Sized + Send + Sync + 'static,
        F: Fn(Handles) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<()>> + Send + 'static,
    {
        Self {
            trait_name: trait_name(std::any::type_name::<E>()),
            name: name.to_owned(),
            rule: rule.to_owned(),
            is_offered_by: |store| store.extension::<E>().is_ok(),
            body: Arc::new(move |handles| body(handles).boxed()),
        }
    }

    pub(crate) async fn run(&self, cx: &Arc<Context>) -> Verdict {
        let name = self.trait_name;
        if !(self.is_offered_by)(&*cx.open().await?) {
            let is_expected = cx.suite.capabilities.iter().any(|named| named == name);
            return Err(match is_expected {
                true => Stop::Failed(format!("the store lacks {name}, which is expected")),
                false => Stop::Skipped(format!("the store lacks {name}")),
            });
        }
        let outcome = (self.body)(Handles(Arc::clone(cx))).await;
        outcome.map_err(|error| Stop::Failed(format!("a call failed: {error:?}")))?;
        cx.nothing_changed_outside_the_prefix().await
    }
}

/// `Expiry`, of a type such as `dyn kit::Expiry<u8> + Send`.
fn trait_name(type_name: &str) -> &str {
    let path = type_name.trim_start_matches("dyn ");
    let path = path.split([' ', '<']).next().unwrap_or(path);
    path.rsplit("::").next().unwrap_or(path)
}
