use std::time::Duration;

use crate::Limits;

/// The deadline of a store whose URL names none.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// What a handle says about itself. It does not change once the store is open.
#[derive(Clone, Debug)]
pub struct StoreInfo {
    url: String,
    timeout: Duration,
    limits: Limits,
}

impl StoreInfo {
    /// Describes a store with no limits and a timeout of 300 s. `url` must hold no password. A
    /// factory gets its description from [`StoreUrl::finish`](crate::StoreUrl::finish) instead.
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            timeout: DEFAULT_TIMEOUT,
            limits: Limits::default(),
        }
    }

    /// Replaces the URL, which must hold no password.
    #[must_use]
    pub fn with_url(mut self, url: impl Into<String>) -> Self {
        self.url = url.into();
        self
    }

    /// Replaces the default timeout.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Replaces the limits.
    #[must_use]
    pub fn with_limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// The store's URL, without its password.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The deadline of calls that take none. [`Duration::MAX`] means no deadline.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The largest arguments that this handle takes.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }
}
