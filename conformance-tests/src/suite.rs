use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use store_core::Result;

use crate::extension::ExtensionCase;
use crate::{Fixture, Handles, Hook, Limit};

/// A departure from the contract that a protocol forces on a backend. The suite then asserts the
/// deviant behaviour, and skips nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Deviation {
    /// `add` skips leading white space, takes a `+` and leading zeros, and ignores whatever follows
    /// the digits, so `12abc` counts as 12.
    LenientIntegers,
    /// `add` wraps round at the ends of `i64`.
    WrappingAdd,
    /// `delete_prefix` leaves queues as they are.
    PrefixDeletionKeepsQueues,
}

/// The whole contract, applied to one backend.
#[derive(Clone)]
pub struct Suite {
    pub(crate) name: String,
    pub(crate) fresh_store: Arc<dyn Fn() -> BoxFuture<'static, Result<Fixture>> + Send + Sync>,
    pub(crate) capabilities: Vec<String>,
    pub(crate) missing_hooks: Vec<Hook>,
    pub(crate) missing_limits: Vec<Limit>,
    pub(crate) deviations: Vec<Deviation>,
    pub(crate) extension_cases: Vec<ExtensionCase>,
    pub(crate) is_networked: bool,
    pub(crate) repeats_under_prefix: bool,
    pub(crate) skip_reason: Option<String>,
    pub(crate) only_group: Option<&'static str>,
    pub(crate) patience: Duration,
}

impl Suite {
    /// `fresh_store` is called for each case, and cases may run at the same time.
    pub fn new<F, Fut>(name: &str, fresh_store: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Fixture>> + Send + 'static,
    {
        Self {
            name: name.to_owned(),
            fresh_store: Arc::new(move || fresh_store().boxed()),
            capabilities: Vec::new(),
            missing_hooks: Vec::new(),
            missing_limits: Vec::new(),
            deviations: Vec::new(),
            extension_cases: Vec::new(),
            is_networked: false,
            repeats_under_prefix: true,
            skip_reason: None,
            only_group: None,
            patience: Duration::from_secs(28),
        }
    }

    /// The trait names of all the capabilities that the backend has, and of each extension that it has and that
    /// has a [case](Self::with_extension_case). The suite fails if the store offers more or fewer.
    ///
    /// [`cases`](Self::cases) leaves out the cases that need any other. The default is none.
    #[must_use]
    pub fn expecting(mut self, capabilities: &[&str]) -> Self {
        self.capabilities = capabilities.iter().map(|&name| name.to_owned()).collect();
        self
    }

    /// The trait names that a case's handles must offer.
    pub(crate) fn expected(&self, is_prefixed: bool) -> BTreeSet<&str> {
        let mut expected = BTreeSet::from_iter(self.capabilities.iter().map(String::as_str));
        if is_prefixed {
            // A prefix counts by listing.
            expected.remove("KeyCounting");
            expected.extend(expected.contains("KeyListing").then_some("KeyCounting"));
        }
        expected
    }

    /// Declares fault hooks that the fixture cannot have, so that [`cases`](Self::cases) leaves out the cases that
    /// need them. A case that misses an undeclared hook shows as skipped.
    #[must_use]
    pub fn without_hooks(mut self, hooks: &[Hook]) -> Self {
        self.missing_hooks.extend(hooks);
        self
    }

    /// Declares limits that the store does not have, so that [`cases`](Self::cases) leaves out the cases that go
    /// past them. A case that misses an undeclared limit shows as skipped.
    #[must_use]
    pub fn without_limits(mut self, limits: &[Limit]) -> Self {
        self.missing_limits.extend(limits);
        self
    }

    /// Adds a case for the [extension](store_core::StoreExt::extension) `E`, a `dyn` trait. It is
    /// named `SUITE::TRAIT::NAME`, and `rule` says in a few words what it stands for.
    ///
    /// The case fails if `body` returns an error or panics. It runs under a prefix too, and must then
    /// change no key outside it. It is left out unless [`expecting`](Self::expecting) names the trait.
    ///
    /// ```
    /// # use store_core::{Result, StoreExt, async_trait};
    /// # #[async_trait]
    /// # trait Expiry: Send + Sync { async fn expire(&self, key: &str) -> Result<()>; }
    /// # fn add_to(suite: conformance_tests::Suite) -> conformance_tests::Suite {
    /// suite.with_extension_case::<dyn Expiry, _, _>(
    ///     "it_removes_the_key",
    ///     "an expired key is missing",
    ///     |handles| async move {
    ///         let store = handles.open().await?;
    ///         store.set("k", b"v").await?;
    ///         store.extension::<dyn Expiry>()?.expire("k").await?;
    ///         assert_eq!(store.try_get("k").await?, None);
    ///         Ok(())
    ///     },
    /// )
    /// # }
    /// ```
    #[must_use]
    pub fn with_extension_case<E, F, Fut>(mut self, name: &str, rule: &str, body: F) -> Self
    where
        E: ?Sized + Send + Sync + 'static,
        F: Fn(Handles) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<()>> + Send + 'static,
    {
        let case = ExtensionCase::new::<E, F, Fut>(name, rule, body);
        self.extension_cases.push(case);
        self
    }

    /// Declares a deviation.
    #[must_use]
    pub fn deviating(mut self, deviation: Deviation) -> Self {
        self.deviations.push(deviation);
        self
    }

    /// Makes a fixture without [`Faults`](crate::Faults) a failure instead of a skip.
    #[must_use]
    pub fn networked(mut self) -> Self {
        self.is_networked = true;
        self
    }

    /// Leaves out the run under a `PrefixStore`. Use it for a variant, such as one with TLS, of a backend whose
    /// main suite has that run.
    #[must_use]
    pub fn without_prefix(mut self) -> Self {
        self.repeats_under_prefix = false;
        self
    }

    /// Keeps one group of cases, such as `faults`. Use it for a variant of a backend whose main suite has the
    /// other groups. A case's group is the part of its [name](crate::Case::name) before the last.
    #[must_use]
    pub fn only_group(mut self, group: &'static str) -> Self {
        self.only_group = Some(group);
        self
    }

    /// Shows every case as skipped, for a backend whose server is not installed.
    #[must_use]
    pub fn skipped(mut self, reason: &str) -> Self {
        self.skip_reason = Some(reason.to_owned());
        self
    }

    /// How long a case may go without progress before it counts as hung. The default is 28 s.
    ///
    /// Progress is the beginning or end of any call on a handle; the suite does not see an extension's
    /// calls. A call that does not wait for others must itself end within this time. One with 100,000
    /// keys gets five times as long, and so does making or restarting the store. A whole case gets
    /// twenty times as long.
    #[must_use]
    pub fn with_patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }
}

impl fmt::Debug for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Suite({})", self.name)
    }
}
