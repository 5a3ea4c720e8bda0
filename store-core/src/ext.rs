use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::capability::{self, Extension, ExtensionRequest};
use crate::reading;
use crate::{Capability, Error, ErrorKind, Result, Store, StoreInfo};

/// Conveniences for callers, implemented for every [`Store`].
///
/// The methods that wait are cancel safe: dropped, they have no effect.
pub trait StoreExt: Store {
    /// Waits for `key`, up to the handle's timeout, and returns its value.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// let (value, written) = tokio::join!(store.get("id"), store.set("id", b"42"));
    /// written?;
    /// assert_eq!(value?, "42");
    /// # Ok(()) }
    /// ```
    fn get(&self, key: &str) -> impl Future<Output = Result<Bytes>> + Send {
        self.get_for(key, self.info().timeout())
    }

    /// Waits for `key`, up to `timeout`, and returns its value.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// let error = store.get_for("id", std::time::Duration::from_millis(1)).await.unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::Timeout);
    /// # Ok(()) }
    /// ```
    fn get_for(&self, key: &str, timeout: Duration) -> impl Future<Output = Result<Bytes>> + Send {
        async move {
            let value = self.multi_get_for(&[key], timeout).await?.pop();
            value.ok_or_else(|| {
                Error::new(ErrorKind::CorruptData, "the store gave no value for a key")
                    .with_store(self.info().url())
            })
        }
    }

    /// [`Store::wait_for`] with the handle's timeout.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// let keys: Vec<String> = (0..2).map(|rank| format!("ready/{rank}")).collect();
    /// store.multi_set(&[("ready/0", b""), ("ready/1", b"")]).await?;
    /// store.wait(&keys).await?;
    /// # Ok(()) }
    /// ```
    fn wait<K: AsRef<str> + Sync>(&self, keys: &[K]) -> impl Future<Output = Result<()>> + Send {
        async move { self.wait_for(&borrowed(keys), self.info().timeout()).await }
    }

    /// [`Store::multi_get_for`] with the handle's timeout.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.multi_set(&[("a", b"1"), ("b", b"2")]).await?;
    /// assert_eq!(store.multi_get(&["a", "b"]).await?, ["1", "2"]);
    /// # Ok(()) }
    /// ```
    fn multi_get<K: AsRef<str> + Sync>(
        &self,
        keys: &[K],
    ) -> impl Future<Output = Result<Vec<Bytes>>> + Send {
        async move {
            let timeout = self.info().timeout();
            self.multi_get_for(&borrowed(keys), timeout).await
        }
    }

    /// The value of each of `keys`, without waiting for those that are missing. It is not a snapshot.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.set("a", b"1").await?;
    /// assert_eq!(store.try_multi_get(&["a", "b"]).await?, [Some("1".into()), None]);
    /// # Ok(()) }
    /// ```
    #[doc(hidden)]
    fn try_multi_get<K: AsRef<str> + Sync>(
        &self,
        keys: &[K],
    ) -> impl Future<Output = Result<Vec<Option<Bytes>>>> + Send {
        async move { reading::try_multi_get(self, &borrowed(keys)).await }
    }

    /// Those of `keys` that do not exist, without waiting for them. It is not a snapshot.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.set("a", b"1").await?;
    /// assert_eq!(store.absent(&["a", "b"]).await?, ["b".to_owned()].into());
    /// # Ok(()) }
    /// ```
    #[doc(hidden)]
    fn absent<K: AsRef<str> + Sync>(
        &self,
        keys: &[K],
    ) -> impl Future<Output = Result<HashSet<String>>> + Send {
        async move { reading::absent(self, &borrowed(keys)).await }
    }

    /// This store as the capability `C`, or an [`Unsupported`](ErrorKind::Unsupported) error that
    /// names both.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// store.capability::<dyn KeyDeletion>()?.delete_key("stale").await?;
    /// # Ok(()) }
    /// ```
    fn capability<C: Capability + ?Sized>(&self) -> Result<&C> {
        C::of(self).ok_or_else(|| lacks(C::NAME, self.info()))
    }

    /// A handle for the capability `E`, which any crate can define, or an
    /// [`Unsupported`](ErrorKind::Unsupported) error that names it and the store.
    ///
    /// The handle works within this store's prefix, until the store is closed or dropped.
    ///
    /// ```
    /// # use store_core::*;
    /// trait Expiry: Send + Sync {}
    ///
    /// let store = store_hash::HashStore::new();
    /// let error = store.extension::<dyn Expiry>().err().unwrap();
    /// assert_eq!(error.kind(), ErrorKind::Unsupported);
    /// ```
    fn extension<E: ?Sized + Send + Sync + 'static>(&self) -> Result<Arc<E>> {
        let found = self.find_extension(&ExtensionRequest::new::<E>(self.info()));
        let name = std::any::type_name::<E>().trim_start_matches("dyn ");
        (found.and_then(Extension::downcast)).ok_or_else(|| lacks(name, self.info()))
    }

    /// The trait names of the capabilities that this store has, without its extensions.
    ///
    /// ```
    /// # use store_core::*;
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// # let store = store_hash::HashStore::new();
    /// assert!(store.capabilities().contains(&"Queues"));
    /// # Ok(()) }
    /// ```
    fn capabilities(&self) -> Vec<&'static str> {
        capability::names_of(self)
    }
}

impl<S: Store + ?Sized> StoreExt for S {}

pub(crate) fn lacks(capability: &str, info: &StoreInfo) -> Error {
    let message = format!("this store lacks the {capability} capability");
    Error::new(ErrorKind::Unsupported, message).with_store(info.url())
}

/// A list of keys, as the methods of [`Store`] take it.
#[doc(hidden)]
pub fn borrowed<K: AsRef<str>>(keys: &[K]) -> Vec<&str> {
    keys.iter().map(K::as_ref).collect()
}
