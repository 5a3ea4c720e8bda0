//! Capabilities that another crate defines, and drivers that have few of ours.

use std::sync::Arc;
use std::time::Duration;

use store_core::backend::{Driven, Driver, Effect, Extension, ExtensionRequest, Scope};
use store_core::{
    Bytes, ErrorKind, KeyDeletion, Limits, PrefixStore, Result, Store, StoreExt, StoreInfo,
    async_trait,
};

#[async_trait]
trait Locate: Send + Sync {
    /// The backend's name for `key`. It never ends for `stuck`.
    async fn locate(&self, key: &str) -> Result<String>;
}

#[async_trait]
impl Locate for Scope {
    async fn locate(&self, key: &str) -> Result<String> {
        let locating = async {
            if key == "stuck" {
                std::future::pending::<()>().await;
            }
            self.key(key)
        };
        self.call(Effect::Write, locating).await
    }
}

/// A store that stays empty, and has an extension.
struct Empty;

macro_rules! empty_driver {
    ($driver:ty { $($more:tt)* }) => {
        #[async_trait]
        impl Driver for $driver {
            async fn read(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
                Ok(vec![None; keys.len()])
            }
            async fn presence(&self, keys: &[&str]) -> Result<Vec<bool>> {
                Ok(vec![false; keys.len()])
            }
            async fn until_present(&self, _: &[&str]) -> Result<()> {
                std::future::pending().await
            }
            async fn write(&self, _: &[(&str, &[u8])]) -> Result<()> {
                Ok(())
            }
            async fn add(&self, _: &str, delta: i64) -> Result<i64> {
                Ok(delta)
            }
            async fn compare_set(&self, _: &str, _: &[u8], _: &[u8]) -> Result<Option<Bytes>> {
                Ok(None)
            }
            async fn leave(&self) -> Result<()> {
                Ok(())
            }
            $($more)*
        }
    };
}

empty_driver!(Empty {
    fn offer_extension(self: Arc<Self>, request: &ExtensionRequest) -> Option<Extension> {
        request.offer::<dyn Locate>(|scope| Arc::new(scope))
    }
    fn explain(&self, error: store_core::Error) -> store_core::Error {
        error.with_source("the driver's explanation")
    }
});

/// It has only the required methods.
struct Plain;

empty_driver!(Plain {});

/// A wrapper that knows nothing of extensions.
#[derive(Debug)]
struct Unaware(Arc<dyn Store>);

#[async_trait]
impl Store for Unaware {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.set(key, value).await
    }
    async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
        self.0.try_get(key).await
    }
    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.0.add(key, delta).await
    }
    async fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Option<Bytes>> {
        self.0.compare_set(key, old, new).await
    }
    async fn wait_for(&self, keys: &[&str], timeout: Duration) -> Result<()> {
        self.0.wait_for(keys, timeout).await
    }
    async fn close(&self) -> Result<()> {
        self.0.close().await
    }
    fn info(&self) -> &StoreInfo {
        self.0.info()
    }
    fn inner(&self) -> Option<&dyn Store> {
        Some(&*self.0)
    }
}

fn backend() -> Arc<dyn Store> {
    let info = StoreInfo::new("empty://").with_timeout(Duration::ZERO);
    Arc::new(Driven::new(
        Empty,
        info.with_limits(Limits::of_lengths(20, 20)),
    ))
}

fn under(prefix: &str, store: &Arc<dyn Store>) -> Arc<dyn Store> {
    Arc::new(PrefixStore::new(prefix, Arc::clone(store)))
}

#[tokio::test]
async fn an_extension_has_the_prefixes_limits_and_timeout_of_its_handle() {
    let store = under("run", &under("job", &backend()));
    let locate = store.extension::<dyn Locate>().unwrap();
    assert_eq!(locate.locate("../k").await.unwrap(), "job/run/../k");
    let long = locate.locate(&"k".repeat(13)).await.unwrap_err();
    assert!(long.to_string().contains("limit of 12 bytes"), "{long}");
    let stuck = locate.locate("stuck").await.unwrap_err();
    assert!(stuck.kind() == ErrorKind::Timeout && stuck.outcome_unknown());
    for part in ["empty://?prefix=job/run", "the driver's explanation"] {
        assert!(stuck.to_string().contains(part), "{stuck}");
    }
}

#[tokio::test]
async fn closing_any_store_on_the_way_ends_its_calls() {
    for closed in 0..3 {
        let mut stores = vec![backend()];
        stores.push(under("job", &stores[0]));
        stores.push(under("run", &stores[1]));
        let locate = stores[2].extension::<dyn Locate>().unwrap();
        let (pending, _) = tokio::join!(biased; locate.locate("stuck"), stores[closed].close());
        let [pending, later] = [pending, locate.locate("k").await].map(Result::unwrap_err);
        assert!(pending.kind() == ErrorKind::Closed && pending.outcome_unknown());
        assert!(later.kind() == ErrorKind::Closed && !later.outcome_unknown());
    }
}

#[tokio::test]
async fn one_that_is_lacking_or_hidden_is_named_with_the_store() {
    let hidden: Arc<dyn Store> = Arc::new(Unaware(backend()));
    let lacking: Arc<dyn Store> = Arc::new(Driven::new(Plain, StoreInfo::new("empty://")));
    for store in [under("job", &hidden), hidden, lacking] {
        let error = store.extension::<dyn Locate>().err().unwrap();
        let text = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(
            text.contains("Locate") && text.contains("empty://"),
            "{text}"
        );
    }
    assert!(
        backend()
            .extension::<dyn std::fmt::Debug + Send + Sync>()
            .is_err()
    );
}

#[tokio::test]
async fn a_driver_with_only_the_required_methods_has_no_capability() {
    let store = Driven::new(Plain, StoreInfo::new("empty://"));
    assert_eq!(store.capabilities(), [""; 0]);
    assert_eq!(store.info().limits().min_lease_ttl, None);
    let refused = store.capability::<dyn KeyDeletion>().err().unwrap();
    assert_eq!(refused.kind(), ErrorKind::Unsupported);
}
